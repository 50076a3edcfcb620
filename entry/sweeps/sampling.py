"""Chooses the values of a sweep's next trial from how the earlier ones went."""

from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from muster.entry.sweeps.space import Space

_RANDOM_TRIALS = 8
_GUIDED_DRAWS, _MAX_DRAWS = 10, 1000


def untried_combinations(space: Space, trials: list[FrozenTrial]) -> list[dict[str, int]] | None:
    """Return the combinations that no trial has had, or None if the space has more than the sweep has trials."""
    grid = space.grid(space.settings.trials)
    tried = {space.identity(trial.params) for trial in trials}
    return None if grid is None else [params for params in grid if space.identity(params) not in tried]


def next_params(space: Space, trials: list[FrozenTrial], seed: int) -> dict[str, Any]:
    """Return Optuna's parameters for a new trial, which differ from those of all earlier ones.

    They are drawn in a scratch study, so that a repeat can be thrown away.
    """
    if untried := untried_combinations(space, trials):
        return untried[0]
    sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
    scratch = optuna.create_study(direction="maximize", sampler=sampler)
    scratch.add_trials(_as_evidence(trial) for trial in trials if len(trial.params) == len(space.dimensions))
    tried = {space.identity(trial.params) for trial in trials}
    for draw in range(_MAX_DRAWS):
        if draw == _GUIDED_DRAWS:
            scratch.sampler = optuna.samplers.RandomSampler(seed)
        candidate = scratch.ask()  # a repeat stays there as a running trial, which TPE steers away from
        space.suggest(candidate)
        if space.identity(candidate.params) not in tried:
            break
    return candidate.params


def _as_evidence(trial: FrozenTrial) -> FrozenTrial:
    """Turn a failed trial, which TPE would ignore, into one that was pruned before any score, which it ranks last."""
    has_failed = trial.state == TrialState.FAIL
    return optuna.trial.create_trial(
        state=TrialState.PRUNED if has_failed else trial.state,
        value=trial.value,
        params=trial.params,
        distributions=trial.distributions,
        intermediate_values={} if has_failed else trial.intermediate_values,
    )
