"""Finds a learner's machine, and the network interface on which it listens for the other learners."""

import socket
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from muster.core.http.client import is_loopback

_ANY_PORT = 9
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def machine_id() -> str:
    """Return an id that all containers of one Linux machine share, as they share its GPUs but not a host name."""
    return _BOOT_ID.read_text() if _BOOT_ID.exists() else socket.gethostname()


def address_of(coordinator_url: str | None) -> str:
    """Return the coordinator's IP address, as this machine dials it. IPv4 if it has both kinds."""
    host = urlsplit(coordinator_url).hostname if coordinator_url else "localhost"
    return str(min(socket.getaddrinfo(host, _ANY_PORT), key=lambda found: found[0] != socket.AF_INET)[4][0])


def interface_towards(addresses: list[str]) -> str:
    """Return the interface that leads to the coordinator, given the address at which each learner dials it.

    It is loopback only if all dial loopback: a learner on the coordinator's machine has to meet those elsewhere.
    """
    target = min(addresses, key=is_loopback)
    with socket.socket(socket.AF_INET6 if ":" in target else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((target, _ANY_PORT))  # this sends nothing, and only looks up the route
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, found in interfaces if any(entry.address.partition("%")[0] == own for entry in found))
