"""Tries a config out: the real roles in real processes, for two small batches and one short evaluation."""

import json
import math
import tempfile
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from muster.collector.env_set import env_factory
from muster.core.config.code import Json
from muster.core.config.source import ConfigSource
from muster.core.data.spaces import MASK
from muster.core.protocol.status import Summary
from muster.core.system.errors import ConfigError, error_for
from muster.entry.launch.local import start_run
from muster.entry.launch.request import Request
from muster.entry.terminal.display import Display, print_error
from muster.entry.tools.forecast import forecast
from muster.entry.tools.probe import Probed, Timing, probe, time_env
from muster.policy.runtime.advice import advice_on_updates
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.snapshot import Snapshot
from muster.worker.env_factory import EnvFactory
from muster.worker.service import CallCounter

_BATCH_STEPS, _SLOW_BATCH_STEPS = 32, 8
_SLOW_SECONDS = 0.25
"""From this time for a step on, the batches are the smaller ones."""
_PATIENCE_SECONDS = 20
_CLEAR_SECONDS = 0.01
"""From this time on, calls of an env in another process are timed well. Quicker ones are timed by the short run."""


class _MadeUp:
    """Stands in for an external simulator."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, seed: int | None = None) -> tuple[Any, Json]:
        observation = self.observation_space.sample()
        if isinstance(observation, dict) and MASK in observation:
            observation[MASK] = np.ones_like(observation[MASK])
        return observation, {}

    def step(self, action: Any) -> tuple[Any, ...]:
        return self.reset()[0], 0.0, False, False, {}


def check(source: ConfigSource) -> int:
    """Try the config in a short run, print it resolved, and return the exit status."""
    display = Display(quiet=True)
    with tempfile.TemporaryDirectory(prefix="muster-check-") as scratch:
        experiment = Experiment.parse(source.load().config)
        whole, env = experiment, experiment.settings.env
        if whole.settings.tracking is not None:
            whole.settings.tracking.require_extras()
        if env.is_external:
            stand_in = partial(_MadeUp, env.observation_space, env.action_space)
            own = {key: value for key, value in source.changes.items() if not key.startswith("env")}
            source = replace(source, changes=own | {"env": {"factory": stand_in, "max_episode_steps": _BATCH_STEPS}})
            experiment = Experiment.parse(source.load().config)
        factory = None if experiment.builds_no_env else env_factory(experiment, source)
        calls = CallCounter()
        timing = Timing() if factory is None or env.is_external else _timed(factory, Path(scratch, "timing"), calls)
        folder = Path(scratch, "run")
        short = shortened(source, experiment, _SLOW_BATCH_STEPS if timing.step >= _SLOW_SECONDS else _BATCH_STEPS)
        summary = start_run(Request(short, folder), display).wait()
        if summary.error is not None:
            raise error_for(summary.exit_status, summary.error)
        if not summary.exit_status:
            probed = Probed({}, None) if factory is None else probe(factory, folder, calls)
            warnings = _warnings(whole, summary, probed)
            display.say(json.dumps(whole.json, indent=2))
            updates = "1 update" if summary.updates == 1 else f"{summary.updates} updates"
            display.say(
                f"The config works. Each mode was built in a process of its own, and they made "
                f"{summary.env_steps} env steps, {updates} and {'an' if factory else 'no'} evaluation."
            )
            if env.is_external:
                display.say("No simulator took part: the observations were drawn from env.observation_space.")
            elif factory is not None:
                steps, resets = summary.simulator_steps + calls.steps, summary.simulator_resets + calls.resets
                display.say(f"In all, this check took {steps:,} simulator steps and {resets:,} resets.")
                seconds = timing.step + timing.reset / (probed.episode_steps or math.inf)
                if max(timing) < _CLEAR_SECONDS:
                    seconds = _step_seconds(short, summary)
                display.say("\n".join(forecast(whole, Snapshot.read(folder).spaces, seconds, probed.episode_steps)))
            if advice := advice_on_updates(whole.policy):
                display.say(advice)
            for warning in dict.fromkeys(warnings):
                display.say(f"Warning: {warning}")
        return summary.exit_status


def _timed(factory: EnvFactory, workspace: Path, calls: CallCounter) -> Timing:
    """Time the env, and tell the user if that takes long."""
    words = "Waiting for the env to start and take two steps. If it can hang, set env.step_timeout_seconds."
    reminder = threading.Timer(_PATIENCE_SECONDS, print_error, [words])
    reminder.start()
    try:
        return time_env(factory, workspace, calls)
    finally:
        reminder.cancel()


def _warnings(experiment: Experiment, summary: Summary, probed: Probed) -> list[str]:
    """Return the warnings of the short run and of the probe. Only its whole episodes prove that a key is missing."""
    is_external = experiment.settings.env.is_external
    for key in [] if is_external else experiment.policy.settings.constraints:
        if missing := probed.warnings.get(f"info/{key}"):
            cause = missing.replace("env.info_keys", "policy.constraints", 1)
            raise ConfigError(f"{cause} Give it at each step, even where it is 0.")
    settled = [key for key in experiment.settings.env.info_keys if is_external or f"info/{key}" in probed.warnings]
    own = [text for text in summary.warnings if not any(f"had a number for {key!r}." in text for key in settled)]
    return own + list(filter(None, probed.warnings.values()))


def _step_seconds(short: ConfigSource, summary: Summary) -> float:
    """Return the time of one env's step in the short run, with its share of the resets."""
    settings = Experiment.parse(short.load().config).settings
    role, steps = ("collector", summary.env_steps) if summary.env_steps else ("evaluator", summary.simulator_steps)
    is_parallel = summary.env_steps and (settings.env.in_processes or settings.env.is_vector)
    at_once = settings.system.envs_per_collector if is_parallel else 1
    return summary.phase_seconds.get(f"{role}/env", 0) * at_once / max(1, steps)


def shortened(source: ConfigSource, experiment: Experiment, batch_steps: int = _BATCH_STEPS) -> ConfigSource:
    """Return the run that `check` makes of `source`, which resolves to `experiment`."""
    small = source.changed(_small(experiment, batch_steps))
    return small.changed(_two_batches(small))


def _small(experiment: Experiment, batch_steps: int) -> Json:
    settings = experiment.settings
    changes: Json = {
        "tracking": None,
        "system.collectors": 1,
        "system.envs_per_collector": min(2 if batch_steps == _BATCH_STEPS else 1, settings.system.envs_per_collector),
        "env.max_episode_steps": min(batch_steps // 2, settings.env.max_episode_steps or batch_steps),
        "policy.eval.episodes": max(1, 2 * len(experiment.eval_opponents)),
        "policy.eval.final_episodes": 0,
        "policy.eval.every_steps": None if experiment.builds_no_env else 10_000,
        "policy.eval.score": "eval_return",
        "policy.eval.max_episode_steps": None,
    }
    if experiment.policy.settings.constraints:  # a cost may come only at an episode's true end
        changes |= {"policy.constraints": {}, "env.info_keys": settings.env.info_keys}
    if settings.env.is_vector:  # whose rows cannot always be cut from outside
        del changes["env.max_episode_steps"], changes["policy.eval.max_episode_steps"]
    if settings.league is not None:
        changes |= {"league.latest_share": 0, "league.opponents_per_batch": 16}  # so that opponents get to play
    collect, learn = (getattr(experiment.policy.settings, section, None) for section in ("collect", "learn"))
    for key, most in {"steps": batch_steps, "warmup_steps": 0, "population": 2}.items():
        if hasattr(collect, key):
            changes[f"policy.collect.{key}"] = min(getattr(collect, key), most)
    if hasattr(learn, "updates_per_step") and not experiment.policy.pacing.updates:
        changes["policy.learn.updates_per_step"] = 1 / batch_steps
    if getattr(learn, "initial_updates", 0):
        changes["policy.learn.initial_updates"] = 1
    return changes


def _two_batches(source: ConfigSource) -> Json:
    """Return a budget of two batches, of whatever size the policy has. The first may only fit the statistics."""
    experiment = Experiment.parse(source.load().config)
    pacing, episode_steps = experiment.policy.pacing, experiment.settings.env.max_episode_steps or 0
    return {"stop": {"env_steps": 2 * pacing.size * (1 if pacing.unit.has_steps else episode_steps)}}
