"""Which trials a sweep draws and prunes, with made-up scores."""

from contextlib import closing

import optuna
import pytest
from optuna.trial import TrialState

from muster.entry.sweeps.sampling import next_params
from muster.entry.sweeps.space import Space
from muster.entry.sweeps.study import Study
from muster.policy.runtime.experiment import Experiment


def config_with(space, trials):
    sweep = dict(trials=trials, space={f"env.kwargs.{name}": each for name, each in space.items()})
    return dict(env=dict(id="CartPole-v1"), policy=dict(type="ppo"), stop=dict(env_steps=4096), sweep=sweep)


def draw(space, trials, score, seed=0):
    """The values of each trial. A score of None is a failure."""
    space, study = Space(config_with(space, trials)), optuna.create_study(direction="maximize")
    for number in range(trials):
        study.enqueue_trial(next_params(space, study.trials, 100 * seed + number))
        space.suggest(trial := study.ask())
        value = score(*trial.params.values())
        study.tell(trial, value, TrialState.FAIL if value is None else TrialState.COMPLETE)
    return [tuple(trial.params.values()) for trial in study.trials]


def test_the_sampler_leaves_a_region_that_fails():
    later = []
    for seed in range(4):
        later += draw(dict(x=dict(low=0.0, high=1.0)), 18, lambda x: None if x > 0.5 else -abs(x - 0.25), seed)[8:]
    assert sum(x > 0.5 for (x,) in later) < 0.35 * len(later)


@pytest.mark.parametrize("trials", [20, 27])
@pytest.mark.parametrize("dimension", [[1, 2, 3], dict(low=1, high=3)])
def test_no_combination_is_repeated(dimension, trials):
    assert len(set(draw(dict.fromkeys("abc", dimension), trials, lambda *values: sum(values)))) == trials


def test_a_sweep_that_grows_past_its_combinations_tries_only_the_rest(tmp_path):
    drawn = []
    for trials in (2, 9):
        config = config_with(dict(x=[1, 2, 3, 4]), trials)
        with closing(Study(tmp_path, Experiment.parse(config), Space(config), resume=True)) as study:
            for trial in iter(study.next_trial, None):
                drawn += trial.params.values()
                study.finish(trial, TrialState.COMPLETE, 0)
    assert sorted(drawn) == [0, 1, 2, 3]


def test_a_trial_is_pruned_by_its_best_score_so_far_as_that_policy_would_be_the_one_scored(tmp_path):
    config, verdicts = config_with(dict(x=list(range(6))), 6), []
    with closing(Study(tmp_path, Experiment.parse(config), Space(config), resume=False)) as study:
        for scores in [(5, 5)] * 4 + [(9, 0), (4, 4)]:
            trial = study.next_trial()
            trial.report(scores[0], 1024)
            trial.report(scores[1], 2048)
            verdicts.append(trial.should_prune())
            study.finish(trial, TrialState.COMPLETE, max(scores))
    assert verdicts == [False] * 5 + [True]
