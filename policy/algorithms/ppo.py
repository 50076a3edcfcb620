"""Proximal policy optimization (Schulman et al. 2017).

With lag, the policy that collected a batch is older than the one that the learner starts from. The
objective is then the decoupled one of Hilton et al. 2022, "Batch size-invariance for policy
optimization": clip against the learner's starting policy, and weight each step by that policy's ratio to
the one that collected. Without lag the weight is 1, and this is plain PPO.
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from muster.core.config.schedule import Schedule
from muster.core.config.section import MAY_CHANGE, Count, Fraction, NonNegative, Positive
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command
from muster.policy.algorithms.actor_critic import ActorCriticSettings, Collect, Eval, lag_pacing, shared_state
from muster.policy.algorithms.commands import check_command
from muster.policy.algorithms.magnet import Magnet, MagnetSettings
from muster.policy.contract import LearnMode, Policy
from muster.policy.learning.batch import Batch
from muster.policy.learning.maths import explained_variance, generalized_advantages, mean_metrics, standardize
from muster.policy.networks.layers import ActorCritic
from muster.policy.observations.normalizers import ReturnNormalizer
from muster.policy.state import SharedState
from muster.policy.tape import tapeable, taped
from muster.policy.tensors import Inputs, Tensors

MAX_LAG_WEIGHT = 10.0
CLONE_WARMUP_BATCHES = 10


class LearnSettings(MagnetSettings):
    epochs: Annotated[Count, MAY_CHANGE] = 10
    """Passes over each batch."""
    batch_size: Annotated[Count, MAY_CHANGE] = 256
    """Steps in a minibatch."""
    learning_rate: Schedule = Schedule.constant(3e-4)
    critic_learning_rate: Schedule | None = None
    """The learning rate of the layers that only the critic has. By default `learning_rate`."""
    clip_ratio: Schedule = Schedule.constant(0.2)
    """How far from 1 a step's probability ratio may move. A very large one turns clipping off."""
    gae_lambda: Annotated[Fraction, MAY_CHANGE] = 0.95
    entropy_weight: Schedule = Schedule.constant(0.0)
    value_weight: Annotated[NonNegative, MAY_CHANGE] = 0.5
    value_norm: bool = True
    """The critic predicts returns normalized by their running statistics, whatever the reward's scale."""
    advantage_norm: Annotated[bool, MAY_CHANGE] = True
    """Standardize the advantages of each batch. Without it, the policy's loss is in the reward's units."""
    recompute_advantages: Annotated[bool, MAY_CHANGE] = False
    """Estimate advantages anew before every epoch."""
    target_kl: Annotated[Positive | None, MAY_CHANGE] = None
    """The KL divergence from the starting policy after which a batch gets no further epoch."""
    critic_warmup_batches: Annotated[int, Field(ge=0)] | None = None
    """Batches at the start in which only the critic learns. By default 10 if `init_from` is a cloned policy, or 0."""


class Settings(ActorCriticSettings):
    learn: LearnSettings = LearnSettings()


@tapeable
class Learn(LearnMode[Settings]):
    warmup_left = 0
    magnet: Magnet | None = None

    def __init__(self, settings: Settings, spaces: Spaces, state: SharedState) -> None:
        super().__init__(settings, spaces, state)
        self.network: ActorCritic = state["network"]
        self.value_normalizer: ReturnNormalizer = state["value_normalizer"]
        self.optimizer = settings.learn.optimizer(*self.network.parameter_groups())
        self.taped_update = taped(self, self.update)
        if settings.learn.magnet_weight:
            self.magnet = Magnet(self.network, settings.learn.magnet_rate)
        warmup = settings.learn.critic_warmup_batches
        default = CLONE_WARMUP_BATCHES if settings.init_from is not None and self.network.is_cloned else 0
        self.warmup_left = default if warmup is None else warmup

    def learn(self, batch: Batch, command: Command) -> Tensors:
        check_command(self, command)
        settings = self.settings.learn
        has_scale = settings.value_norm and self.value_normalizer.calibrate(batch.reward)
        if not command["entropy_weight"]:  # a tape takes an int as a constant, so it can leave the entropy out
            command = command | {"entropy_weight": 0}
        warmup: Command = {}
        if self.warmup_left > 0:  # an untrained critic's advantages are noise, which would undo a clone
            self.warmup_left -= 1
            rate = command.get("critic_learning_rate", command["learning_rate"])
            warmup = {"critic_warmup": 1.0, "learning_rate": 0.0, "critic_learning_rate": rate}
            command = command | warmup
        start_log_prob, _, advantage, returns = self.assess(batch)
        lag_log_ratio = start_log_prob - batch.record["log_prob"]
        lag_weight = lag_log_ratio.exp().clamp(max=MAX_LAG_WEIGHT)
        fit = explained_variance(prediction=returns - advantage, target=returns)
        if has_scale:
            self.value_normalizer.update(returns)

        updates, extra = [], self.columns(batch)
        if self.magnet is not None:
            extra = extra | {"magnet_log_prob": self.magnet.log_prob(batch, settings.batch_size)}
        for epoch in range(settings.epochs):
            limit = settings.target_kl if epoch else None
            if limit and approximate_kl(self.assess_actor(batch)[0] - start_log_prob) > limit:
                break
            if epoch and settings.recompute_advantages:
                _, _, advantage, returns = self.assess(batch)
            for inputs, columns in batch.minibatches(
                settings.batch_size,
                action=batch.action,
                start_log_prob=start_log_prob,
                advantage=lag_weight * (standardize(advantage) if settings.advantage_norm else advantage),
                target=self.value_normalizer(returns),
                **extra,
            ):
                updates.append(self.taped_update(inputs, columns, command))
        if self.magnet is not None:
            self.magnet.follow()

        log_prob, entropy = self.assess_actor(batch)
        log_ratio = log_prob - start_log_prob
        return mean_metrics(updates) | {
            "entropy": entropy.mean(),
            "kl": approximate_kl(log_ratio),
            "lag_kl": approximate_kl(lag_log_ratio),
            "clip_fraction": (log_ratio.expm1().abs() > command["clip_ratio"]).float().mean(),
            "explained_variance": fit,
            **{name: torch.tensor(value, dtype=torch.float64) for name, value in warmup.items()},
        }

    @torch.no_grad()
    def assess(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return each step's log-probability, entropy, advantage and return, under the network as it is now."""
        chunks = []
        for inputs, own in batch.chunks(self.settings.learn.batch_size):
            distribution, value, _ = self.network(inputs)
            chunks.append((distribution.log_prob(batch.action_by_row[own]), distribution.entropy(), value))
        log_prob, entropy, value = map(torch.cat, zip(*chunks, strict=True))
        value, rows = self.value_normalizer.restore(value), batch.rows
        advantage = generalized_advantages(
            batch.reward,
            value[rows],
            value[rows + 1],
            batch.terminated,
            batch.continues,
            self.settings.gamma,
            self.settings.learn.gae_lambda,
        )
        return log_prob[rows], entropy[rows], advantage, advantage + value[rows]

    @torch.no_grad()
    def assess_actor(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each step's log-probability and entropy, which need no critic."""
        chunks = []
        for inputs, own in batch.chunks(self.settings.learn.batch_size):
            distribution, _ = self.network.act(inputs)
            chunks.append((distribution.log_prob(batch.action_by_row[own]), distribution.entropy()))
        log_prob, entropy = map(torch.cat, zip(*chunks, strict=True))
        return log_prob[batch.rows], entropy[batch.rows]

    def columns(self, batch: Batch) -> Tensors:
        """Return further [steps, ...] tensors, of which `loss` gets each minibatch's rows. A subclass overrides it."""
        return {}

    def loss(self, inputs: Inputs, columns: Tensors, command: Command) -> tuple[Tensor, Tensors]:
        """Return one minibatch's loss, and the metrics whose means are logged."""
        distribution, value, _ = self.network.forward(inputs)
        log_prob = distribution.log_prob(columns["action"])
        ratio = (log_prob - columns["start_log_prob"]).exp()
        advantage = columns["advantage"]
        clipped = ratio.clamp(1 - command["clip_ratio"], 1 + command["clip_ratio"])
        policy_loss = -torch.min(ratio * advantage, clipped * advantage).mean()
        value_loss = (value - columns["target"]).square().mean()

        loss = policy_loss + command.get("value_weight", self.settings.learn.value_weight) * value_loss
        if isinstance(entropy_weight := command["entropy_weight"], Tensor) or entropy_weight:
            loss = loss - entropy_weight * distribution.entropy().mean()
        if self.magnet is not None:  # KL(policy, magnet) less 1, in a form whose gradient is 0 where the two agree
            divergence = (ratio * (log_prob - columns["magnet_log_prob"] - 1)).mean()
            loss = loss + self.settings.learn.magnet_weight * divergence
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss}

    def update(self, inputs: Inputs, columns: Tensors, command: Command) -> Tensors:
        loss, metrics = self.loss(inputs, columns, command)
        rate = command["learning_rate"]
        self.optimizer.step(loss, rate, command.get("critic_learning_rate", rate))
        return {name: value.detach() for name, value in metrics.items()}


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """Estimate KL(old, new) from samples of the old policy: the mean of r - 1 - log r."""
    return (log_ratio.expm1() - log_ratio).mean()


PPO = Policy(
    settings=Settings,
    state=shared_state,
    pacing=lag_pacing,
    learn=Learn,
    collect=Collect,
    eval=Eval,
)
