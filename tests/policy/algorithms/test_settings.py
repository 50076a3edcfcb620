"""Each setting of a built-in algorithm, and each value of its command, takes effect or is refused."""

import dataclasses

import numpy as np
import pytest
import torch

from muster.core.config.schedule import Schedule
from muster.core.config.section import Section
from muster.core.data.spaces import Spaces
from muster.core.system.errors import ConfigError
from muster.policy import DQN
from muster.policy.algorithms import ppo
from muster.policy.algorithms.commands import FIXED
from muster.policy.runtime.configured import BUILT_IN, ConfiguredPolicy
from muster.policy.tensors import Inputs
from tests.support.lessons import BOX, CHOICES, VECTOR, assert_same_state, noise_lessons


def trained(algorithm, command=None, kind=None, **learn):
    """The shared state after four small batches, each with this added to its command."""
    policy = dict(type=kind or algorithm, model=dict(hidden=[8]), learn=learn)
    if algorithm == "ppo":
        policy["learn"] = dict(epochs=2) | learn
    if algorithm in ("dqn", "sac", "td3"):
        policy |= dict(collect=dict(warmup_steps=0), learn=dict(updates_per_step=1 / 32, batch_size=8) | learn)
    for trainer, lesson, fragments in noise_lessons(policy, VECTOR, CHOICES if algorithm == "dqn" else BOX):
        trainer.learn(lesson.model_copy(update=dict(command=lesson.command | (command or {}))), fragments)
    return trainer.snapshot().state


def assert_other_state(first, second):
    with pytest.raises(AssertionError):
        assert_same_state(first, second)


@pytest.mark.parametrize(
    ("algorithm", "key", "off", "sent"),
    [
        ("ppo", "entropy_weight", 0, 0.5),
        ("ppo", "entropy_weight", 0.5, 0.0),
        ("ppo", "value_weight", 0, 0.5),
        ("ppo", "critic_learning_rate", None, 0.01),
        ("impala", "entropy_weight", 0, 0.5),
        ("impala", "value_weight", 0, 0.5),
        ("sac", "target_entropy", None, 1.3),
        ("td3", "target_noise", 0, 1.0),
    ],
)
@pytest.mark.parametrize("is_own", [False, True])
def test_a_command_wins_over_the_setting(algorithm, key, off, sent, is_own):
    kind = BUILT_IN[algorithm] if is_own else None
    commanded = trained(algorithm, {key: sent}, kind, **{key: off})
    assert_same_state(commanded, trained(algorithm, kind=kind, **{key: sent}))
    assert_other_state(commanded, trained(algorithm, kind=kind, **{key: off}))


@pytest.mark.parametrize(
    ("algorithm", "key", "place"),
    [
        ("ppo", "weight_decay", "learn.weight_decay"),
        ("impala", "gamma", "gamma"),
        ("sac", "max_grad_norm", "learn.max_grad_norm"),
        ("dqn", "priority_exponent", "learn.replay.priority_exponent"),
    ],
)
def test_a_command_for_a_number_that_is_fixed_is_refused(algorithm, key, place):
    with pytest.raises(ConfigError, match=rf"policy\.{place} is .* but the command mode sends {key}=0\.25"):
        trained(algorithm, {key: 0.25})


def test_a_learn_mode_of_ones_own_may_read_any_command():
    sent = []

    class Learn(ppo.Learn):
        def learn(self, batch, command):
            sent.append(command["gamma"])
            return super().learn(batch, command)

    trained("ppo", dict(gamma=0.25), dataclasses.replace(ppo.PPO, learn=Learn))
    assert sent == [0.25] * 4


@pytest.mark.parametrize("algorithm", ["ppo", "impala", "dqn", "sac", "td3"])
def test_the_settings_of_a_gradient_step_reach_every_network(algorithm):
    plain = trained(algorithm)
    for learn in (dict(weight_decay=1), dict(max_grad_value=1e-6), dict(adam_betas=[0, 0.5])):
        changed = trained(algorithm, **learn)
        for name in plain.keys() & {"network", "actor", "critics"}:
            assert_other_state(plain[name], changed[name])


def build(algorithm, action_space=BOX, mode="learn", **policy):
    return ConfiguredPolicy.parse(dict(type=algorithm) | policy).build(mode, Spaces.of(VECTOR, action_space, {}))[0]


def widths(*parts):
    return [layer.out_features for part in parts for layer in part.layers]


def test_actor_and_critic_have_their_own_sizes():
    model = dict(hidden=[4], head_hidden=[5], critic_hidden=[6, 7], critic_head_hidden=[])
    network = build("ppo", model=model).network
    assert widths(network.actor_torso.dense, network.actor_head) == [4, 5, 2]
    assert widths(network.critic_torso.dense, network.critic_head) == [6, 7, 1]
    for algorithm in ("sac", "td3"):
        mode = build(algorithm, model=dict(hidden=[4], critic_hidden=[6, 7]))
        assert (widths(mode.actor.dense)[:-1], widths(mode.critics.members[1])) == ([4], [6, 7, 1])


def sections(kind, place="policy"):
    """Each section of some settings that has a default, with its place."""
    for name, field in kind.model_fields.items():
        if isinstance(field.default, Section) and not isinstance(field.default, Schedule):
            yield f"{place}.{name}", field.default
            yield from sections(type(field.default), f"{place}.{name}")


@pytest.mark.parametrize("algorithm", BUILT_IN)
def test_no_default_depends_on_whether_its_section_is_given(algorithm):
    for place, default in sections(BUILT_IN[algorithm].settings):
        assert dict(default) == dict(type(default)()), place


def test_every_fixed_number_of_collecting_and_learning_is_listed():
    read_from_command = {"value_weight", "target_entropy", "target_noise", "target_noise_clip"}
    found = {
        (place, name)
        for policy in BUILT_IN.values()
        for place, section in sections(policy.settings)
        for name, value in section
        if type(value) in (int, float) and place in FIXED and name not in read_from_command
    }
    assert not found - {(place, name) for place, names in FIXED.items() for name in names.split()}


def test_a_squashed_mean_stays_within_the_bounds():
    mode = build("ppo", mode="eval", model=dict(hidden=[], squash_mean=True))
    action = mode.act(Inputs({"observation": torch.full((1, 3), 1e6)}, torch.zeros(1, 0)), {}).action
    assert action.abs().tolist() == [[1, 1]]


def test_a_residual_link_passes_features_around_the_recurrent_layers():
    core = build("dqn", CHOICES, model=dict(hidden=[4], recurrent=dict(size=4, residual=True))).network.torso.core
    for parameter in core.parameters():
        parameter.data.zero_()
    features = torch.arange(24.0).view(6, 4)
    assert np.array_equal(core(features, torch.zeros(2, core.memory_size))[0].detach(), features)


@pytest.mark.parametrize(
    ("algorithm", "policy", "message"),
    [
        ("dqn", dict(collect=dict(epsilon=5)), r"policy\.collect\.epsilon: must stay from 0 to 1, but reaches 5"),
        ("dqn", dict(collect=dict(epsilon=dict(start=1, end=5, env_steps=9))), r"epsilon: must stay from 0 to 1"),
        ("sac", dict(learn=dict(replay=dict(importance_exponent=3))), r"importance_exponent: must stay from 0 to 1"),
        ("dqn", dict(learn=dict(replay=dict(priority_exponent=60))), r"priority_exponent: should be less than"),
        ("sac", dict(learn=dict(target_entropy=2)), r"target_entropy: no policy on these actions has more than 1\.386"),
        ("es", dict(collect=dict(sigma=0)), r"policy\.collect\.sigma: must be above 0"),
        ("es", dict(collect=dict(max_episode_steps=0.5)), r"max_episode_steps: must end at 1 or more"),
        ("ppo", dict(learn=dict(adam_betas=[0.9, 1])), r"adam_betas\.1: should be less than 1"),
        ("ppo", dict(model=dict(share_encoder=True, critic_hidden=[8])), r"critic_hidden needs share_encoder=False"),
        ("ppo", dict(model=dict(squash_mean=True)), r"squash_mean needs Box actions"),
        ("ppo", dict(model=dict(recurrent=dict(size=8, residual=True))), r"residual: .* get 64 features and give 8"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(algorithm, policy, message):
    with pytest.raises(ConfigError, match=message):
        build(algorithm, BOX if algorithm == "sac" else CHOICES, **policy)


def test_target_kl_ends_a_batchs_epochs():
    def updates(target_kl):
        policy = dict(type="ppo", learn=dict(epochs=20, learning_rate=1e-2, target_kl=target_kl))
        return [trainer.learn(lesson, data)[0] for trainer, lesson, data in noise_lessons(policy, VECTOR, CHOICES)]

    assert (updates(1e-9), updates(1e9)) == ([1] * 4, [20] * 4)


def test_a_reward_that_a_subclass_changes_reaches_its_replay():
    class Paid(DQN.learn):
        def learn(self, batch, command):
            batch.reward = torch.full_like(batch.reward, 7)
            self.replay.add(batch)
            return {"reward": self.replay.sample(command).reward.mean()}

    trainer, lesson, fragments = next(noise_lessons(dict(type=dataclasses.replace(DQN, learn=Paid)), VECTOR, CHOICES))
    assert trainer.learn(lesson, fragments)[1] == {"reward": 7}
