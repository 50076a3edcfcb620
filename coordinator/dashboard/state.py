"""What the page is told at each update, besides the curves."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from muster.core.config.code import Json, restore_code
from muster.core.config.dotted import dotted
from muster.core.data.folder import RunFolder, read_json
from muster.core.protocol.status import Status
from muster.core.protocol.verdict import best_scores, cautions, command_line, duration, restarts, speed, verdict
from muster.core.system.errors import ConfigError, DamagedFile
from muster.core.system.timing import shares_of

_FRESH_SECONDS = 60.0
_FRESH_NOTICES = 3
_UNKNOWN_FILE = "YOUR_CONFIG.py"


def page_state(status: Status, folder: RunFolder) -> dict[str, Any]:
    roles = [name.partition("/")[0] for name in status.phase_seconds]
    fresh = [notice for notice in status.notices if time.time() - (notice.time or 0) < _FRESH_SECONDS]
    config = read_json(folder.config)
    return {
        "status": status,
        "verdict": verdict(status)._asdict(),
        "cautions": list(cautions(status)),
        "fresh_notices": [] if status.phase == "ended" else fresh[-_FRESH_NOTICES:],
        "speed": speed(status),
        "time": duration(status.seconds),
        "restarts": restarts(status),
        "time_shares": {role: shares_of(status.phase_seconds, role) for role in roles},
        "policy": _policy(status, folder, config),
        "config": dotted(config),
    }


def _policy(status: Status, folder: RunFolder, config: Json) -> dict[str, Any] | None:
    """Describe the best policy, or else the final one, with the commands that use it. None until there is either."""
    if status.best_version is not None and folder.best.exists():
        path, about = folder.best, f"The best is version {status.best_version}, which scored {best_scores(status)}."
    elif status.phase == "ended" and folder.final.exists():
        path, about = folder.final, f"The final policy is version {status.version}. No evaluation has scored it."
    else:
        return None
    path = Path(status.dir, path.name)
    code = ["--config", _config_file(folder)] if _has_code(config) else []
    outputs = [["--output", "policy.onnx"]]
    if len(status.groups) > 1:  # each is a model of its own
        outputs = [["--group", group, "--output", f"{group}.onnx"] for group in status.groups]
    commands = [command_line("muster", "eval", path, *code)]
    commands += (command_line("muster", "export", path, *code, *output) for output in outputs)
    return {"path": str(path), "about": about, "commands": commands}


def _has_code(config: Json) -> bool:
    try:
        restore_code(config, None)
    except ConfigError:
        return True
    return False


def _config_file(folder: RunFolder) -> str:
    """Return the path of the run's config, or a placeholder if it was a dict or was not recorded."""
    with suppress(DamagedFile, LookupError):
        return str(read_json(folder.provenance)["starts"][-1]["config_file"] or _UNKNOWN_FILE)
    return _UNKNOWN_FILE
