"""Stores observations that are stacks of the latest frames with each frame once, whoever has stacked them."""

from typing import Any

import numpy as np

from muster.core.data.archive import Array

_LEAST_FRAME_BYTES = 64
"""With less, the time is worth more than the bytes."""


def is_stacked(rows: Array) -> bool:
    """Of [rows, frames, ...], judged by the first two rows, which are of one episode."""
    is_large = rows.ndim > 2 and len(rows) > 1 and rows.shape[1] > 1 and rows[0, 0].nbytes >= _LEAST_FRAME_BYTES
    return is_large and bool(_follows(rows[:2])[1])


def pack_frames(rows: Array) -> dict[str, Any]:
    """A row that is the one before it, moved on by a frame, adds only that frame. Any other adds all of its own."""
    follows, size = _follows(rows), rows.shape[1]
    is_new = ~follows[:, None] | (np.arange(size) == size - 1)
    return {"frames": rows[is_new], "follows": follows, "size": size}


def unpack_frames(frames: Array, follows: Array, size: int) -> Array:
    ends = np.cumsum(np.where(follows, 1, size))
    return np.asarray(frames[ends[:, None] + np.arange(-size, 0)])


def _follows(rows: Array) -> Array:
    """[rows], by their bytes, so that nothing changes: not a NaN, and not the sign of a zero."""
    frames = np.ascontiguousarray(rows).reshape(*rows.shape[:2], -1).view(np.uint8)
    words = frames if frames.shape[2] % 8 else frames.view(np.uint64)
    return np.append(False, (words[1:, :-1] == words[:-1, 1:]).all(axis=(1, 2)))
