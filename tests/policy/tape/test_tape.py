"""A tape gives what plain torch gives."""

import pickle
import subprocess
import sys
import warnings
from unittest.mock import Mock

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from muster.core.data.spaces import Spaces
from muster.core.protocol.pacing import Counters
from muster.policy import tape
from muster.policy.runtime.agent import Agent
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.driver import Driver
from muster.policy.runtime.snapshot import Snapshot
from muster.policy.tape import buffers, kernels, recorder
from tests.support.lessons import BOX, CHOICES, MASKED, VECTOR, assert_same_state, train_on_noise

NESTED = spaces.Dict(gear=spaces.Discrete(3), speed=VECTOR)
FALLING = dict(start=1e-3, end=0, env_steps=1000)
REPLAY = dict(batch_size=32, updates_per_step=0.1, learning_rate=FALLING)
WARM = dict(steps=64, warmup_steps=64)

CASES = {
    "ppo": (VECTOR, CHOICES, dict(type="ppo", learn=dict(epochs=2, batch_size=25, clip_ratio=FALLING))),
    "ppo-masked": (MASKED, CHOICES, dict(type="ppo", learn=dict(epochs=3, entropy_weight=0.1, learning_rate=FALLING))),
    "ppo-box": (
        NESTED,
        BOX,
        dict(
            type="ppo",
            preprocess=[dict(type="normalize")],
            model=dict(hidden=[128, 128], activation="elu", share_encoder=True),
            learn=dict(epochs=3, critic_learning_rate=FALLING, entropy_weight=0.1),
        ),
    ),
    "ppo-multi": (VECTOR, spaces.MultiDiscrete([2, 3]), dict(type="ppo", model=dict(activation="gelu"))),
    "ppo-binary": (VECTOR, spaces.MultiBinary(3), dict(type="ppo", model=dict(activation="silu"))),
    "dqn": (
        MASKED,
        CHOICES,
        dict(
            type="dqn",
            collect=WARM,
            learn=REPLAY | dict(value_rescale=True, target_every_updates=4, replay=dict(prioritized=True)),
        ),
    ),
    "sac": (VECTOR, BOX, dict(type="sac", collect=WARM, learn=REPLAY)),
    "sac-discrete": (MASKED, CHOICES, dict(type="sac", collect=WARM, learn=REPLAY)),
    "efficient_sac": (
        VECTOR,
        BOX,
        dict(type="efficient_sac", model=dict(hidden=[16], critic_hidden=[16]), collect=WARM, learn=REPLAY),
    ),
    "efficient_dqn": (MASKED, CHOICES, dict(type="efficient_dqn", model=dict(hidden=[16]), collect=WARM, learn=REPLAY)),
    "td3": (VECTOR, BOX, dict(type="td3", model=dict(hidden=[16]), collect=WARM, learn=REPLAY)),
}


@pytest.fixture(autouse=True)
def no_worker(monkeypatch):
    monkeypatch.setattr(tape, "warn", warnings.warn)


@pytest.fixture
def plays(monkeypatch):
    counted, play = [], recorder.Tape.play
    monkeypatch.setattr(recorder, "self_test", lambda backward: None)
    monkeypatch.setattr(recorder.Tape, "play", lambda self, values: (counted.append(self), play(self, values))[1])
    return counted


@pytest.mark.parametrize("case", CASES)
def test_learning_from_a_tape_matches_plain_torch(case, plays):
    observation, action, policy = CASES[case]
    plain, plain_metrics = train_on_noise(policy | dict(tape=False), observation, action)
    assert not plays

    taped, metrics = train_on_noise(policy, observation, action)

    assert len(plays) >= 8 and len(set(plays)) <= 2, "a schedule must not need a new tape"
    assert_same_state(taped, plain)
    assert metrics == pytest.approx(plain_metrics, rel=1e-3, abs=1e-5)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_products_in_onednn_match_plain_torch(monkeypatch):
    monkeypatch.setattr(kernels, "_ONEDNN_FROM", 1)
    monkeypatch.setattr(kernels, "multiply_in_onednn", multiply := Mock(wraps=kernels.multiply_in_onednn))
    observation, action, policy = CASES["sac"]

    plain, taped = (train_on_noise(policy | dict(tape=is_taped), observation, action)[0] for is_taped in (False, True))

    assert multiply.called
    assert_same_state(taped, plain)


@pytest.mark.parametrize("case", ["ppo-box", "dqn", "efficient_sac"])
def test_results_in_shared_buffers_match_plain_torch(case, monkeypatch):
    monkeypatch.setattr(buffers, "_SHARED_FROM_BYTES", 1)
    observation, action, policy = CASES[case]
    assert_same_state(*(train_on_noise(policy | dict(tape=each), observation, action)[0] for each in (False, True)))


@pytest.mark.parametrize("mode", ["collect", "eval"])
@pytest.mark.parametrize("case", CASES)
def test_acting_from_a_tape_matches_plain_torch_as_weights_and_commands_change(case, mode, plays):
    observation, action, policy = CASES[case]
    described, random = Spaces.of(observation, action, {}), np.random.default_rng(0)
    policies = [ConfiguredPolicy.parse(policy | dict(tape=is_taped)) for is_taped in (True, False)]
    actors = [Driver(configured, mode, described, envs=5) for configured in policies]

    for step in range(12):
        state = {
            name: {key: np.asarray(array + (array.dtype.kind == "f") * 0.03 * random.random(array.shape), array.dtype)
                   for key, array in arrays.items()}
            for name, arrays in actors[1].mode.state.dump().items()
        }  # fmt: skip
        envs = np.arange(3 + step % 2)
        raw = {name: (3 * random.random((len(envs), *s.shape))).astype(s.dtype) for name, s in described.stored.items()}
        if "action_mask" in raw:
            raw["action_mask"][:, step % 3] = False
        command = policies[0].command(Counters(env_steps=step**4, version=0)) if mode == "collect" else {}
        results = []
        for actor in actors:
            actor.mode.state.load(state)
            actor.observe(envs, raw, first=True)
            torch.manual_seed(step)
            acted = actor.act(envs, command)
            results.append({"action": acted.action} | acted.record)
        torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)

    assert len(plays) == 12


def test_a_users_own_encoder_runs_as_it_is_written():
    calls = []

    class Counting(torch.nn.Module):
        def forward(self, observation):
            calls.append(len(observation))
            return observation

    env = gymnasium.make("CartPole-v1")
    configured = ConfiguredPolicy.parse(dict(type="ppo", model=dict(encoder=Counting)))
    actor = Driver(configured, "collect", Spaces.of(env.observation_space, env.action_space, {}), envs=7)
    for _ in range(3):
        actor.act(np.arange(7), {})
    assert calls.count(7) == 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.sum() > 0 else x - 1,
        lambda x: x * x.tolist()[0],
        lambda x: x * float(x.numpy()[0]),
        lambda x: x[x > 0].sum(),
    ],
)
def test_what_a_tape_would_bake_in_runs_in_plain_torch_with_one_warning(function):
    mode, _ = ConfiguredPolicy.parse(dict(type="ppo")).build("eval", Spaces.of(VECTOR, CHOICES, {}))
    taped, inputs = tape.taped(mode, function), [torch.tensor([2.0, 3.0]), torch.tensor([-4.0, 1.0])]
    with pytest.warns(UserWarning, match="A tape cannot be used") as told:
        torch.testing.assert_close(list(map(taped, inputs)), list(map(function, inputs)))
    assert len(told) == 1


def test_a_torch_without_the_private_api_trains_alike_and_says_so(monkeypatch):
    observation, action, policy = CASES["dqn"]
    expected, _ = train_on_noise(policy, observation, action)
    monkeypatch.setitem(sys.modules, recorder.__name__, None)
    for name in ("_fused_adam_", "_foreach_lerp_"):
        monkeypatch.delattr(torch, name)
    with pytest.warns(UserWarning, match="cannot be used") as told:
        assert_same_state(train_on_noise(policy, observation, action)[0], expected)
    assert len(told) == 3


def test_importing_the_package_loads_no_private_api():
    code = f"import sys, muster.policy; sys.exit({recorder.__name__!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_loaded_agent_works_in_inference_mode_and_after_pickling():
    configured = ConfiguredPolicy.parse(dict(type="ppo", preprocess=[dict(type="normalize")]))
    described = Spaces.of(VECTOR, BOX, {})
    state = configured.build("learn", described)[0].state.dump()
    agent, observations = Agent(Snapshot(0, 0, {}, described, state), configured), np.eye(3, dtype=np.float32)

    with torch.inference_mode():
        actions = [agent.act(row).tolist() for row in observations]
    copy = pickle.loads(pickle.dumps(agent))

    assert [copy.act(row).tolist() for row in observations] == actions and actions[0] != actions[1]
