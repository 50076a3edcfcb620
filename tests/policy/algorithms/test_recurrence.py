"""Recurrent PPO: the learner replays the collector's memory exactly, and memory is of use."""

import numpy as np
import pytest

from muster.core.data.fragment import Fragment
from muster.entry import train
from muster.policy import load
from muster.worker.slot import Slot
from tests.support.hosting import small_config
from tests.support.probes import RECOMPUTING_PPO
from tests.support.puzzles import Cue
from tests.support.runs import metrics
from tests.support.spy import seen_batches, spy_policy


@pytest.mark.parametrize("share_encoder", [False, True])
@pytest.mark.parametrize(("kind", "layers"), [("lstm", 1), ("lstm", 2), ("gru", 2)])
def test_without_lag_the_learner_recomputes_the_collectors_log_probabilities(tmp_path, kind, layers, share_encoder):
    """Episodes of 6 steps are out of phase, and cut both by sequences of 4 and by batches of 50."""
    policy = dict(
        type=RECOMPUTING_PPO,
        max_lag=0,
        model=dict(share_encoder=share_encoder, recurrent=dict(type=kind, size=8, layers=layers, sequence_length=4)),
        collect=dict(steps=50),
        learn=dict(epochs=2, learning_rate=0.05),  # so that the policy soon depends on its memory
    )
    train(small_config(dict(factory=Cue), policy, envs=4, env_steps=200), dir="run", serial=True)

    errors = [row["log_prob_error"] for row in metrics(tmp_path / "run", "learn")]
    assert len(errors) == 4
    assert max(errors) < 1e-5


def test_fragments_store_the_memory_and_it_is_zero_just_where_an_episode_starts(tmp_path):
    policy = spy_policy(tmp_path / "spy", model=dict(recurrent=dict(size=8, layers=2, sequence_length=4)))
    train(small_config(dict(factory=Cue), policy, envs=1), serial=True)

    seen = Fragment.join(seen_batches(tmp_path / "spy"))
    assert (seen.memory.shape[1], seen.length.max()) == (2 * 2 * 2 * 8, 4)  # networks, states, layers, units
    assert np.array_equal(seen.memory.any(axis=1), seen.first_step % 6 != 0)


@pytest.mark.parametrize(("recurrent", "low", "high"), [(dict(size=16), 0.95, 1), (None, 0.35, 0.65)])
def test_only_a_policy_with_memory_repeats_a_cue(tmp_path, recurrent, low, high):
    policy = dict(
        model=dict(hidden=[16], recurrent=recurrent),
        collect=dict(steps=512),
        learn=dict(epochs=4, learning_rate=0.01),
        eval=dict(episodes=64, every_steps=1024),  # the best is loaded, as a perfect policy's advantages are noise
    )
    config = small_config(dict(factory=Cue), policy, envs=32, env_steps=8192)
    config["system"]["deterministic"] = True
    train(config, dir="run", serial=True)

    agent, env, score = load("run"), Cue(Slot(0, 0, 0, tmp_path, "eval")), 0
    for seed in range(100):
        agent.reset()
        observation, _ = env.reset(seed=seed)
        for _ in range(6):
            observation, reward, *_ = env.step(agent.act(observation))
            score += reward
    assert low <= score / 100 <= high
