"""Reads a simulator's request, and refuses all that must not reach the policy. docs/external.md has the protocol."""

import base64
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import ConfigDict, Field
from werkzeug.exceptions import BadRequest

from muster.collector.envs.checks import Arrivals, find_faults
from muster.collector.envs.gym_adapter import Crash
from muster.collector.envs.info import InfoReader, names_in
from muster.core.config.settings import MAX_ENVS, EnvSettings
from muster.core.data.spaces import MASK, Flattener, Route, Spaces
from muster.core.http.bodies import MAX_CONTAINERS, parse_json, validate
from muster.core.system.errors import BadValue, MusterError
from muster.core.system.fail_fast import FailFastModel

Asked = Literal["reset", "action"] | None
"""The kind of call that an env got last. The protocol's word for a call is an order."""


class Entry(FailFastModel):
    """One env's answer to its last call."""

    model_config = ConfigDict(extra="allow", strict=True)

    observation: Any = None
    reward: float | None = None
    terminated: bool | None = None
    truncated: bool | None = None
    info: dict[str, Any] | None = None
    failed: Annotated[str, Field(max_length=2000)] | None = None
    """Instead of all the others: why the step has failed."""


class Message(FailFastModel):
    model_config = ConfigDict(extra="allow", strict=True)

    simulator: Annotated[str, Field(min_length=1, max_length=100)]
    request: Annotated[int, Field(ge=0, lt=2**63)]
    envs: Annotated[list[Entry], Field(max_length=MAX_ENVS)]

    @classmethod
    def read(cls, body: bytes, max_containers: int = MAX_CONTAINERS) -> "Message":
        """Parse a body. Unknown fields are refused here, as `extra="forbid"` would build an error for each."""
        message = validate(cls, parse_json(body, max_containers))
        if message.model_extra:
            raise _unknown_field("", message.model_extra)
        for place, entry in enumerate(message.envs):
            if entry.model_extra:
                raise _unknown_field(f"envs.{place}.", entry.model_extra)
        return message


def containers_needed(spaces: Spaces, envs: int) -> int:
    """Return a generous bound on the JSON lists and objects in a request of this many envs."""
    in_observation = sum(len(part.shape) * math.prod(part.shape[:-1]) + 8 for part in spaces.observation.values())
    return MAX_CONTAINERS + envs * (in_observation + 64)


def _unknown_field(prefix: str, fields: dict[str, Any]) -> BadRequest:
    return BadRequest(f"{prefix}{next(iter(fields)):.100}: there is no such field.")


class Answers(NamedTuple):
    """What a request's envs did, as arrays. The `envs` of both `Arrivals` are indices into the request."""

    resets: Arrivals | None
    steps: Arrivals | None
    info_names: set[str]
    failed: dict[int, Crash]


class Reader:
    """Checks the entries of requests against the spaces, and turns them into arrays."""

    def __init__(self, spaces: Spaces, settings: EnvSettings) -> None:
        self._may_fail = settings.failure_reward is not None
        self._spaces, self._flatten = spaces, Flattener(spaces)
        self._read_info, self._names = InfoReader(settings.info_keys), list(spaces.stored)
        self._images = [
            (spaces.routes[name], part.shape) for name, part in spaces.observation.items() if part.dtype == "uint8"
        ]

    def read(self, entries: Sequence[Entry], asked: Sequence[Asked]) -> Answers:
        failed = {place: Crash(entry.failed) for place, entry in enumerate(entries) if entry.failed is not None}
        for place in failed:
            if not self._may_fail or asked[place] != "action":
                raise BadRequest(f"envs.{place}.failed: this is for a step, in a run with env.failure_reward.")
        resets, steps = (self._arrivals(entries, asked, kind, failed) for kind in ("reset", "action"))
        names = {name for entry in entries[:1] for name in names_in(entry.info or {})}
        return Answers(resets, steps, names, failed)

    def _arrivals(
        self, entries: Sequence[Entry], asked: Sequence[Asked], kind: str, failed: dict[int, Crash]
    ) -> Arrivals | None:
        """Return the good answers to one kind of call. Steps that gave NaN are added to `failed`, if they may fail."""
        places = [place for place, each in enumerate(asked) if each == kind and place not in failed]
        rows = []
        for place in places:
            try:
                rows.append(self._row(entries[place], is_step=kind == "action"))
            except (MusterError, ValueError, TypeError, OverflowError) as error:
                raise BadRequest(f"envs.{place}: {error}") from None
        if not rows:
            return None
        parts, *columns = zip(*rows, strict=True)
        observation = {name: np.array([row[index] for row in parts]) for index, name in enumerate(self._names)}
        arrivals = Arrivals(np.array(places), observation, *map(np.array, columns))
        faults = find_faults(arrivals, self._spaces)
        for row, fault in faults.items():
            if not self._may_fail or kind != "action" or fault.is_bad_value:
                raise BadRequest(f"envs.{places[row]}: {fault.cause}")
            failed[places[row]] = fault
        return arrivals.without(faults)

    def _row(self, entry: Entry, *, is_step: bool) -> tuple[Any, ...]:
        for name in ("observation", "reward", "terminated", "truncated") if is_step else ("observation",):
            if getattr(entry, name) is None:
                raise BadValue(f"{name} is missing. It is required after {'an action' if is_step else 'a reset'}.")
        if not is_step and (entry.reward or entry.terminated or entry.truncated):
            raise BadValue("it was told to reset, and a reset has no reward and no end.")
        info, observation = entry.info or {}, entry.observation
        if MASK in info and self._spaces.mask_in is None:
            raise BadValue(
                f"it has an {MASK}, but the run's first observation had none, or its actions are not discrete."
            )
        for route, shape in self._images:
            observation = _with_image(observation, route, shape)
        parts = self._flatten(observation, info)
        return parts, entry.reward or 0.0, bool(entry.terminated), bool(entry.truncated), self._read_info(info)[0]


def _with_image(value: Any, route: Route, shape: tuple[int, ...]) -> Any:
    """Return the observation with the image at `route` decoded, if it came as base64."""
    if route:
        try:
            value[route[0]] = _with_image(value[route[0]], route[1:], shape)
        except (LookupError, TypeError):  # the flattener names what is missing
            return value
    elif isinstance(value, str):
        data = base64.b64decode(value, validate=True)
        if len(data) != np.prod(shape):
            raise BadValue(f"an image has {len(data):,} bytes, but its space has the shape {shape}.")
        return np.frombuffer(data, np.uint8).reshape(shape)
    return value
