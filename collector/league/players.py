"""Opponents: a stored policy, a user's function, or random play. Each acts for the agents that are flagged to it."""

from collections.abc import Callable
from functools import cache, reduce
from operator import getitem
from typing import Any, Protocol

import numpy as np

from muster.collector.actor import Actor
from muster.collector.envs.checks import Arrivals
from muster.core.config.code import Json, resolve
from muster.core.config.league import RANDOM
from muster.core.data.agents import ACTS, part_name
from muster.core.data.archive import Array, Arrays
from muster.core.data.opponents import FixedOpponent
from muster.core.data.spaces import MASK, Space, Spaces
from muster.core.protocol.messages import Command
from muster.core.system.errors import ConfigError, Fatal, explain
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.snapshot import Snapshot


class Player(Protocol):
    def observe(self, answers: Arrivals) -> None: ...

    def act(self, envs: Array) -> list[dict[str, Any]]:
        """Return each env's actions, by agent."""


def fixed_player(
    opponent: FixedOpponent, spaces: Spaces, envs: int, read: Callable[[FixedOpponent], Snapshot], local: Json | None
) -> Player:
    """Build an opponent. A snapshot acts as in its own evaluations, with any code from the `local` config."""
    if not opponent.is_snapshot:
        function = None if opponent.given == RANDOM else resolve(opponent.given, opponent.key)
        return FunctionPlayer(function, opponent.key, spaces)
    snapshot = read(opponent)
    try:
        policy = ConfiguredPolicy.stored(snapshot.config, local)
        player = SnapshotPlayer(policy, snapshot.spaces, spaces, envs, samples=policy.settings.eval.sample)
    except ConfigError as error:
        raise ConfigError(f"{opponent.key}, {opponent.given}: {error}") from None
    player.load(snapshot)
    return player


def member_player(policy: ConfiguredPolicy, spaces: Spaces, envs: int) -> "SnapshotPlayer":
    """Build a player into which any of the run's own versions can be loaded."""
    return SnapshotPlayer(policy, spaces, spaces, envs, samples=policy.declaration.is_stochastic)


class SnapshotPlayer:
    """A stored policy as an opponent, with its own preprocessing, normalizers, memory and groups of agents."""

    def __init__(self, policy: ConfiguredPolicy, trained: Spaces, spaces: Spaces, envs: int, *, samples: bool) -> None:
        _check_spaces(trained, spaces)
        self._policy, self._samples = policy, samples
        self._actor = Actor(policy, "collect" if samples else "eval", trained, envs)
        self._command: Command = {}
        places = {agent: (name, at) for name, group in spaces.groups.items() for at, agent in enumerate(group.agents)}
        self._regrouped = {
            part_name(name, part): [(part_name(places[agent][0], part), places[agent][1]) for agent in group.agents]
            for name, group in trained.groups.items()
            if name not in spaces.groups or spaces.groups[name].agents != group.agents
            for part in group.spaces.stored
        }
        self._agent_places = np.array([spaces.agents.index(agent) for agent in trained.agents])

    def load(self, snapshot: Snapshot) -> None:
        self._actor.load(snapshot)
        self._command = self._policy.sampling_command(snapshot.env_steps, snapshot.version) if self._samples else {}

    def observe(self, answers: Arrivals) -> None:
        if self._regrouped:
            parts = answers.observation
            own = {name: np.stack([parts[key][:, at] for key, at in to], 1) for name, to in self._regrouped.items()}
            answers = answers._replace(observation=parts | own, agent_flags=answers.agent_flags[:, self._agent_places])
        self._actor.observe(answers, first=False)

    def act(self, envs: Array) -> list[dict[str, Any]]:
        return list(self._actor.act(envs, self._command).for_envs)


class FunctionPlayer:
    """A user's function as an opponent. With None for the function, it plays at random."""

    def __init__(self, function: Callable[[Any, Any], Any] | None, key: str, spaces: Spaces) -> None:
        self._function, self._key, self._groups, self._spans = function, key, spaces.groups, spaces.group_spans
        self._due: dict[int, list[tuple[str, Spaces, Arrays]]] = {}

    def observe(self, answers: Arrivals) -> None:
        envs, answer = answers.envs, answers.observation
        self._due |= {env: [] for env in envs.tolist()}
        for name, group in self._groups.items():
            for row, at in zip(*np.nonzero(answers.agent_flags[:, self._spans[name]] & ACTS), strict=True):
                parts = {part: answer[part_name(name, part)][row, at] for part in group.spaces.observation}
                parts[MASK] = answer[part_name(name, MASK)][row, at] if group.spaces.mask_in else None
                self._due[envs[row]].append((group.agents[at], group.spaces, parts))

    def act(self, envs: Array) -> list[dict[str, Any]]:
        return [{due[0]: self._choose(*due) for due in self._due[env]} for env in envs.tolist()]

    def _choose(self, agent: str, spaces: Spaces, parts: Arrays) -> Any:
        mask = parts[MASK]
        if self._function is None:
            return _random_action(spaces.action, mask)
        try:
            action = self._function(spaces.nest(parts), None if mask is None else mask.copy())
        except Exception as error:
            raise Fatal(f"{self._key} failed for {agent}: {explain(error)}") from None
        if not _is_legal(action, spaces.action, mask):
            allowed = f"The space is {spaces.action}" if mask is None else f"Its action_mask was {mask.astype(int)}"
            raise ConfigError(f"{self._key} picked the illegal action {action!r:.80} for {agent}. {allowed}.")
        return action if np.ndim(action) or spaces.action.parts else np.asarray(action).item()


def _check_spaces(trained: Spaces, spaces: Spaces) -> None:
    theirs, ours = (
        {agent: group.spaces.model_copy(update={"state": None}) for group in each.values() for agent in group.agents}
        for each in (trained.groups, spaces.groups)
    )
    if theirs.keys() != ours.keys():
        had = ", ".join(sorted(theirs)) or "an env of one agent"
        raise ConfigError(f"it has other spaces: it was trained for {had}, and not for {', '.join(sorted(ours))}.")
    for agent, own in theirs.items():
        if found := own.differences(ours[agent]):
            raise ConfigError(f"it has other spaces than the env. For {agent}, its {found}.")


@cache
def _limits(space: Space) -> tuple[Array, Array, Array]:
    """Return a space's bounds and, if it is discrete, where each entry begins in a mask."""
    return *space.bounds, np.cumsum([0, *space.choices] if space.kind == "discrete" else [0])


def _random_action(space: Space, mask: Array | None) -> Any:
    """Draw a legal action from NumPy's global generator, which the run or the evaluation has seeded."""
    if space.parts:
        return space.nest([_random_action(part, None) for _, part in space.parts])
    low, high, starts = _limits(space)
    if space.kind == "box":
        centre, radius = space.centre_and_radius
        return np.clip(centre + radius * np.random.uniform(-1, 1, space.shape), low, high).astype(space.dtype)
    if mask is None:
        action = np.random.randint(low, high + 1)
    else:
        picks = [np.random.choice(np.flatnonzero(own)) for own in np.split(mask, starts[1:-1])]
        action = low + np.reshape(picks, low.shape)
    return np.asarray(action, space.dtype) if space.shape else int(action)


def _is_legal(action: Any, space: Space, mask: Array | None) -> bool:
    try:
        if space.parts:
            return all(_is_legal(reduce(getitem, route, action), part, None) for route, part in space.parts)
        values = np.asarray(action)
    except (LookupError, TypeError, ValueError):
        return False
    low, high, starts = _limits(space)
    if values.shape != space.shape or values.dtype.kind not in ("iuf" if space.kind == "box" else "biu"):
        return False
    if not ((low <= values) & (values <= high)).all():
        return False
    return mask is None or bool(mask[starts[:-1] + (values - low).astype(int).ravel()].all())
