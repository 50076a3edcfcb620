"""Describes an env's observations and actions in a form that can be sent, stored and compared.

However nested an observation is, inside Muster it is a flat dict of arrays, its *parts*. A part is named
by its path, as in `"camera.left"`. A plain observation is the one part `"observation"`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import Any, Literal

import numpy as np
from pydantic import ConfigDict, Field, field_validator

from muster.core.config.code import differences
from muster.core.data.archive import Array
from muster.core.system.errors import BadValue, ConfigError
from muster.core.system.fail_fast import FailFastModel

MASK = "action_mask"
PLAIN = "observation"
STATE = "$state"
UNNAMED = ""
"""The name of the one group of an env that has one agent."""
TOO_LARGE = 1e19
"""A larger number has no square in float32, so no loss or variance could be computed from it."""

_ARRAY_KINDS = {"Box", "Discrete", "MultiDiscrete", "MultiBinary"}
_WIDER = {"bool": "int8", "uint16": "int32", "uint32": "int64", "uint64": "int64", "float16": "float32"}
"""Torch lacks some operations on these types, so such observations are kept in another."""

Route = tuple[str | int, ...]


class Space(FailFastModel):
    """One array. A discrete space holds whole numbers from `low` to `high`, both included."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")

    kind: Literal["box", "discrete", "binary", "mixed"]
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    """The lower bounds: flat, or a single value where all are equal. `high` has the same form."""
    high: tuple[float, ...]
    frames: int = Field(default=1, exclude=True)
    """Above 1 if the first axis is a stack of the latest observations, which a replay stores once each."""

    parts: "tuple[tuple[Route, Space], ...]" = ()
    """The parts of a `mixed` space, a Dict or Tuple of actions. A policy gives them end to end in one float vector."""

    @classmethod
    def box(cls, shape: tuple[int, ...], low: Any = -np.inf, high: Any = np.inf, dtype: Any = "f4") -> "Space":
        return cls.of("box", shape, low, high, dtype)

    @classmethod
    def of(cls, kind: Any, shape: tuple[int, ...], low: Any, high: Any, dtype: Any) -> "Space":
        def compact(bound: Any) -> tuple[float, ...]:
            flat = np.broadcast_to(np.asarray(bound, np.float64), shape).ravel()
            return tuple((flat[:1] if (flat == flat[:1]).all() else flat).tolist())

        return cls(kind=kind, shape=shape, dtype=np.dtype(dtype).name, low=compact(low), high=compact(high))

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def bounds(self) -> tuple[Array, Array]:
        """`low` and `high` in full. A bound as large as float32's largest number counts as none."""
        low, high = np.resize(self.low, self.shape), np.resize(self.high, self.shape)
        return np.where(low < -1e30, -np.inf, low), np.where(high > 1e30, np.inf, high)

    @property
    def centre_and_radius(self) -> tuple[Array, Array]:
        """The offset and scale that map [-1, 1] onto the bounds. An unbounded entry gets 0 and 1."""
        low, high = self.bounds
        is_bounded = np.isfinite(low) & np.isfinite(high)
        low, high = np.where(is_bounded, low, -1.0), np.where(is_bounded, high, 1.0)
        return (low + high) / 2, (high - low) / 2

    @property
    def largest_reading(self) -> float:
        """The largest size that a sound value has: `TOO_LARGE`, or a finite bound beyond that."""
        bounds = np.abs(self.bounds)
        return float(bounds[np.isfinite(bounds)].max(initial=TOO_LARGE))

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    @property
    def choices(self) -> list[int]:
        """How many values each entry of a discrete space can take."""
        counts = (int(high - low + 1) for low, high in zip(cycle(self.low), cycle(self.high), strict=False))
        return list(islice(counts, math.prod(self.shape)))

    @property
    def picture_axis(self) -> int | None:
        """The axis of an image's height, with its width next and channels on the others. None for a non-image."""
        if self.kind != "box" or (len(self.shape) < 3 and self.dtype != "uint8"):
            return None
        sides = {axis: min(self.shape[axis : axis + 2]) for axis in reversed(range(len(self.shape) - 1))}
        return max((axis for axis, side in sides.items() if side >= 16), key=sides.__getitem__, default=None)

    @property
    def spans(self) -> "list[tuple[Route, Space, slice]]":
        """Each part, with its place in the vector."""
        ends = np.cumsum([part.size for _, part in self.parts]).tolist()
        return [(route, part, slice(end - part.size, end)) for (route, part), end in zip(self.parts, ends, strict=True)]

    def nest(self, values: Sequence[Any]) -> Any:
        """Arrange one value for each part into the env's own dicts and tuples."""
        return nest([(route, value) for (route, _), value in zip(self.parts, values, strict=True)])

    def __str__(self) -> str:
        if self.parts:
            kind = "Dict" if isinstance(self.parts[0][0][0], str) else "Tuple"
            return f"{kind}({', '.join(f'{path_of(route)}: {part}' for route, part in self.parts)})"
        if self.kind == "discrete":
            return f"MultiDiscrete({self.choices})" if self.shape else f"Discrete({self.choices[0]})"
        return f"Box({self.shape}, {self.dtype})" if self.kind == "box" else f"MultiBinary({self.shape})"


class Spaces(FailFastModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")

    observation: dict[str, Space]
    routes: dict[str, Route]
    """The keys that lead to each part in the env's own observation."""
    action: Space
    mask_in: Literal["observation", "info"] | None = None
    """Where the env gives its legal-action mask. One from its `action_masks` method is put in `info`."""
    state: Space | None = None
    """The extra state that a central critic sees. Only learn mode gets it, as the part `STATE`."""
    critic_only: dict[str, Space] = Field(default_factory=dict, exclude=True)
    """In the spaces that modes get: the parts of `policy.model.critic_only`, which are then not in `observation`."""
    groups: "dict[str, Group]" = Field(default_factory=dict)
    """The groups of an env with several agents. `observation` then has all groups' arrays, a row for each agent."""
    takes_turns: bool = False
    """Whether only one of those agents acts in a step."""

    @classmethod
    def of(cls, observation_space: Any, action_space: Any, info: Mapping[str, Any]) -> "Spaces":
        """Describe Gymnasium's spaces, or old Gym's. `info` is from a reset, and may show a mask."""
        with_mask = dict(_leaves(observation_space, ()))
        leaves = {route: leaf for route, leaf in with_mask.items() if route[:1] != (MASK,)}
        mask_in: Any = "observation" if len(leaves) < len(with_mask) else "info" if MASK in info else None
        routes = {path_of(route) or PLAIN: route for route in leaves}
        if not routes or len(routes) < len(leaves):
            raise ConfigError(f"env: {observation_space} is empty, or two of its paths read alike.")
        action = _describe_action(action_space)
        if mask_in and action.kind != "discrete":
            raise ConfigError(f"env: it gives an {MASK}, which needs discrete actions, not {action}.")
        advice = _how_to_drop(leaves)
        parts = {name: _describe(leaves[routes[name]], f"observation part {name!r}", advice) for name in sorted(routes)}
        for name, part in parts.items():
            parts[name] = part.model_copy(update={"dtype": _WIDER.get(part.dtype, part.dtype)})
        return cls(observation=parts, routes=routes, action=action, mask_in=mask_in)

    @field_validator("observation")
    @classmethod
    def _without_rewards(cls, parts: dict[str, Space]) -> dict[str, Space]:
        """Drop the rewards and flags that multi-agent runs of release 4d4c5d4 stored among the parts."""
        return {name: part for name, part in parts.items() if not name.endswith(("/$reward", "/$flags"))}

    @property
    def by_group(self) -> "dict[str, Group]":
        """`groups`, or for an env of one agent its one unnamed group."""
        return self.groups or {UNNAMED: Group(agents=[UNNAMED], spaces=self)}

    @property
    def agents(self) -> list[str]:
        """All agents, group by group. An env's answer has their rewards and flags in this order."""
        return [agent for group in self.by_group.values() for agent in group.agents]

    @property
    def group_spans(self) -> dict[str, slice]:
        """Each group's place among `agents`."""
        ends = np.cumsum([len(group.agents) for group in self.by_group.values()]).tolist()
        return dict(zip(self.by_group, map(slice, [0, *ends], ends), strict=False))

    @property
    def stored(self) -> dict[str, Space]:
        """All parts of the observation, and after them the mask if there is one."""
        parts = self.observation | self.critic_only
        if self.mask_in is None:
            return parts
        return parts | {MASK: Space.of("binary", (sum(self.action.choices),), 0, 1, bool)}

    @property
    def privileged(self) -> dict[str, Space]:
        """All that critics see and the actor does not: the `critic_only` parts, and a central critic's state."""
        return self.critic_only | ({} if self.state is None else {STATE: self.state})

    def nest(self, parts: Mapping[str, Array]) -> Any:
        """Undo `Flattener`: return an observation in the env's own dicts and tuples."""
        leaves = [(route, parts[name]) for name, route in self.routes.items()]
        return nest([*leaves, ((MASK,), parts[MASK].astype(np.int8))] if self.mask_in == "observation" else leaves)

    def differences(self, expected: "Spaces") -> str:
        """Describe how these spaces differ from `expected`. Return an empty string if they do not."""
        ignored = {"takes_turns"}  # which earlier releases did not store
        found = differences(self.model_dump(exclude=ignored), expected.model_dump(exclude=ignored))
        return "; ".join(f"{key} is {change}" for key, change in found.items())

    def has_legal_action(self, masks: Array) -> Array:
        """[rows]: whether each mask leaves a choice for every entry of the action."""
        if not self.action.shape:
            return np.asarray(masks.any(axis=1))
        starts = np.cumsum([0, *self.action.choices[:-1]])
        return np.asarray(np.logical_or.reduceat(masks, starts, axis=1).all(axis=1))


class Group(FailFastModel):
    """Agents that share one set of weights."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")

    agents: list[str]
    spaces: Spaces


Spaces.model_rebuild()


class Flattener:
    """Takes an env's observations apart into the arrays of `Spaces.stored`."""

    def __init__(self, spaces: Spaces) -> None:
        self._mask_in = spaces.mask_in
        self._parts = [
            (name, spaces.routes[name], space.shape, np.dtype(space.dtype))
            for name, space in spaces.observation.items()
        ]
        self._mask_size = sum(spaces.action.choices) if spaces.mask_in else 0

    def __call__(self, observation: Any, info: Mapping[str, Any]) -> list[Array]:
        arrays = []
        for name, route, shape, dtype in self._parts:
            value = observation
            try:
                for key in route:
                    value = value[key]
            except (LookupError, TypeError):
                raise BadValue(f"the observation has no {name!r}, though its space has.") from None
            array = as_declared(value, dtype, name)
            if array.shape != shape:
                if array.size != 1 or np.prod(shape) != 1:
                    raise BadValue(f"{name!r} has shape {array.shape}, but its space has {shape}.")
                array = array.reshape(shape)
            arrays.append(array)
        if self._mask_in:
            arrays.append(self._mask(info, observation))
        return arrays

    def _mask(self, info: Mapping[str, Any], observation: Any) -> Array:
        given = info.get(MASK, observation.get(MASK) if self._mask_in == "observation" else None)
        if given is None:  # harmless after an episode's last step, and reported as an error anywhere else
            return np.zeros(self._mask_size, bool)
        is_in_pieces = isinstance(given, tuple | list) and given and np.ndim(given[0])
        mask = np.asarray(np.hstack(given) if is_in_pieces else given).ravel()
        legal = mask.astype(bool, copy=False)
        if mask.size != self._mask_size or (legal is not mask and np.count_nonzero(legal != mask)):
            raise BadValue(
                f"{MASK} is {show(given)}, with {mask.size} entries, but there are {self._mask_size} actions. "
                "It takes True or False for each action, and not the indices of the legal ones."
            )
        return legal


def as_declared(value: Any, dtype: np.dtype[Any], name: str) -> Array:
    """Convert a value to an array of `dtype`. Raise if that changes it, other than by rounding to a float."""
    if type(value) is np.ndarray and value.dtype == dtype:  # as nearly always
        return value
    try:
        array = np.asarray(value)
        if array.dtype.kind == "O" and value is not None:
            array = array.astype(np.float64)
        if array.dtype.kind in "biuf":
            return array.astype(dtype, copy=False) if dtype.kind == "f" else _as_whole(array, dtype, name)
    except (TypeError, ValueError):
        pass
    raise BadValue(f"{name!r} is {show(value)}, but its space holds {dtype} numbers.")


def _as_whole(array: Array, dtype: np.dtype[Any], name: str) -> Array:
    if np.can_cast(array.dtype, dtype):
        return array.astype(dtype)
    with np.errstate(invalid="ignore"):
        whole = array.astype(dtype)
    if np.count_nonzero(is_changed := whole != array):
        raise BadValue(
            f"{name!r} holds {array[is_changed][0]}, which its space's type would turn into {whole[is_changed][0]}, "
            f"as it is stored as {dtype}. Declare a type that fits the values, such as float32."
        )
    return whole


def show(value: Any) -> str:
    """Describe a value that an env gave, for an error message."""
    kind = f"an array of shape {value.shape}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
    return "None" if value is None else f"{kind}, {' '.join(repr(value).split()):.80}"


def _kinds(space: Any) -> set[str]:
    return {base.__name__ for base in type(space).__mro__}


def _leaves(space: Any, route: Route) -> Iterator[tuple[Route, Any]]:
    if _kinds(space) & {"Dict", "Tuple"}:
        children = space.spaces.items() if isinstance(space.spaces, Mapping) else enumerate(space.spaces)
        for key, child in children:
            yield from _leaves(child, (*route, key))
    else:
        yield route, space


def path_of(route: Route) -> str:
    return ".".join(map(str, route))


def nest(leaves: list[tuple[Route, Any]]) -> Any:
    """Build nested dicts and tuples with each value at its route."""
    if not leaves[0][0]:
        return leaves[0][1]
    branches: dict[str | int, list[tuple[Route, Any]]] = {}
    for route, value in leaves:
        branches.setdefault(route[0], []).append((route[1:], value))
    nested = {key: nest(branch) for key, branch in branches.items()}
    return nested if isinstance(leaves[0][0][0], str) else tuple(nested[key] for key in sorted(nested))


def _describe_action(space: Any) -> Space:
    if not _kinds(space) & {"Dict", "Tuple"}:
        return _describe(space, "the action space")
    if not _has_plain_branches(space):
        raise ConfigError(f"env: the action space {space} has an empty part, or a key that is no string.")
    parts = tuple((route, _describe(leaf, f"action part {path_of(route)!r}")) for route, leaf in _leaves(space, ()))
    low, high = (np.concatenate([part.bounds[side].ravel() for _, part in parts]) for side in (0, 1))
    return Space.of("mixed", low.shape, low, high, "f4").model_copy(update={"parts": parts})


def _has_plain_branches(space: Any) -> bool:
    if not _kinds(space) & {"Dict", "Tuple"}:
        return True
    keys, children = (space.spaces, space.spaces.values()) if "Dict" in _kinds(space) else ((), space.spaces)
    return bool(children) and all(isinstance(key, str) for key in keys) and all(map(_has_plain_branches, children))


def _how_to_drop(leaves: dict[Route, Any]) -> str:
    """Return advice on dropping the top-level observation parts that hold anything but arrays."""
    unfit = {route[:1] for route, leaf in leaves.items() if not _kinds(leaf) & _ARRAY_KINDS}
    kept = list(dict.fromkeys(route[0] for route in leaves if route[:1] not in unfit and route))
    line = f"env.wrappers=[lambda env: gymnasium.wrappers.FilterObservation(env, {kept})]"
    return f" To drop {' and '.join(repr(key) for keys in sorted(unfit) for key in keys)}, set {line}" if kept else ""


def _describe(space: Any, what: str, advice: str = "") -> Space:
    kinds = _kinds(space)
    if "Box" in kinds:
        return Space.box(space.shape, space.low, space.high, space.dtype)
    if "MultiBinary" in kinds:
        return Space.of("binary", space.shape, 0, 1, np.int8)
    if kinds & {"Discrete", "MultiDiscrete"}:
        start, count = getattr(space, "start", 0), space.n if "Discrete" in kinds else space.nvec
        return Space.of("discrete", np.shape(count), start, start + count - 1, np.int64)
    raise ConfigError(
        f"env: {what} is {space!s:.200}. Muster handles Box, Discrete, MultiDiscrete and MultiBinary, and "
        f"Dict and Tuple spaces of those.{advice or ' Wrap the env to give one of them, in env.wrappers.'}"
    )
