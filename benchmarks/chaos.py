"""Kills and pauses random roles of a real run, and then checks what became of it.

python -m benchmarks.chaos audit [--algorithm ppo|dqn] [--game single|agents|league] [--kills 50]
    Compares the steps that the learner's final state has seen with those that were accepted.
python -m benchmarks.chaos cut [--algorithm ppo|dqn] [--kills 50]
    Kills every process at once, takes back what was not synced, and resumes. For Linux.
python -m benchmarks.chaos solve [--every-seconds 15]
    Trains cartpole_ppo for its whole budget while roles are killed, and scores the best policy.
python -m benchmarks.chaos sweep [--kills 10]
    Kills a sweep at random moments, and resumes it.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.power_cut import Disk
from muster.core.data.folder import read_json
from muster.core.protocol.status import Status
from muster.core.system.errors import MusterError
from muster.core.system.processes import is_alive
from muster.entry import episodes
from muster.entry.launch.remote import find_status, stop
from muster.learner.checkpoints import FORMAT

MUSTER = [sys.executable, "-m", "muster.entry"]
CONFIG = Path(__file__).with_name("audited.py")
ROLES = ("coordinator", "learner", "collector")
STALL_SECONDS = 120


class Victim:
    """A `muster run`, and what has been done to it."""

    def __init__(self, folder: Path, seed: int, *arguments: object) -> None:
        self.folder, self.random = folder, random.Random(seed)
        self.kills: Counter[str] = Counter()
        self.pauses = 0
        self.process = psutil.Popen([*MUSTER, "run", "--dir", folder, *map(str, arguments)], stdout=subprocess.DEVNULL)

    def wait_for(self, condition: Callable[[Status], bool]) -> Status | None:
        """None once the run has ended."""
        deadline = time.monotonic() + STALL_SECONDS
        while self.process.poll() is None:
            with suppress(MusterError):
                status, client = find_status(str(self.folder))
                if client and condition(status):
                    return status
            if time.monotonic() > deadline:
                self.process.kill()
                sys.exit(f"The run made no progress for {STALL_SECONDS} s.")
            time.sleep(0.05)
        return None

    def pick(self, status: Status, role: str) -> psutil.Process | None:
        pids = [status.pid] if role == "coordinator" else [w.pid for w in status.workers if w.role == role]
        ours = [child for child in self.process.children(recursive=True) if child.pid in pids]
        return self.random.choice(ours) if ours else None

    def kill(self, status: Status, role: str) -> None:
        with suppress(psutil.NoSuchProcess):
            if process := self.pick(status, role):
                process.kill()
                self.kills[role] += 1

    def kill_all(self) -> None:
        family = [self.process, *self.process.children(recursive=True)]
        for act in (psutil.Process.suspend, psutil.Process.kill):  # so that none sees another die
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    act(process)
        psutil.wait_procs(family, timeout=5)

    def pause(self, status: Status) -> None:
        with suppress(psutil.NoSuchProcess):
            if process := self.pick(status, self.random.choice(ROLES)):
                process.suspend()
                time.sleep(self.random.uniform(0.5, 3))  # the heartbeat limit is 2 s
                process.resume()
                self.pauses += 1


def audit(scratch: Path, algorithm: str, kills: int, seed: int) -> bool:
    folder = scratch / "run"
    victim, version = Victim(folder, seed, CONFIG), 0
    while status := victim.wait_for(lambda status, past=version: status.version > past):
        if victim.kills.total() >= kills:
            break
        time.sleep(victim.random.uniform(0, 0.5))
        if victim.random.random() < 0.2:
            victim.pause(status)
        victim.kill(status, ROLES[victim.kills.total() % len(ROLES)])
        if victim.random.random() < 0.3 and victim.kills.total() < kills:  # another, while the first recovers
            time.sleep(victim.random.uniform(0, 0.3))
            victim.kill(status, ROLES[victim.kills.total() % len(ROLES)])
        version = getattr(victim.wait_for(lambda status: True), "version", 0)
    if status is None:
        sys.exit(f"The run ended by itself, with status {victim.process.returncode}.")
    return compare(victim, algorithm)


def compare(victim: Victim, label: str, before_resume: Callable[[], object] = object) -> bool:
    folder, (summary, seen) = victim.folder, finish(victim, before_resume)
    records = [np.fromfile(path, np.int32) for path in folder.parent.glob("accepted-*.bin")]
    told = {tuple(name) for record in records for name in record[: len(record) // 3 * 3].reshape(-1, 3).tolist()}

    accepted = summary["agent_steps"] or summary["env_steps"]
    lost = max(len(told - seen.keys()), accepted - len(seen))
    duplicated = seen.total() - len(seen)
    print(f"{label}: {victim.kills.total()} kills {dict(victim.kills)} and {victim.pauses} pauses.")
    print(f"The journal accepted {accepted:,} steps, and collectors noted {len(told):,} of them.")
    print(f"The learner saw {seen.total():,}: {lost} lost, {duplicated} duplicated.")
    is_whole = has_whole_league(folder, summary) & has_each_step_once(folder, seen, accepted)
    return is_whole and lost == duplicated == 0 and 0 < len(told) <= seen.total() == accepted


def has_each_step_once(folder: Path, seen: Counter, accepted: int) -> bool:
    """Whether `experience/` has each step that the learner saw once, and no more than were accepted."""
    names = ((episode["observation"][:-1] * 2**30).astype(np.int32).tolist() for episode in episodes(folder))
    kept = Counter(tuple(name) for own in names for name in own)
    missing, duplicated = len(seen.keys() - kept.keys()), kept.total() - len(kept)
    print(f"The store has {kept.total():,}: {missing} missing, {duplicated} duplicated.")
    return missing == duplicated == 0 and kept.total() <= accepted


def has_whole_league(folder: Path, summary: dict) -> bool:
    """Every episode of this config is a game against an opponent, and a member joins every 4,096 steps."""
    if not (league := read_json(folder / "league.json")):
        return True
    games = sum(sum(record.values()) for row in league["payoffs"].values() for record in row.values())
    members = sum((folder / member["snapshot"]).exists() for member in league["members"])
    due = 1 + summary["env_steps"] // 4096
    print(f"The payoffs hold {games:,} games of {summary['episodes']:,}, and the pool {members} members of {due}.")
    return (games, members) == (summary["episodes"], due)


def cut(scratch: Path, algorithm: str, cuts: int, seed: int) -> bool:
    os.environ["CHAOS_POWER_CUTS"] = "1"
    folder, chance, lost_seconds = scratch / "run", random.Random(seed), [0.0]
    victim = Victim(folder, seed, CONFIG)
    for number in range(cuts + 1):
        first = victim.wait_for(lambda status: True)
        if not (first and victim.wait_for(lambda status, past=first.version: status.version > max(past, 0))):
            sys.exit(f"The run ended by itself, with status {victim.process.returncode}.")
        if number < cuts:
            time.sleep(chance.uniform(0, 3))
            last = victim.wait_for(lambda status: True)
            victim.kill_all()
            Disk(folder, scratch / "synced").cut(chance)
            victim = Victim(folder, seed, CONFIG, "--resume")
            if last and (resumed := victim.wait_for(lambda status: True)):
                lost_seconds.append(last.seconds - resumed.seconds)

    summary, seen = finish(victim)
    rows = map(json.loads, (folder / "metrics.jsonl").read_bytes().splitlines())
    has_each_row = [row["version"] for row in rows if row["kind"] == "learn"] == [*range(1, summary["version"] + 1)]
    uncounted = summary["env_steps"] - summary["dropped_steps"] - len(seen)
    print(f"{algorithm}: {cuts} power cuts. The journal went back by {max(lost_seconds):.1f} s at most.")
    print(f"It accepted {summary['env_steps']:,} steps, and counts {summary['dropped_steps']:,} of them as dropped.")
    print(f"The learner saw {seen.total():,}: {uncounted} lost uncounted, {seen.total() - len(seen)} duplicated.")
    print(f"Each version has one metrics row: {has_each_row}.")
    is_kept = has_each_step_once(folder, seen, summary["env_steps"])
    return is_kept and has_each_row and not uncounted and seen.total() == len(seen)


def finish(victim: Victim, before_resume: Callable[[], object] = object) -> tuple[dict, Counter]:
    """Brings the run to a normal end. Returns its summary, and how often the learner has seen each step."""
    folder = victim.folder
    stop(str(folder))
    victim.process.wait()
    before_resume()
    budget = read_json(folder / "summary.json")["env_steps"] + 1024  # a budget's last step is learned from
    subprocess.run(
        [*MUSTER, "run", CONFIG, "--dir", folder, "--resume", f"--set=stop.env_steps={budget}"],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    summary = read_json(folder / "summary.json")
    (final,) = (folder / "checkpoints").glob(f"*-v{summary['version']}.safetensors")
    tree = FORMAT.load(final.read_bytes(), final)
    learners = tree["groups"].values() if "groups" in tree else [tree]
    return summary, Counter(tuple(name) for learner in learners for name in learner["private"]["seen"].tolist())


def solve(scratch: Path, every_seconds: float, seed: int) -> bool:
    victim = Victim(scratch, seed, "cartpole_ppo", "--seed", seed, "--set=stop.eval_return=None")
    victim.wait_for(lambda status: status.version > 0)
    time.sleep(victim.random.uniform(1, 3))
    while status := victim.wait_for(lambda status: len(status.workers) == 4):
        victim.kill(status, ROLES[(seed + victim.kills.total()) % len(ROLES)])
        with suppress(psutil.TimeoutExpired):
            victim.process.wait(every_seconds)
    scored = subprocess.run([*MUSTER, "eval", scratch, "--episodes=100", "--json"], check=True, capture_output=True)
    score = json.loads(scored.stdout)["mean_return"]
    print(f"Kills: {dict(victim.kills)}. The best policy scores {score:.1f} over 100 episodes.")
    return victim.process.returncode == 0 and score >= 475


def sweep(scratch: Path, kills: int, seed: int) -> bool:
    space = {"policy.learn.learning_rate": dict(low=1e-5, high=1e-2, log=True)}
    changes = {"sweep": dict(trials=kills, final_seeds=1, space=space), "stop": dict(env_steps=20_000)}
    command = [*MUSTER, "sweep", "cartpole_ppo", f"--dir={scratch}", "--resume", "--parallel=2"]
    command += [f"--set={key}={value}" for key, value in changes.items()]
    chance, ended, survivors, made = random.Random(seed), {}, 0, 0
    while made < kills:
        process = psutil.Popen(command, stdout=subprocess.DEVNULL)
        with suppress(psutil.TimeoutExpired):
            process.wait(chance.uniform(5, 30))
            break
        family, made = process.children(recursive=True), made + 1
        process.kill()
        survivors += sum(is_alive(each.pid) for each in psutil.wait_procs(family, timeout=10)[1])
        for trial in read_json(scratch / "sweep.json").get("trials", []):
            if trial["state"] != "running":
                ended.setdefault(
                    trial["number"], (trial, (scratch / f"trial-{trial['number']}/summary.json").read_bytes())
                )
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    trials = read_json(scratch / "sweep.json")["trials"]
    repeated = sum((trials[n], (scratch / f"trial-{n}/summary.json").read_bytes()) != was for n, was in ended.items())
    resumed = sum(read_json(path)["restarts"] > 0 for path in scratch.glob("**/summary.json"))
    states = Counter(trial["state"] for trial in trials)
    print(f"{made} kills. Trials: {dict(states)}. {resumed} runs went on from where they were.")
    print(f"{repeated} finished trials were repeated, and {survivors} processes outlived their sweep.")
    return states["complete"] + states["pruned"] == kills and not repeated and not survivors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test", choices=["audit", "cut", "solve", "sweep"])
    parser.add_argument("--algorithm", choices=["ppo", "dqn"], default="ppo")
    parser.add_argument("--game", choices=["single", "agents", "league"], default="single", help="for audit")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--every-seconds", type=float, default=15)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="muster-chaos-") as scratch:
        os.environ.update(CHAOS_FOLDER=scratch, CHAOS_ALGORITHM=options.algorithm, CHAOS_GAME=options.game)
        if options.test == "cut":
            passed = cut(Path(scratch), options.algorithm, options.kills, options.seed)
        elif options.test == "sweep":
            passed = sweep(Path(scratch), options.kills, options.seed)
        elif options.test == "audit":
            passed = audit(Path(scratch), options.algorithm, options.kills, options.seed)
        else:
            passed = solve(Path(scratch), options.every_seconds, options.seed)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
