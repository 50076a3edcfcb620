"""Policies: load a trained one, or declare your own."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any, Literal

from muster.core.system.errors import ConfigError
from muster.core.data.outcomes import Outcomes
from muster.core.protocol.pacing import Counters, Pacing
from muster.core.config.schedule import Schedule
from muster.core.config.section import Section
from muster.core.data.spaces import Space, Spaces
from muster.policy.runtime.agent import Agent, load
from muster.policy.learning.batch import Batch
from muster.policy.contract import ActMode, Decision, LearnMode, Policy, Shared
from muster.policy.learning.optimizer import Optimizer
from muster.policy.observations.preprocess import Preprocessor
from muster.policy.settings import PolicySettings
from muster.policy.tensors import Inputs

__all__ = [
    "ActMode",
    "Agent",
    "Batch",
    "ConfigError",
    "Counters",
    "Decision",
    "Inputs",
    "LearnMode",
    "Optimizer",
    "Outcomes",
    "Pacing",
    "Policy",
    "PolicySettings",
    "Preprocessor",
    "Schedule",
    "Section",
    "Shared",
    "Space",
    "Spaces",
    "check_conformance",
    "load",
]


def check_conformance(
    policy: Mapping[str, Any], actions: Literal["discrete", "box"] = "discrete", env_steps: int = 30_000
) -> None:
    """Raises `MusterError` unless the policy, given as a config's `policy` dict, passes three checks.

    With each mode alone in a fresh process, it learns a toy task within `env_steps`. Its best snapshot,
    loaded here, scores as it did there. And its run can be resumed from the checkpoint.
    """
    # It launches runs, so it lives with the launchers, which nothing in this package may depend on to load.
    import_module("muster.entry.tools.conformance").check(policy, actions, env_steps)
