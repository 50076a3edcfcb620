"""What an env may have to itself: an index, a port and a folder."""

import shutil
import socket
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

EnvMode = Literal["collect", "eval"]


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
    """A port that nothing is bound to, and that no env which has yet to bind was given."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port: int = probe.getsockname()[1]
        if port not in promised:
            return port
