"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018).

With Discrete actions, expectations over the policy are sums and need no sample (Christodoulou 2019).
"""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from muster.core.config.schedule import Schedule
from muster.core.config.section import MAY_CHANGE, Positive
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command
from muster.core.system.errors import ConfigError
from muster.policy.algorithms.commands import check_command
from muster.policy.algorithms.continuous import (
    ActorMode,
    ActorNetwork,
    ContinuousCollect,
    ContinuousLearn,
    CriticEval,
    Critics,
    ModelSettings,
    check_actions,
    random_in_warmup,
    shared_critics,
)
from muster.policy.contract import Decision, LearnMode, Policy, Shared
from muster.policy.learning.batch import Batch
from muster.policy.learning.maths import best_legal, mean_metrics
from muster.policy.learning.optimizer import Optimizer
from muster.policy.networks.distributions import ILLEGAL, Categorical, Gaussian
from muster.policy.networks.target import Target
from muster.policy.replay.buffer import Replay, Sample
from muster.policy.replay.rounds import ReplaySettings, replay_command, replay_pacing
from muster.policy.state import SharedState
from muster.policy.tape import tapeable, taped
from muster.policy.tensors import Inputs, Tensors

LOG_STD_RANGE = (-20.0, 2.0)
DISCRETE_ENTROPY_SHARE = 0.4
IQL_ANCHOR_UPDATES = 5000
ANCHOR_WEIGHT = 0.4
"""The initial weight of the pull to the first actor, in units of the mean size of Q (Fujimoto and Gu 2021)."""


class LearnSettings(ContinuousLearn):
    initial_temperature: Positive = 0.2
    """The weight of entropy against reward, at the start."""
    temperature_learning_rate: Schedule | None = None
    """The temperature's learning rate. By default `learning_rate`. 0 keeps the temperature fixed."""
    target_entropy: Annotated[float | None, MAY_CHANGE] = None
    """The entropy that the temperature aims for. By default minus a Box's size, or 0.4 of a Discrete's maximum."""
    anchor_updates: Annotated[int, Field(ge=0, le=10**15)] | None = None
    """Updates over which a pull to the initial actor fades. By default 5,000 if `init_from` is IQL, or else 0."""


class Settings(ReplaySettings):
    model: ModelSettings = ModelSettings()
    collect: ContinuousCollect = ContinuousCollect()
    learn: LearnSettings = LearnSettings()


class Temperature(nn.Module):
    def __init__(self, initial: float) -> None:
        super().__init__()
        self.log = nn.Parameter(torch.tensor(math.log(initial)))


def is_discrete(spaces: Spaces) -> bool:
    return spaces.action.kind == "discrete" and not spaces.action.shape


def target_entropy(given: float | None, spaces: Spaces, for_each_entry: float = -1) -> float:
    """Return the given `learn.target_entropy` or its default. Refuse one that no policy can reach."""
    highest = math.log(spaces.action.choices[0]) if is_discrete(spaces) else spaces.action.size * math.log(2)
    default = DISCRETE_ENTROPY_SHARE * highest if is_discrete(spaces) else for_each_entry * spaces.action.size
    if given is not None and given > highest:
        raise ConfigError(
            f"policy.learn.target_entropy: no policy on these actions has more than {highest:.3f}, so with "
            f"{given} the temperature would grow without end. The default is {default:.3g}."
        )
    return default if given is None else given


def actor_and_critics(algorithm: str, model: ModelSettings, critics: int, spaces: Spaces) -> dict[str, Shared]:
    if not is_discrete(spaces):
        check_actions(algorithm, spaces)
    outputs = spaces.action.choices[0] if is_discrete(spaces) else 2 * spaces.action.size
    return {
        "actor": Shared(ActorNetwork(spaces, model, outputs)),
        "critics": shared_critics(Critics(spaces, model, critics)),
    }


@tapeable
def shared_state(settings: Settings, spaces: Spaces) -> dict[str, Shared]:
    temperature = Shared(Temperature(settings.learn.initial_temperature), read_by=[])
    return actor_and_critics("sac", settings.model, settings.learn.critics, spaces) | {"temperature": temperature}


def over_legal(logits: Tensor, inputs: Inputs) -> Categorical:
    return Categorical(logits if inputs.mask is None else torch.where(inputs.mask, logits, ILLEGAL))


def before_squashing(outputs: Tensor) -> Gaussian:
    mean, log_std = outputs.chunk(2, dim=1)
    return Gaussian(mean, log_std.clamp(*LOG_STD_RANGE))


@tapeable
class Eval(CriticEval):
    def act(self, inputs: Inputs, command: Command) -> Decision:
        outputs, memory = self.outputs(inputs)
        if is_discrete(self.spaces):
            return Decision(best_legal(outputs, inputs.mask), memory)
        return Decision(before_squashing(outputs).mode().tanh(), memory)

    def probabilities(self, inputs: Inputs) -> Tensor:
        return over_legal(self.actor.forward(inputs), inputs).log_probs.exp()


@tapeable
class Collect(ActorMode):
    def act(self, inputs: Inputs, command: Command) -> Decision:
        outputs, memory = self.outputs(inputs)
        if is_discrete(self.spaces):
            logits = outputs * (1 - command["is_warmup"])  # uniform in the warm-up
            return Decision(over_legal(logits, inputs).sample(), memory)
        return Decision(random_in_warmup(before_squashing(outputs).sample().tanh(), command), memory)


@tapeable
class Learn(LearnMode[Settings]):
    anchor_updates = 0

    def __init__(self, settings: Settings, spaces: Spaces, state: SharedState) -> None:
        super().__init__(settings, spaces, state)
        learn = settings.learn
        self.actor: ActorNetwork = state["actor"]
        self.critics: Critics = state["critics"]
        self.temperature: Temperature = state["temperature"]
        self.target = Target(self.critics, learn.target_rate)
        self.anchor = Target(self.actor, rate=0)
        default = IQL_ANCHOR_UPDATES if state.context.initial_type == "iql" else 0
        self.anchor_updates = default if learn.anchor_updates is None else learn.anchor_updates
        self.actor_optimizer = learn.optimizer(self.actor.parameters())
        self.critic_optimizer = learn.optimizer(self.critics.parameters())
        self.temperature_optimizer = Optimizer(self.temperature.parameters())
        target_entropy(learn.target_entropy, spaces)  # refuses an unreachable one before training starts
        self.replay = Replay(settings, spaces, state)
        self.taped_update = taped(self, self.update)

    def learn(self, batch: Batch | None, command: Command) -> Tensors:
        check_command(self, command)
        self.replay.add(batch)
        if self.actor_optimizer.steps < self.anchor_updates:  # the critics have never valued actions outside the data
            left = 1 - self.actor_optimizer.steps / self.anchor_updates
            command = command | {"anchor_weight": ANCHOR_WEIGHT * left**3}
        return mean_metrics([self.taped_update(sample, command) for sample in self.replay.samples(command)])

    def update(self, sample: Sample, command: Command) -> Tensors:
        rate = command["learning_rate"]
        with torch.no_grad():
            temperature = self.temperature.log.exp()
            next_q, next_log_prob = self.under_policy(self.target.network, sample.next_inputs)
            target = sample.reward + sample.discount * (next_q - temperature * next_log_prob)

        error = self.critics.forward(sample.inputs, sample.action) - target.unsqueeze(1)
        critic_loss = (sample.weight * error.square().mean(1)).mean()
        self.critic_optimizer.step(critic_loss, command.get("critic_learning_rate", rate))
        self.replay.reprioritize(error[:, 0])
        self.target.follow()

        q, log_prob = self.under_policy(self.critics, sample.inputs)
        actor_loss = (temperature * log_prob - q).mean()
        if "anchor_weight" in command:
            drift = self.choice(self.actor, sample.inputs) - self.choice(self.anchor.network, sample.inputs)
            pull = drift.square().sum(1) * q.detach().abs()
            actor_loss = actor_loss + command["anchor_weight"] * pull.mean()
        self.actor_optimizer.step(actor_loss, rate)

        entropy = -log_prob.detach().mean()
        given = target_entropy(self.settings.learn.target_entropy, self.spaces)
        wanted: Tensor | float = command.get("target_entropy", given)
        if (mask := sample.inputs.mask) is not None:  # the same share of what the legal actions allow
            wanted = wanted * mask.float().sum(1).log().mean() / math.log(max(2, mask.shape[1]))
        temperature_loss = self.temperature.log * (entropy - wanted)
        self.temperature_optimizer.step(temperature_loss, command.get("temperature_learning_rate", rate))
        return {
            "critic_loss": critic_loss.detach(),
            "actor_loss": actor_loss.detach(),
            "entropy": entropy,
            "temperature": temperature,
        }

    def choice(self, actor: ActorNetwork, inputs: Inputs) -> Tensor:
        """Return [steps, ...]: the probability of each Discrete action, or the likeliest Box action."""
        if is_discrete(self.spaces):
            return over_legal(actor.forward(inputs), inputs).log_probs.exp()
        return before_squashing(actor.forward(inputs)).mode().tanh()

    def under_policy(self, critics: Critics, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the lowest Q and the log-probability: of a sampled Box action, or as means over Discrete ones."""
        if is_discrete(self.spaces):
            policy = over_legal(self.actor.forward(inputs), inputs)
            q = torch.stack(critics.of_all_actions(inputs)).detach().amin(0)
            return (policy.log_probs.exp() * q).sum(1), -policy.entropy()
        action, log_prob = before_squashing(self.actor.forward(inputs)).squashed_sample()
        return critics.forward(inputs, action).amin(1), log_prob


SAC = Policy(
    settings=Settings,
    state=shared_state,
    pacing=replay_pacing,
    learn=Learn,
    collect=Collect,
    eval=Eval,
    command=replay_command,
)
