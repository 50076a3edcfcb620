"""The learner keeps the thread count that trains faster. Time is simulated."""

import pytest
import torch

from muster.learner import threads
from muster.learner.threads import ThreadTuner


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(threads, "available_cores", lambda: 4)
    monkeypatch.setattr(threads, "wants_idle_core", lambda learner: True)
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def counts_used(seconds_with, lessons=2000):
    """`seconds_with(lesson)` maps a thread count to that lesson's time."""
    tuner, now, used = ThreadTuner(), 0.0, []
    for lesson in range(lessons):
        used.append(torch.get_num_threads())
        tuner.note(16 * (lesson > 5), now := now + seconds_with(lesson)[used[-1]])
    return used


@pytest.mark.parametrize(("with_four", "kept"), [(0.1, 4), (0.24, 1), (2.0, 1)])
def test_more_threads_are_kept_only_if_clearly_faster(with_four, kept):
    used = counts_used(lambda _: {1: 0.25, 4: with_four})
    assert 0.98 < used.count(kept) / len(used) < 1


def test_it_changes_its_mind_when_the_cores_fill_up():
    used = counts_used(lambda lesson: {1: 0.25, 4: 0.1 if lesson < 300 else 1.0})
    assert used[:300].count(4) > 270 and used[-1000:].count(1) > 980


def test_there_is_no_trial_unless_a_busy_learner_has_an_idle_core(monkeypatch):
    monkeypatch.setattr(threads, "wants_idle_core", lambda learner: False)
    assert set(counts_used(lambda _: {1: 0.25, 4: 0.1})) == {1}
