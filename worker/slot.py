"""What an env may have to itself: an index, a port and a folder."""

import shutil
import socket
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from muster.core.system.errors import ConfigError

EnvMode = Literal["collect", "eval"]

_TRIES = 1000


@dataclass(frozen=True)
class Slot:
    """Given to an `env.factory` that has a parameter named `slot`."""

    index: int
    """Small, and unique among the run's live envs on all machines. A restarted env keeps it."""
    port: int
    """Free on this host when the env is built."""
    seed: int
    workdir: Path
    """An empty folder. What the env's last life left there is beside it, in `<index>.previous`."""
    mode: EnvMode

    def make_workdir(self) -> None:
        previous = self.workdir.with_suffix(".previous")
        if self.workdir.exists():
            shutil.rmtree(previous, ignore_errors=True)
            with suppress(OSError):
                self.workdir.rename(previous)
        self.workdir.mkdir(parents=True, exist_ok=True)


def free_port(promised: Collection[int]) -> int:
    """Find a port that nothing is bound to, and that no env which has yet to bind was given."""
    for _ in range(_TRIES):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port: int = probe.getsockname()[1]
        if port not in promised:
            return port
    raise ConfigError(
        f"system.envs_per_collector: after {len(promised):,} envs, this machine has no free port for another slot. "
        "Use fewer envs, or an env.factory without a `slot` parameter."
    )
