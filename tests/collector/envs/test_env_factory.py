"""The ways to name an env, and what is said about the wrong ones."""

import sys
import threading

import gymnasium
import pytest

from muster.core.system.errors import ConfigError
from muster.entry import train
from tests.support.envs import Counter
from tests.support.hosting import first_episode, open_envs, small_config
from tests.support.runs import metrics

CONFIG_FILE = """
import threading, types
import gymnasium, torch
from tests.support.unreliable import Locked

SHARED_LOCK = threading.Lock()

class Own(Locked):
    def __init__(self):
        super().__init__(types.SimpleNamespace(index=0))

def needs_the_file(slot):
    with SHARED_LOCK:
        return Locked(slot)

class Encoder(torch.nn.Flatten):
    pass

gymnasium.register("Own-v0", entry_point=Own)

config = dict(
    env=dict({env}, manager="process", info_keys=["has_torch"]),
    policy=dict(type="ppo", model=dict(encoder=Encoder), collect=dict(steps=16), eval=dict(every_steps=None)),
    stop=dict(env_steps=16),
    system=dict(collectors=1, envs_per_collector=1),
)
"""


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize(
    ("env", "runs_the_file_again"),
    [
        ("factory=Own", False),
        ("factory=lambda slot: Locked(slot)", False),
        ("factory='neighbour:Locked'", False),
        ("id='Own-v0'", False),
        ("factory=needs_the_file", True),
    ],
)
def test_an_env_that_holds_a_lock_trains_in_a_process(tmp_path, monkeypatch, env, runs_the_file_again):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "neighbour.py").write_text("from tests.support.unreliable import Locked")
    (tmp_path / "own.py").write_text(CONFIG_FILE.format(env=env))

    try:
        result = train(tmp_path / "own.py", dir="run", serial=True)
    finally:
        del gymnasium.registry["Own-v0"]

    assert result.updates > 0
    (row,) = metrics(tmp_path / "run", "learn")
    assert (row["episode_return"], row["info/has_torch"]) == (3, runs_the_file_again)


@pytest.mark.parametrize(
    "place",
    [lambda env: env, lambda env: [env, env], lambda env: dict(factory=env), lambda env: dict(id=[env, env])],
)
def test_a_live_env_is_refused_with_the_factory_to_write(place):
    with pytest.raises(ConfigError, match=r"env: this holds a live env.*factory=lambda: MyEnv"):
        train(small_config(place(gymnasium.make("CartPole-v1"))), serial=True)


def test_a_factory_that_hands_out_one_env_again_and_again_is_refused():
    env = gymnasium.make("CartPole-v1")
    with pytest.raises(ConfigError, match="same object twice"):
        open_envs(2, factory=lambda: env)


def test_a_factory_that_cannot_reach_its_process_is_refused_with_the_fix():
    lock = threading.Lock()
    with pytest.raises(ConfigError, match=r"cannot be sent.*_thread.lock.*inside the factory"):
        open_envs(factory=lambda slot: lock and Counter(slot), manager="process")


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (dict(factory=Counter, kwargs=dict(lenghts=[1])), "env.kwargs do not fit env.factory.*lenghts"),
        (dict(id="CartPole-v1", kwargs=dict(gravity=1)), "env.kwargs do not fit CartPole-v1.*gravity"),
        (dict(factory=lambda: None), "gave a NoneType, which has no reset, step"),
        (dict(factory="no_such_module:Env"), "env.factory: cannot import 'no_such_module:Env'"),
        (dict(id="Unheard-v0"), "give that file to each collector with --config"),
    ],
)
def test_an_env_that_cannot_be_built_is_a_config_error(env, message):
    with pytest.raises(ConfigError, match=message):
        open_envs(**env)


@pytest.mark.parametrize(("mode", "length"), [("collect", 4), ("eval", 6)])
def test_eval_kwargs_change_only_the_evaluation_envs(mode, length):
    kwargs = dict(kwargs=dict(lengths=[4], actions=7), eval_kwargs=dict(lengths=[6]))
    with open_envs(mode=mode, factory=Counter, **kwargs) as envs:
        assert (len(first_episode(envs)), envs.spaces.action.choices) == (length, [7])


@pytest.mark.parametrize(
    ("env", "limit"), [(dict(id="MountainCar-v0"), 250), (dict(factory=Counter, kwargs=dict(lengths=[9])), 5)]
)
def test_a_time_limit_truncates_and_replaces_the_registered_one(env, limit):
    with open_envs(**env, max_episode_steps=limit) as envs:
        steps = first_episode(envs)
    assert (len(steps), steps[-1].truncated[0], steps[-1].terminated[0]) == (limit, True, False)
