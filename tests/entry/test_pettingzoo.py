"""PettingZoo's own envs, from training to a video and an export."""

import numpy as np
import pytest

from muster.core.config.source import ConfigSource
from muster.entry import ConfigError, MusterError, export, train
from muster.entry.tools.evaluate import evaluate
from muster.policy import load
from tests.support.hosting import small_config

speaker_listener = pytest.importorskip("mpe2.simple_speaker_listener_v4")
tictactoe = pytest.importorskip("pettingzoo.classic.tictactoe.tictactoe")


def play(agent, env):
    """As a user would, in turns. Returns the mean of the agents' returns."""
    env.reset(seed=0)
    agent.reset()
    total = 0
    for name in env.agent_iter():
        observation, reward, terminated, truncated, _ = env.last()
        total += reward
        env.step(None if terminated or truncated else agent.act(observation, agent=name))
    return total / len(env.possible_agents)


def test_a_loaded_policy_plays_as_evaluation_does_with_a_memory_for_each_name(tmp_path):
    av = pytest.importorskip("av")
    config = small_config(dict(factory=speaker_listener.parallel_env), dict(model=dict(recurrent=dict(size=8))))
    train(config, dir="run", serial=True)

    scores = evaluate(tmp_path / "run", ConfigSource.of(config), 1, 0, video=tmp_path / "film.mp4")
    assert play(load("run"), speaker_listener.env()) == pytest.approx(scores["mean_return"])
    with av.open("film.mp4") as film:
        assert len(list(film.decode())) == 26
    with pytest.raises(MusterError, match="agent= one of listener_0, speaker_0"):
        load("run").act(np.zeros(3))


def test_a_game_of_turns_trains_with_its_masks_and_a_group_is_exported(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    groups = dict(cross=["player_1"], nought=["player_2"])
    config = small_config(dict(factory=tictactoe.env), dict(groups=groups, max_lag=0), env_steps=256)
    assert 240 < train(config, dir="run", serial=True).agent_steps <= 256
    assert evaluate(tmp_path / "run", ConfigSource.of(config), 2, 0)["mean_return"] == 0  # no illegal move

    with pytest.raises(ConfigError, match="one of cross, nought"):
        export("run", "both.onnx")
    session = onnxruntime.InferenceSession(export("run", "nought.onnx", group="nought"))
    observation = dict(observation=np.eye(18, dtype=np.int8)[4].reshape(3, 3, 2), action_mask=np.arange(9) != 2)
    given = {
        "observation.observation": observation["observation"][None],
        "action_mask": observation["action_mask"][None],
    }
    assert session.run(None, given)[0] == [load("run").act(observation, agent="player_2")]
