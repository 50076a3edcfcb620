"""Nested observations, images, masks and the user's own encoder."""

import numpy as np
import pytest
import torch
from easydict import EasyDict
from gymnasium import spaces
from torch import nn

from muster.core.data.fragment import Fragment
from muster.core.data.spaces import Space, Spaces
from muster.core.system.errors import ConfigError, MusterError
from muster.entry import train
from muster.policy import load
from muster.policy.networks.encoders import build_encoder
from muster.policy.runtime.snapshot import Snapshot
from tests.support.envs import Counter
from tests.support.hosting import open_envs, small_config
from tests.support.probes import RECOMPUTING_PPO
from tests.support.puzzles import Masked, Robot
from tests.support.runs import metrics
from tests.support.spy import seen_batches, spy_policy


def play(agent, env, seed, **options):
    agent.reset()
    (observation, info), total, is_over = env.reset(seed=seed), 0, False
    while not is_over:
        action = agent.act(observation, action_mask=info.get("action_mask"), **options)
        observation, reward, is_over, _, info = env.step(action)
        total += reward
    return total


def test_nested_values_and_dtypes_reach_the_learner_from_an_env_process(tmp_path):
    train(small_config(dict(factory=Robot, manager="process"), spy_policy(tmp_path / "spy"), envs=1), serial=True)

    parts = Fragment.join(seen_batches(tmp_path / "spy")).observation
    given = [Robot.observation_at(int(clock)) for clock in parts["clock"]]
    expected = {
        "camera.left": np.array([each["camera"]["left"] for each in given], np.uint8),
        "body.0": np.array([each["body"][0] for each in given], np.float32),
        "body.1": np.array([each["body"][1] for each in given], np.int64),
        "body.2": np.array([each["body"][2] for each in given], np.int8),
        "clock": np.array([each["clock"] for each in given], np.float64),
        "gears": np.array([each["gears"] for each in given], np.int64),
        "action_mask": np.array([each["action_mask"] for each in given], bool),
    }
    assert set(parts) == set(expected)
    for name, values in expected.items():
        assert parts[name].dtype == values.dtype and np.array_equal(parts[name], values), name


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda observation: observation["camera"].clear(), "the observation has no 'camera.left'"),
        (lambda observation: observation.update(gears=[0]), r"'gears' has shape \(1,\), but its space has \(2,\)"),
        (lambda observation: observation.update(gears=[2, 0]), r"'gears' is \[2 0\], which is outside MultiDiscrete"),
        (lambda observation: observation.update(action_mask=[1]), "with 1 entries, but there are 3"),
    ],
)
def test_a_part_that_does_not_fit_its_space_is_named_by_its_path(spoil, message):
    with pytest.raises(MusterError, match=f"failed at step 1: .*{message}"):
        train(small_config(dict(factory=lambda: Robot(spoil))), serial=True)


@pytest.mark.parametrize(
    ("dtype", "value"), [(bool, 1), (np.uint16, 65_535), (np.uint32, 2**32 - 1), (np.float16, 0.25)]
)
def test_values_of_a_type_that_torch_handles_badly_are_kept_in_a_wider_one(tmp_path, dtype, value):
    class Sensor(Counter):
        observation_space = spaces.Box(0, value, (1,), dtype)

        def observe(self):
            return np.array([value], dtype)

    policy = spy_policy(tmp_path / "spy", preprocess=[dict(type="stack", size=2), dict(type="normalize")])
    train(small_config(dict(factory=Sensor), policy), serial=True)

    assert np.unique(seen_batches(tmp_path / "spy")[0].observation["observation"]).tolist() == [value]


def test_a_space_that_is_not_supported_is_named():
    class Talking(Robot):
        observation_space = spaces.Dict(said=spaces.Tuple([spaces.Text(5)]))

    with pytest.raises(ConfigError, match=r"observation part 'said\.0' is Text.*Wrap the env"):
        open_envs(factory=Talking)


@pytest.mark.parametrize("entries", [None, 2])
@pytest.mark.parametrize("mask_in", ["observation", "info"])
def test_no_mode_takes_an_illegal_action(mask_in, entries):
    """The env raises on one, and a single failure ends the run."""
    env = dict(factory=Masked, kwargs=dict(mask_in=mask_in, entries=entries), max_failures=1)

    result = train(small_config(env, dict(eval=dict(episodes=20))), dir="run", serial=True)

    assert (result.stop_reason, result.updates) == ("env_steps", 2)
    agent = load("run")
    for deterministic in (True, False):
        assert sum(play(agent, Masked(mask_in, entries), seed, deterministic=deterministic) for seed in range(20)) > 0


def test_an_empty_mask_on_a_live_step_is_a_named_error():
    with pytest.raises(MusterError, match=r"env \d \(seed \d+\) failed at step 2: its action_mask allows no action"):
        train(small_config(dict(factory=lambda: Masked("info", stuck_at=2))), serial=True)


def test_a_loaded_policy_asks_for_the_mask_that_it_was_trained_with():
    train(small_config(dict(factory=lambda: Masked("info"))), dir="run", serial=True)
    with pytest.raises(MusterError, match=r"Pass action_mask=info\['action_mask'\]"):
        load("run").act(0)


def test_nesting_an_image_a_mask_preprocessing_and_recurrence_work_together(tmp_path):
    policy = dict(
        type=RECOMPUTING_PPO,
        max_lag=0,
        preprocess=[
            dict(type="select", keys=["camera", "body", "clock"]),
            dict(type="delta", keys=["body.0"], join=True),
            dict(type="stack", size=2),
            dict(type="normalize"),
        ],
        model=dict(hidden=[16], recurrent=dict(size=8, sequence_length=4)),
        learn=dict(epochs=2, learning_rate=0.003),
        eval=dict(episodes=8, envs=3),
    )
    config = small_config(dict(factory=Robot, max_failures=1), policy, envs=3, env_steps=256)

    train(EasyDict(config), dir="run", serial=True)

    errors = [row["log_prob_error"] for row in metrics(tmp_path / "run", "learn")[1:]]
    assert len(errors) == 3
    assert max(errors) < 1e-5
    (evaluation,), agent = metrics(tmp_path / "run", "eval"), load("run", config=config)
    assert [play(agent, Robot(), seed) for seed in evaluation["seeds"]] == evaluation["returns"]
    statistics = Snapshot.read(tmp_path / "run").state["observation_normalizer"]
    assert sorted(values.shape for name, values in statistics.items() if name.endswith("mean")) == [(2,), (2, 4)]


@pytest.mark.parametrize(
    ("shape", "dtype", "axis"),
    [
        ((84, 84), "uint8", 0),
        ((210, 160, 3), "uint8", 0),
        ((3, 64, 64), "float32", 1),
        ((4, 40, 40, 3), "uint8", 1),
        ((84, 84, 16), "uint8", 0),
        ((16, 84, 84), "uint8", 1),
        ((4, 128), "uint8", None),
        ((32, 32), "float32", None),
    ],
)
def test_an_image_gets_convolutions_wherever_its_channels_are(shape, dtype, axis):
    space = Space.box(shape, 0, 255, dtype)
    encoder, _ = build_encoder({"observation": space}, custom=None)
    assert space.picture_axis == axis
    assert any(isinstance(layer, nn.Conv2d) for layer in encoder.modules()) == (axis is not None)


def test_an_image_of_bytes_is_scaled_inside_the_network():
    picture = torch.arange(2 * 20 * 20 * 3).reshape(2, 20, 20, 3).to(torch.uint8)
    encoder, _ = build_encoder({"observation": Space.box((20, 20, 3), 0, 255, "uint8")}, custom=None)
    assert torch.allclose(encoder({"observation": picture}), encoder({"observation": picture / 255}))


def test_discrete_parts_are_one_hot():
    space = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3])])
    encoder, size = build_encoder(Spaces.of(space, spaces.Discrete(2), {}).observation, custom=None)
    features = encoder({"0": torch.tensor([-1]), "1": torch.tensor([[1, 2]])})
    assert (size, features.tolist()) == (8, [[1, 0, 0, 0, 1, 0, 0, 1]])


class ByName(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = nn.Linear(space["body.0"].shape[0], 5)
        nn.init.zeros_(self.layer.bias)

    def forward(self, observation):
        assert observation["camera.left"].dtype == torch.uint8
        return self.layer(observation["body.0"] / 100)


def test_your_own_encoder_is_trained_stored_and_loaded(tmp_path):
    model = dict(encoder=ByName, share_encoder=True, recurrent=dict(type="gru", size=8))
    config = small_config(dict(factory=Robot), dict(model=model, eval=dict(episodes=4)))

    train(config, dir="run", serial=True)

    network = Snapshot.read(tmp_path / "run").state["network"]
    (bias,) = [values for name, values in network.items() if name.endswith("layer.bias")]
    assert bias.all()
    (evaluation,), agent = metrics(tmp_path / "run", "eval"), load("run", config=config)
    assert [play(agent, Robot(), seed) for seed in evaluation["seeds"]] == evaluation["returns"]
    with pytest.raises(ConfigError, match=r"policy\.model\.encoder is your own code \(ByName\)"):
        load("run")


class Twice(nn.Module):
    def forward(self, value):
        return value.repeat(1, 2)


@pytest.mark.parametrize("custom", [Twice, Twice(), lambda space: nn.Linear(*space.shape, 6), "torch.nn:Identity"])
def test_an_encoder_may_be_a_class_a_module_a_function_or_an_import_path(custom):
    _, size = build_encoder({"observation": Space.box((3,))}, custom)
    assert size == (3 if isinstance(custom, str) else 6)


@pytest.mark.parametrize(
    ("custom", "message"),
    [(nn.Identity, r"must return \[rows, features\], but gave \(2, 3, 3\)"), (dict(), "not give a torch.nn.Module")],
)
def test_an_encoder_that_cannot_work_is_refused(custom, message):
    with pytest.raises(ConfigError, match=message):
        build_encoder({"observation": Space.box((3, 3))}, custom)
