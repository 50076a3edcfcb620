"""A parent ends the children that have stopped running, and no others. Each test's parent is a fresh process."""

import ctypes
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import time

import pytest

from muster.core.system import pulse
from muster.entry.launch.children import Child, ExitReport, end_all, wait_for_any
from muster.entry.launch.failures import stop_for
from muster.entry.launch.node import Node

LEASE_SECONDS = 1.0


def behave(how):
    pulse.hold_to(0 if "setting up" in how else LEASE_SECONDS)
    if "suspended" in how:
        os.kill(os.getpid(), signal.SIGSTOP)
    (ctypes.PyDLL(None) if "keeps the GIL" in how else ctypes.CDLL(None)).sleep(60)


def only_the_stuck_are_ended():
    stuck = ["suspended", "suspended while setting up", "keeps the GIL"]
    children = [
        Child(how, behave, how, lease_seconds=LEASE_SECONDS) for how in (*stuck, "slow", "keeps the GIL, setting up")
    ]
    while len(wait_for_any(children, 0.05)) < len(stuck):
        time.sleep(0.05)
    asleep = children[-2]
    os.kill(asleep.process.pid, signal.SIGSTOP)  # a laptop's sleep: the child and its parent stand still together
    wait_for_any(children, 0)
    time.sleep(2 * LEASE_SECONDS)
    wait_for_any(children, 0)
    os.kill(asleep.process.pid, signal.SIGCONT)

    assert [child.name for child in wait_for_any(children, 0)] == stuck
    assert all(child.exit_report() is None and "silence of over 1 s" in child.death for child in children[:3])
    end_all(children)


def more_children_than_windows_waits_on():
    wait = multiprocessing.connection.wait

    def as_on_windows(handles, timeout=None):
        assert len(handles) <= 63
        return wait(handles, timeout)

    multiprocessing.connection.wait = as_on_windows
    children = [Child(str(index), time.sleep, 60, lease_seconds=10) for index in range(69)]
    children.append(Child("last", ExitReport, 0, "done", lease_seconds=10))
    while not (done := wait_for_any(children, 0.05)):
        pass
    assert [child.exit_report() for child in done] == [ExitReport(0, "done")]
    end_all(children[:-1])


def only_kills_from_outside_are_the_machines_fault():
    node, reports = Node(None, 10), {}
    node.start("killed", signal.raise_signal, signal.SIGKILL)
    node.start("crashes", os._exit, 7)
    while node.children:
        reports |= node.exit_reports(0.05)
    faults = {name: stop_for({name: report}).failure.is_machine_fault for name, report in reports.items()}
    assert faults == dict(killed=True, crashes=False)


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends POSIX signals")
@pytest.mark.parametrize(
    "scenario",
    [only_the_stuck_are_ended, more_children_than_windows_waits_on, only_kills_from_outside_are_the_machines_fault],
)
def test_a_parent_watches_its_children(scenario):
    subprocess.run([sys.executable, __file__, scenario.__name__], check=True, timeout=50)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
