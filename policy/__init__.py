"""Policies: load a trained one, or declare your own."""

from muster.core.config.schedule import Schedule
from muster.core.config.section import Section
from muster.core.data.outcomes import Outcomes
from muster.core.data.spaces import Space, Spaces
from muster.core.protocol.pacing import Counters, Pacing
from muster.core.system.errors import ConfigError
from muster.policy.algorithms.bc import BC
from muster.policy.algorithms.dqn import DQN
from muster.policy.algorithms.efficient_dqn import EFFICIENT_DQN
from muster.policy.algorithms.efficient_sac import EFFICIENT_SAC
from muster.policy.algorithms.es import ES
from muster.policy.algorithms.impala import IMPALA
from muster.policy.algorithms.iql import IQL
from muster.policy.algorithms.ppo import PPO
from muster.policy.algorithms.sac import SAC
from muster.policy.algorithms.td3 import TD3
from muster.policy.contract import ActMode, Decision, LearnMode, Policy, Shared
from muster.policy.learning.batch import Batch
from muster.policy.learning.maths import discounted_sum, generalized_advantages, standardize, v_trace
from muster.policy.learning.optimizer import Optimizer
from muster.policy.networks.layers import Dense, Perception
from muster.policy.networks.normalized import NormalizedDense, normalize_weights
from muster.policy.networks.target import Target
from muster.policy.networks.values import CategoricalValue
from muster.policy.observations.normalizers import ReturnScale
from muster.policy.observations.preprocess import Preprocessor
from muster.policy.replay.buffer import Replay, Sample
from muster.policy.replay.rounds import ReplaySettings, replay_command, replay_pacing
from muster.policy.runtime.agent import Agent
from muster.policy.runtime.loading import load
from muster.policy.settings import PolicySettings, TapedSettings
from muster.policy.tape import tapeable, taped, untaped
from muster.policy.tensors import Inputs

__all__ = [
    "BC",
    "DQN",
    "EFFICIENT_DQN",
    "EFFICIENT_SAC",
    "ES",
    "IMPALA",
    "IQL",
    "PPO",
    "SAC",
    "TD3",
    "ActMode",
    "Agent",
    "Batch",
    "CategoricalValue",
    "ConfigError",
    "Counters",
    "Decision",
    "Dense",
    "Inputs",
    "LearnMode",
    "NormalizedDense",
    "Optimizer",
    "Outcomes",
    "Pacing",
    "Perception",
    "Policy",
    "PolicySettings",
    "Preprocessor",
    "Replay",
    "ReplaySettings",
    "ReturnScale",
    "Sample",
    "Schedule",
    "Section",
    "Shared",
    "Space",
    "Spaces",
    "TapedSettings",
    "Target",
    "discounted_sum",
    "generalized_advantages",
    "load",
    "normalize_weights",
    "replay_command",
    "replay_pacing",
    "standardize",
    "tapeable",
    "taped",
    "untaped",
    "v_trace",
]
