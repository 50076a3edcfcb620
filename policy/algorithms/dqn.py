"""Deep Q-learning (Mnih et al. 2015), with double targets and a dueling head.

With `model.recurrent` it is R2D2 (Kapturowski et al. 2019): the replay then gives sequences that start from
a stored memory. Nothing in this file changes for that.
"""

from typing import Annotated

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from muster.core.config.schedule import FractionSchedule, Schedule
from muster.core.config.section import MAY_CHANGE, Affects, Count
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command
from muster.core.system.errors import ConfigError
from muster.policy.algorithms.commands import check_command
from muster.policy.contract import ActMode, Decision, LearnMode, Policy, Shared
from muster.policy.learning.batch import Batch
from muster.policy.learning.maths import best_legal, double_q_value, expand_value, huber, mean_metrics, squash_value
from muster.policy.networks.layers import Dense, Torso
from muster.policy.networks.target import Target
from muster.policy.replay.buffer import Replay, Sample
from muster.policy.replay.rounds import ReplayCollect, ReplayLearn, ReplaySettings, replay_command, replay_pacing
from muster.policy.settings import Activation, Model
from muster.policy.state import SharedState
from muster.policy.tape import tapeable, taped
from muster.policy.tensors import Inputs, Tensors


class ModelSettings(Model):
    activation: Activation = "relu"
    dueling: bool = True
    """Predict a state's value and each action's advantage apart (Wang et al. 2016)."""


class CollectSettings(ReplayCollect):
    epsilon: FractionSchedule = Schedule(start=1.0, end=0.05, env_steps=10_000)
    """The chance of a random legal action. With `init_from` or `initial_updates`, the default is 0.05 throughout."""


class LearnSettings(ReplayLearn):
    double: Annotated[bool, MAY_CHANGE] = True
    """Double Q-learning: the online network picks the next action, and the target values it (van Hasselt 2016)."""
    target_every_updates: Annotated[Count, MAY_CHANGE] = 100
    """Gradient steps between moves of the target network."""
    target_rate: Annotated[float, Field(gt=0, le=1), MAY_CHANGE] = 1.0
    """How far the target network moves toward the online one each time. 1 copies it."""
    value_rescale: Annotated[bool, Affects.ACTING] = False
    """Predict values on a square-root scale, for rewards of any size (Pohlen et al. 2018)."""


class Settings(ReplaySettings):
    model: ModelSettings = ModelSettings()
    collect: CollectSettings = CollectSettings()
    learn: LearnSettings = LearnSettings()

    @model_validator(mode="after")
    def _follow_a_trained_policy(self) -> "Settings":
        if not self.starts_trained or "epsilon" in self.collect.model_fields_set:
            return self
        collect = self.collect.model_copy(update={"epsilon": Schedule.constant(self.collect.epsilon.end)})
        return self.model_copy(update={"collect": collect})


class QNetwork(nn.Module):
    def __init__(self, spaces: Spaces, model: ModelSettings) -> None:
        super().__init__()
        self.torso = Torso(spaces, model)
        sizes = [self.torso.size, *model.head_hidden]
        self.advantage = Dense([*sizes, spaces.action.choices[0]], model.activation, output_gain=0.1)
        self.value = Dense([*sizes, 1], model.activation, output_gain=0.1) if model.dueling else None

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return Q [outputs, actions], and the new memory."""
        features, memory = self.torso.forward(inputs)
        q = self.advantage.forward(features)
        if self.value is not None:
            q = q + (self.value.forward(features) - q.mean(1, keepdim=True))
        return q, memory


def check_discrete(algorithm: str, spaces: Spaces) -> None:
    if spaces.action.kind != "discrete" or spaces.action.shape:
        raise ConfigError(
            f"policy.type: {algorithm!r} needs Discrete actions, but the env has {spaces.action}. "
            "Use 'ppo', or 'efficient_sac' or 'sac' for Box actions."
        )


@tapeable
def shared_state(settings: Settings, spaces: Spaces) -> dict[str, Shared]:
    check_discrete("dqn", spaces)
    return {"network": Shared(QNetwork(spaces, settings.model))}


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
        best = double_q_value(q, q, inputs.mask)
        return expand_value(best) if self.settings.learn.value_rescale else best


@tapeable
class Collect(Eval):
    def act(self, inputs: Inputs, command: Command) -> Decision:
        q, memory = self.network.forward(inputs)
        explores = torch.rand(q.shape[0], 1, device=q.device) < command["epsilon"] + command["is_warmup"]
        return Decision(best_legal(torch.where(explores, torch.rand_like(q), q), inputs.mask), memory)


@tapeable
class Learn(LearnMode[Settings]):
    def __init__(self, settings: Settings, spaces: Spaces, state: SharedState) -> None:
        super().__init__(settings, spaces, state)
        self.network: QNetwork = state["network"]
        self.target = Target(self.network, settings.learn.target_rate)
        self.optimizer = settings.learn.optimizer(self.network.parameters())
        self.replay = Replay(settings, spaces, state)
        self.taped_update = taped(self, self.update)

    def learn(self, batch: Batch | None, command: Command) -> Tensors:
        check_command(self, command)
        self.replay.add(batch)
        metrics = []
        for sample in self.replay.samples(command):
            metrics.append(self.taped_update(sample, command["learning_rate"]))
            if self.optimizer.steps % self.settings.learn.target_every_updates == 0:
                self.target.follow()
        return mean_metrics(metrics)

    def update(self, sample: Sample, rate: float) -> Tensors:
        settings = self.settings.learn
        with torch.no_grad():
            next_q, _ = self.target.network.forward(sample.next_inputs)
            chooser = self.network.forward(sample.next_inputs)[0] if settings.double else next_q
            next_value = double_q_value(chooser, next_q, sample.next_inputs.mask)
            if settings.value_rescale:
                target = squash_value(sample.reward + sample.discount * expand_value(next_value))
            else:
                target = sample.reward + sample.discount * next_value

        q = self.network.forward(sample.inputs)[0].gather(1, sample.action.unsqueeze(1)).squeeze(1)
        loss = huber(q - target).dot(sample.weight) / len(q)
        self.optimizer.step(loss, rate)
        self.replay.reprioritize(target - q.detach())
        return {"loss": loss.detach(), "q": q.detach().mean()}


DQN = Policy(
    settings=Settings,
    state=shared_state,
    pacing=replay_pacing,
    learn=Learn,
    collect=Collect,
    eval=Eval,
    command=replay_command,
    is_stochastic=False,
)
