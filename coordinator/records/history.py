"""Reads `metrics.jsonl` as it grows, into curves whose size does not depend on the length of the run."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

AXES = ("env_steps", "seconds")
MAX_METRICS = 1000
"""The most metrics that are kept for each kind of row: so many from the env's info, and as many others."""
INFO_PREFIXES = ("info/", "final/", "eval_info/", "eval_final/")

_COLLECTED = "seconds/collected"
_CHUNK_BYTES = 2**19
_SKETCH_BYTES = 2**12
"""How much a sketch reads at each place in the file."""

_NUMBERS = {float, int}
_EMPTY = np.array([[0], [0], [np.inf], [-np.inf]])
"""A bucket's count, sum, lowest and highest value."""

Values = NDArray[np.float64]


@dataclass(frozen=True)
class Series:
    """One metric. Each point stands for neighbouring rows, and keeps their extremes so that no spike is lost."""

    env_steps: Values
    seconds: Values
    mean: Values
    low: Values
    high: Values


class History:
    def __init__(self, path: Path, points: int, wanted: Callable[[str], bool]) -> None:
        """Prepare to read the `wanted` metrics, into series of at most `points` points. `points` must be even."""
        self._path, self._points, self._wanted = path, points, wanted
        self._last_line = b""
        self._start_over()

    def advance(self) -> bool:
        """Read a few milliseconds' worth of new rows. Return whether there were any."""
        size, lines = self._next_lines()
        self._offset += sum(map(len, lines))
        self._last_line = lines[-1] if lines else self._last_line
        self.share_read = min(1.0, self._offset / size) if lines else 1.0
        self._add(lines)
        return bool(lines)

    def sketch(self) -> "History":
        """Make a rough history from a few rows at evenly spaced places, which is quick for a file of any size."""
        sketch = History(self._path, self._points, self._wanted)
        size, lines = self._path.stat().st_size, []
        with self._path.open("rb") as file:
            for place in range(0, size, max(1, size // self._points)):
                if place >= file.tell():
                    file.seek(place)
                    lines += file.readlines(_SKETCH_BYTES)  # the first is likely cut, and so damaged
        sketch._add(lines)
        return sketch

    def series(self) -> dict[str, Series]:
        return self._kinds["learn"].series() | self._kinds["eval"].series()

    @property
    def counts_updates(self) -> bool:
        """Whether the run has learned without any env step, so that the series have updates in place of those."""
        return self._kinds["learn"].counts_updates

    @property
    def has_left_out(self) -> bool:
        """Whether a wanted metric was ignored, as there are more than `MAX_METRICS`."""
        return any(buckets.has_left_out for buckets in self._kinds.values())

    def throughput(self) -> Series:
        return self._kinds["learn"].throughput()

    def _start_over(self) -> None:
        self._offset, self._last_line = 0, b""
        self.share_read = 0.0
        self._kinds = {kind: _Buckets(self._points, self._wanted) for kind in ("learn", "eval")}

    def _add(self, lines: list[bytes]) -> None:
        rows = list(map(parse_row, lines))
        for kind, buckets in self._kinds.items():
            own = [row for row in rows if row.get("kind") == kind]
            if own:
                buckets.add(own)

    def _next_lines(self) -> tuple[int, list[bytes]]:
        """Return the file's size and its next whole lines. A half-written last line is left for later."""
        try:
            with self._path.open("rb", buffering=_CHUNK_BYTES) as file:
                file.seek(self._offset - len(self._last_line))
                if file.read(len(self._last_line)) != self._last_line:  # it was cut back, or is another run's
                    self._start_over()
                    file.seek(0)
                lines = [line for line in file.readlines(_CHUNK_BYTES) if line.endswith(b"\n")]
                return file.seek(0, os.SEEK_END), lines
        except FileNotFoundError:
            self._start_over()
            return 0, []


class _Buckets:
    """Rows of one kind, `_width` to a bucket. When all buckets are full, each pair becomes one."""

    def __init__(self, size: int, wanted: Callable[[str], bool]) -> None:
        self._size, self._wanted = size, wanted
        self._rows, self._width = 0, 1
        self._columns = {name: _EMPTY.repeat(size, axis=1) for name in (*AXES, "updates", "lag", _COLLECTED)}
        self._counts: Counter[bool] = Counter()
        """How many metrics are kept, by whether they are from the env's info."""
        self.has_left_out = False

    def add(self, rows: list[dict[str, Any]]) -> None:
        while self._rows + len(rows) > self._size * self._width:
            self._merge_pairs()
        places = np.arange(self._rows, self._rows + len(rows)) // self._width
        self._rows += len(rows)
        for name in sorted(filter(self._wanted, set().union(*rows) - self._columns.keys())):
            is_info = name.startswith(INFO_PREFIXES)
            if self._counts[is_info] < MAX_METRICS:
                self._counts[is_info] += 1
                self._columns[name] = _EMPTY.repeat(self._size, axis=1)
            else:
                self.has_left_out = True
        for name, (count, total, low, high) in self._columns.items():
            values = _values_of(rows, name)
            is_finite = np.isfinite(values)
            at, values = places[is_finite], values[is_finite]
            np.add.at(count, at, 1.0)
            np.add.at(total, at, values)
            np.minimum.at(low, at, values)
            np.maximum.at(high, at, values)

    @property
    def counts_updates(self) -> bool:
        return bool(self._columns["updates"][1].any() and not self._columns["env_steps"][1].any())

    def axes(self) -> tuple[Values, Values]:
        steps, seconds = (_mean(self._columns[name]) for name in AXES)
        return steps, seconds

    def throughput(self) -> Series:
        """Return the env steps per second, by when batches were collected: a learner that catches up takes no step.

        Batches that are open together may fill at the same moment, so each rate is taken over that many.
        """
        steps, seconds = self.axes()
        collected, lag = (_mean(self._columns[name]) for name in (_COLLECTED, "lag"))
        seconds = np.fmax.accumulate(np.fmin(seconds, collected))  # the rows of release 4d4c5d4 have only `seconds`
        spans = np.ceil((np.nan_to_num(lag).clip(0, self._rows) + 1) / self._width).astype(int)
        starts = np.arange(self._size) - spans
        taken, passed = steps - steps[starts.clip(0)], seconds - seconds[starts.clip(0)]
        moved = (starts >= 0) & (passed > 0) & (taken >= 0)
        rate = taken[moved] / passed[moved]
        return Series(steps[moved], seconds[moved], rate, rate, rate)

    def series(self) -> dict[str, Series]:
        steps, seconds = self.axes()
        if self.counts_updates:
            steps = _mean(self._columns["updates"])
        found = {}
        for name, column in self._columns.items():
            mean = _mean(column)
            kept = np.isfinite(steps + seconds + mean)
            if name not in AXES and kept.any() and self._wanted(name):
                found[name] = Series(*(values[kept] for values in (steps, seconds, mean, *column[2:])))
        return found

    def _merge_pairs(self) -> None:
        self._width *= 2
        for column in self._columns.values():
            count, total, low, high = column.reshape(4, -1, 2)
            column[:, : self._size // 2] = count.sum(1), total.sum(1), low.min(1), high.max(1)
            column[:, self._size // 2 :] = _EMPTY


def _values_of(rows: list[dict[str, Any]], name: str) -> Values:
    """Return a metric's value in each row, or NaN. This runs for every cell of the file, hence the loops in C."""
    cells = list(map(dict.get, rows, repeat(name), repeat(np.nan)))
    if not set(map(type, cells)) <= _NUMBERS:
        cells = [cell if type(cell) in _NUMBERS else np.nan for cell in cells]
    return np.fromiter(cells, float, len(cells))


def _mean(column: Values) -> Values:
    """Return each bucket's mean, or NaN where it is empty."""
    count, total = column[:2]
    return np.asarray(total / np.where(count, count, np.nan))


def parse_row(line: bytes) -> dict[str, Any]:
    """Parse a line of `metrics.jsonl`. A damaged line gives an empty row."""
    try:
        row = from_json(line, cache_strings="keys")
    except ValueError:
        return {}
    return row if isinstance(row, dict) else {}
