"""Stores observations that are stacks of the latest frames with each frame once, whoever has stacked them."""

from typing import Any

import numpy as np

from muster.core.data.archive import Array

_LEAST_FRAME_BYTES = 64
"""Frames smaller than this are not worth the time that packing takes."""


def is_stacked(rows: Array) -> bool:
    """Return whether [rows, frames, ...] holds frame stacks, judging by the first two rows, of one episode."""
    is_large = rows.ndim > 2 and len(rows) > 1 and rows.shape[1] > 1 and rows[0, 0].nbytes >= _LEAST_FRAME_BYTES
    return is_large and bool(_follows(rows[:2])[1])


def pack_frames(rows: Array) -> dict[str, Any]:
    """Pack frame stacks. A row that shifts the previous one by a frame adds one frame, and any other all its own."""
    follows, size = _follows(rows), rows.shape[1]
    is_new = ~follows[:, None] | (np.arange(size) == size - 1)
    return {"frames": rows[is_new], "follows": follows, "size": size}


def unpack_frames(frames: Array, follows: Array, size: int) -> Array:
    ends = np.cumsum(np.where(follows, 1, size))
    return np.asarray(frames[ends[:, None] + np.arange(-size, 0)])


def _follows(rows: Array) -> Array:
    """Return whether each row is the previous one shifted by a frame. Bytes are compared, so NaN and -0 survive."""
    frames = np.ascontiguousarray(rows).reshape(*rows.shape[:2], -1).view(np.uint8)
    words = frames if frames.shape[2] % 8 else frames.view(np.uint64)
    return np.append(False, (words[1:, :-1] == words[:-1, 1:]).all(axis=(1, 2)))
