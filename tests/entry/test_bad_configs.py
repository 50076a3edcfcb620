"""A bad config ends `run` and `check` with status 2 and a plain message, before any training."""

import sys

import pytest

from muster.entry import cli

WITHOUT_BOX2D = """
import sys
sys.modules["Box2D"] = None  # as if it were not installed
config = dict(env=dict(id="LunarLander-v3"), policy=dict(type="ppo"))
"""
WRONG_SHAPE = """
config = dict(env=dict(id="CartPole-v1", observation_shape=[8]), policy=dict(type="ppo"))
"""
UNFIT = """
import gymnasium
from tests.support.envs import Bandit
factory = lambda: Bandit(gymnasium.spaces.Box(-1, 1, (4,)), pay=sum)
config = dict(env=dict(factory=factory), policy=dict(type="tests.support.policies:VERSION"))
"""

CASES = {
    "misspelt": (["cartpole_ppo", "--set", "policy.learn.lerning_rate=1"], ["lerning_rate", "mean 'learning_rate'"]),
    "text": (["cartpole_ppo", "--set", "policy.gamma='0.9'"], ["policy.gamma", "must be a number, such as 0.9"]),
    "old env": (["cartpole_ppo", "--set", "env.id=Pendulum-v0"], ["env.id", "deprecated", "Pendulum-v1"]),
    "unfit": (UNFIT, ["policy: its actions", "Box((4,)", "Use a policy that is made for"]),
    "extra": (WITHOUT_BOX2D, ["env.id", "Box2D is not installed", "[box2d]"]),
    "shape": (WRONG_SHAPE, ["declares the observation shape [8], but the env has [4]"]),
}


@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize("case", CASES)
def test_a_bad_config_exits_2_with_the_key_the_cause_and_the_fix(muster, tmp_path, monkeypatch, capfd, command, case):
    arguments, expected = CASES[case]
    if isinstance(arguments, str):
        (tmp_path / "bad.py").write_text(arguments)
        arguments = ["bad.py"]
    if case == "extra":  # hiding a package is for a process of its own
        output = muster(command, *arguments).finish(2)
    else:
        serial = ["--serial"] if command == "run" and case != "old env" else []
        monkeypatch.setattr(sys, "argv", ["muster", command, *arguments, *serial])
        with pytest.raises(SystemExit) as exit:
            cli.run_command()
        output = "".join(capfd.readouterr())
        assert exit.value.code == 2, output

    assert all(part in output for part in expected), output
    assert "Traceback" not in output
    assert not any(path.read_text() for path in tmp_path.glob("runs/*/metrics.jsonl"))
