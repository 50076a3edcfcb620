"""Learners that do not match are told how, before they exchange a gradient."""

import os
import threading
from types import SimpleNamespace

import pytest
import torch

from muster.core.protocol.messages import LearnerTask, Place
from muster.core.system.errors import ConfigError, MusterError
from muster.learner.peers import Peers
from muster.worker.service import GaveUp, WorkerSignals

TASK = LearnerTask(id="1.1", place=Place(group="1.2", rank=0, members=["first", "second"]))


def peers_that_hear(*replies):
    """Each reply is the second learner's note, or "" while it is silent, or None once the group is gone."""
    signals, left = WorkerSignals(), list(replies)

    def swap_notes(notes, seconds):
        reply = left.pop(0)
        return None if reply is None else notes.given | ({notes.wanted[1]: reply} if reply else {})

    return Peers(SimpleNamespace(signals=signals, swap_notes=swap_notes), torch.device("cpu"), 10), signals


def test_other_kinds_of_device_are_refused():
    peers, _ = peers_that_hear("cuda")
    with pytest.raises(ConfigError, match="first has cpu; second has cuda"):
        peers.join(TASK)


def test_a_wait_names_who_is_late_and_ends_with_the_group_and_other_lessons_are_refused():
    peers, signals = peers_that_hear("", None, "version 4")
    with pytest.raises(GaveUp):
        peers.join(TASK)
    assert signals.activity == "waiting for second"
    with pytest.raises(MusterError, match="first has version 3; second has version 4"):
        peers.agree("version 3")


def test_a_learner_that_cannot_leave_its_team_ends(monkeypatch, caplog):
    ended = threading.Event()
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: ended.wait(30))
    monkeypatch.setattr(os, "_exit", lambda status: status and ended.set())
    peers = Peers(SimpleNamespace(signals=WorkerSignals()), torch.device("cpu"), 0.01)
    peers._team = "1.2"
    peers.leave()
    assert ended.is_set() and "Leaving the team of learners took over 0.01 s" in caplog.text
