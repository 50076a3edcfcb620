"""The config of the chaos benchmark: every step has a name, and both ends of its way write it down."""

import dataclasses
import os
from pathlib import Path

import numpy as np

from benchmarks.counter import Counter, Turns
from benchmarks.power_cut import Disk
from muster.core.data.agents import GroupFragments
from muster.core.data.fragment import Fragment
from muster.core.http.client import Client
from muster.policy.runtime.configured import BUILT_IN

FOLDER = Path(os.environ["CHAOS_FOLDER"])
ALGORITHM, GAME = os.environ["CHAOS_ALGORITHM"], os.environ["CHAOS_GAME"]
SPACES = dict(observation_space=Counter.observation_space, action_space=Counter.action_space)
ENVS = {
    "single": dict(factory=Counter),
    "agents": dict(factory=Turns),
    "league": dict(factory=Turns),
    "external": dict(manager="external", step_timeout_seconds=3, **SPACES),
}


def names_in(fragment):
    return (fragment.observation["observation"][fragment.rows] * 2**30).astype(np.int32)


def names_in_file(path):
    data = path.read_bytes()
    fragments = (
        [Fragment.from_bytes(data)]
        if ENVS[GAME].get("factory") is not Turns
        else GroupFragments.from_bytes(data).groups.values()
    )
    return np.concatenate([np.zeros((0, 3), np.int32), *map(names_in, fragments)])


class Learn(BUILT_IN[ALGORITHM].learn):
    """What it has seen is its private state, so it is checkpointed and recovered like an optimizer's."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.seen = np.zeros((0, 3), np.int32)

    def learn(self, batch, command):
        self.seen = np.concatenate([self.seen, names_in(batch.fragment)])
        return super().learn(batch, command)


def poll_and_take_note(client, message, poll=Client.poll):
    """Each collector keeps its own record of the steps that the coordinator told it were accepted."""
    files = [getattr(result, "fragment", None) for result in message.results]
    try:
        steps = [name and names_in_file(FOLDER / "run" / name) for name in files]
    except FileNotFoundError:  # its lease ran out during a pause, and the file was cleaned up
        return poll(client, message)
    dispatch = poll(client, message)
    with (FOLDER / f"accepted-{os.getpid()}.bin").open("ab", buffering=0) as record:
        for names, is_accepted in zip(steps, dispatch.accepted, strict=False):
            if names is not None and is_accepted:
                record.write(names.tobytes())
    return dispatch


if Client.poll.__name__ == "poll":  # a worker may load its config more than once
    Client.poll = poll_and_take_note

if os.environ.get("CHAOS_POWER_CUTS"):
    os.fsync = Disk(FOLDER / "run", FOLDER / "synced").fsync

LEARN = {"ppo": dict(epochs=1), "dqn": dict(updates_per_step=0.02, replay=dict(size=20_000, prioritized=True))}

config = dict(
    env=ENVS[GAME],
    league=dict(latest_share=0, add_every_steps=4096, size=64, opponents=["random"]) if GAME == "league" else None,
    policy=dict(
        type=dataclasses.replace(BUILT_IN[ALGORITHM], learn=Learn),
        collect=dict(steps=256),
        learn=LEARN[ALGORITHM],
        eval=dict(episodes=2, every_steps=2000),
    ),
    checkpoint=dict(every_seconds=1),
    system=dict(heartbeat_timeout_seconds=2),
)
