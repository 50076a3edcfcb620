"""Envs of several agents: every stored step is checked against the env's own record."""

import dataclasses
from collections import Counter, defaultdict
from statistics import fmean

import numpy as np
import pytest
from gymnasium import spaces

from muster.entry import ConfigError, MusterError, evaluate, train
from muster.policy import PPO, load
from tests.support.agents import CUT, InTurns, Signal, Together, noted
from tests.support.hosting import small_config
from tests.support.runs import metrics
from tests.support.turns import Turns

SEEN = []


class Noting(PPO.learn):
    def learn(self, batch, command):
        SEEN.append(batch.fragment)
        return super().learn(batch, command)


def counting(kind, tmp_path, env=(), kwargs=(), env_steps=300, **policy):
    SEEN.clear()
    env = dict(factory=kind, kwargs=dict(kwargs, notes=str(tmp_path))) | dict(env)
    policy = dict(type=dataclasses.replace(PPO, learn=Noting), collect=dict(steps=25)) | policy
    return small_config(env, policy, env_steps=env_steps)


def stored_steps():
    for fragment in SEEN:
        observation, ends = fragment.observation["observation"].tolist(), np.full(fragment.steps, CUT)
        ends[fragment.starts + fragment.length - 1] = fragment.end
        for step, (row, continues) in enumerate(zip(fragment.rows, fragment.continues, strict=True)):
            assert not continues or observation[row + 1] == observation[fragment.rows[step + 1]]
            action, reward, end = (int(column[step]) for column in (fragment.action, fragment.reward, ends))
            yield dict(
                observation=observation[row], action=action, reward=reward, end=end, reached=observation[row + 1]
            )


def by_observation(steps):
    return sorted((step for step in steps if "end" in step), key=lambda step: [step["observation"], step["reached"]])


@pytest.mark.parametrize(
    ("env", "kwargs", "policy"),
    [
        ({}, {}, dict(max_lag=0)),
        ({}, dict(mask_in="observation"), dict(model=dict(recurrent=dict(size=4, sequence_length=3)))),
        (dict(manager="process"), {}, {}),
        (dict(max_failures=99), dict(crash_at=40), dict(max_lag=0, collect=dict(steps=3))),
    ],
    ids=["lag 0", "recurrent", "processes", "restarts"],
)
@pytest.mark.parametrize("kind", [Together, InTurns])
def test_exactly_the_envs_own_steps_are_stored(kind, env, kwargs, policy, tmp_path):
    result = train(counting(kind, tmp_path, env, kwargs, **policy), serial=True)

    stored, final = by_observation(stored_steps()), by_observation(noted(tmp_path))
    unsettled = [entry["not_final"]["observation"] for entry in noted(tmp_path) if "not_final" in entry]
    assert [step for step in stored if step in final or step["observation"] not in unsettled] == final
    assert (result.env_steps, result.agent_steps) == (300, len(stored))
    assert len(Counter(step["end"] for step in stored)) == 3 and bool(result.env_restarts) == ("crash_at" in kwargs)


def test_a_step_that_is_carried_over_keeps_the_version_that_acted(tmp_path):
    train(counting(InTurns, tmp_path, max_lag=0, groups=dict(all_red=["red_*"]), collect=dict(steps=10)), serial=True)
    assert any(len(set(fragment.version)) > 1 for fragment in SEEN)


@pytest.mark.parametrize("kind", [Together, InTurns])
def test_a_time_limit_truncates_every_open_step(kind, tmp_path):
    config = counting(kind, tmp_path, dict(max_episode_steps=2), env_steps=100)
    config["system"]["envs_per_collector"] = 1
    result = train(config, serial=True)
    assert result.episodes == 50 and (kind is Together or result.agent_steps == 100)
    assert all(fragment.end[-1] != CUT for fragment in SEEN[-2:])


@pytest.mark.parametrize("kind", [Together, InTurns])
def test_a_return_is_the_mean_over_an_episodes_agents_and_each_group_has_its_own(kind, tmp_path):
    evaluation = dict(episodes=3, envs=1, final_episodes=0, score="eval_return/blue")
    result = train(counting(kind, tmp_path, dict(info_keys=["number"]), eval=evaluation), dir="run", serial=True)

    episodes, (row,) = (
        [entry["totals"] for entry in noted(tmp_path, "eval") if "totals" in entry],
        metrics(tmp_path / "run", "eval"),
    )
    assert row["returns"] == pytest.approx([fmean(totals.values()) for totals in episodes])
    for group in ("red", "blue"):
        means = [fmean(total for agent, total in totals.items() if group in agent) for totals in episodes]
        assert row[f"eval_return/{group}"] == pytest.approx(fmean(means))
    assert result.best_eval_score == row["eval_return/blue"] and 0 < row["eval_info/number"] < 3
    assert {"episode_return/red", "value_loss/blue", "agent_steps"} <= metrics(tmp_path / "run", "learn")[-1].keys()


def test_each_agent_has_its_own_preprocessing_and_each_group_its_own_statistics(tmp_path):
    train(
        counting(Together, tmp_path, preprocess=[dict(type="stack", size=2), dict(type="normalize")]),
        dir="run",
        serial=True,
    )
    earlier = defaultdict(set)
    for step in by_observation(entry.get("not_final", entry) for entry in noted(tmp_path)):
        earlier[tuple(step["reached"])].add(tuple(step["observation"]))
    stacks = [tuple(map(tuple, stack)) for fragment in SEEN for stack in fragment.observation["observation"].tolist()]
    assert all(older == newer or older in earlier[newer] for older, newer in stacks)
    assert any(older != newer for older, newer in stacks)


REPLAY = dict(collect=dict(steps=64, warmup_steps=128), model=dict(hidden=[16]), reward_scale=0.5)
CENTRAL = REPLAY | dict(model=dict(hidden=[16], critic_hidden=[16], central_critic=True))
QUICK = dict(batch_size=32, learning_rate=1e-2, updates_per_step=0.25)


@pytest.mark.parametrize(
    ("actions", "policy"),
    [
        ("discrete", dict(learn=dict(epochs=4, learning_rate=3e-3), model=dict(central_critic=True))),
        ("discrete", dict(type="impala", learn={}, model=dict(central_critic=True))),
        ("discrete", REPLAY | dict(type="dqn", learn=QUICK)),
        ("box", CENTRAL | dict(type="sac", learn=QUICK | dict(initial_temperature=0.01))),
        ("box", CENTRAL | dict(type="efficient_sac", learn=QUICK | dict(updates_per_step=0.125))),
        ("box", REPLAY | dict(type="td3", learn=QUICK | dict(learning_rate=3e-3), reward_clip=[None, 0.5])),
    ],
    ids=["ppo", "impala", "dqn", "sac", "efficient_sac", "td3"],
)
def test_each_algorithm_trains_each_group(actions, policy):
    config = small_config(dict(factory=Signal, kwargs=dict(actions=actions)), policy, envs=4, env_steps=2048)
    train(config, dir="run", serial=True)
    assert evaluate("run", 20, config=config)["eval_return/speaker"] > 0.8
    assert np.asarray(load("run").act([0, 1], agent="listener")).item() > 0.8


@pytest.mark.parametrize("has_state", [True, False])
@pytest.mark.parametrize("recurrent", [None, dict(size=4)])
def test_a_central_critic_knows_what_its_agent_cannot_see_and_acting_does_without(has_state, recurrent, tmp_path):
    model, learn = dict(central_critic=True, recurrent=recurrent), dict(epochs=8, learning_rate=3e-3)
    policy = dict(model=model, learn=learn, preprocess=[dict(type="normalize")])
    train(
        small_config(dict(factory=Signal, kwargs=dict(has_state=has_state)), policy, env_steps=512),
        dir="run",
        serial=True,
    )

    assert metrics(tmp_path / "run", "learn")[-1]["explained_variance/listener"] > 0.9
    agent = load("run")
    assert agent.act([0, 1], agent="listener") in (0, 1)
    if has_state:
        agent.reset()
        low, high = (agent.value([0, 1], agent="listener", state=[state]) for state in (1000, 1100))
        assert high - low == pytest.approx(10, abs=2)
    with pytest.raises(MusterError, match=r"state=env\.state"):
        agent.value([0, 1], agent="listener")


def test_a_new_learner_and_a_new_run_go_on_from_all_groups(tmp_path):
    config = small_config(
        dict(factory=Signal), dict(type="dqn", collect=dict(steps=32, warmup_steps=0), learn={}), env_steps=256
    )
    config["system"]["deterministic"], config["checkpoint"] = True, dict(every_updates=24)
    for name in ("whole", "replaced"):
        with Turns(config, tmp_path / name) as turns:
            turns.run(until=lambda: turns.ledger.version == 5)
            if name == "replaced":
                turns.replace("learner")
            turns.run()
    whole, replaced = ((tmp_path / name / "final.safetensors").read_bytes() for name in ("whole", "replaced"))
    assert whole == replaced

    config["policy"] |= dict(init_from="whole", learn=dict(learning_rate=0))
    train(config, dir="next", serial=True)
    assert load("next").value([1], agent="speaker") == load("whole").value([1], agent="speaker")


class Unlisted(Signal):
    possible_agents = ["speaker"]

    def reset(self, seed=None, options=None):
        result = super().reset(seed)
        self.agents.append("listener")
        return result


@pytest.mark.parametrize(
    ("env", "policy", "words"),
    [
        ({}, dict(groups=dict(talkers=["speker*"])), r"policy.groups.talkers: 'speker\*' matches none of listener, sp"),
        ({}, dict(groups=dict(both=["*"])), "policy.groups.both: speaker cannot share .*shape"),
        ({}, dict(groups=dict(a=["speaker"], b=["sp*"])), "policy.groups.b: speaker is in another group"),
        ({}, dict(groups=dict(a="speaker")), "policy.groups.a: should be a valid list"),
        ({}, dict(type="td3", learn={}), "'td3' needs Box actions.*for the group listener"),
        ({}, dict(eval=dict(score="eval_return/speakers")), "policy.eval.score: 'speakers' is not among"),
        (dict(factory=Unlisted), {}, "'listener' is in its agents, but not in its possible_agents"),
        (dict(discrete_actions=3), {}, "env.discrete_actions is for an env of one agent"),
        (dict(factory=None, id="CartPole-v1"), dict(groups=dict(a=["*"])), "policy.groups is for an env of several"),
        (dict(factory=None, id="CartPole-v1"), dict(model=dict(central_critic=True)), "central_critic is for an env"),
    ],
)
def test_what_cannot_work_is_refused_by_name(env, policy, words):
    with pytest.raises(ConfigError, match=words):
        train(small_config(dict(factory=Signal) | env, policy), serial=True)


def test_a_bad_value_is_named_with_its_agent():
    wide = type("Wide", (Signal,), {"observation_space": lambda self, agent: spaces.Box(0, 1, (2,))})
    with pytest.raises(MusterError, match=r"for speaker, 'observation' has shape \(1,\)"):
        train(small_config(dict(factory=wide)), serial=True)
