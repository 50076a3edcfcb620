"""What `efficient_sac` and `efficient_dqn` add to the algorithms that they come from."""

import dataclasses
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch

from muster.core.data.fragment import End
from muster.core.data.spaces import UNNAMED, Spaces
from muster.entry import ConfigError, train
from muster.policy import Counters, load
from muster.policy.algorithms.efficient import Search
from muster.policy.runtime.driver import Driver
from muster.policy.runtime.experiment import Experiment
from tests.support.hosting import small_config
from tests.support.lessons import BOX, CHOICES, VECTOR, noise_lessons, of_one_agent, train_on_noise
from tests.support.puzzles import Masked, Robot
from tests.support.runs import metrics

QUICK = dict(collect=dict(steps=32, warmup_steps=0), learn=dict(batch_size=16, updates_per_step=0.1))
SAC = QUICK | dict(type="efficient_sac", model=dict(hidden=[8], critic_hidden=[8]))
DQN = QUICK | dict(type="efficient_dqn", model=dict(hidden=[8]))
BOTH = pytest.mark.parametrize(("policy", "actions"), [(SAC, BOX), (DQN, CHOICES)], ids=["sac", "dqn"])


def parse(policy, **system):
    return Experiment.parse(dict(env=dict(id="None-v0"), policy=policy, system=system))


@BOTH
def test_the_size_of_rewards_and_observations_changes_no_weight(policy, actions):
    def learned(reward, observation):
        for trainer, lesson, (sent,) in noise_lessons(policy, VECTOR, actions):
            steps = sent.groups[UNNAMED]
            scaled = {"observation": steps.observation["observation"] * observation}
            steps = dataclasses.replace(steps, reward=steps.reward * reward, observation=scaled)
            trainer.learn(lesson, [of_one_agent(steps)])
        state = trainer.snapshot().state
        return {name: state[name] for name in state.keys() - {"return_scale", "observation_normalizer"}}

    torch.testing.assert_close(learned(2.0**-20, 2.0**20), learned(2.0**20, 2.0**-10), atol=1e-5, rtol=0)


@BOTH
def test_hidden_weights_keep_unit_length_and_batch_statistics_travel(policy, actions):
    state, _ = train_on_noise(policy, VECTOR, actions)
    arrays = {(name, key): array for name in state for key, array in state[name].items() if ".hidden." in key}
    lengths = np.concatenate([np.linalg.norm(each, axis=1) for (_, key), each in arrays.items() if "weight" in key])
    assert lengths == pytest.approx(1, abs=1e-6)
    assert all((each != 1).all() for (_, key), each in arrays.items() if "variance" in key)


class Steady(gymnasium.Env):
    """Pays 1,000 for the second action and 500 for the first, until its time limit."""

    observation_space, action_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return self.np_random.integers(2), 500 * (1 + action), False, False, {}


def test_values_beyond_a_short_episodes_return_fit_the_bins_and_come_in_the_envs_rewards():
    """An episode's return is under 2,000, but a critic bootstraps through the time limit."""
    learn = dict(batch_size=32, learning_rate=0.01, target_rate=0.5, n_step=1)
    config = small_config(dict(factory=Steady, max_episode_steps=2), DQN | dict(gamma=0.9, learn=learn), env_steps=384)
    train(config, dir="run", serial=True)
    assert load("run").act(0) == 1
    assert load("run").value(0) == pytest.approx(10_000, rel=0.1)


def test_the_search_finds_the_top_of_the_mountain():
    """Random actions that are drawn anew at each step hardly ever get there."""
    torch.manual_seed(0)
    envs = [gymnasium.make("MountainCarContinuous-v0").unwrapped for _ in range(10)]
    policy, rows = parse(SAC | dict(collect=dict(random_share=1, warmup_steps=0))).policy, np.arange(len(envs))
    driver = Driver(policy, "collect", Spaces.of(envs[0].observation_space, envs[0].action_space, {}), len(envs))
    driver.mode.search.rounds_left.fill_(1)
    driver.observe(rows, {"observation": np.array([env.reset(seed=0)[0] for env in envs])}, first=True)
    has_arrived, command = np.zeros(len(envs), bool), policy.command(Counters(0, 0))
    for _ in range(500):
        has_arrived |= [env.step(a)[2] for env, a in zip(envs, driver.act(rows, command).env_action, strict=True)]
    assert has_arrived.sum() >= 6


@pytest.mark.parametrize(
    ("env", "policy", "goes_on"),
    [
        ("MountainCarContinuous-v0", SAC, 1),
        ("Pendulum-v1", SAC, 0),
        ("MountainCar-v0", DQN, 1),
        ("CartPole-v1", DQN, 0),
    ],
)
def test_the_search_begins_only_where_no_reward_or_end_tells_states_apart(env, policy, goes_on, tmp_path):
    config = small_config(dict(id=env), policy | dict(collect=dict(steps=32, warmup_steps=64)), env_steps=96)
    train(config, dir="run", serial=True)
    assert metrics(tmp_path / "run", "learn")[-1]["is_searching"] == goes_on


@pytest.mark.parametrize(("end", "steps"), [(End.TRUNCATED, 1), (End.TERMINATED, 3)])
def test_sacs_targets_have_three_steps_only_where_episodes_terminate(end, steps):
    trainer, lesson, (sent,) = next(
        noise_lessons(SAC | dict(gamma=0.5, learn=dict(updates_per_step=1e-9)), VECTOR, BOX)
    )
    fragment = sent.groups[UNNAMED]
    trainer.learn(lesson, [of_one_agent(dataclasses.replace(fragment, end=np.full_like(fragment.end, end)))])
    discount = trainer.modes[UNNAMED].replay.sample(lesson.command).discount
    assert discount.max() == 0.5**steps


def test_the_search_fades_after_its_find_and_never_returns():
    search, found = Search(), []
    for is_flat in (True, True, True, False, False, False, False, True, True):
        search.update(SimpleNamespace(is_flat=is_flat))
        found.append(int(search.is_on))
    assert found == [1, 1, 1, 1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("env", [dict(factory=Robot), dict(factory=Masked, kwargs=dict(mask_in="info"))])
def test_images_masks_and_an_observation_with_nothing_to_normalize_train(env):
    """These envs raise on an illegal action."""
    assert train(small_config(env, DQN), serial=True).updates > 0


def test_a_run_has_one_env_unless_told_and_explores_less_after_a_head_start():
    layouts = [parse(SAC, **given).settings.system for given in ({}, dict(collectors=3, envs_per_collector=2))]
    assert [(each.collectors, each.envs_per_collector) for each in layouts] == [(1, 1), (3, 2)]
    starts = ({}, dict(experience="earlier"))
    assert [parse(DQN | start).policy.command(Counters(0, 0))["epsilon"] for start in starts] == [0.5, 0.02]


def test_a_minibatch_too_small_for_batch_statistics_is_refused():
    with pytest.raises(ConfigError, match=r"learn\.batch_size is 16, .* Raise it to 64"):
        parse(SAC | dict(model=dict(recurrent=dict(sequence_length=16))))
