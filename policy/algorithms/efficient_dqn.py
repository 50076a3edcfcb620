"""Deep Q-learning for few env steps, from the parts of `efficient_sac`.

The value is categorical (Bellemare et al. 2017), with double targets, a dueling head and n-step returns. Advantage
learning widens the gaps between actions (Bellemare et al. 2016), which are tiny beside the range of the values.
"""

from typing import Annotated

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from muster.core.config.schedule import FractionSchedule, Schedule
from muster.core.config.section import MAY_CHANGE, Positive
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command
from muster.policy.algorithms.commands import check_command
from muster.policy.algorithms.dqn import check_discrete
from muster.policy.algorithms.efficient import (
    EfficientCollect,
    EfficientLearn,
    EfficientSettings,
    Search,
    efficient_pacing,
)
from muster.policy.contract import ActMode, Decision, LearnMode, Policy, Shared
from muster.policy.learning.batch import Batch
from muster.policy.learning.maths import best_legal, double_q_value, mean_metrics
from muster.policy.networks.layers import Perception
from muster.policy.networks.normalized import NormalizedDense, normalize_weights
from muster.policy.networks.target import Target
from muster.policy.networks.values import CategoricalValue
from muster.policy.observations.normalizers import ReturnScale
from muster.policy.replay.buffer import Replay, Sample
from muster.policy.replay.rounds import replay_command
from muster.policy.settings import Activation, Width, WithMemory
from muster.policy.state import SharedState
from muster.policy.tape import tapeable, taped
from muster.policy.tensors import Inputs, Tensors


class ModelSettings(WithMemory):
    hidden: list[Width] = Field(default=[128, 128, 128])
    activation: Activation = "relu"


class CollectSettings(EfficientCollect):
    warmup_steps: Annotated[int, Field(ge=0), MAY_CHANGE] = 500
    epsilon: FractionSchedule = Schedule(start=0.5, end=0.02, env_steps=10_000)
    """The chance of a random legal action. With `init_from` or `experience`, 0.02 throughout."""


class LearnSettings(EfficientLearn):
    updates_per_step: Annotated[Positive, MAY_CHANGE] = 1.0
    n_step: Annotated[Annotated[int, Field(ge=1, le=1000)] | None, MAY_CHANGE] = 3
    gap_weight: Annotated[float, Field(ge=0, lt=1), MAY_CHANGE] = 0.9
    """An action's target is lowered by this share of its gap to the best, so that noise cannot swap the two."""


class Settings(EfficientSettings):
    model: ModelSettings = ModelSettings()
    collect: CollectSettings = CollectSettings()
    learn: LearnSettings = LearnSettings()

    @model_validator(mode="after")
    def _use_a_head_start(self) -> "Settings":
        if not (self.starts_trained or self.experience) or "epsilon" in self.collect.model_fields_set:
            return self
        collect = self.collect.model_copy(update={"epsilon": Schedule.constant(self.collect.epsilon.end)})
        return self.model_copy(update={"collect": collect})


class QNetwork(nn.Module):
    def __init__(self, spaces: Spaces, model: ModelSettings, bins: int) -> None:
        super().__init__()
        self.torso, self.value = Perception(spaces, model), CategoricalValue(bins)
        self._heads = (1 + spaces.action.choices[0], bins)
        """The state's logits, and then each action's advantage."""
        sizes = [self.torso.size, *model.hidden, self._heads[0] * bins]
        self.dense = NormalizedDense(sizes, model.activation)

    def logits(self, inputs: Inputs, in_batch: bool = False) -> tuple[Tensor, Tensor]:
        """Return the logits of the scaled return [outputs, actions, bins], and the new memory."""
        features, memory = self.torso.forward(inputs)
        heads = self.dense.forward(features, in_batch).unflatten(1, self._heads)
        advantage = heads[:, 1:]
        return advantage + (self.value.prior + heads[:, :1] - advantage.mean(1, keepdim=True)), memory

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the mean Q [outputs, actions], and the new memory."""
        logits, memory = self.logits(inputs)
        return self.value.mean(logits), memory


@tapeable
def shared_state(settings: Settings, spaces: Spaces) -> dict[str, Shared]:
    check_discrete("efficient_dqn", spaces)
    return {
        "network": Shared(QNetwork(spaces, settings.model, settings.learn.bins)),
        "return_scale": Shared(ReturnScale(), read_by=[]),
        "search": Shared(Search(), read_by=["collect"]),
    }


@tapeable
class Eval(ActMode[Settings]):
    def __init__(self, settings: Settings, spaces: Spaces, state: SharedState) -> None:
        super().__init__(settings, spaces, state)
        self.network: QNetwork = state["network"]
        self.memory_size = self.network.torso.memory_size

    def act(self, inputs: Inputs, command: Command) -> Decision:
        q, memory = self.network.forward(inputs)
        return Decision(best_legal(q, inputs.mask), memory)

    def value(self, inputs: Inputs) -> Tensor:
        q, _ = self.network.forward(inputs)
        scale: ReturnScale = self.state["return_scale"]
        return double_q_value(q, q, inputs.mask) * scale.divisor


@tapeable
class Collect(Eval):
    def __init__(self, settings: Settings, spaces: Spaces, state: SharedState) -> None:
        super().__init__(settings, spaces, state)
        self.search: Search = state["search"]
        self.memory_size += 2 + spaces.action.choices[0]

    def act(self, inputs: Inputs, command: Command) -> Decision:
        q, memory = self.network.forward(inputs)
        explores = torch.rand_like(q[:, :1]) < command["epsilon"] + command["is_warmup"]
        random, of_search = torch.rand_like(q), inputs.memory[:, memory.shape[1] :]
        scores, of_search = self.search.act(torch.where(explores, random, q), random, of_search, command)
        return Decision(best_legal(scores, inputs.mask), torch.cat([memory, of_search], 1))


def of_action(logits: Tensor, action: Tensor) -> Tensor:
    """Return [steps, bins] of [steps, actions, bins]."""
    return logits.take_along_dim(action[:, None, None], 1).squeeze(1)


@tapeable
class Learn(LearnMode[Settings]):
    def __init__(self, settings: Settings, spaces: Spaces, state: SharedState) -> None:
        super().__init__(settings, spaces, state)
        self.network: QNetwork = state["network"]
        self.return_scale: ReturnScale = state["return_scale"]
        self.search: Search = state["search"]
        self.target = Target(self.network, settings.learn.target_rate)
        self.optimizer = settings.learn.optimizer(self.network.parameters())
        self.replay = Replay(settings, spaces, state)
        self.taped_update = taped(self, self.update)

    def learn(self, batch: Batch | None, command: Command) -> Tensors:
        check_command(self, command)
        self.replay.add(batch)
        if not self.state.context.updates_due(command):
            return {}
        survey = self.replay.survey()
        self.return_scale.update(survey.returns)
        self.search.update(survey)
        metrics = [self.taped_update(sample, command["learning_rate"]) for sample in self.replay.samples(command)]
        return mean_metrics(metrics) | {"return_scale": self.return_scale.divisor, "is_searching": self.search.is_on}

    def update(self, sample: Sample, rate: float) -> Tensors:
        """Take a gradient step. Both observations of a step are in one batch, and so are normalized alike."""
        value, inputs = self.network.value, sample.both_inputs
        logits, chooser = self.network.logits(inputs, in_batch=True)[0].chunk(2)
        with torch.no_grad():
            target_logits, next_logits = self.target.network.logits(inputs, in_batch=True)[0].chunk(2)
            q = value.mean(target_logits)
            gap = double_q_value(q, q, sample.inputs.mask) - q.gather(1, sample.action.unsqueeze(1)).squeeze(1)
            reward = self.return_scale.forward(sample.reward) - self.settings.learn.gap_weight * gap
            next_action = best_legal(value.mean(chooser), sample.next_inputs.mask)
            target = value.target(of_action(next_logits, next_action), reward, sample.discount)

        logits = of_action(logits, sample.action)
        loss = (sample.weight * value.loss(logits, target)).mean()
        self.optimizer.step(loss, rate)
        normalize_weights(self.network)
        self.target.follow()
        if self.settings.learn.replay.prioritized:
            self.replay.reprioritize(value.error(logits, target))
        return {"loss": loss.detach(), "q": value.mean(logits.detach()).mean() * self.return_scale.divisor}


EFFICIENT_DQN = Policy(
    settings=Settings,
    state=shared_state,
    pacing=efficient_pacing,
    learn=Learn,
    collect=Collect,
    eval=Eval,
    command=replay_command,
    is_stochastic=False,
)
