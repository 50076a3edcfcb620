"""What a controller cannot see: off-policy agents with a memory, and parts that only critics get."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from muster.entry import ConfigError, evaluate, train
from muster.policy import Inputs
from tests.support.hosting import small_config
from tests.support.turns import Turns

ROUNDS = dict(steps=64, warmup_steps=128)
LEARN = dict(batch_size=32, learning_rate=0.01, updates_per_step=0.25, target_rate=0.2)


class Recall(gymnasium.Env):
    """Shows a sign, then nothing, and pays 1 for repeating it. Only `secret` tells of the bonus that comes on top."""

    observation_space = spaces.Dict(sensor=spaces.Box(-1, 1, (2,)), secret=spaces.Box(0, 9, (1,)))

    def __init__(self, actions=(0, 1), bonus=0):
        self.action_space, self.bonus = spaces.Box(*actions, (1,)) if actions else spaces.Discrete(2), bonus

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted, self.secret = self.np_random.integers(2, size=2)
        self.is_asked = False
        return dict(sensor=[2 * self.wanted - 1, 0], secret=[self.secret]), {}

    def step(self, action):
        was_asked, self.is_asked = self.is_asked, True
        reward = 1 - abs(np.asarray(action).item() - self.wanted) + self.bonus * self.secret
        return dict(sensor=[0, 1], secret=[self.secret]), reward * was_asked, was_asked, False, {}


@pytest.mark.parametrize(
    ("algorithm", "actions", "learn"),
    [
        ("sac", (0, 1), dict(initial_temperature=0.01)),
        ("td3", (-1, 2), dict(learning_rate=5e-3, updates_per_step=0.5)),  # its tanh would stick at a bound
        ("efficient_sac", (0, 1), dict(n_step=1)),  # longer targets take more steps to learn this
        ("efficient_dqn", None, {}),
    ],
)
def test_an_agent_with_a_memory_repeats_what_it_saw(algorithm, actions, learn):
    model = dict(hidden=[16], recurrent=dict(type="gru", size=8, sequence_length=2))
    model |= dict(critic_hidden=[32]) if actions else {}
    policy = dict(type=algorithm, model=model, collect=ROUNDS, learn=LEARN | learn)
    config = small_config(dict(factory=Recall, kwargs=dict(actions=actions)), policy, envs=8, env_steps=768)
    config["system"]["deterministic"] = True
    train(config, dir="run", serial=True)
    assert evaluate("run", 20, config=config)["mean_return"] > 0.85, "with no memory it is 0.75 at best"


@pytest.mark.parametrize(
    "policy",
    [
        dict(type="ppo", learn=dict(epochs=8, learning_rate=0.01)),
        dict(type="sac", collect=ROUNDS, learn=LEARN, model=dict(recurrent=dict(size=4, sequence_length=2))),
        dict(type="td3", collect=ROUNDS, learn=LEARN, preprocess=[dict(type="normalize")]),
        dict(type="efficient_sac", collect=ROUNDS, learn=LEARN),
    ],
    ids=lambda policy: policy["type"],
)
def test_critics_learn_from_a_part_that_the_actor_never_gets(policy, tmp_path):
    model = dict(hidden=[16], critic_hidden=[16], critic_only=["secret"]) | policy.get("model", {})
    config = small_config(dict(factory=Recall, kwargs=dict(bonus=3)), policy | dict(model=model), 8, env_steps=640)
    config["system"]["deterministic"] = True
    with Turns(config, tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.version == 9)
        learn = turns.learn_mode()
        mode = turns.experiment.policy.declaration.eval(learn.settings, learn.spaces, learn.state)

    with torch.no_grad():
        stored = dict(sensor=torch.tensor([[0.0, 1.0]] * 2), secret=torch.tensor([[0.0], [1.0]]))
        inputs = learn.state.inputs(stored, torch.zeros(2, mode.memory_size))
        low, high = mode.value(inputs)
        blind = mode.act(Inputs({"sensor": inputs.observation["sensor"]}, inputs.memory), {}).action
        assert torch.equal(blind, mode.act(inputs, {}).action)
    assert high - low == pytest.approx(3, abs=0.7)


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        (dict(model=dict(critic_only=["secrets"])), r"critic_only: the observation has no 'secrets' \(secret: "),
        (dict(model=dict(critic_only=["secret", "sensor"])), "the actor would see nothing"),
        (dict(model=dict(critic_only=["secret"], share_encoder=True)), "critic_only needs share_encoder=False"),
        (dict(type="sac", learn=dict(burn_in=2)), "burn_in needs model.recurrent"),
        (dict(type="sac", learn={}, experience="a", model=dict(central_critic=True)), "not the env's state"),
        (dict(type="iql", learn={}, experience="a", model=dict(recurrent={})), "'iql' cannot go with .*recurrent"),
    ],
)
def test_what_cannot_work_is_refused_by_name(policy, words):
    with pytest.raises(ConfigError, match=words):
        train(small_config(dict(factory=Recall), policy), serial=True)
