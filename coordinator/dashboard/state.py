"""What the page is told at each update, besides the curves."""

import time
from typing import Any

from muster.core.config.dotted import dotted
from muster.core.data.folder import RunFolder, read_json
from muster.core.protocol.status import Status
from muster.core.protocol.verdict import cautions, duration, speed, verdict
from muster.core.system.timing import shares_of

_FRESH_SECONDS = 60.0
_FRESH_NOTICES = 3


def page_state(status: Status, folder: RunFolder) -> dict[str, Any]:
    roles = [name.partition("/")[0] for name in status.phase_seconds]
    fresh = [notice for notice in status.notices if time.time() - (notice.time or 0) < _FRESH_SECONDS]
    return {
        "status": status,
        "verdict": verdict(status)._asdict(),
        "cautions": list(cautions(status)),
        "fresh_notices": [] if status.phase == "ended" else fresh[-_FRESH_NOTICES:],
        "speed": speed(status),
        "time": duration(status.seconds),
        "time_shares": {role: shares_of(status.phase_seconds, role) for role in roles},
        "config": dotted(read_json(folder.config)),
    }
