"""Gets the user's code to workers that the user starts: over the network with `--code`, or through a file."""

import os
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from muster.core.config.bundle import Bundle
from muster.core.config.code import Json, restore_code, secrets_in, strip_code
from muster.core.config.layout import Layout
from muster.core.config.own_code import OwnCode
from muster.core.config.packing import pack_for_workers
from muster.core.config.source import BUNDLED, ConfigSource
from muster.core.http.client import Client
from muster.core.http.token import read_token
from muster.core.system.errors import ConfigError
from muster.core.system.versions import providers_of

if TYPE_CHECKING:
    from muster.worker.daemon import Contact

_CODE_FILE = "MUSTER_CODE_FILE"
"""Names a file in which the first coordinator leaves its code, for every later role. Compose's entrypoint sets it."""
_PATH_VARIABLES = ("MUSTER_TOKEN_FILE", "REQUESTS_CA_BUNDLE")


class Offer(NamedTuple):
    """How workers on other machines get a run's code."""

    options: str = ""
    """What their command needs for that."""
    bundle: Bundle | None = None
    notices: tuple[str, ...] = ()
    learner_options: str | None = None
    """What a learner's command needs, if that is something else."""

    def commands(self, url: str, layout: Layout) -> list[str]:
        """Return the commands that add workers to a run."""
        roles = {"learner": self.learner_options or self.options}
        if layout.needs_envs:
            roles["collector"] = self.options
        return [f"muster {role} --coordinator {url} {options}".rstrip() for role, options in roles.items()]


def offer_of(source: ConfigSource, config: Json) -> Offer:
    """Pack a pinned config's folder for `--code`. If that cannot be done, or need not be, offer `--config`."""
    code = source.own_code
    if not _needs_code(code, config):
        return Offer()
    if source.path is None:
        return Offer("--config FILE")
    if source.path.parent == BUNDLED.resolve():
        return Offer(f"--config {shlex.quote(source.path.stem)}")
    by_file = f"--config {shlex.quote(str(source.path))}"
    try:
        bundle, notices = pack_for_workers(code, [*secrets_in(config), _token()])
    except ConfigError as error:
        return Offer(by_file, notices=(f"They cannot fetch the code with --code, as {error}",))
    by_hash = f"--code {bundle.manifest.sha256}"
    if outside := ", ".join(_modules_from_outside(code)):
        lacks = f"{outside} is outside {code.folder}, so it is neither sent nor compared. Where it is, {by_hash} works."
        return Offer(by_file, bundle, (lacks, *notices))
    fetches = f"--code fetches {len(bundle.files):,} of the files in {code.folder}. With a copy, {by_file} works too."
    learner_options = by_file if _reads_from_here(config) else None
    return Offer(by_hash, bundle, (fetches, *notices), learner_options)


def _modules_from_outside(code: OwnCode) -> list[str]:
    """Return the modules that the code imports from other folders, and that pip has not installed."""
    elsewhere = [entry for entry in sys.path if not Path(entry).resolve().is_relative_to(code.folder)]
    found = [name for name in code.others - sys.stdlib_module_names if PathFinder.find_spec(name, elsewhere)]
    return sorted(name for name in found if not providers_of(name))


def _reads_from_here(config: Json) -> bool:
    """Return whether the learner reads stored runs by a relative path, which a fetched folder would not have."""
    given = [config["policy"].get(key) for key in ("init_from", "experience", "demonstrations")]
    paths = [path for each in given for path in (each if isinstance(each, list) else [each])]
    return any(isinstance(path, str | Path) and not Path(path).expanduser().is_absolute() for path in paths)


def _needs_code(code: OwnCode, config: Json) -> bool:
    """Return whether a config holds code, or its file imports some that may register or change its env."""
    try:
        restore_code(strip_code(config), None)
    except ConfigError:
        return True
    return code.config is not None and (
        len(code.files) > 1 or bool(code.others - sys.stdlib_module_names - {"easydict"})
    )


def _token() -> str:
    """Return the token if the environment gives it, as its file may then lie beside the config under any name."""
    try:
        return read_token(None) or ""
    except ConfigError:
        return ""


@contextmanager
def worker_source(
    config: str | None, sha256: str | None, contact: "Contact", run: Path | None
) -> Iterator[ConfigSource | None]:
    """Yield a worker's source of code: its `--config`, or what `--code` fetches. It works in the fetched folder."""
    if sha256 is None:
        source = None if config is None else with_left_code(ConfigSource.of(config))
        yield source and replace(source, code=source.code or OwnCode.read(source.path))
        return
    if config is not None:
        raise ConfigError("Give either --code or --config, not both.")
    if not re.fullmatch(r"[0-9a-f]{64}", sha256.strip().lower()):
        raise ConfigError(f"--code takes all 64 digits of the hash that the coordinator printed, not {sha256!r:.80}.")
    client = Client(contact.url, run, contact.patience_seconds)
    bundle, before = client.code(sha256.strip().lower()), Path.cwd()
    os.environ.update({name: str(before / os.environ[name]) for name in _PATH_VARIABLES if os.environ.get(name)})
    with tempfile.TemporaryDirectory(prefix="muster-code-", ignore_cleanup_errors=True) as folder:
        path = bundle.unpack(Path(folder).resolve())
        os.chdir(folder)
        try:
            yield ConfigSource(path)
        finally:
            os.chdir(before)


def with_left_code(source: ConfigSource) -> ConfigSource:
    """Return the source with the code that a coordinator has left for it, if there is any."""
    left = Path(os.environ.get(_CODE_FILE, ""))
    if source.path is None or not left.is_file():
        return source
    code = OwnCode.model_validate_json(left.read_bytes())
    return replace(source, code=code.moved_to(source.path.parent)) if code.config == source.path.name else source


def leave_code(code: OwnCode) -> None:
    if path := os.environ.get(_CODE_FILE):
        code.save(Path(path))
