"""Real simulators on real HTTP, against serial runs in this process."""

import dataclasses
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import gymnasium
import numpy as np
import pytest
import requests
from gymnasium import spaces

from clients.muster_client import Link, Refused, serve
from muster.core.data.fragment import End
from muster.core.http.token import simulator_key
from muster.core.system.seeding import evaluation_seeds
from muster.entry import ConfigError, episodes, evaluate, train
from muster.policy import PPO, load
from muster.worker.slot import free_port
from tests.support.metered import Metered, calls_in
from tests.support.runs import ROOT, metrics, wait_for_status, wait_until

KEY = simulator_key("token")
OLD_PYTHON = ROOT / "build" / "python3.7" / "bin" / "python"
SEEN = []


class Noting(PPO.learn):
    def learn(self, batch, command):
        SEEN.append(batch.fragment)
        return super().learn(batch, command)


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setenv("MUSTER_TOKEN", "token")
    monkeypatch.setenv("MUSTER_SIMULATOR_KEY", KEY)
    SEEN.clear()
    return f"http://127.0.0.1:{free_port(())}"


def external(url, env=(), env_steps=512, **policy):
    box, port = spaces.Box(-np.inf, np.inf, (4,), np.float64), int(url.rpartition(":")[2])
    env = dict(manager="external", observation_space=box, action_space=spaces.Discrete(2), port=port) | dict(env)
    quick = dict(
        type="ppo",
        collect=dict(steps=128),
        learn=dict(epochs=4, learning_rate=1e-2),
        eval=dict(episodes=4, every_steps=256),
    )
    return dict(env=env, policy=quick | policy, stop=dict(env_steps=env_steps))


def train_with(config, *simulators):
    """Each is a function, which gets a thread. All must return, so each has been told of the end."""
    with ThreadPoolExecutor() as pool:
        running = [pool.submit(simulator) for simulator in simulators]
        result = train(config, dir="run", serial=True)
        for each in running:
            each.result()
    return result


class Counting(gymnasium.Env):
    """It observes its episode's seed and its step, and notes down what each action led to."""

    level = 0

    def __init__(self, notes, hook=lambda: None):
        self.notes, self.hook = notes, hook

    def reset(self, seed=None, options=None):
        self.name, self.steps = seed, 0
        return self.observe()

    def observe(self):
        return [self.name, self.steps, self.level, 0], dict(
            action_mask=np.array([True, self.steps % 3 > 0]), cost=dict(fuel=2)
        )

    def step(self, action):
        self.hook()
        assert self.observe()[1]["action_mask"][action]
        self.steps += 1
        ends = (self.steps == 7 and self.name % 2 == 0, self.steps == 9)
        self.notes[self.name, self.steps - 1] = action, End.TERMINATED if ends[0] else End.TRUNCATED * ends[1]
        return self.observe()[0], action + 1, *ends, self.observe()[1]


def test_a_simulators_failed_steps_are_learned_from_and_all_its_calls_are_in_the_budget(url, tmp_path):
    env = dict(observation_space=Metered.observation_space, failure_reward=-7, max_episode_steps=10)
    envs = [Metered(tmp_path / "meter", fault=fault) for fault in ("raise", "observation", "reward")]
    result = train_with(external(url, env) | dict(stop=dict(simulator_steps=400)), lambda: serve(envs, url))

    failed = [episode["reward"].tolist() for episode in episodes("run") if episode["end"] == "failed"]
    assert len(failed) > 9 and failed == [[1, 1, 1, -7]] * len(failed) and set(result.final_eval["returns"]) <= {-4, 10}
    assert 300 < result.simulator_steps == calls_in(tmp_path / "meter")[0] <= 400


def test_each_stored_step_is_a_simulators_own_whichever_stalls_crashes_or_repeats_itself(url, tmp_path, monkeypatch):
    notes, has_ended, calls, post = {}, threading.Event(), iter(range(10**9)), Link._post

    def lose_some_replies(link, body):
        reply = post(link, body)
        if next(calls) % 40 == 39 and reply["state"] == "running":
            raise ConnectionResetError
        return reply

    def stall():
        """In its first step, until the whole run has been served by the others."""
        wait_until(lambda: notes)
        with suppress(ConnectionError):  # the collector may have gone before it can be told
            serve(Counting({}, lambda: has_ended.wait(200)), url, patience_seconds=1)

    def crash():
        for steps in (3, 11, 20):
            left = iter(range(steps))
            with pytest.raises(StopIteration):
                serve([Counting(notes, left.__next__) for _ in range(3)], url)

    def steady():
        crash()
        serve([Counting(notes) for _ in range(5)], url)
        has_ended.set()

    monkeypatch.setattr(Link, "_post", lose_some_replies)
    env = dict(info_keys=["cost.fuel"], controls=dict(level=3), eval_controls=dict(level=9), step_timeout_seconds=1)
    policy = dict(
        type=dataclasses.replace(PPO, learn=Noting), max_lag=0, model=dict(recurrent=dict(size=4, sequence_length=4))
    )
    train_with(external(url, env, **policy), steady, stall)

    stored, ended = {}, 0
    for fragment in SEEN:
        observation, ends = fragment.observation["observation"], np.zeros(fragment.steps, int)
        ends[fragment.starts + fragment.length - 1] = fragment.end
        assert (observation[fragment.rows + 1] - observation[fragment.rows] == [0, 1, 0, 0]).all()
        assert (
            observation[fragment.rows[fragment.continues] + 1]
            == observation[fragment.rows[1:][fragment.continues[:-1]]]
        ).all()
        assert (fragment.reward == fragment.action + 1).all() and (observation[:, 2] == 3).all()
        stored |= {
            (row[0], row[1]): step for row, *step in zip(observation[fragment.rows], fragment.action, ends, strict=True)
        }
        ended += np.count_nonzero(ends)
    assert len(stored) == 512 and all(tuple(step) == notes[name] for name, step in stored.items())
    last, evaluations = metrics(tmp_path / "run", "learn")[-1], metrics(tmp_path / "run", "eval")
    assert (last["episodes"], last["info/cost.fuel"], evaluations[-1]["eval_final/cost.fuel"]) == (ended, 2, 2)
    played = [
        sum(action + 1 for (name, _), (action, _) in notes.items() if name == seed) for seed in evaluation_seeds(0, 4)
    ]
    assert evaluations[-1]["returns"] == played and not {name for name, _ in stored} & set(evaluation_seeds(0, 8))


def test_a_waiting_run_says_where_and_bad_requests_change_nothing(url, tmp_path, monkeypatch):
    monkeypatch.setattr("muster.collector.external.server.WAIT_SECONDS", 0.01)

    def send(number, *envs, key=KEY):
        body = dict(simulator="by hand", request=number, envs=envs)
        while (
            "wait"
            in (reply := requests.post(f"{url}/v1/step", json=body, headers={"Authorization": f"Bearer {key}"})).text
        ):
            pass
        return reply.status_code, reply.text

    def by_hand():
        wait_until((tmp_path / "run" / "status.json").exists)
        status = wait_for_status(
            tmp_path / "run", lambda status: f"waiting for a simulator at {url}" in status.waiting_for
        )
        try:
            assert KEY not in status.model_dump_json() and send(0, {}, key="token")[0] == 401
            assert send(0, *[{}] * 300)[0] == 400 and send(0, {}) == send(0, {})
            assert send(1, dict(observation=[1, 2]))[0] == send(1, {}, {})[0] == 400
            assert (
                "action" in send(1, dict(observation=[0, 0, 0]))[1] and send(2, dict(observation=[0, 0, 0]))[0] == 400
            )
            assert send(2, step := dict(observation=[0, 0, 0], reward=0, terminated=False, truncated=False))[0] == 200
            assert send(1, step)[0] == 409 and "reset" in send(7, step)[1] and "ended" in send(8)[1]
            with pytest.raises(Refused, match=r"401.*key is missing or wrong"):
                serve(gymnasium.make("Pendulum-v1"), url, key="wrong")
            with pytest.raises(Refused, match=r"413.*over the limit"):
                Link(url, KEY).exchange([dict(observation="A" * 2**24)])
            lost = requests.get(f"{url}/v1/step", headers={"Authorization": f"Bearer {KEY}"})
            assert (lost.status_code, lost.json()) == (404, {"error": "The one route is POST /v1/step."})
        finally:
            serve(gymnasium.make("Pendulum-v1"), url)

    pendulum = gymnasium.make("Pendulum-v1")
    env = dict(observation_space=pendulum.observation_space, action_space=pendulum.action_space, max_episode_steps=20)
    policy = dict(type="sac", collect=dict(steps=32, warmup_steps=32), learn=dict(batch_size=8), model=dict(hidden=[8]))
    result = train_with(external(url, env, 64, **policy), by_hand)
    assert (result.updates, result.final_eval["eval_length"]) == (32, 20)

    again = evaluate("run", 4, result.final_eval["seeds"][0], set={"env.id": "Pendulum-v1"})
    assert again["returns"] == pytest.approx(result.final_eval["returns"], rel=1e-4)
    with pytest.raises(ConfigError, match="env is external"):
        evaluate("run")


@pytest.mark.parametrize(
    "command",
    [[OLD_PYTHON, ROOT / "tests" / "support" / "dialling.py"], ["node", ROOT / "clients" / "cartpole.js"]],
    ids=["python 3.7", "javascript"],
)
def test_each_client_trains_and_is_told_of_the_end(command, url):
    if not shutil.which(command[0]):
        pytest.skip(f"there is no {command[0]}")
    env = os.environ | {"PYTHONPATH": str(ROOT / "clients")}
    result = train_with(
        external(url, env_steps=2048), lambda: subprocess.run([*command, url], env=env, check=True, timeout=200)
    )
    assert result.final_eval_return == 5 if command[0] == OLD_PYTHON else result.final_eval_return > 50
    assert load("run").act([1, 0, 0, 0]) in (0, 1)


@pytest.mark.parametrize(
    ("env", "sections", "words"),
    [
        (dict(action_space=None), {}, "needs observation_space and action_space"),
        (dict(id="CartPole-v1"), {}, "cannot go with a key that builds an env. Remove env.id"),
        (dict(manager=None), {}, "observation_space needs manager='external'"),
        (dict(observation_space=(4,)), {}, r"observation part 'observation' is \[4\]"),
        ({}, dict(system=dict(deterministic=True)), "cannot go with system.deterministic"),
        ({}, dict(policy=dict(type="es")), "as 'es' does"),
    ],
)
def test_what_cannot_work_is_refused_by_name(env, sections, words, url):
    with pytest.raises(ConfigError, match=words):
        train(external(url, env) | sections, serial=True)
