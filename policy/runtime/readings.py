"""What counts as a bad reading: the one rule that a loaded agent, an ONNX model and a C step all apply."""

import numpy as np

from muster.core.data.archive import Array, Arrays
from muster.core.data.spaces import Space
from muster.core.system.errors import BadValue

Ranges = dict[str, tuple[Array, Array]]


def sound_ranges(parts: dict[str, Space]) -> Ranges:
    """Return the lowest and the highest sound reading of each part that can have a bad one, in the part's dtype.

    Both are scalars, or have the part's shape. A Box may leave its bounds, as those of many envs do.
    """
    ranges = {}
    for name, space in parts.items():
        if space.kind == "discrete":
            low, high = space.bounds
        elif np.dtype(space.dtype).kind == "f":
            low, high = np.array([-1, 1]) * space.largest_reading
        else:
            continue
        ranges[name] = np.array(low, space.dtype), np.array(high, space.dtype)
    return ranges


def refuse_bad_readings(raw: Arrays, ranges: Ranges) -> None:
    """Raise if a part, which is [rows, ...], has a value outside its range. NaN is outside any range."""
    for name, (low, high) in ranges.items():
        part = raw[name]
        is_sound = (part >= low) & (part <= high)
        if is_sound.all():
            continue
        row, *index = np.argwhere(~is_sound)[0].tolist()
        place = f"{name!r}{index or ''}" + (f" of env {row}" if len(part) > 1 else "")
        wanted = f"a finite number within ±{high:.0e}" if part.dtype.kind == "f" else "a value of its discrete space"
        raise BadValue(
            f"Bad reading: {place} is {part[row][tuple(index)]}, and must be {wanted}. "
            "The agent's memory is as it was, so you can go on with the next reading."
        )
