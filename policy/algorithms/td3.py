"""Twin delayed deep deterministic policy gradient (Fujimoto et al. 2018).

With `critics=1`, `actor_every_updates=1` and `target_noise=0` it is DDPG (Lillicrap et al. 2016).
"""

from typing import Annotated

import torch

from muster.core.config.schedule import Schedule
from muster.core.config.section import MAY_CHANGE, Count, NonNegative
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command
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
from muster.policy.learning import data_parallel
from muster.policy.learning.batch import Batch
from muster.policy.learning.maths import mean_metrics
from muster.policy.networks.target import Target
from muster.policy.replay.buffer import Replay, Sample
from muster.policy.replay.rounds import ReplaySettings, replay_command, replay_pacing
from muster.policy.state import SharedState
from muster.policy.tape import tapeable, taped
from muster.policy.tensors import Inputs, Tensors


class CollectSettings(ContinuousCollect):
    noise: Schedule = Schedule.constant(0.1)
    """The deviation of the noise on actions, whose bounds are -1 and 1 here."""


class LearnSettings(ContinuousLearn):
    learning_rate: Schedule = Schedule.constant(1e-3)
    actor_every_updates: Annotated[Count, MAY_CHANGE] = 2
    """Critic updates for each update of the actor and of the targets."""
    target_noise: Annotated[NonNegative, MAY_CHANGE] = 0.2
    """The deviation of the noise that smooths the target's action."""
    target_noise_clip: Annotated[NonNegative, MAY_CHANGE] = 0.5


class Settings(ReplaySettings):
    model: ModelSettings = ModelSettings()
    collect: CollectSettings = CollectSettings()
    learn: LearnSettings = LearnSettings()


@tapeable
def shared_state(settings: Settings, spaces: Spaces) -> dict[str, Shared]:
    check_actions("td3", spaces)
    return {
        "actor": Shared(ActorNetwork(spaces, settings.model, outputs=spaces.action.size)),
        "critics": shared_critics(Critics(spaces, settings.model, settings.learn.critics)),
    }


@tapeable
class Eval(CriticEval):
    def act(self, inputs: Inputs, command: Command) -> Decision:
        outputs, memory = self.outputs(inputs)
        return Decision(outputs.tanh(), memory)


@tapeable
class Collect(ActorMode):
    def act(self, inputs: Inputs, command: Command) -> Decision:
        outputs, memory = self.outputs(inputs)
        noisy = (outputs.tanh() + command["noise"] * torch.randn_like(outputs)).clamp(-1, 1)
        return Decision(random_in_warmup(noisy, command), memory)


@tapeable
class Learn(LearnMode[Settings]):
    def __init__(self, settings: Settings, spaces: Spaces, state: SharedState) -> None:
        super().__init__(settings, spaces, state)
        learn = settings.learn
        self.actor: ActorNetwork = state["actor"]
        self.critics: Critics = state["critics"]
        self.target_actor = Target(self.actor, learn.target_rate)
        self.target_critics = Target(self.critics, learn.target_rate)
        self.actor_optimizer = learn.optimizer(self.actor.parameters())
        self.critic_optimizer = learn.optimizer(self.critics.parameters())
        self.replay = Replay(settings, spaces, state)
        self.taped_update = taped(self, self.update)

    def learn(self, batch: Batch | None, command: Command) -> Tensors:
        check_command(self, command)
        self.replay.add(batch)
        metrics = []
        for sample in self.replay.samples(command):
            is_actors_turn = (self.critic_optimizer.steps + 1) % self.settings.learn.actor_every_updates == 0
            metrics.append(self.taped_update(sample, command, is_actors_turn))
        return mean_metrics(metrics)

    def update(self, sample: Sample, command: Command, is_actors_turn: bool) -> Tensors:
        settings, rate = self.settings.learn, command["learning_rate"]
        with torch.no_grad():
            next_action = self.target_actor.network.forward(sample.next_inputs).tanh()
            noise = command.get("target_noise", settings.target_noise) * data_parallel.noise_like(next_action)
            clip = command.get("target_noise_clip", settings.target_noise_clip)
            next_action += noise.clamp(-clip, clip)
            next_q = self.target_critics.network.forward(sample.next_inputs, next_action.clamp(-1, 1)).amin(1)
            target = sample.reward + sample.discount * next_q

        error = self.critics.forward(sample.inputs, sample.action) - target.unsqueeze(1)
        critic_loss = (sample.weight * error.square().mean(1)).mean()
        self.critic_optimizer.step(critic_loss, command.get("critic_learning_rate", rate))
        self.replay.reprioritize(error[:, 0])
        if not is_actors_turn:
            return {"critic_loss": critic_loss.detach()}

        action = self.actor.forward(sample.inputs).tanh()
        actor_loss = -self.critics.forward(sample.inputs, action, count=1).mean()
        self.actor_optimizer.step(actor_loss, rate)
        self.target_actor.follow()
        self.target_critics.follow()
        return {"critic_loss": critic_loss.detach(), "actor_loss": actor_loss.detach()}


TD3 = Policy(
    settings=Settings,
    state=shared_state,
    pacing=replay_pacing,
    learn=Learn,
    collect=Collect,
    eval=Eval,
    command=replay_command,
    is_stochastic=False,
)
