"""What users have stored opens whole. The samples beside this file are never rewritten: a new format adds its own."""

import json
import shutil
from pathlib import Path

import pytest

from muster.core.data.fragment import Fragment
from muster.core.data.outcomes import Outcomes
from muster.core.protocol.status import Summary
from muster.entry import train
from muster.policy import load

SAMPLES = Path(__file__).parent / "1"

CONFIG = dict(
    name="sample",
    env=dict(id="CartPole-v1"),
    policy=dict(
        type="dqn",
        model=dict(hidden=[4]),
        preprocess=[dict(type="stack", size=2), dict(type="normalize")],
        collect=dict(steps=16, warmup_steps=16),
        learn=dict(batch_size=4, replay=dict(size=128, prioritized=True)),
        eval=dict(episodes=1, every_steps=32),
    ),
    checkpoint=dict(every_seconds=None, every_updates=8),
    system=dict(collectors=1, envs_per_collector=2),
)


def test_a_run_folder_that_was_killed_resumes(tmp_path):
    """It stands at version 4, with its newest checkpoint at 3, so a lesson has to be redone."""
    shutil.copytree(SAMPLES / "run", tmp_path / "run")
    result = train(CONFIG | dict(stop=dict(env_steps=128)), dir="run", resume=True, serial=True)
    assert (result["version"], result["updates"], result["dropped_steps"], result["restarts"]) == (8, 28, 0, 1)


def test_a_snapshot_acts_as_it_did():
    agent, expected = load(SAMPLES / "run" / "best.safetensors"), json.loads((SAMPLES / "actions.json").read_bytes())
    assert [agent.act(observation) for observation in expected["observations"]] == expected["actions"]
    assert set(expected["actions"]) == {0, 1}


def test_fragments_outcomes_and_a_summary_open():
    fragments = [Fragment.from_bytes(path.read_bytes()) for path in (SAMPLES / "run" / "fragments").iterdir()]
    outcomes = Outcomes.from_bytes((SAMPLES / "outcomes.safetensors").read_bytes())

    assert {fragment.reward.sum() for fragment in fragments} == {16}
    assert outcomes.number.tolist() == [0, 1]
    assert outcomes.statistics[0]["observation"][0] == pytest.approx(outcomes.total_reward.sum())
    assert Summary.model_validate_json((SAMPLES / "summary.json").read_bytes()).env_steps == 32
