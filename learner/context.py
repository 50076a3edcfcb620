"""Gives learn mode its run's datasets, env functions and initial snapshot, each when it is first asked for."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from muster.core.config.combinations import Unfit
from muster.core.config.controls import Controls, Progress
from muster.core.data.agents import matches
from muster.core.data.archive import Array
from muster.core.data.fragment import End, Fragment
from muster.core.data.spaces import Spaces
from muster.core.system.errors import ConfigError, MusterError
from muster.learner.sources import Source, spaces_of_source
from muster.policy.context import Context
from muster.policy.learning.penalty import penalized
from muster.policy.observations.pipeline import Pipeline
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.snapshot import Snapshot
from muster.policy.settings import EXPERIENCE, PolicySettings
from muster.worker.env_factory import EnvFactory, attribute_of
from muster.worker.slot import Slot, free_port


def spaces_of_data(settings: PolicySettings) -> Spaces:
    """Return the spaces of a run that builds no env."""
    if not settings.sources:
        raise ConfigError("policy: it collects nothing and names no dataset, so only evaluation can show its spaces.")
    key, names = next(iter(settings.sources.items()))
    with _naming(key, names[0]):
        spaces = spaces_of_source(names[0])
    for group, patterns in settings.groups.items():
        members = [agent for agent in spaces.agents if any(matches(agent, pattern) for pattern in patterns)]
        if group not in spaces.groups or spaces.groups[group].agents != members:
            raise ConfigError(f"policy.groups.{group}: {names[0]} has no such group, and its groups are this run's.")
    return spaces


@contextmanager
def _naming(key: str, name: str) -> Iterator[None]:
    """Turn whatever is wrong with a dataset into an error that names it."""
    try:
        yield
    except (MusterError, OSError, ValueError, KeyError, AssertionError) as error:
        raise ConfigError(f"{key}, {name}: {error}") from None


class RunContext(Context):
    def __init__(self, experiment: Experiment, spaces: Spaces, group: str, warn: Callable[[str], None]) -> None:
        """Make the context of one group of agents. `group` is empty for an env of one agent."""
        super().__init__()
        self.datasets: dict[str, Fragment] = {}
        self.resources = ExitStack()
        self._experiment, self._spaces, self._group, self._warn = experiment, spaces, group, warn
        self._settings, self._env_settings = experiment.policy.settings, experiment.settings.env
        self._checksum = ""
        self.info_keys = self._env_settings.info_keys

    def dataset(self, name: str, key: str = "policy.demonstrations") -> Fragment:
        Unfit.DEMONSTRATIONS_AGENTS.refuse_if(self._group)
        if name not in self.datasets:
            with _naming(key, name):
                steps, checksum = self._source(name).whole()
                self._require_costs(_given_keys(steps))
            self.datasets[name] = self.shaped(steps)
            self._checksum += checksum
        return self.datasets[name]

    def fill_replays(self, prepare: Callable[[Fragment], Fragment]) -> int:
        """Put `policy.experience` into learn mode's replays, each chunk after `prepare`. Return how many steps."""
        sources, count = {}, 0
        for name in self._settings.sources.get(EXPERIENCE, []):
            Unfit.EXPERIENCE_NO_REPLAY.refuse_if(not self.replays, "Learn mode's __init__ made no Replay.")
            with _naming(EXPERIENCE, name):
                source = self._source(name)
            sources[source.folder] = name, source
        for name, source in sources.values():
            with _naming(EXPERIENCE, name):
                source.check_memory(has_whole_stacks=False)
                given: set[str] = set()
                for chunk in source.chunks():
                    given |= _given_keys(chunk)
                    for check in self.checks:
                        check(chunk)
                    steps = prepare(self.shaped(chunk))
                    for replay in self.replays:
                        replay.take_in(steps)
                    count += steps.steps
                self._require_costs(given)
        size = max(replay.outgrown_size for replay in self.replays)
        if size and not self._experiment.policy.pacing.updates:
            self._warn(
                f"{EXPERIENCE} has more steps than policy.learn.replay.size, so the replay has grown to {size:,}. "
                "Each new step will replace the oldest. Set a larger size to keep them all."
            )
        return count

    def env_function(self, name: str) -> Any:
        has_env = not (self._env_settings.is_external or self._env_settings.is_missing)
        function = attribute_of(self._env, name) if has_env else None
        return function if callable(function) else None

    def changing_control(self, compute: Callable[[], Array]) -> str | None:
        for name, value in self._control_values():
            with suppress(Exception):  # the env may refuse arguments or values that were made up
                before, original = compute(), attribute_of(self._env, name)
                _set_control(self._env, name, value)
                try:
                    if not np.array_equal(compute(), before, equal_nan=True):
                        return name
                finally:
                    _set_control(self._env, name, original)
        return None

    def initial_snapshot(self) -> Snapshot | None:
        if self._settings.init_from is None:
            return None
        snapshot = Snapshot.read(Path(self._settings.init_from).expanduser())
        if snapshot.spaces.groups and not self._group:
            raise MusterError(f"{self._settings.init_from} is a policy of several agents, and this env has one.")
        return snapshot.of_group(self._group) if snapshot.spaces.groups else snapshot

    def treatment(self, part: str) -> tuple[bool, bool]:
        return Pipeline(self._settings.preprocess, self._spaces).treatment(part)

    def shaped(self, steps: Fragment) -> Fragment:
        """Return the steps with the rewards and ends that are learned from.

        A failed step terminates whatever the settings say, its reward is not clipped, and its costs are infinite.
        """
        end, reward, info = steps.end, self._settings.shaped(steps.reward), steps.info
        if self._settings.ignore_termination:
            end = np.where(end == End.TERMINATED, End.TRUNCATED, end)
        if End.FAILED.value in end:
            end, failed = np.where(end == End.FAILED, End.TERMINATED, end), steps.failed
            reward[failed] = steps.reward[failed] * self._settings.reward_scale
            info = info | {key: np.where(failed, np.inf, info.get(key, np.nan)) for key in self._settings.constraints}
        return replace(steps, reward=reward, end=end, info=info)

    def charged(self, steps: Fragment) -> Fragment:
        """Return new steps with their costs taken off their rewards, unless a replay does that as it samples."""
        if self.replays or not self.prices:
            return steps
        return replace(steps, reward=penalized(steps.reward, lambda key: steps.info.get(key, np.nan), self.prices))

    def _require_costs(self, given: set[str]) -> None:
        if missing := [key for key in self._settings.constraints if key not in given]:
            raise ConfigError(
                f"its steps have no info[{missing[0]!r}], so policy.constraints would take them all to be free. "
                "Use steps that were recorded with that key in env.info_keys."
            )

    def dump(self) -> dict[str, Any]:
        return {"demonstrations": self._checksum or None}

    def check_same(self, checkpoint: dict[str, Any]) -> None:
        """Refuse other datasets than the checkpoint's. An older one has only the first half of the checksum."""
        stored = checkpoint.get("demonstrations") or ""
        if bool(stored) != bool(self._checksum) or not self._checksum.startswith(stored):
            raise ConfigError("policy.demonstrations: these are not the ones that the run began with. Put those back.")

    def _source(self, name: str) -> Source:
        return Source(name, self._experiment, self._spaces, self._group, self._warn)

    @cached_property
    def _env(self) -> Any:
        """An env that never steps, with the constant controls set."""
        workdir = Path(self.resources.enter_context(tempfile.TemporaryDirectory(prefix="muster-learner-")), "env")
        env = EnvFactory.of(self._env_settings, None).build(Slot(-1, free_port(()), 0, workdir, "collect"))
        self.resources.callback(getattr(env, "close", dict))
        for name, value in self._constant_controls().items():
            with suppress(Exception):  # collectors report a control that cannot be set
                _set_control(env, name, value)
        return env

    def _constant_controls(self) -> Controls:
        given = self._env_settings.controls
        if not isinstance(given, dict):
            return {}
        return {name: value for name, value in given.items() if not isinstance(value, dict)}

    def _control_values(self) -> Iterator[tuple[str, Any]]:
        """Yield values of the varying controls at ever later steps. Numbers, which may follow a score, are varied."""
        controls = self._constant_controls()
        for env_steps in (0, *(2**power for power in range(40))):
            previous = controls
            with suppress(Exception, SystemExit):  # the coordinator reports a curriculum that fails
                if curriculum := self._experiment.curriculum():
                    controls = previous | curriculum(Progress(env_steps, dict(previous), None, None))
            for name, value in controls.items():
                if repr(value) != repr(previous.get(name)):
                    yield name, value
                    if isinstance(value, int | float):
                        yield from ((name, type(value)(other)) for other in (value / 2, 2 * value + 1))


def _given_keys(steps: Fragment) -> set[str]:
    return {key for key, column in steps.info.items() if np.isfinite(column).any()}


def _set_control(env: Any, name: str, value: Any) -> None:
    if hasattr(env, "set_wrapper_attr"):
        env.set_wrapper_attr(name, value)
    else:
        setattr(env, name, value)
