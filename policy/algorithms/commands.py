"""Keeps a command mode from sending a value that a built-in algorithm would log and never use."""

from collections.abc import Iterator
from typing import Any

from muster.core.config.schedule import Schedule
from muster.core.config.section import Section
from muster.core.protocol.messages import Command
from muster.core.system.errors import ConfigError
from muster.policy.contract import LearnMode


def check_command(mode: LearnMode[Any], command: Command, *, also_reads: tuple[str, ...] = ()) -> None:
    """The mode reads every schedule from the command, and `also_reads`. It takes other numbers from its settings."""
    if not _is_built_in(type(mode)):  # a user's subclass may read any key
        return
    for place, name, value in _fixed_numbers(mode.settings, "policy", command.keys() - set(also_reads)):
        if command[name] != value:
            raise ConfigError(
                f"{place}.{name} is {value} for the whole run, but the command mode sends {name}={command[name]}. "
                "Set it in the config, or read it in a learn mode of your own."
            )


def _fixed_numbers(section: Section, place: str, names: set[str]) -> Iterator[tuple[str, str, float | None]]:
    """Those with one of these names. A user's own settings are left out, as the user's own modes read them."""
    for name, value in vars(section).items():
        if name in ("collect", "learn", "replay"):
            yield from _fixed_numbers(value, f"{place}.{name}", names)
        elif name in names and isinstance(value, int | float | None) and _is_built_in_number(section, name):
            yield place, name, value


def _is_built_in_number(section: Section, name: str) -> bool:
    built_in = next(kind for kind in type(section).__mro__ if _is_built_in(kind))
    field = getattr(built_in, "model_fields", {}).get(name)
    return field is not None and field.annotation != Schedule | None


def _is_built_in(kind: type) -> bool:
    return kind.__module__.startswith(("muster.policy.", "muster.core."))
