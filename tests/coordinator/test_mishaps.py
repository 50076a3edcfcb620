"""Runs that must carry on, or end with a cause, where they could have hung or quietly gone wrong."""

import dataclasses

import numpy as np
import pytest
import torch

from muster.learner.trainer import Trainer
from muster.worker.worker import WorkerOptions
from tests.support.envs import Counter
from tests.support.policies import VERSION, ActVersion, CountVersions
from tests.support.runs import metrics
from tests.support.spy import seen_batches, spy_policy
from tests.support.turns import Turns


def counting(env_steps=160, policy=VERSION, every_steps=None):
    return dict(
        env=dict(factory=Counter, kwargs=dict(actions=1000, lengths=(1000,) if every_steps is None else (3,))),
        policy=dict(type=policy, eval=dict(episodes=1, every_steps=every_steps)),
        stop=dict(env_steps=env_steps),
        system=dict(collectors=1, envs_per_collector=2),
    )


def test_after_an_error_in_collect_mode_the_same_envs_carry_on(tmp_path):
    calls = iter(range(10**6))

    class Stumbles(ActVersion):
        def act(self, inputs, command):
            assert next(calls) != 21, "a passing fault"
            return super().act(inputs, command)

    config = counting(policy=dataclasses.replace(VERSION, collect=Stumbles))
    with Turns(config, tmp_path / "run") as turns:
        status = turns.run(rounds=100)

    assert (status.stop_reason, status.env_steps) == ("env_steps", 160)
    assert "a passing fault" in status.notices[-1].text


def test_an_evaluation_that_was_due_is_forgotten_if_the_resumed_run_has_none(tmp_path):
    with Turns(counting(every_steps=16), tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.evaluations_due)
    with Turns(
        counting(every_steps=16) | dict(policy=dict(type=VERSION, eval=dict(episodes=1, every_steps=None))),
        tmp_path / "run",
        resume=True,
    ) as turns:
        assert turns.run(rounds=100).stop_reason == "env_steps"


def test_a_second_learner_stands_by_until_the_first_has_gone(tmp_path, monkeypatch):
    lessons, learn = [], Trainer.learn
    monkeypatch.setattr(
        Trainer, "learn", lambda self, lesson, *rest: lessons.append(lesson.version) or learn(self, lesson, *rest)
    )
    with Turns(counting(), tmp_path / "run") as turns:
        turns.start(WorkerOptions("learner", "spare", source=turns.workers["learner"].options.source))
        turns.run(until=lambda: turns.ledger.version == 6)
        assert lessons == [0, 1, 2, 3, 4, 5, 6]
        turns.workers["learner"].leave()
        assert turns.run(without=["learner"]).version == 10


def test_an_evaluation_that_kills_whoever_plays_it_fails_the_run(tmp_path):
    with Turns(counting(10**6, every_steps=16), tmp_path / "run") as turns:
        for pid in range(5):
            turns.run(until=lambda: turns.workers["evaluator"].holding)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("os.getpid", lambda pid=pid: pid)
                turns.replace("evaluator")
                turns.workers["evaluator"].turn(0)
        assert "died in an evaluation" in turns.coordinator.status().error


def test_a_collector_that_outlives_a_change_of_config_plays_new_streams(tmp_path):
    class Switch:
        def __getattr__(self, name):
            return getattr(self.link, name)

    def connect(link):
        switch.link = link
        return switch

    def config(env_steps):
        return counting(env_steps) | dict(env=dict(id="CartPole-v1"), policy=spy_policy(tmp_path / "seen", max_lag=0))

    switch = Switch()
    first = Turns(config(128), tmp_path / "run", wrap_link=connect)
    first.run(until=lambda: first.ledger.version == 1)
    first.coordinator.close()
    with Turns(config(256), tmp_path / "run", resume=True, wrap_link=connect) as second:
        second.workers["collector-0"] = first.workers["collector-0"]
        second.run()

    before, *after = (set(batch.stream.tolist()) for batch in seen_batches(tmp_path / "seen"))
    assert len(after) == 3 and not before & set.union(*after)


class KeepsAllSorts(CountVersions):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.scalar, self.array, self.tensor = 0.0, None, None

    def learn(self, batch, command):
        kept = {"scalar": np.float32, "array": np.ndarray, "tensor": torch.Tensor}
        is_whole = all(isinstance(getattr(self, name), kind) for name, kind in kept.items())
        self.scalar, self.array, self.tensor = np.float32(self.scalar + 1), np.ones(2), torch.ones(2)
        return {"is_whole": is_whole, "scalar": self.scalar}


def test_numbers_arrays_and_tensors_come_back_from_a_checkpoint_as_what_they_were(tmp_path):
    config = counting(64, dataclasses.replace(VERSION, learn=KeepsAllSorts)) | dict(checkpoint=dict(every_seconds=1e-9))
    with Turns(config, tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.version == 2)
        turns.replace("learner")
        turns.run()
    assert [(row["is_whole"], row["scalar"]) for row in metrics(tmp_path / "run", "learn")] == [
        (0, 1),
        (1, 2),
        (1, 3),
        (1, 4),
    ]
