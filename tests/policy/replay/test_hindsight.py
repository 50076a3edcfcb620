"""Hindsight replay, against a slow reference that keeps whole episodes."""

from collections import Counter

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from muster.configs.bitflip_her import BitFlip
from muster.configs.reach_her import Reach
from muster.core.data.fragment import End, Fragment
from muster.core.data.spaces import Spaces
from muster.entry import ConfigError, evaluate, train
from muster.policy import Batch, Replay, load
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.snapshot import Snapshot
from muster.policy.state import SharedState
from tests.support.hosting import small_config
from tests.support.turns import Turns

NAME = gymnasium.spaces.Box(0, np.inf, (1,))
SPACES = Spaces.of(
    gymnasium.spaces.Dict(observation=NAME, achieved_goal=NAME, desired_goal=NAME), gymnasium.spaces.Discrete(2), {}
)
NEVER = 10**6


def one_at_a_time(achieved, desired, info):
    return -float(abs(achieved - desired).sum())


def piece(names, end, stream, first_step):
    """What a step achieves is its observation's name, and no name comes twice."""
    column, steps = np.array(names, np.float32)[:, None], len(names) - 1
    parts = dict(achieved_goal=column, desired_goal=column * 0 + NEVER, observation=column)
    per_piece = map(np.array, ([steps], [end], [stream], [first_step], [0]))
    return Fragment(
        parts, np.zeros(steps, np.int64), np.ones(steps, np.float32), {}, *per_piece, np.zeros((1, 0), "f4")
    )


@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(1, 4), st.sampled_from([End.CUT] * 3 + list(End)), st.integers(0, 9)),
        min_size=1,
        max_size=30,
    ),
    st.booleans(),
)
def test_new_goals_are_later_outcomes_of_the_same_episode_and_all_follows_from_them(plan, has_demonstrations):
    hindsight = dict(reward=one_at_a_time, terminated=lambda achieved, desired, info: (achieved == desired).all(-1))
    learn = dict(batch_size=2000, replay=dict(size=24, hindsight=hindsight))
    settings = ConfiguredPolicy.parse(
        dict(type="dqn", gamma=0.5, reward_scale=2, collect=dict(steps=4), learn=learn)
    ).settings
    state, episodes, fell = SharedState({}, "learn", torch.device("cpu")), [], set()
    if has_demonstrations:
        episodes, state.demonstrations = [[900, 901, 902]], piece([900, 901, 902], End.TRUNCATED, 0, 0)
    replay, under_way, counts, serial = Replay(settings, SPACES, state), {}, Counter(), iter(range(900))
    command = dict(importance_exponent=0)
    for stream, steps, end, luck in plan:
        if not luck or stream not in under_way:  # a gap, as when a fragment is lost
            episodes.append([next(serial)])
            under_way[stream], counts[stream] = episodes[-1], counts[stream] + 1
        under_way[stream] += [next(serial) for _ in range(steps)]
        replay.add(Batch(piece(names := under_way[stream][-steps - 1 :], end, stream, counts[stream]), state))
        counts[stream] += steps
        fell |= {names[-1]} if end == End.TERMINATED else set()
        if end != End.CUT:
            del under_way[stream]
        if luck > 7:
            replay.sample(command)

    restored = Replay(settings, SPACES, state)
    restored.load_state_dict(
        replay.state_dict()
        | dict(
            ring=(ring := replay.state_dict()["ring"])
            | dict(segments={index: segment.tree for index, segment in ring["segments"].items()})
        )
    )
    sample, again = (np.random.seed(0) or each.sample(command) for each in (replay, restored))
    now, then = (
        {name: part[:, 0].int().tolist() for name, part in each.observation.items()}
        for each in (sample.inputs, sample.next_inputs)
    )
    assert torch.equal(sample.reward, again.reward) and now["desired_goal"] == then["desired_goal"]
    later = {name: episode[at + 1 :] for episode in episodes for at, name in enumerate(episode)}
    columns = (
        now["observation"],
        then["observation"],
        now["desired_goal"],
        sample.reward.tolist(),
        sample.discount.tolist(),
    )
    for name, outcome, goal, reward, discount in set(zip(*columns, strict=True)):
        assert outcome == later[name][0] and (goal == NEVER or goal in later[name])
        assert reward == (1 if goal == NEVER else -2 * (goal - outcome))
        assert discount == (0 if goal == outcome or outcome in fell else 0.5)
    assert now["desired_goal"].count(NEVER) == pytest.approx(400, abs=70)
    assert sum(name >= 900 for name in now["observation"]) == 500 * has_demonstrations
    newest = {goal for name, goal in zip(now["observation"], now["desired_goal"], strict=True) if name == names[0]}
    assert newest == {NEVER, *names[1:]}


def flipping(bits=3, env=(), learn=(), env_steps=256, **policy):
    learn = dict(learning_rate=3e-3, replay=dict(hindsight=True)) | dict(learn)
    policy = dict(type="dqn", gamma=0.9, collect=dict(steps=64, warmup_steps=64, epsilon=0.3), learn=learn) | policy
    env = dict(factory=BitFlip, kwargs=dict(bits=bits), max_episode_steps=bits, info_keys=["is_success"]) | dict(env)
    return small_config(env, policy, envs=8, env_steps=env_steps)


def test_a_goal_is_learned_through_wrappers_and_the_policy_loads_without_its_config():
    config = flipping(
        7,
        dict(wrappers=[gymnasium.wrappers.RecordEpisodeStatistics]),
        dict(updates_per_step=0.5, target_every_updates=20),
        3000,
    )
    train(config, dir="run", serial=True)
    assert evaluate("run", 30, config=config)["eval_final/is_success"] > 0.8 and load("run")


@pytest.mark.parametrize("algorithm", ["sac", "td3"])
def test_both_goals_are_normalized_alike_and_a_new_learner_changes_nothing(algorithm, tmp_path):
    learn = dict(
        batch_size=16, updates_per_step=0.25, replay=dict(size=300, hindsight=dict(reward=Reach().compute_reward))
    )
    policy = dict(type=algorithm, preprocess=[dict(type="normalize")], model=dict(hidden=[8]), learn=learn)
    config = small_config(
        dict(factory=Reach, max_episode_steps=50), policy | dict(collect=dict(steps=64, warmup_steps=0)), env_steps=512
    )
    config["system"]["deterministic"], config["checkpoint"] = True, dict(every_updates=60)
    for name in ("whole", "replaced"):
        with Turns(config, tmp_path / name) as turns:
            turns.run(until=lambda: turns.ledger.version == 6)
            if name == "replaced":
                turns.replace("learner")
            turns.run()
    assert len({(tmp_path / name / "final.safetensors").read_bytes() for name in ("whole", "replaced")}) == 1
    statistics = Snapshot.read(tmp_path / "whole").state["observation_normalizer"]
    assert all((statistics[f"parts.0.{name}"] == statistics[f"parts.1.{name}"]).all() for name in ("mean", "scale"))
    assert load(tmp_path / "whole")


class NeedsInfo(BitFlip):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["bonus"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(learn=dict(n_step=3)), "cannot go with learn.n_step"),
        (dict(learn=dict(replay=dict(hindsight=True, prioritized=True))), "cannot go with learn.replay.prioritized"),
        (dict(model=dict(recurrent={})), "cannot go with model.recurrent"),
        (dict(env=dict(factory=None, id="CartPole-v1", kwargs={})), "needs an achieved_goal and a desired_goal"),
        (dict(env=dict(factory=type("Mute", (BitFlip,), dict(compute_reward=None)))), "the env has no compute_reward"),
        (dict(env=dict(factory=NeedsInfo)), "KeyError: 'bonus'. A replay stores no info"),
        (dict(preprocess=[dict(type="stack", size=2)]), "needs the env's own achieved_goal"),
        (
            dict(env=dict(wrappers=[lambda env: gymnasium.wrappers.TransformReward(env, lambda r: 3 * r)])),
            "the env paid -3",
        ),
    ],
)
def test_what_would_be_wrong_is_refused_by_name(change, words):
    with pytest.raises(ConfigError, match=words):
        train(flipping(**change), serial=True)
