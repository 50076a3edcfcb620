"""Writes a trainer's whole state to the exchange, and reads the newest whole one back."""

from collections.abc import Sequence
from typing import Any

from muster.core.archive import Format
from muster.core.errors import DamagedFile, Fatal
from muster.core.exchange import Exchange, file_name
from muster.core.messages import Checkpoint
from muster.core.service import Desk

_FORMAT = Format("checkpoint", 1)


def save(exchange: Exchange, task: str, state: dict[str, Any]) -> Checkpoint:
    name = exchange.write(file_name("checkpoints", task, f"v{state['version']}"), _FORMAT.dump(state))
    return Checkpoint(version=state["version"], files=[name])


def load_newest(exchange: Exchange, checkpoints: Sequence[Checkpoint], desk: Desk) -> dict[str, Any]:
    problems = []
    for checkpoint in checkpoints:
        name = checkpoint.files[0]
        try:
            state = _FORMAT.load(exchange.read(name), name)
        except DamagedFile as error:
            problems.append(str(error))
            continue
        if problems:
            desk.warn(f"{' '.join(problems)} Going on from the checkpoint of version {checkpoint.version}.")
        return state
    raise Fatal(f"No checkpoint can be read. {' '.join(problems)} Start a new run with policy.init_from.")
