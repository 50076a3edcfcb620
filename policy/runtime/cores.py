"""Fits the settings that a config leaves open to the cores that this process may really use."""

import loky

from muster.core.config.settings import SystemSettings
from muster.core.protocol.pacing import Pacing

_STEPS_PER_ENV = 64
"""The fewest steps of each env in a batch. With fewer, advantages are cut short and a task is mostly overhead."""
MAX_THREADS = 4


def available_cores() -> int:
    """Return the number of usable cores: the least of the machine's, the affinity mask's and the container's."""
    return int(loky.cpu_count())


def fit_to_cores(system: SystemSettings, pacing: Pacing, cores: int) -> SystemSettings:
    """Give each core a collector, as far as a batch has work for them, and the learners the cores that are left.

    A deterministic run is left as it is, as its layout decides its result.
    """
    if system.deterministic:
        return system
    given = system.model_fields_set
    each = _STEPS_PER_ENV if pacing.unit.has_steps else 1
    useful = min(cores, pacing.size // (each * system.envs_per_collector))
    collectors = system.collectors if "collectors" in given else max(1, useful)
    free = (cores - max(1, collectors)) // system.learners
    threads = system.learner_threads if "learner_threads" in given else max(1, min(free, MAX_THREADS))
    tunes = system.tune_threads if "tune_threads" in given else "learner_threads" not in given
    return system.model_copy(update={"collectors": collectors, "learner_threads": threads, "tune_threads": tunes})
