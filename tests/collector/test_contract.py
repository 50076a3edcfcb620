"""What holds for every env manager, with one agent and with several."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import gymnasium
import numpy as np
import pytest

from clients.muster_client import serve
from muster.core.data.fragment import End
from muster.core.http.token import simulator_key
from muster.core.system.seeding import evaluation_seeds
from muster.entry import ConfigError, episodes, train
from muster.worker import env_factory
from muster.worker.slot import free_port
from tests.support.counting import Count, CountingPair, length_of
from tests.support.hosting import small_config
from tests.support.runs import metrics
from tests.support.spy import seen_batches, spy_policy

ONE_AGENT = ["inline", "process", "NextStep", "SameStep", "Disabled", "external"]
SEVERAL = ["inline, two agents", "process, two agents"]
EVERY = pytest.mark.parametrize("layout", ONE_AGENT + SEVERAL)


def vector(num_envs, mode, **kwargs):
    return gymnasium.vector.SyncVectorEnv([partial(Count, **kwargs)] * num_envs, autoreset_mode=mode)


@contextmanager
def env_for(layout, monkeypatch, **kwargs):
    """Yield a config's `env`. External simulators run for as long as the block does."""
    manager, _, several = layout.partition(", ")
    if manager in ("inline", "process"):
        yield dict(factory=CountingPair if several else Count, manager=manager, kwargs=kwargs)
    elif manager != "external":
        yield dict(factory=vector, manager="vector", kwargs=kwargs | dict(mode=manager))
    else:
        monkeypatch.setenv("MUSTER_TOKEN", "token")
        port, envs = free_port(()), [Count(**kwargs) for _ in range(3)]
        with ThreadPoolExecutor() as pool:
            serving = pool.submit(serve, envs, f"http://127.0.0.1:{port}", simulator_key("token"), 20)
            yield dict(
                manager="external",
                observation_space=Count.observation_space,
                action_space=Count.action_space,
                port=port,
            )
            serving.result()


def run(env, tmp_path, stop=None, **policy):
    config = small_config(env, envs=3, env_steps=192) | dict(policy=spy_policy(tmp_path / "spy", **policy))
    return train(config | (dict(stop=stop) if stop else {}), dir="run", serial=True)


def steps_of(tmp_path):
    """Each stored step's observation, action, reward, next observation and end."""
    for batch in seen_batches(tmp_path / "spy"):
        shown, ends = batch.observation["observation"], np.full(batch.steps, End.CUT)
        ends[batch.starts + batch.length - 1] = batch.end
        yield from zip(shown[batch.rows], batch.action, batch.reward, shown[batch.rows + 1], ends, strict=True)


@EVERY
def test_each_step_is_stored_once_as_it_happened_and_each_episode_is_tallied(layout, tmp_path, monkeypatch):
    with env_for(layout, monkeypatch) as env:
        result = run(env | dict(info_keys=["step"]), tmp_path)

    agents, steps, lengths = 1 + (layout in SEVERAL), list(steps_of(tmp_path)), []
    for (episode, step, seat), action, reward, after, end in steps:
        is_last = step + 1 == length_of(episode)
        assert (reward, *after) == (action + 1, episode, step + 1, seat)
        assert end == (End.CUT if not is_last else End.TRUNCATED if episode % 2 else End.TERMINATED)
        lengths += [step + 1] * int(is_last and not seat)
    assert len({tuple(step[0]) for step in steps}) == len(steps) == agents * result.env_steps
    assert result.env_steps == pytest.approx(192, abs=2) and result.episodes == len(lengths)
    kept = [
        (*shown, action, reward, info)
        for each in episodes("run")
        for shown, action, reward, info in zip(
            each["observation"][:-1].tolist(), each["action"], each["reward"], each["info"]["step"], strict=True
        )
    ]
    assert sorted(kept) == sorted((*shown, action, reward, shown[1] + 1) for shown, action, reward, *_ in steps)
    rows = metrics(tmp_path / "run", "learn")
    counts = np.diff([0, *(row["episodes"] for row in rows)])
    assert all(row["episode_length"] == pytest.approx(row["final/step"]) for row in rows) and counts.sum()
    assert np.mean([row["episode_length"] for row in rows]) == pytest.approx(np.mean(lengths), abs=0.2)


@EVERY
def test_evaluation_plays_its_seeds_under_its_own_controls(layout, tmp_path, monkeypatch):
    with env_for(layout, monkeypatch) as env:
        if env["manager"] != "vector":  # whose controls are attributes of the whole
            env |= dict(controls=dict(bonus=100))
        run(env, tmp_path, eval=dict(episodes=5, every_steps=64, final_episodes=0))

    wanted = [length_of(Count().reset(seed=seed)[0][0]) for seed in evaluation_seeds(0, 5)]
    rows = metrics(tmp_path / "run", "eval")
    assert rows and all(row["eval_length"] == pytest.approx(np.mean(wanted)) for row in rows)
    assert all(length <= got <= 2 * length for row in rows for length, got in zip(wanted, row["returns"], strict=True))
    assert ("controls" in env) == all(reward > 100 for _, _, reward, _, _ in steps_of(tmp_path))


@pytest.mark.parametrize("layout", ["inline", "process", "Disabled", "external", *SEVERAL])
def test_a_time_limit_truncates(layout, tmp_path, monkeypatch):
    with env_for(layout, monkeypatch, is_endless=True) as env:
        run(env | dict(max_episode_steps=4), tmp_path)
    assert all(end == (End.TRUNCATED if after[1] == 4 else End.CUT) for *_, after, end in steps_of(tmp_path))
    assert {row["episode_length"] for row in metrics(tmp_path / "run", "learn")} == {4}


@EVERY
def test_an_endless_episode_is_cut_when_the_run_waits_for_episodes(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(env_factory, "DEFAULT_EPISODE_STEPS", 30)
    with env_for(layout, monkeypatch, is_endless=True) as env:
        result = run(env, tmp_path, stop=dict(episodes=4))
    assert result.stop_reason == "episodes" and any("after 30 steps are cut" in text for text in result.warnings)
    assert max(after[1] for *_, after, _ in steps_of(tmp_path)) == 30


def test_an_endless_episode_is_cut_though_its_env_always_crashes_first(tmp_path, monkeypatch):
    class Crashes(Count):
        def pay(self, action):
            return np.nan if self.steps == 20 else 0

    monkeypatch.setattr(env_factory, "DEFAULT_EPISODE_STEPS", 30)
    result = run(dict(factory=Crashes, kwargs=dict(is_endless=True), max_failures=9), tmp_path, stop=dict(episodes=4))
    assert result.stop_reason == "episodes"


@pytest.mark.parametrize("layout", ["inline", "NextStep", "SameStep", "inline, two agents"])
def test_evolution_strategies_learn(layout, monkeypatch):
    policy = dict(type="es", model=dict(hidden=[]), collect=dict(population=16), eval=dict(episodes=5))
    with env_for(layout, monkeypatch) as env:
        config = small_config(env, env_steps=2000) | dict(policy=policy | dict(preprocess=[dict(type="normalize")]))
        config["policy"]["learn"] = dict(learning_rate=0.1)
        result = train(config, dir="run", serial=True)
    lengths = [length_of(Count().reset(seed=seed)[0][0]) for seed in evaluation_seeds(0, 5)]
    assert result.best_eval_return > 1.9 * np.mean(lengths)


@pytest.mark.parametrize("env", [dict(factory=vector, manager="vector"), dict(id="CartPole-v1", manager="envpool")])
def test_managers_of_one_agent_refuse_several(env):
    with pytest.raises(ConfigError, match="cannot go with several agents"):
        train(small_config(env) | dict(league={}), serial=True)


def test_envpool_keeps_the_same_contract(tmp_path):
    """Its envs are compiled, so the one that counts is its cliff walk: 1 for a step, 100 for a fall."""
    pytest.importorskip("envpool")
    env = dict(id="CliffWalking-v0", manager="envpool", max_episode_steps=4)
    result = run(env, tmp_path, eval=dict(episodes=2, every_steps=64))
    steps, moves = list(steps_of(tmp_path)), gymnasium.make("CliffWalking-v1").unwrapped.P
    for cell, action, reward, after, _ in steps:
        assert (after, reward) == moves[int(cell)][int(action)][0][1:3]
    assert len(steps) == 192 and sum(end == End.TRUNCATED for *_, end in steps) == result.episodes >= 46
    assert {row["eval_length"] for row in metrics(tmp_path / "run", "eval")} == {4}


def test_on_a_vector_env_lag_is_measured_and_holds(tmp_path, monkeypatch):
    with env_for("NextStep", monkeypatch) as env:
        config = small_config(env, envs=48, env_steps=400) | dict(policy=spy_policy(tmp_path / "spy", max_lag=0))
        train(config, dir="run", serial=True)
    versions = [set(batch.version.tolist()) for batch in seen_batches(tmp_path / "spy")]
    assert versions == [{version} for version in range(len(versions))]
    assert {row["lag"] for row in metrics(tmp_path / "run", "learn")} == {0}
