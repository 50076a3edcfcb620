"""The options that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from muster.core.config.source import ConfigSource

Config = Annotated[str, Argument(metavar="CONFIG", help="A config file, or a bundled config's name.")]
Seed = Annotated[int | None, Option(help="Replaces the config's seed.")]
Dir = Annotated[Path | None, Option(help="The run folder. By default a new one under runs/.")]
Changes = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Changes one setting. Repeatable.")]
Resume = Annotated[bool, Option("--resume", help="Continue --dir, or the newest unfinished run of this config.")]
Host = Annotated[str, Option(help="The address to listen on. 0.0.0.0 lets other machines join.")]
Port = Annotated[int, Option(min=0, max=65535, help="The port to listen on. 0 takes a free one.")]
Code = Annotated[str | None, Option(metavar="FILE", help="Your config file. It supplies code only.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def source_of(config: str, changes: list[str] | None = None, seed: int | None = None) -> "ConfigSource":
    from muster.core.config.source import ConfigSource, parse_change

    seeded = {} if seed is None else {"seed": seed}
    return ConfigSource.of(config).changed(dict(map(parse_change, changes or [])) | seeded)


def code_of(config: str | None) -> "ConfigSource | None":
    return None if config is None else source_of(config)
