"""EnvPool's envs are stored, seeded and evaluated as Gymnasium's are."""

import gymnasium
import numpy as np
import pytest

from muster.core.data.fragment import End
from muster.core.system.errors import ConfigError
from muster.entry import train
from tests.support.hosting import answer, first_episode, open_envs, small_config
from tests.support.spy import seen_batches, spy_policy

pytest.importorskip("envpool")

POOLED = dict(id="CartPole-v1", manager="envpool")


def test_every_stored_step_is_one_that_gymnasium_would_have_made(tmp_path):
    train(small_config(POOLED | dict(max_episode_steps=14), spy_policy(tmp_path / "spy"), envs=3), serial=True)

    plain, ends = gymnasium.make("CartPole-v1").unwrapped, set()
    for batch in seen_batches(tmp_path / "spy"):
        observations = batch.observation["observation"]
        at_limit = (batch.first_rows + batch.length - 1)[batch.end == End.TRUNCATED]  # EnvPool says only that
        for step, row in enumerate(batch.rows):
            plain.reset()
            plain.state = observations[row].astype(float)
            after, reward, terminated, _, _ = plain.step(int(batch.action[step]))
            assert observations[row + 1] == pytest.approx(after, abs=1e-5)
            assert (batch.reward[step], batch.terminated[step]) == (reward, terminated and row not in at_limit)
        assert batch.length.max() <= 14
        ends |= set(batch.end.tolist())
    assert ends >= {End.TERMINATED, End.TRUNCATED}


def test_a_seed_gives_the_same_start_in_any_env_at_any_time():
    with open_envs(count=3, **POOLED) as envs:
        answer(envs)
        starts = []
        for seeds in ({0: 5, 1: 6, 2: 5}, {1: 5}):
            for env, seed in seeds.items():
                envs.reset(env, seed)
            resets = envs.receive().resets
            starts += resets.observation["observation"][np.argsort(resets.envs)].tolist()
        envs.step(np.arange(3), [1, 1, 1])  # they are in two pools now
        steps = envs.receive().steps

    assert starts[0] == starts[2] == starts[3] != starts[1]
    assert sorted(steps.envs) == [0, 1, 2] and np.ptp(steps.observation["observation"], axis=0).max() == 0


def test_an_env_that_envpool_lacks_is_named():
    gymnasium.register("OnlyHere-v0", "gymnasium.envs.classic_control:CartPoleEnv")
    with pytest.raises(ConfigError, match="EnvPool cannot make 'OnlyHere-v0'"):
        train(small_config(dict(id="OnlyHere-v0", manager="envpool")), serial=True)


def test_atari_frames_are_those_of_gymnasium():
    pytest.importorskip("ale_py")
    lengths, frames = [], []
    for manager in ("envpool", "inline"):
        with open_envs(id="ALE/Pong-v5", atari=True, manager=manager) as envs:
            steps = first_episode(envs)
        assert sum(step.reward[0] for step in steps) == -21 and steps[-1].terminated[0]
        lengths.append(len(steps))
        frames.append(np.median([step.observation["observation"][0] for step in steps], axis=0))
    assert lengths[0] == pytest.approx(lengths[1], abs=10)  # the no-ops at the start differ
    assert np.abs(frames[0] - frames[1]).mean() < 1
