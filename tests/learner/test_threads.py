"""The learner takes the cores that other processes leave idle. Time is simulated."""

import time
from types import SimpleNamespace

import pytest
import torch

from muster.learner import threads
from muster.learner.threads import IdleCores


@pytest.fixture
def threads_under(monkeypatch):
    def simulate(loads, cores, least=1):
        """Return the thread count after each second, in which other processes keep so many cores busy."""
        now, others, counts, used = 0.0, 0.0, [least], []
        monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: now))
        monkeypatch.setattr(threads, "_others_seconds", lambda: others)
        monkeypatch.setattr(threads, "available_cores", lambda: cores)
        monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
        monkeypatch.setattr(torch, "set_num_threads", counts.append)
        idle_cores = IdleCores()
        for load in loads:
            now, others = now + 1, others + load
            idle_cores.adjust_threads()
            used.append(counts[-1])
        return used

    return simulate


def test_threads_follow_the_idle_cores_up_and_down(threads_under):
    assert threads_under([0.1, 0.6, 1.4, 3.0, 4.0, 0.4], cores=4) == [4, 3, 3, 1, 1, 4]


def test_threads_stay_between_those_of_the_config_and_four(threads_under):
    assert threads_under([0, 15], cores=16, least=2) == [4, 2]
    assert threads_under([0, 15], cores=16, least=8) == [8, 8]


def test_a_container_on_a_busy_host_keeps_one_thread(threads_under):
    assert threads_under([30], cores=2) == [1]


def test_the_learners_own_work_is_not_counted_as_load(monkeypatch):
    monkeypatch.setattr(threads, "time", SimpleNamespace(process_time=time.process_time))
    before = threads._others_seconds()
    threads.time.process_time = lambda: time.process_time() + 1000
    assert threads._others_seconds() - before == pytest.approx(-1000, abs=100)
