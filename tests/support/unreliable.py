"""Envs that are slow, awkward, or that fail. Nothing here imports torch."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

from tests.support.envs import Counter

EPISODES_PER_LIFE = 10_000


def start_child():
    """In a session of its own, where killing a process group does not reach it."""
    return subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"], start_new_session=True)


def lives(notes, index):
    """What each life of an env wrote down about itself."""
    path = Path(notes, f"{index}.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class Flaky(Counter):
    """Env i does `faults[i]` at a step of its first lives. Life n counts episodes from n * EPISODES_PER_LIFE."""

    def __init__(self, slot, notes, faults, at_step=37, faulty_lives=1, has_child=False, **counter):
        super().__init__(slot, **{"lengths": (10,)} | counter)
        life = len(lives(notes, slot.index))
        self.episode += life * EPISODES_PER_LIFE
        self.fault = faults[slot.index % len(faults)] if life < faulty_lives else None
        self.steps_left = at_step
        self.child = start_child() if has_child else None
        pids = [os.getpid(), *([self.child.pid] if has_child else [])]
        with Path(notes, f"{slot.index}.jsonl").open("a") as file:
            print(json.dumps({"seed": slot.seed, "pids": pids}), file=file)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps_left -= 1
        match None if self.steps_left else self.fault:
            case "raise":
                raise RuntimeError("the solver diverged")
            case "exit":
                os.write(2, b"licence server lost\n")
                os._exit(7)
            case "quit":
                threading.Thread(target=time.sleep, args=(600,)).start()
                sys.exit("cannot go on")
            case "hang":
                time.sleep(600)
            case "print":
                print("a line from Python")
                os.write(1, b"a line from C\n")
            case "nan":
                observation[2] = np.nan
            case "infinite":
                reward = np.inf
        return observation, reward, *rest


class Sleepy(Counter):
    """The env with the index `sleeper` stays in its second step until the file `alarm` exists.

    Another env makes that file once it has taken `wake_after` steps.
    """

    def __init__(self, slot, sleeper, alarm, wake_after=None):
        super().__init__(slot)
        self.sleeper, self.alarm, self.wake_after = sleeper, Path(alarm), wake_after
        self.steps = 0

    def step(self, action):
        self.steps += 1
        while self.index == self.sleeper and self.steps == 2 and not self.alarm.exists():
            time.sleep(0.01)
        if self.steps == self.wake_after:
            self.alarm.touch()
        return super().step(action)


class Reusing(Counter):
    """Writes every observation into the same array, as many simulators do."""

    def observe(self):
        self.buffer = getattr(self, "buffer", np.zeros(3, np.float32))
        self.buffer[:] = super().observe()
        return self.buffer


class Locked(Counter):
    """It cannot be pickled, and it tells what its process has loaded."""

    def __init__(self, slot):
        super().__init__(slot)
        self.lock = threading.Lock()

    def step(self, action):
        with self.lock:
            *result, _ = super().step(action)
        threads = int(os.environ.get("OMP_NUM_THREADS", 0))
        return *result, {"has_torch": "torch" in sys.modules, "threads": threads}
