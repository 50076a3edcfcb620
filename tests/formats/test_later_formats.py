"""Runs in journal 3, checkpoint 2, fragment 2 and group fragments 1, killed after their fifth version.

They were stored by `python -m tests.formats.test_later_formats`, and are never rewritten.
"""

import shutil
from pathlib import Path

import gymnasium
import pytest

from muster.core.data.fragment import Fragment
from muster.entry import train
from tests.formats.sample_runs import CONFIGS, store
from tests.support.runs import metrics

SAMPLES = Path(__file__).parent / "3"


def frames():
    space = gymnasium.spaces.Box(-10, 10, (16,))
    wide = gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda x: x.repeat(4), space)
    return gymnasium.wrappers.FrameStackObservation(wide, 2)


LATER = {
    "frames": CONFIGS["dqn"] | dict(env=dict(factory="tests.formats.test_later_formats:frames")),
    "league": CONFIGS["ppo"]
    | dict(
        env=dict(factory="tests.support.games:RockPaperScissors"),
        policy=CONFIGS["ppo"]["policy"] | dict(model=dict(hidden=[4]), eval=dict(episodes=2, every_steps=32)),
        league=dict(add_every_steps=32, latest_share=0.5),
    ),
}


@pytest.mark.parametrize("name", LATER)
def test_it_resumes(name, tmp_path):
    shutil.copytree(SAMPLES / name, tmp_path / "run")
    result = train(LATER[name] | dict(stop=dict(env_steps=160)), dir="run", resume=True, serial=True)
    assert (result["version"], result["dropped_steps"], result["restarts"]) == (10, 0, 1)
    assert result["simulator_steps"] >= 160, "the steps from before they were counted are in the total"
    assert [row["version"] for row in metrics(tmp_path / "run", "learn")] == list(range(1, 11))


def test_frames_that_are_stored_once_open_as_stacks():
    paths = list((SAMPLES / "frames" / "fragments").iterdir())
    assert paths and all(b"follows" in path.read_bytes() for path in paths)
    for fragment in (Fragment.from_bytes(path.read_bytes()) for path in paths):
        stacks = fragment.observation["observation"]
        assert (stacks[fragment.rows, 1] == stacks[fragment.rows + 1, 0]).all()


if __name__ == "__main__":
    for name, config in LATER.items():
        store(config, SAMPLES / name)
