"""Turns the actions that a policy chose into those that its env takes."""

from typing import Any

import numpy as np

from muster.core.data.archive import Array
from muster.core.data.spaces import Space
from muster.core.system.errors import ConfigError


class EnvActions:
    """Converts the policy's actions to the env's: offset if discrete, scaled and clipped if a Box."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._low, self._high = space.bounds
        self._centre, self._radius = space.centre_and_radius
        self._parts = [(EnvActions(part), part, span) for _, part, span in space.spans]
        self._is_whole = np.dtype(space.dtype).kind != "f"

    def each(self, action: Array) -> list[object]:
        if self._parts:
            columns = [convert.each(part) for convert, part in self._split(action)]
            return [self._space.nest(values) for values in zip(*columns, strict=True)]
        rows = self.in_rows(action)
        return list(rows) if self._space.shape or self._space.kind == "box" else rows.tolist()

    def in_rows(self, action: Array) -> Any:
        space = self._space
        if self._parts:
            return space.nest([convert.in_rows(part) for convert, part in self._split(action)])
        action = self._shaped(action)
        if space.kind != "box":
            if space.kind == "discrete" and action.dtype.kind == "f":
                raise ConfigError(
                    f"policy: its actions are {action.dtype}, but the env's action space is {space}. "
                    "Use a policy that is made for discrete actions."
                )
            return (action + self._low).astype(space.dtype)
        action = np.minimum(np.maximum(self._centre + self._radius * action, self._low), self._high)
        return np.asarray(action.round() if self._is_whole else action, space.dtype)

    def _split(self, action: Array) -> "list[tuple[EnvActions, Array]]":
        action = self._shaped(action)
        return [
            (convert, action[:, span] if part.kind == "box" else action[:, span].astype(np.int64))
            for convert, part, span in self._parts
        ]

    def _shaped(self, action: Array) -> Array:
        space = self._space
        try:
            return action.reshape(len(action), *space.shape)
        except ValueError:
            raise ConfigError(
                f"policy: its actions have the shape {action.shape[1:]}, which does not fit the env's action "
                f"space {space}. Use a policy that is made for such actions."
            ) from None
