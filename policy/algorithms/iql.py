"""Implicit Q-learning (Kostrikov et al. 2022), from stored steps alone.

V is an upper expectile of Q over the stored actions, so no action outside the data is ever valued. The actor clones the
stored actions, each weighted by its advantage. Actor and critics are SAC's, so that SAC can start from them.
"""

from typing import Annotated

import torch
from pydantic import Field, model_validator
from torch import Tensor

from muster.core.config.combinations import Unfit
from muster.core.config.section import MAY_CHANGE, Count, NonNegative, Section
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command
from muster.core.protocol.pacing import Pacing
from muster.policy.algorithms import sac
from muster.policy.algorithms.commands import check_command
from muster.policy.algorithms.continuous import ActorNetwork, ContinuousLearn, Critics, ModelSettings
from muster.policy.contract import Decision, LearnMode, Policy, Shared
from muster.policy.learning.maths import mean_metrics
from muster.policy.networks.distributions import Gaussian
from muster.policy.networks.target import Target
from muster.policy.replay.buffer import Replay, Sample
from muster.policy.replay.rounds import ReplaySettings, offline_command
from muster.policy.settings import Evaluation
from muster.policy.state import SharedState
from muster.policy.tape import tapeable, taped
from muster.policy.tensors import Inputs, Tensors

MAX_WEIGHT = 100.0
MAX_ACTION = 0.995
"""The clip on stored Box actions, since one on a bound would be infinite before tanh."""
MIN_LOG_STD = -3.0
"""The floor of the log deviation. Steps without noise would drive it down, and SAC could not explore."""


class CollectSettings(Section):
    steps: Annotated[Count, MAY_CHANGE] = 250
    """Updates from one version to the next."""


class LearnSettings(ContinuousLearn):
    expectile: Annotated[float, Field(gt=0, lt=1), MAY_CHANGE] = 0.7
    """The expectile of Q that V learns. 0.5 values the policy that gave the steps, and near 1 its best actions."""
    advantage_weight: Annotated[NonNegative, MAY_CHANGE] = 3.0
    """The actor weights an action by exp(this times its advantage, in units of reward). 0 is plain cloning."""


class EvalSettings(Evaluation):
    every_steps: Annotated[Count | None, MAY_CHANGE] = 5000
    """Updates between evaluations. None turns evaluation off, which is the default without `env`."""


class Settings(ReplaySettings):
    model: ModelSettings = ModelSettings()
    collect: CollectSettings = CollectSettings()  # type: ignore[assignment]
    learn: LearnSettings = LearnSettings()
    eval: EvalSettings = EvalSettings()

    @model_validator(mode="after")
    def _check_experience(self) -> "Settings":
        Unfit.IQL_RECURRENT.refuse_if(self.model.recurrent)
        if not self.experience:
            raise ValueError("'iql' needs experience: the run folders or Minari datasets to learn from.")
        return self


@tapeable
def shared_state(settings: Settings, spaces: Spaces) -> dict[str, Shared]:
    model = settings.model
    as_critic = model if model.critic_hidden is None else model.model_copy(update={"hidden": model.critic_hidden})
    state = sac.actor_and_critics("iql", model, settings.learn.critics, spaces)
    return state | {"value": Shared(ActorNetwork(spaces, as_critic, outputs=1, for_critic=True), read_by=[])}


@tapeable
class Collect(sac.Collect):
    """IQL's collect mode, which only samples actions for `policy.eval.sample`."""

    def act(self, inputs: Inputs, command: Command) -> Decision:
        return super().act(inputs, {"is_warmup": 0.0})


@tapeable
class Learn(LearnMode[Settings]):
    def __init__(self, settings: Settings, spaces: Spaces, state: SharedState) -> None:
        super().__init__(settings, spaces, state)
        learn = settings.learn
        self.actor: ActorNetwork = state["actor"]
        self.critics: Critics = state["critics"]
        self.value: ActorNetwork = state["value"]
        self.target = Target(self.critics, learn.target_rate)
        self.actor_optimizer = learn.optimizer(self.actor.parameters())
        self.critic_optimizer = learn.optimizer(self.critics.parameters())
        self.value_optimizer = learn.optimizer(self.value.parameters())
        self.replay = Replay(settings, spaces, state)
        self.taped_update = taped(self, self.update)

    def learn(self, batch: None, command: Command) -> Tensors:
        check_command(self, command)
        return mean_metrics([self.taped_update(sample, command) for sample in self.replay.samples(command)])

    def update(self, sample: Sample, command: Command) -> Tensors:
        settings, rate = self.settings.learn, command["learning_rate"]
        critic_rate = command.get("critic_learning_rate", rate)
        with torch.no_grad():
            q = self.target.network.forward(sample.inputs, sample.action).amin(1)
            target = sample.reward + sample.discount * self.value.forward(sample.next_inputs).squeeze(1)

        advantage = q - self.value.forward(sample.inputs).squeeze(1)
        side = (settings.expectile - (advantage < 0).float()).abs()
        value_loss = (sample.weight * side * advantage.square()).mean()
        self.value_optimizer.step(value_loss, critic_rate)

        weight = (settings.advantage_weight * advantage.detach()).exp().clamp(max=MAX_WEIGHT)
        actor_loss = -(sample.weight * weight * self.log_prob(sample.inputs, sample.action)).mean()
        self.actor_optimizer.step(actor_loss, rate)

        error = self.critics.forward(sample.inputs, sample.action) - target.unsqueeze(1)
        critic_loss = (sample.weight * error.square().mean(1)).mean()
        self.critic_optimizer.step(critic_loss, critic_rate)
        self.replay.reprioritize(error[:, 0])
        self.target.follow()
        losses = {"critic_loss": critic_loss, "value_loss": value_loss, "actor_loss": actor_loss}
        return {name: loss.detach() for name, loss in losses.items()} | {"q": q.mean()}

    def log_prob(self, inputs: Inputs, action: Tensor) -> Tensor:
        """Return a stored action's log-probability. For a Box it is taken before tanh, which has the same gradient."""
        outputs = self.actor.forward(inputs)
        if sac.is_discrete(self.spaces):
            return sac.over_legal(outputs, inputs).log_prob(action)
        mean, log_std = outputs.chunk(2, dim=1)
        return Gaussian(mean, log_std.clamp(min=MIN_LOG_STD)).log_prob(action.clamp(-MAX_ACTION, MAX_ACTION).atanh())


IQL = Policy(
    settings=Settings,
    state=shared_state,
    pacing=lambda settings: Pacing(updates=settings.collect.steps),
    learn=Learn,
    collect=Collect,
    eval=sac.Eval,
    command=offline_command,
)
