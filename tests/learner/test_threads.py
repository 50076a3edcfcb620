"""The learner keeps the thread count that trains faster. Time is simulated."""

from types import SimpleNamespace

import pytest
import torch

from muster.learner import threads
from muster.learner.threads import ThreadTuner
from tests.support.lessons import CHOICES, VECTOR, noise_lessons

UPDATES = 10


@pytest.fixture
def counts_used(monkeypatch):
    def simulate(seconds_with, lessons=2000, collecting_seconds=0.0, is_on=True):
        """Each lesson's thread count at each update, on four cores. Collectors fill three as each lesson begins.

        `seconds_with(lesson)` maps a thread count to the time that the whole lesson would take with it.
        """
        now, own, idle, used, count = 0.0, 0.0, 0.0, [], [1]
        monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: now, process_time=lambda: own))
        monkeypatch.setattr(threads, "_idle_seconds", lambda: idle)
        monkeypatch.setattr(threads, "available_cores", lambda: 4)
        monkeypatch.setattr(torch, "get_num_threads", lambda: count[-1])
        monkeypatch.setattr(torch, "set_num_threads", count.append)
        tuner = ThreadTuner(is_on=is_on)
        for lesson in range(lessons):
            tuner.before_lesson()
            used.append([])
            collected_at = now + collecting_seconds
            for _ in range(UPDATES):
                used[-1].append(count[-1])
                seconds = seconds_with(lesson)[count[-1]] / UPDATES
                free = max(0, min(seconds, now + seconds - collected_at))
                now, own, idle = now + seconds, own + seconds + free * (count[-1] - 1), idle + free * (4 - count[-1])
                tuner.after_update()
            tuner.after_lesson(UPDATES * (lesson > 5))
        return used

    return simulate


def share(used, count):
    return used.count([count] * UPDATES) / len(used)


@pytest.mark.parametrize(("with_four", "kept"), [(0.1, 4), (0.24, 1), (2.0, 1)])
def test_more_threads_are_kept_only_if_clearly_faster(with_four, kept, counts_used):
    assert 0.97 < share(counts_used(lambda _: {1: 0.25, 4: with_four}), kept) < 1


def test_it_changes_its_mind_when_more_threads_become_slower(counts_used):
    used = counts_used(lambda lesson: {1: 0.25, 4: 0.1 if lesson < 300 else 1.0})
    assert share(used[:300], 4) > 0.9 and share(used[-1000:], 1) > 0.98


def test_more_threads_join_after_the_first_update_during_which_no_collector_worked(counts_used):
    used = counts_used(lambda _: {1: 1.0, 4: 0.5}, collecting_seconds=0.29)
    assert used[0] == used[-1] == [1] * 4 + [4] * 6


@pytest.mark.parametrize("case", [dict(collecting_seconds=1), dict(is_on=False)])
def test_they_never_join_without_an_idle_core_or_against_the_config(case, counts_used):
    assert share(counts_used(lambda _: {1: 0.25, 4: 0.1}, **case), 1) == 1


def test_a_taped_update_reaches_the_hook():
    calls = []
    for trainer, lesson, fragments in noise_lessons(dict(type="ppo", learn=dict(epochs=3)), VECTOR, CHOICES):
        calls.clear()
        assert trainer.learn(lesson, fragments, lambda: calls.append(1))[0] == len(calls) == 3
