"""Starts and stops processes, so that none outlives the one that started it."""

import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import psutil

_DYING_SECONDS = 5.0
_OWN_MARK = "MUSTER_FAMILY"
_WITHOUT_GC = "import gc; gc.disable(); "
"""A prefix for `python -c` that takes a second off imports. The module turns garbage collection on again."""
RUN_MODULE = (
    "import sys; sys.path.sort(key=''.__eq__); "  # '' is the working directory, which goes last
    "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)
"""For `python -c`. Under `-m`, a `queue.py` in the working directory would hide the real one, and 3.10 has no `-P`."""
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGHUP", "SIGINT", "SIGTERM", "SIGBREAK")]
HANG_UP, BROKEN_PIPE = 1, 13
"""The numbers of SIGHUP and SIGPIPE, which Windows does not define."""


def maths_threads() -> int:
    """Return the maths threads for each process: `OMP_NUM_THREADS`, or 1, as the processes already fill the cores."""
    return int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or 1)


def thread_settings() -> dict[str, str]:
    """Return the environment variables that hold NumPy and torch to `maths_threads`, if set before they load."""
    return {name: os.environ.get(name) or str(maths_threads()) for name in _THREAD_VARIABLES}


class Spawned(subprocess.Popen[bytes]):
    """A module run with a pipe each way. It gets no Ctrl-C from the terminal: its parent tells it when to go.

    A mark in its environment passes to all that it starts. That finds a simulator whose parent has died,
    though Windows has no process groups to kill, and on POSIX the simulator may have left its group.
    """

    def __init__(self, module: str, *arguments: object) -> None:
        self._mark = f"MUSTER_FAMILY_{secrets.token_hex(8).upper()}"
        options: dict[str, Any] = {"env": os.environ | thread_settings() | {self._mark: "1", _OWN_MARK: self._mark}}
        if sys.platform == "win32":
            options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
        else:
            options["start_new_session"] = True
        command = [sys.executable, "-c", _WITHOUT_GC + RUN_MODULE, module, *map(str, arguments)]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)

    def end(self) -> None:
        """Kill the process and all that it started. When this returns, their ports and locks are free."""
        kill_tree(self.pid, self._mark)
        self.wait()


def own_mark() -> str:
    """Return the environment mark that this `Spawned` process's descendants bear."""
    return os.environ[_OWN_MARK]


def kill_tree(pid: int, mark: str | None = None) -> None:
    """Kill a process that we started, with all that it started. It may have died already."""
    family = list(_marked(mark)) if mark else []
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        family += [root, *root.children(recursive=True)]
    family = [process for process in family if process.pid != os.getpid()]
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    if sys.platform != "win32" and pid != os.getpid():
        with suppress(ProcessLookupError, PermissionError):  # orphans are still in its process group
            os.killpg(pid, signal.SIGKILL)
    deadline = time.monotonic() + _DYING_SECONDS
    while any(is_alive(process.pid) for process in family) and time.monotonic() < deadline:
        time.sleep(0.005)


def _marked(mark: str) -> Iterator[psutil.Process]:
    born = psutil.Process().create_time()
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.create_time() >= born and mark in process.environ():  # no older one descends from us
                yield process


def abandon(exit_status: int, mark: str | None = None) -> NoReturn:
    """Exit at once, from any thread, whatever the main thread is stuck in."""
    kill_tree(os.getpid(), mark)
    os._exit(exit_status)


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def exit_with_parent(parent_pid: int, mark: str | None = None) -> None:
    def watch() -> None:
        while is_alive(parent_pid):
            time.sleep(0.5)
        abandon(1, mark)

    threading.Thread(target=watch, name="parent watch", daemon=True).start()


def describe_exit(code: int) -> str:
    if code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code:#x}" if code >= 2**30 else f"exited with code {code}"  # a Windows status


@contextmanager
def on_stop_signals(handler: Callable[[int], None] | None) -> Iterator[None]:
    """Call `handler` on Ctrl-C, SIGTERM and a terminal's hang-up. Outside the main thread, this does nothing."""
    previous = {}
    if handler is not None and threading.current_thread() is threading.main_thread():
        for number in _STOP_SIGNALS:
            is_under_nohup = number == HANG_UP and signal.getsignal(number) == signal.SIG_IGN
            if not is_under_nohup:
                previous[number] = signal.signal(number, lambda received, _: handler(received))
    try:
        yield
    finally:
        for number, original in previous.items():
            signal.signal(number, original)
