import os
import subprocess
import sys

import pytest

from muster.core.config.settings import SystemSettings
from muster.core.protocol.pacing import Pacing
from muster.policy.runtime.cores import fit_to_cores

BATCHES, ROUNDS, GENERATIONS = Pacing(steps=2048, max_lag=1), Pacing(steps=128, max_lag=1), Pacing(episodes=32)


@pytest.mark.parametrize(
    ("given", "pacing", "cores", "expected"),
    [
        ({}, BATCHES, 1, (1, 1)),
        ({}, BATCHES, 2, (2, 1)),
        ({}, BATCHES, 3, (3, 1)),
        (dict(envs_per_collector=32), BATCHES, 3, (1, 2)),
        ({}, BATCHES, 64, (4, 4)),
        ({}, ROUNDS, 4, (1, 3)),
        ({}, GENERATIONS, 2, (2, 1)),
        (dict(learners=2), BATCHES, 8, (4, 2)),
        (dict(collectors=7), BATCHES, 8, (7, 1)),
        (dict(learner_threads=2), ROUNDS, 2, (1, 2)),
        (dict(deterministic=True), BATCHES, 64, (2, 1)),
    ],
)
def test_what_is_left_open_is_fitted_to_the_cores(given, pacing, cores, expected):
    fitted = fit_to_cores(SystemSettings(**given), pacing, cores)
    assert (fitted.collectors, fitted.learner_threads) == expected
    assert fit_to_cores(SystemSettings(**dict(fitted)), pacing, cores=16) == fitted, "workers must not fit it again"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs an affinity mask")
def test_cores_that_the_process_may_not_use_are_not_counted():
    code = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from muster.policy.runtime.cores import available_cores; print(available_cores())"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"1"


@pytest.mark.parametrize(
    ("given", "tunes"),
    [({}, True), (dict(learner_threads=1), False), (dict(learner_threads=1, tune_threads=True), True)],
)
def test_a_thread_count_that_is_given_stays(given, tunes):
    assert fit_to_cores(SystemSettings(**given), ROUNDS, 2).tune_threads == tunes
