"""Atari frames, and the bundled config that learns from them."""

import pytest

from muster.core.config.source import ConfigSource
from muster.core.data.fragment import Fragment
from muster.core.system.errors import ConfigError
from muster.entry import train
from tests.support.hosting import first_episode, open_envs
from tests.support.spy import seen_batches, spy_policy

pytest.importorskip("ale_py", reason="needs the atari extra")


def test_pong_learns_from_stacked_grey_frames_that_are_stored_as_bytes(tmp_path):
    config = ConfigSource.of("pong_ppo").load().config
    config["policy"] |= spy_policy(tmp_path / "spy", collect=dict(steps=16))
    config |= dict(stop=dict(env_steps=16), system=dict(collectors=1, envs_per_collector=1))

    result = train(config, serial=True)

    frames = Fragment.join(seen_batches(tmp_path / "spy")).observation["observation"]
    assert (result.updates, frames.shape, frames.dtype) == (1, (17, 4, 84, 84), "uint8")
    assert (frames[1:, :3] == frames[:-1, 1:]).all()
    assert (frames[0, 3] != frames[-1, 3]).any()


def test_a_time_limit_counts_steps_and_not_frames():
    with open_envs(id="ALE/Pong-v5", atari=True, max_episode_steps=20) as envs:
        assert len(first_episode(envs)) == 20


def test_atari_frames_are_refused_for_another_env():
    with pytest.raises(ConfigError, match=r"env\.atari"):
        open_envs(id="CartPole-v1", atari=True)
