"""Hindsight replay, against a slow reference that keeps whole episodes."""

import dataclasses
from collections import Counter

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from muster.configs.bitflip_her import BitFlip
from muster.configs.reach_her import Reach
from muster.core.data.fragment import End, Fragment
from muster.core.data.spaces import Spaces
from muster.entry import ConfigError, evaluate, train
from muster.learner.trainer import Trainer
from muster.policy import DQN, Batch, Replay, load
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.snapshot import Snapshot
from muster.policy.state import SharedState
from tests.support.hosting import small_config
from tests.support.runs import metrics
from tests.support.turns import Turns

NAME = gymnasium.spaces.Box(0, np.inf, (1,))
SPACES = Spaces.of(
    gymnasium.spaces.Dict(observation=NAME, achieved_goal=NAME, desired_goal=NAME), gymnasium.spaces.Discrete(2), {}
)
NEVER = 10**6
ENDS = [End.CUT] * 4 + [End.TERMINATED, End.TRUNCATED]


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


def slow_reference(name, goal, later, fell, n_step):
    """The reward, the discount and the observation to bootstrap from, for the step from `name` under this goal."""
    total, discount = 0, 1
    for outcome in later[name][:n_step]:
        total += discount * (1 if goal == NEVER else -2 * abs(goal - outcome))
        discount *= 0.5
        if outcome == goal or outcome in fell:
            return total, 0, outcome
    return total, discount, outcome


@settings(derandomize=True)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(1, 4), st.sampled_from(ENDS), st.integers(0, 9)),
        min_size=1,
        max_size=30,
    ),
    st.booleans(),
    st.integers(1, 4),
    st.booleans(),
)
def test_new_goals_are_later_outcomes_of_the_same_episode_and_all_follows_from_them(
    plan, has_demonstrations, n_step, prioritized
):
    hindsight = dict(reward=one_at_a_time, terminated=lambda achieved, desired, info: (achieved == desired).all(-1))
    replay = dict(size=24, hindsight=hindsight, prioritized=prioritized, priority_exponent=1)
    policy = dict(type="dqn", gamma=0.5, reward_scale=2, demonstrations="shown" if has_demonstrations else None)
    policy |= dict(collect=dict(steps=4), learn=dict(batch_size=2000, n_step=n_step, replay=replay))
    own, state = ConfiguredPolicy.parse(policy).settings, SharedState({}, "learn", torch.device("cpu"))
    episodes, fell = [[900, 901, 902]], set()
    state.context.dataset = lambda name: piece([900, 901, 902], End.TRUNCATED, 0, 0)
    replay, under_way, counts, serial = Replay(own, SPACES, state), {}, Counter(), iter(range(900))
    command = dict(importance_exponent=1)
    np.random.seed(0)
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
    replay.reprioritize(1 + replay.sample(command).inputs.observation["observation"][:, 0] % 2)

    restored, stored = Replay(own, SPACES, state), replay.state_dict()
    stored["ring"]["segments"] = {index: segment.tree for index, segment in stored["ring"]["segments"].items()}
    restored.load_state_dict(stored)
    sample, again = (np.random.seed(0) or each.sample(command) for each in (replay, restored))
    now, then = (
        {name: part[:, 0].int().tolist() for name, part in each.observation.items()}
        for each in (sample.inputs, sample.next_inputs)
    )
    assert torch.equal(sample.reward, again.reward) and now["desired_goal"] == then["desired_goal"]
    later = {name: episode[at + 1 :] for episode in episodes for at, name in enumerate(episode)}
    found = zip(sample.reward.tolist(), sample.discount.tolist(), then["observation"], strict=True)
    lowest = min(1 + name % 2 for name in now["observation"] if name < 900)
    for name, goal, weight, transition in set(
        zip(now["observation"], now["desired_goal"], sample.weight.tolist(), found, strict=True)
    ):
        assert goal == NEVER or goal in later[name]
        assert transition == slow_reference(name, goal, later, fell, n_step)
        assert weight == pytest.approx(lowest / (1 + name % 2) if prioritized and name < 900 else 1, rel=1e-4)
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


@pytest.mark.parametrize("algorithm", ["efficient_sac", "td3"])
def test_both_goals_are_normalized_alike_and_a_new_learner_changes_nothing(algorithm, tmp_path):
    learn = dict(
        batch_size=16, updates_per_step=0.25, replay=dict(size=300, hindsight=dict(reward=Reach().compute_reward))
    )
    model = dict(hidden=[8], critic_hidden=[8])
    policy = dict(type=algorithm, preprocess=[dict(type="normalize")], model=model, learn=learn)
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


class Crashing(gymnasium.Env):
    """Moves from 0 to 1 and crashes there, which costs 5 on top of the distance to the goal."""

    observation_space, action_space = (
        gymnasium.spaces.Dict(achieved_goal=NAME, desired_goal=NAME),
        BitFlip(2).action_space,
    )
    compute_reward = staticmethod(one_at_a_time)

    def reset(self, *, seed=None, options=None):
        return dict(achieved_goal=[0], desired_goal=[3]), {}

    def step(self, action):
        return dict(achieved_goal=[1], desired_goal=[3]), -2 - 5, True, False, {}


def test_the_penalty_of_a_crash_stays_under_a_new_goal(tmp_path):
    policy = dict(type="dqn", collect=dict(steps=16, warmup_steps=0), learn=dict(replay=dict(hindsight=True)))
    with Turns(small_config(dict(factory=Crashing), policy), tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.version == 2)
        sample = turns.learn_mode().replay.sample({"importance_exponent": 0})
    goals = sample.inputs.observation["desired_goal"][:, 0].tolist()
    assert set(zip(goals, sample.reward.tolist(), sample.discount.tolist(), strict=True)) == {(3, -7, 0), (1, -5, 0)}


class NeedsInfo(BitFlip):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["bonus"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(model=dict(recurrent={})), "cannot go with policy.model.recurrent"),
        (dict(env=dict(factory=None, id="CartPole-v1", kwargs={})), "needs an achieved_goal and a desired_goal"),
        (dict(env=dict(factory=type("Mute", (BitFlip,), dict(compute_reward=None)))), "the env has no compute_reward"),
        (dict(env=dict(factory=NeedsInfo)), "KeyError: 'bonus'. A replay stores no info"),
        (dict(preprocess=[dict(type="stack", size=2)]), "the step that changes achieved_goal"),
        (
            dict(env=dict(wrappers=[lambda env: gymnasium.wrappers.TransformReward(env, lambda r: 3 * r)])),
            "the env paid -3",
        ),
    ],
)
def test_what_would_be_wrong_is_refused_by_name(change, words):
    with pytest.raises(ConfigError, match=words):
        train(flipping(**change), serial=True)


class Walk(gymnasium.Env):
    """A walk along a line, to within `tolerance` of a goal. It has no `compute_terminated`."""

    line = gymnasium.spaces.Box(-8, 8, (1,))
    observation_space = gymnasium.spaces.Dict(observation=line, achieved_goal=line, desired_goal=line)
    action_space, tolerance, farthest = gymnasium.spaces.Discrete(2), 0.5, 2

    def __init__(self, stops=True, is_dense=False):
        self.stops, self.is_dense = stops, is_dense

    @property
    def level(self):
        return round(self.tolerance - 0.5)

    @level.setter
    def level(self, level):
        self.tolerance = level + 0.5

    def compute_reward(self, achieved, desired, info):
        distance = abs(achieved - desired).sum(-1)
        return -distance if self.is_dense else 1.0 * (distance < self.tolerance)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = np.float32([0]), np.float32([self.np_random.integers(2, self.farthest + 1)])
        return self.observe(), {}

    def step(self, action):
        self.place = self.place + np.float32(2 * action - 1)
        ends = (self.stops and abs(self.place - self.goal)[0] < self.tolerance) or self.place[0] == -3
        return self.observe(), self.compute_reward(self.place, self.goal, {}), ends, False, {}

    def observe(self):
        return dict(observation=self.place, achieved_goal=self.place, desired_goal=self.goal)


def walking(hindsight=True, policy=(), **env):
    learn = dict(batch_size=500, updates_per_step=1 / 128, replay=dict(hindsight=hindsight))
    policy = dict(type="dqn", collect=dict(steps=128, warmup_steps=0, epsilon=1), learn=learn) | dict(policy)
    return small_config(dict(factory=Walk, max_episode_steps=6) | env, policy, env_steps=256)


class Reveals(DQN.learn):
    """Logs the share of ends among the successes of a sample, among its falls, and among its other steps."""

    def learn(self, batch, command):
        self.replay.add(batch)
        sample = self.replay.sample(command)
        place, goal = (sample.next_inputs.observation[name][:, 0] for name in ("achieved_goal", "desired_goal"))
        kinds = dict(success=(place == goal) & (place > -3), fall=place == -3, other=(place != goal) & (place > -3))
        return {name: (sample.discount[steps] == 0).float().mean() for name, steps in kinds.items()}


class Declares(Walk):
    def compute_terminated(self, achieved, desired, info):
        return abs(achieved - desired).sum(-1) < self.tolerance


def pays_at_goal(achieved, desired, info):
    return 1.0 * (achieved == desired).all(-1)


@pytest.mark.parametrize(
    ("options", "ends_at_goal"),
    [
        ({}, 1),
        (dict(kwargs=dict(is_dense=True)), 1),
        (dict(kwargs=dict(stops=False)), 0),
        (dict(factory=Declares, controls=dict(farthest=10**6), hindsight=dict(reward=pays_at_goal)), 1),
    ],
    ids=["sparse", "dense", "goes on", "own reward, and no real success"],
)
def test_a_new_goal_ends_its_episode_where_the_env_would(options, ends_at_goal, tmp_path):
    train(walking(policy=dict(type=dataclasses.replace(DQN, learn=Reveals)), **options), dir="run", serial=True)
    row = metrics(tmp_path / "run", "learn")[-1]
    assert (row["success"], row["fall"], row["other"]) == (ends_at_goal, 1, 0)


@pytest.mark.parametrize(
    "controls",
    [
        dict(tolerance=dict(start=0.5, end=2, env_steps=10**6)),
        lambda progress: dict(tolerance=2) if progress.env_steps > 10**6 else {},
        lambda progress: dict(farthest=3, level=int(bool(progress.eval))),
    ],
    ids=["schedule", "late", "by score, through a property"],
)
def test_a_curriculum_on_the_goal_functions_is_refused_before_the_first_step(controls):
    experiment = Experiment.parse(walking(controls=controls, wrappers=[gymnasium.wrappers.RecordEpisodeStatistics]))
    with pytest.raises(ConfigError, match=r"env\.controls: '(tolerance|level)' changes compute_reward"):
        Trainer(experiment, Spaces.of(Walk.observation_space, Walk.action_space, {}), torch.device("cpu"))


@pytest.mark.parametrize(
    "controls", [dict(tolerance=1.5), lambda progress: dict(farthest=2 + progress.env_steps // 99)]
)
def test_a_constant_tolerance_and_a_curriculum_on_something_else_train(controls):
    assert train(walking(controls=controls), serial=True).updates == 2
