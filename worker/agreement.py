"""Checks that a worker has what its coordinator has: the same code, and the same packages."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from muster.core.config.bundle import Manifest
from muster.core.config.own_code import OwnCode
from muster.core.config.source import ConfigSource
from muster.core.data.provenance import Provenance
from muster.core.system.errors import ConfigError, explain
from muster.core.system.versions import version_of

_MAX_NAMED = 10


class OwnFault(ConfigError):
    """This worker was started with the wrong options, code or packages, which says nothing about the run."""


def with_code_of_run(source: ConfigSource, run: Manifest) -> ConfigSource:
    """Return the source with the run's code, or raise. That is the code that it has pinned, or else its files'."""
    if source.path is None or (source.code is not None and not _faults(source.code.manifest, run)):
        return source
    code = OwnCode.read(source.path)
    if run.config is not None:
        code = code.with_more(files=[name for name in run.files if name.endswith(".py") and name != run.config])
    if faults := _faults(code.manifest, run):
        more = f", and {len(faults) - _MAX_NAMED} more" if len(faults) > _MAX_NAMED else ""
        raise OwnFault(
            f"This worker's code is not the run's: {', '.join(faults[:_MAX_NAMED])}{more}. Start it with the --code "
            f"HASH that the coordinator printed, or put the files as they were at that start into {code.folder}. "
            "To train with edited code, stop the run and --resume it."
        )
    return replace(source, code=code)


def _faults(own: Manifest, run: Manifest) -> list[str]:
    faults = [f"{name} differs" for name in own.changes_from(run)]
    if run.config is not None:  # a script that gave a dict may import more than its run needs
        faults += [f"{name} is missing" for name in run.files if name not in own.files and name != run.config]
        faults += [f"{name} is no part of it" for name in own.files if name not in run.files and name != own.config]
    return faults


def other_versions(own: Provenance, run: Provenance) -> str | None:
    """Return a warning that names each version which is not the coordinator's, or None."""
    pairs = {name: (_release(version), _release(run.packages[name])) for name, version in own.packages.items()}
    pairs["Muster"] = own.muster, run.muster
    found = [f"{name} {ours}, not {theirs}" for name, (ours, theirs) in pairs.items() if ours != theirs]
    return f"Its versions are not the coordinator's: it has {'; '.join(found)}." if found else None


@contextmanager
def naming_missing_packages(run: Provenance) -> Iterator[None]:
    """If the block fails for want of a module, add the line that installs it to the error."""
    try:
        yield
    except Exception as error:
        module = re.search(r"No module named '(\w+)", str(error))
        if module is None:
            raise
        missing = [f"{name}=={_release(version)}" for name, version in run.packages.items() if not version_of(name)]
        if missing:
            advice = f"This machine lacks what the coordinator has. Run: pip install {shlex.join(missing)}"
        else:
            advice = f"If {module[1]} is a package of that name, run: pip install {module[1]}"
        raise OwnFault(f"{explain(error)}\n{advice}") from None


def _release(version: str) -> str:
    """Return a version without its build, such as torch's +cpu."""
    return version.partition("+")[0]
