"""What users have stored opens whole. The samples beside this file are never rewritten: a new format adds its own."""

import json
from pathlib import Path

import pytest

from muster.core.data.fragment import Fragment
from muster.core.data.outcomes import Outcomes
from muster.core.protocol.status import Summary
from muster.policy import load

SAMPLES = Path(__file__).parent / "1"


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
