"""How much memory this process may use, and how it gets it."""

import ctypes
import platform
import sys
from pathlib import Path, PurePosixPath

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """glibc returns large blocks to the system as they are freed, and each update then pays to fault them in again.

    With images that is a quarter of an update's time. This keeps up to 256 MiB for the next.
    """
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_M_MMAP_THRESHOLD, 2**25)  # the most that it accepts
        set_option(_M_TRIM_THRESHOLD, 2**28)


def memory_limit(root: Path = Path("/")) -> tuple[int, str]:
    """Return the lowest memory limit in bytes, and words for whose it is: the machine's, a job's or the shell's."""
    limits = [(int(psutil.virtual_memory().total), "this machine has")]
    limits += [(limit, "this container or job may use") for limit in _cgroup_limits(root)]
    if sys.platform == "linux":  # other systems have no such limit, or do not enforce it
        import resource

        for kind, flag, counted in ((resource.RLIMIT_AS, "-v", "vms"), (resource.RLIMIT_DATA, "-d", "data")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                used = psutil.Process().memory_info()
                room = max(0, limit - getattr(used, counted))
                limits.append((used.rss + room, f"`ulimit {flag}` lets this process hold"))
    return min(limits)


def _cgroup_limits(root: Path) -> list[int]:
    """Return the memory limits of this process's cgroup and its ancestors, in either version of cgroups."""
    limits = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = PurePosixPath(group.lstrip("/"))
            limits += [_read(root / "sys/fs/cgroup" / controllers / each / name) for each in (own, *own.parents)]
    return [int(limit) for limit in limits if limit.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
