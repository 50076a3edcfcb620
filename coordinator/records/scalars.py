"""Names the numbers of a metric row, as TensorBoard and the trackers show them."""

from typing import Any


def scalars(row: dict[str, Any]) -> dict[str, float]:
    """Return a row's numbers as `learn/NAME` or `eval/NAME`. A name that has a slash keeps its own prefix."""
    return {
        name if "/" in name else f"{row['kind']}/{name}": value
        for name, value in row.items()
        if isinstance(value, int | float) and name != "env_steps"
    }
