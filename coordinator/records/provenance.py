"""Writes down what made a run, with no secret and no environment variable."""

import platform
import re
from contextlib import suppress
from datetime import datetime, timezone

import gymnasium

from muster.core.config.own_code import OwnCode
from muster.core.config.settings import EnvSettings
from muster.core.data.folder import RunFolder, read_json, write_json
from muster.core.data.provenance import Provenance
from muster.core.system.errors import DamagedFile
from muster.core.system.files import sync_file
from muster.core.system.packages import package_of
from muster.core.system.versions import installed, muster_version, packages_of

_FORMAT_VERSION = 1
_SIMULATORS = {"mujoco": "mujoco", "box2d": "Box2D", "ALE": "ale_py", "envpool": "envpool"}
"""The module that is behind an env, by a word in its id, its entry point or its manager."""


def provenance_of(code: OwnCode, env: EnvSettings) -> Provenance:
    packages = packages_of({*code.others, *_modules_behind(env)})
    return Provenance.here(packages, code.manifest.sha256 if code.files else None)


def record_start(folder: RunFolder, code: OwnCode, offered_hash: str | None, env_steps: int) -> None:
    """Add this start of a coordinator to `provenance.json`. If that file is damaged, it begins again."""
    earlier = None
    with suppress(DamagedFile):
        earlier = read_json(folder.provenance).get("starts")
    start = {
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "env_steps": env_steps,
        **code.origin.model_dump(),
        "code": code.manifest.model_dump() if code.files else None,
        "folder_sha256": offered_hash,
        "muster": muster_version(),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "packages": installed(),
    }
    starts = [*earlier, start] if isinstance(earlier, list) else [start]
    write_json(folder.provenance, {"format_version": _FORMAT_VERSION, "starts": starts})
    sync_file(folder.provenance)


def _modules_behind(env: EnvSettings) -> set[str]:
    """Return the top-level modules that provide an env, as far as that is known without building it."""
    spec = gymnasium.registry.get((env.id or "").rpartition(":")[2])
    entry = spec.entry_point if spec else env.factory
    path = entry if isinstance(entry, str) else package_of(entry)
    words = re.findall(r"\w+", f"{env.id} {path} {env.manager}")
    return {re.split("[.:]", path)[0], *(_SIMULATORS[word] for word in words if word in _SIMULATORS)}
