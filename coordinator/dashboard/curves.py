"""The curves that the page draws. Nothing is read until a page asks for them."""

import threading
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from muster.coordinator.records.history import INFO_PREFIXES, History, Series

_POINTS = 512
_READ_SECONDS = 0.5
_SENT_UNASKED = 64
_NOT_DRAWN = ("kind", "version", "updates", "episodes", "agent_steps", "seeds", "returns")


class Curves:
    def __init__(self, path: Path) -> None:
        self._history = History(path, _POINTS, lambda name: name not in _NOT_DRAWN and not name.startswith("seconds/"))
        self._reading = threading.Lock()
        self._curves, self._is_sketch, self._share_read = _curves_of(self._history), False, 0.0

    def latest(self, in_sight: Collection[str] | None = None) -> dict[str, Any]:
        """Read on for a moment, and return the curves. Until a long file is read to its end, they are a sketch.

        Of very many metrics, the later ones come only by name, unless they are `in_sight` or that is None.
        While one thread reads, the others get what was read before.
        """
        if self._reading.acquire(blocking=False):
            try:
                self._catch_up()
            finally:
                self._reading.release()
        series, rest = self._curves
        names = sorted(series, key=lambda name: name.startswith(INFO_PREFIXES))
        sent = {*names[:_SENT_UNASKED], *(names if in_sight is None else in_sight)}
        metrics = {name: _as_json(series[name]) if name in sent else None for name in names}
        return {"share_read": self._share_read, "metrics": metrics, **rest}

    def _catch_up(self) -> None:
        history, deadline = self._history, time.monotonic() + _READ_SECONDS
        while history.advance() and time.monotonic() < deadline:
            pass
        if history.share_read == 1:
            self._curves, self._is_sketch = _curves_of(history), False
        elif not self._is_sketch:
            self._curves, self._is_sketch = _curves_of(history.sketch()), True
        self._share_read = history.share_read


def _curves_of(history: History) -> tuple[dict[str, Series], dict[str, Any]]:
    return history.series(), {
        "throughput": _as_json(history.throughput()),
        "counts_updates": history.counts_updates,
        "has_left_out": history.has_left_out,
    }


def _as_json(series: Series) -> dict[str, list[float]]:
    """Turn a series into lists, without `low` and `high` if they equal the mean."""
    left_out = ("low", "high") if np.array_equal(series.low, series.high) else ()
    return {name: values.tolist() for name, values in vars(series).items() if name not in left_out}
