"""Chains a config's preprocessing steps over the parts of an observation."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from muster.core.config.code import resolve
from muster.core.config.section import Positive, Section, validate
from muster.core.data.spaces import STATE, Group, Space, Spaces
from muster.core.system.errors import ConfigError
from muster.policy.observations.normalizers import ObservationNormalizer
from muster.policy.observations.preprocess import BUILT_IN, Preprocessor, is_vector
from muster.policy.settings import PreprocessStep
from muster.policy.tensors import Tensors


class NormalizeOptions(Section):
    clip: Positive = 10.0
    """The most standard deviations that a value may be from the mean."""
    variance_floor: Positive = 1e-8
    optional: bool = False
    """Do nothing, in place of refusing, where no part of the observation is a vector."""


@dataclass(frozen=True)
class _Step:
    """A step whose type and options are checked. `preprocessor` is None for the two that need none."""

    at: str
    kind: Any
    keys: list[str] | None
    preprocessor: type[Preprocessor] | None
    options: dict[str, Any]


def check_steps(steps: list[PreprocessStep]) -> list[_Step]:
    """Check all of the preprocessing steps that can be checked before the env's spaces are known."""
    checked = []
    for index, step in enumerate(steps):
        at, options, preprocessor = f"policy.preprocess.{index}", dict(step.model_extra or {}), None
        if step.type == "normalize":
            if index != len(steps) - 1:
                raise ConfigError(f"{at}: put normalize last. Its statistics change, so steps are stored before it.")
            options = dict(validate(NormalizeOptions, options, at))
        elif step.type != "select" or options or not step.keys:
            preprocessor = _find(step.type, f"{at}.type")
            if preprocessor.Options is not None:
                options = dict(validate(preprocessor.Options, options, at))
            try:
                inspect.signature(preprocessor).bind(None, **options)
            except TypeError as error:
                raise ConfigError(f"{at}: {preprocessor.__name__}(space, ...) {error}.") from None
        checked.append(_Step(at, step.type, step.keys, preprocessor, options))
    return checked


def _find(name: Any, key: str) -> type[Preprocessor]:
    if isinstance(name, str) and ":" not in name:
        if name not in BUILT_IN:
            raise ConfigError(f"{key}: {name!r} is not one of {', '.join(BUILT_IN)}, normalize.")
        return BUILT_IN[name]
    found = resolve(name, key)
    if not (isinstance(found, type) and issubclass(found, Preprocessor)):
        raise ConfigError(f"{key}: {found!r} is not a subclass of muster.policy.Preprocessor.")
    return found


class Pipeline:
    """The preprocessing that runs for each env. Normalization comes after it, and is shared state."""

    def __init__(self, steps: list[PreprocessStep], spaces: Spaces, critic_only: Sequence[str] = ()) -> None:
        parts = dict(spaces.observation)
        self._chain: list[tuple[str, Preprocessor]] = []
        self._normalize: tuple[dict[str, Space], dict[str, Any]] | None = None
        self.applied: list[dict[str, Space]] = []
        """For each step, the parts that go into it."""
        self.preprocessors: dict[str, Preprocessor] = {}
        for step in check_steps(steps):
            suits = step.preprocessor.suits if step.preprocessor else is_vector
            chosen = {name: parts[name] for name in _choose(step, parts, suits)}
            self.applied.append(chosen)
            if step.preprocessor is not None:
                for name, space in chosen.items():
                    try:
                        self._chain.append((name, step.preprocessor(space, **step.options)))
                    except ConfigError as error:
                        raise ConfigError(f"{step.at}: on {name!r}, {error}") from None
                    self.preprocessors[f"{step.preprocessor.__name__} ({step.at}, on {name})"] = self._chain[-1][1]
                    frames = step.options["size"] if step.kind == "stack" else 1
                    parts[name] = self._chain[-1][1].space.model_copy(update={"frames": frames})
            elif step.kind == "select":
                parts = chosen
            elif chosen or spaces.state is not None:
                self._normalize = chosen, step.options
        self._chain = [(name, preprocessor) for name, preprocessor in self._chain if name in parts]
        self.is_identity = not self._chain and parts == spaces.observation
        hidden = _hidden_from_actor(critic_only, parts)
        seen = {name: space for name, space in parts.items() if name not in hidden}
        self.spaces = spaces.model_copy(update={"observation": seen, "critic_only": hidden})
        self._stored = list(self.spaces.stored)

    def drop_critic_only(self) -> None:
        """Neither take nor give the parts that only critics see, for a policy that only acts."""
        self._chain = [(name, each) for name, each in self._chain if name not in self.spaces.critic_only]
        self._stored = [name for name in self._stored if name not in self.spaces.critic_only]

    @property
    def memory_owners(self) -> list[str]:
        """The part that each of the memories belongs to."""
        return [name for name, _ in self._chain]

    def treatment(self, part: str) -> tuple[bool, bool]:
        """Return whether a step changes the part before it is stored, and whether it is normalized."""
        return any(name == part for name, _ in self._chain), self._normalize is not None and part in self._normalize[0]

    def normalizer(self) -> ObservationNormalizer | None:
        if self._normalize is None:
            return None
        parts, options = self._normalize
        state = {} if self.spaces.state is None else {STATE: self.spaces.state}
        return ObservationNormalizer(parts | state, options["clip"], options["variance_floor"])

    def __call__(self, raw: Tensors, memories: list[Tensor] | None) -> tuple[Tensors, list[Tensor]]:
        """Process some envs' observations. `memories` is None where they start an episode."""
        parts, updated = dict(raw), []
        for index, (name, preprocessor) in enumerate(self._chain):
            memory = preprocessor.start(parts[name]) if memories is None else memories[index]
            parts[name], memory = preprocessor(parts[name], memory)
            if parts[name].shape[1:] != preprocessor.space.shape:
                raise ConfigError(
                    f"policy.preprocess: {type(preprocessor).__name__} gave the shape "
                    f"{tuple(parts[name].shape[1:])}, but its `space` has {preprocessor.space.shape}."
                )
            updated.append(memory)
        return {name: parts[name] for name in self._stored}, updated


def for_actor(spaces: Spaces, critic_only: Sequence[str]) -> Spaces:
    """Return an env's spaces without the parts that only critics see: all that a deployed policy asks for."""
    if spaces.groups:
        groups = {
            name: Group(agents=each.agents, spaces=for_actor(each.spaces, critic_only))
            for name, each in spaces.groups.items()
        }
        return spaces.model_copy(update={"groups": groups})
    hidden = _named(critic_only, spaces.observation, "policy.model.critic_only")
    parts = {name: space for name, space in spaces.observation.items() if name not in hidden}
    routes = {name: route for name, route in spaces.routes.items() if name not in hidden}
    return spaces.model_copy(update={"observation": parts, "routes": routes})


def _choose(step: _Step, parts: dict[str, Space], suits: Callable[[Space], bool]) -> list[str]:
    """Return the parts that a step applies to."""
    if not step.keys:
        chosen = [name for name, space in parts.items() if suits(space)]
        if not chosen and not (step.kind == "normalize" and step.options["optional"]):
            raise ConfigError(f"{step.at}: it suits no part of the observation ({_listing(parts)}).")
        return chosen
    chosen = _named(step.keys, parts, f"{step.at}.keys")
    if step.kind == "normalize" and any(parts[name].kind != "box" for name in chosen):
        raise ConfigError(f"{step.at}.keys: only Box parts can be normalized ({_listing(parts)}).")
    return chosen


def _hidden_from_actor(keys: Sequence[str], parts: dict[str, Space]) -> dict[str, Space]:
    """Return the parts that `policy.model.critic_only` names, in the observation's own order."""
    chosen = _named(keys, parts, "policy.model.critic_only")
    if parts and parts.keys() <= set(chosen):
        raise ConfigError(
            f"policy.model.critic_only: that is the whole observation ({_listing(parts)}), so the actor would see "
            "nothing. Give the env a Dict observation, and name only the parts that a controller cannot measure."
        )
    return {name: space for name, space in parts.items() if name in chosen}


def _named(keys: Sequence[str], parts: dict[str, Space], at: str) -> list[str]:
    """Return the parts that the keys name. A key may also name a whole branch of a nested observation."""
    chosen = []
    for key in keys:
        branch = [name for name in parts if name == key or name.startswith(f"{key}.")]
        if not branch:
            raise ConfigError(f"{at}: the observation has no {key!r} ({_listing(parts)}).")
        chosen += branch
    return chosen


def _listing(parts: dict[str, Space]) -> str:
    return ", ".join(f"{name}: {space}" for name, space in parts.items())
