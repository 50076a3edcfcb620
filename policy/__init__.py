"""Policies: load a trained one, or declare your own."""

from muster.core.errors import ConfigError
from muster.core.outcomes import Outcomes
from muster.core.pacing import Counters, Pacing
from muster.core.schedule import Schedule
from muster.core.section import Section
from muster.core.spaces import Space, Spaces
from muster.policy.agent import Agent, load
from muster.policy.batch import Batch
from muster.policy.contract import ActMode, Decision, LearnMode, Policy, Shared
from muster.policy.optimizer import Optimizer
from muster.policy.preprocess import Preprocessor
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
    "load",
]
