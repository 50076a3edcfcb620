"""IMPALA (Espeholt et al. 2018): one gradient step per batch, with V-trace to correct for the lag."""

from typing import Annotated

import torch
from pydantic import Field
from torch.nn import functional

from muster.core.config.schedule import Schedule
from muster.core.config.section import MAY_CHANGE, Count, Fraction, NonNegative, Positive
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command
from muster.policy.algorithms.actor_critic import (
    ActorCriticSettings,
    Collect,
    CollectSettings,
    Eval,
    lag_pacing,
    shared_state,
)
from muster.policy.algorithms.commands import check_command
from muster.policy.algorithms.magnet import Magnet, MagnetSettings
from muster.policy.contract import LearnMode, Policy
from muster.policy.learning import data_parallel
from muster.policy.learning.batch import Batch
from muster.policy.learning.maths import explained_variance, v_trace
from muster.policy.networks.layers import ActorCritic
from muster.policy.observations.normalizers import ReturnNormalizer
from muster.policy.state import SharedState
from muster.policy.tensors import Tensors


class SmallBatches(CollectSettings):
    steps: Annotated[Count, MAY_CHANGE] = 512
    """Env steps per gradient step, over all collectors."""


class LearnSettings(MagnetSettings):
    learning_rate: Schedule = Schedule.constant(2e-3)
    critic_learning_rate: Schedule | None = None
    """The learning rate of the layers that only the critic has. By default `learning_rate`."""
    entropy_weight: Schedule = Schedule.constant(1e-3)
    value_weight: Annotated[NonNegative, MAY_CHANGE] = 0.5
    value_norm: bool = True
    """Values and advantages are measured in deviations of the returns, whatever the reward's scale."""
    trace_lambda: Annotated[Fraction, MAY_CHANGE] = 0.95
    rho_clip: Annotated[Positive, MAY_CHANGE] = 1.0
    """V-trace's limit on a step's importance weight. It decides which policy's value is learned."""
    trace_clip: Annotated[Positive, MAY_CHANGE] = 1.0
    """V-trace's limit on the weight that a step passes back to earlier ones. It decides how fast values converge."""


class Settings(ActorCriticSettings):
    max_lag: Annotated[int, Field(ge=0, le=16), MAY_CHANGE] = 2
    """How many versions collectors may be behind the learner."""
    collect: SmallBatches = SmallBatches()
    learn: LearnSettings = LearnSettings()


class Learn(LearnMode[Settings]):
    magnet: Magnet | None = None

    def __init__(self, settings: Settings, spaces: Spaces, state: SharedState) -> None:
        super().__init__(settings, spaces, state)
        self.network: ActorCritic = state["network"]
        self.value_normalizer: ReturnNormalizer = state["value_normalizer"]
        self.optimizer = settings.learn.optimizer(*self.network.parameter_groups())
        if settings.learn.magnet_weight:
            self.magnet = Magnet(self.network, settings.learn.magnet_rate)

    def learn(self, batch: Batch, command: Command) -> Tensors:
        check_command(self, command)
        settings = self.settings.learn
        has_scale = settings.value_norm and self.value_normalizer.calibrate(batch.reward)
        batch = batch.own_part()
        rows = batch.rows
        with torch.no_grad():  # dropout would pass for lag
            as_collected = self.network(batch.inputs) if self.state.differs_in_training else None
        distribution, normalized_value, _ = output = self.network(batch.inputs)
        log_prob = distribution.log_prob(batch.action_by_row)[rows]

        with torch.no_grad():
            policy, value, _ = as_collected or output
            current = log_prob if as_collected is None else policy.log_prob(batch.action_by_row)[rows]
            value, ratio = self.value_normalizer.restore(value), (current - batch.record["log_prob"]).exp()
            target, advantage = v_trace(
                ratio,
                batch.reward,
                value[rows],
                value[rows + 1],
                batch.terminated,
                batch.continues,
                self.settings.gamma,
                settings.trace_lambda,
                settings.rho_clip,
                settings.trace_clip,
            )
            if has_scale:
                self.value_normalizer.update(data_parallel.joined(target))
            if self.magnet is not None:
                pull = settings.magnet_weight * (self.magnet.log_prob(batch, batch.steps) - current)
                advantage = advantage + ratio.clamp(max=settings.rho_clip) * pull * self.value_normalizer.scale.float()

        policy_loss = -(log_prob * advantage).mean() / self.value_normalizer.scale.float()
        value_loss = functional.mse_loss(normalized_value[rows], self.value_normalizer(target))
        entropy = distribution.entropy()[rows].mean()
        value_weight = command.get("value_weight", settings.value_weight)
        loss = policy_loss + value_weight * value_loss - command["entropy_weight"] * entropy
        rate = command["learning_rate"]
        self.optimizer.step(loss, rate, command.get("critic_learning_rate", rate))
        if self.magnet is not None:
            self.magnet.follow()
        return {
            "policy_loss": policy_loss.detach(),
            "value_loss": value_loss.detach(),
            "entropy": entropy.detach(),
            "clip_fraction": (ratio > settings.rho_clip).float().mean(),
            "explained_variance": explained_variance(value[rows], target),
        }


IMPALA = Policy(settings=Settings, state=shared_state, pacing=lag_pacing, learn=Learn, collect=Collect, eval=Eval)
