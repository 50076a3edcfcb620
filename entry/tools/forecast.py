"""For `muster check`: what a config will cost in steps, hours and simulators, and what suits a slow env."""

import math
from collections.abc import Iterator

from muster.core.data.spaces import Spaces
from muster.core.protocol.verdict import duration
from muster.core.system.errors import ConfigError
from muster.policy.runtime.experiment import Experiment
from muster.policy.settings import EXPERIENCE

_SLOW_SECONDS = 0.01
"""From this time for a step on, an efficient agent's updates cost about as little as the step itself."""


def forecast(experiment: Experiment, spaces: Spaces, step_seconds: float, episode_steps: int | None) -> Iterator[str]:
    """Yield the lines of the forecast. `episode_steps` is the most steps in an episode, if that is known."""
    settings, evaluation = experiment.settings, experiment.policy.settings.eval
    env, collectors = settings.env, experiment.layout.collectors
    envs = collectors * settings.system.envs_per_collector
    eval_envs = experiment.eval_envs if evaluation.every_steps else 0
    yield (
        f"A step takes about {_rounded(1000 * step_seconds)} ms. The run will hold {envs + eval_envs:,} simulators "
        f"at once: {envs:,} for training and {eval_envs:,} for evaluation."
    )
    episode_steps = min(filter(None, [episode_steps, evaluation.max_episode_steps]), default=None)
    if (steps := _steps(experiment, episode_steps or 0)) is None:
        yield "It has no budget in steps. stop.simulator_steps bounds all of them, evaluation included."
    else:
        training, evaluating = steps
        total, is_parallel = training + evaluating, env.in_processes or env.is_vector
        training_seconds = step_seconds * training / max(1, envs if is_parallel else collectors)
        evaluating_seconds = step_seconds * evaluating / (max(1, eval_envs) if env.in_processes else 1)
        if episode_steps is None and eval_envs and total == settings.stop.simulator_steps:
            yield f"It will take up to {total:,} steps, with an unknown share for evaluation: no episode ended here."
        elif episode_steps is None and eval_envs:
            yield f"It will take up to {training:,} steps, and its evaluations more: no episode ended in this check."
        else:
            yield f"It will take up to {total:,} steps, with {evaluating:,} ({evaluating / total:.0%}) for evaluation."
        if total * step_seconds < 1:
            yield "That is under a second of simulator time."
        else:
            yield (
                f"That is {duration(total * step_seconds)} of simulator time. With a core for each, the envs need "
                f"{duration(training_seconds)} for training and {duration(evaluating_seconds)} for evaluation."
            )
        warmup = getattr(getattr(experiment.policy.settings, "collect", None), "warmup_steps", 0)
        if 0 < training <= warmup and not experiment.policy.settings.sources.get(EXPERIENCE):
            yield f"It will learn nothing: policy.collect.warmup_steps, {warmup:,}, takes all the steps for training."
    if step_seconds >= _SLOW_SECONDS and not experiment.policy.pacing.updates:
        yield from _advice(experiment, spaces)


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.2g}"


def _steps(experiment: Experiment, episode_steps: int) -> tuple[int, int] | None:
    """Return the most steps for training and for evaluation, or None if no budget in steps bounds them."""
    stop, pacing, evaluation = experiment.settings.stop, experiment.policy.pacing, experiment.policy.settings.eval
    every = max(evaluation.every_steps, pacing.steps) if evaluation.every_steps else math.inf
    each = evaluation.episodes * episode_steps if evaluation.every_steps else 0
    at_end = each + experiment.final_episodes * episode_steps
    clocks = [stop.env_steps, stop.updates if pacing.updates else (stop.episodes or 0) * episode_steps]
    if stop.simulator_steps is not None:
        if at_end >= stop.simulator_steps:
            raise ConfigError(stop.too_small_for(at_end // episode_steps, episode_steps))
        if not pacing.updates:
            clocks.append(_training_within(stop.simulator_steps - at_end, every, each))
    if (clock := min(filter(None, clocks), default=None)) is None:
        return None
    training = 0 if pacing.updates else clock
    evaluating = max(0, math.ceil(clock / every) - 1) * each + at_end
    return training, min(evaluating, stop.simulator_steps - training) if stop.simulator_steps else evaluating


def _training_within(steps: int, every: float, each: int) -> int:
    """Return the training steps that fit into `steps`, with an evaluation of `each` after `every` so many."""
    cycles = int((steps - 1) // (every + each))  # an evaluation after the last step is already paid for
    return steps - cycles * each


def _advice(experiment: Experiment, spaces: Spaces) -> Iterator[str]:
    settings, kind = experiment.settings, str(experiment.policy.settings.type)
    action = next(iter(spaces.by_group.values())).spaces.action
    is_one_choice = action.kind == "discrete" and not action.shape
    suited = "efficient_dqn" if is_one_choice else "efficient_sac" if action.kind == "box" else None
    if suited and not kind.startswith("efficient_") and settings.league is None:
        yield f"This env is slow. policy.type={suited!r} suits it, as it learns from the fewest steps."
    has_several = max(settings.system.envs_per_collector, experiment.eval_envs) > 1
    if settings.env.manager in (None, "inline") and not settings.env.in_processes and has_several:
        yield "Its envs take turns in their collector. With env.manager='process' they would step at once."
