"""The settings that every policy has."""

from pathlib import PurePath
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import ConfigDict, Field, field_validator, model_validator

from muster.core.config.league import Opponents
from muster.core.config.schedule import Schedule
from muster.core.config.section import MAY_CHANGE, Affects, Count, Positive, Section
from muster.core.data.archive import Array
from muster.core.protocol.messages import Command
from muster.core.protocol.pacing import Counters
from muster.core.system.errors import ConfigError

Width = Annotated[int, Field(ge=1, le=65_536)]
GroupName = Annotated[str, Field(pattern=r"^[\w-]{1,50}$")]
Activation = Literal["tanh", "relu", "elu", "gelu", "silu"]

EXPERIENCE = "policy.experience"


class Recurrent(Section):
    type: Literal["lstm", "gru"] = "lstm"
    size: Width = 64
    """Units in each layer."""
    layers: Annotated[int, Field(ge=1, le=64)] = 1
    sequence_length: Annotated[Count, Affects.STATE] = 16
    """The most steps that a gradient flows back through."""
    residual: bool = False
    """Add the recurrent layers' input to their output. That input must then have `size` features."""


class FeedForward(Section):
    encoder: Any = None
    """Your own `nn.Module` class, called with the observation space. It replaces the built-in encoder."""
    hidden: list[Width] = Field(default=[64, 64])
    """The dense layers after the encoder."""
    activation: Activation = "tanh"


class WithMemory(FeedForward):
    recurrent: Recurrent | None = None
    """Recurrent layers, which give the policy a memory of its episode."""


class Model(WithMemory):
    head_hidden: list[Width] = Field(default=[])
    """Dense layers that each output has to itself."""


class CriticInputs(Section):
    critic_only: list[str] = Field(default=[])
    """Observation parts that only critics see. A loaded or exported policy does not ask for them."""
    central_critic: bool | Literal["observations"] = False
    """With several agents: critics also see `env.state()`, or else all agents' `"observations"`."""


class ActorCriticModel(CriticInputs, Model):
    share_encoder: bool = False
    """Whether actor and critic share all that comes before their heads."""
    critic_hidden: list[Width] | None = None
    """The critic's own `hidden`. By default the actor's."""
    critic_head_hidden: list[Width] | None = None
    """The critic's own `head_hidden`. By default the actor's."""
    squash_mean: bool = False
    """For Box actions: the Gaussian's mean goes through tanh, and so stays within the bounds."""

    @model_validator(mode="after")
    def _check_sharing(self) -> "ActorCriticModel":
        if self.share_encoder and self.critic_hidden not in (None, self.hidden):
            raise ValueError("critic_hidden needs share_encoder=False. To size only the head, use critic_head_hidden.")
        if self.share_encoder and (self.central_critic or self.critic_only):
            key = "central_critic" if self.central_critic else "critic_only"
            raise ValueError(f"{key} needs share_encoder=False, since the actor must not see what the critic does.")
        return self


class Evaluation(Section):
    episodes: Annotated[int, Field(ge=1, le=100_000)] = 10
    """Episodes in an evaluation, on the same seeds each time. With opponents, the default is 100 for each."""
    envs: Annotated[Annotated[int, Field(ge=1, le=1024)] | None, MAY_CHANGE] = None
    """Envs that play the evaluation episodes. By default one per episode, up to `system.envs_per_collector`."""
    every_steps: Annotated[Count | None, MAY_CHANGE] = 10_000
    """Env steps between evaluations. None turns evaluation off."""
    max_episode_steps: Annotated[Count | None, MAY_CHANGE] = None
    """Steps after which an evaluation episode is cut, with a warning. By default 30,000 if the env has no limit."""
    sample: bool = False
    """Sample actions as collect mode does, in place of taking the likeliest. On by default in a league."""
    opponents: Opponents = Field(default=[])
    """For a game of two sides: whom to play, from both seats. As `league.opponents`; in a league, `["random"]`."""
    score: str = "eval_return"
    """The metric whose highest value picks the best policy, as `"eval_final/is_success"`. A leading `-` negates it."""
    best_by: Annotated[Literal["score", "league"], MAY_CHANGE] = "score"
    """Picks the best policy. In a league with no `opponents` or `score`, it is `"league"`: the hardest to beat."""
    final_episodes: Annotated[Annotated[int, Field(ge=0, le=100_000)] | None, MAY_CHANGE] = None
    """Episodes on fresh seeds that the best policy plays at a normal end. By default `episodes`; 0 is off."""


class PreprocessStep(Section):
    """One step of `policy.preprocess`. Its other keys are the preprocessor's options."""

    model_config = ConfigDict(extra="allow")

    type: Any
    keys: list[str] | None = None
    """The observation parts that the step applies to. By default all that suit it."""


class PolicySettings(Section):
    type: Any
    """A built-in algorithm's name, or your own `Policy` as an object or as `"module:name"`."""
    init_from: Annotated[str | None, MAY_CHANGE] = None
    """A snapshot, or a run folder, whose shared state this run starts from."""
    preprocess: list[PreprocessStep] = Field(default=[])
    """Steps applied in order to each observation, such as `[dict(type="normalize")]`."""
    reward_scale: Positive = 1.0
    """Multiplies rewards for learning. Reported returns stay raw."""
    reward_clip: list[float | None] = Field(default=[None, None], min_length=2, max_length=2)
    """`[low, high]` for rewards in learning, after scaling. Either may be None."""
    ignore_termination: bool = False
    """Learn as if every episode's end were a time limit, and bootstrap through it."""
    constraints: dict[Annotated[str, Field(min_length=1, max_length=150)], float] = Field(default={})
    """`dict(KEY=LIMIT)`: the mean over episodes of the sum of `info[KEY]` is to stay at or under LIMIT."""
    groups: dict[GroupName, Annotated[list[str], Field(min_length=1)]] = Field(default={})
    """Maps a group's name to patterns of agents, like `"red_*"`. Other agents share weights if their spaces match."""
    eval: Evaluation = Evaluation()

    @property
    def has_central_critic(self) -> bool | str:
        return isinstance(model := getattr(self, "model", None), CriticInputs) and model.central_critic

    @property
    def critic_only(self) -> list[str]:
        return model.critic_only if isinstance(model := getattr(self, "model", None), CriticInputs) else []

    @property
    def sequence_length(self) -> int | None:
        """The length of a training sequence, or None unless the model is recurrent."""
        model = getattr(self, "model", None)
        return model.recurrent.sequence_length if isinstance(model, WithMemory) and model.recurrent else None

    @property
    def sources(self) -> dict[str, list[str]]:
        """The run folders and datasets whose steps are learned from, by the key that names them."""
        return {}

    def shaped(self, reward: Array) -> Array:
        """Return the env's rewards, as they are learned from."""
        reward = reward.astype(np.float32) * np.float32(self.reward_scale)
        low, high = self.reward_clip
        return reward if low is None and high is None else np.clip(reward, low, high)

    @field_validator("init_from", "demonstrations", mode="before", check_fields=False)
    @classmethod
    def _path_as_text(cls, path: Any) -> Any:
        return str(path) if isinstance(path, PurePath) else path

    @model_validator(mode="after")
    def _check_clip(self) -> "PolicySettings":
        low, high = self.reward_clip
        if low is not None and high is not None and low >= high:
            raise ValueError(f"reward_clip is [low, high], but {low} is not below {high}.")
        return self


class TapedSettings(PolicySettings):
    tape: Annotated[bool, Affects.LAYOUT] = True
    """On a CPU, record a dense model once and rerun that. False runs the Python each time, for a debugger."""
    compile: Annotated[bool, Affects.LAYOUT] = False
    """Compile each taped update with torch's compiler. It needs a C++ compiler, and takes a while the first time."""
    precision: Annotated[Literal["float32", "bfloat16"], MAY_CHANGE] = "float32"
    """Of an update's products in layers of 128 units or more, where the device has it. Weights stay float32."""


class DemonstrationSettings(TapedSettings):
    demonstrations: Annotated[str | None, MAY_CHANGE] = None
    """A run folder, or a Minari dataset's folder or id, on the learner's machine. A resume needs the same data."""

    @property
    def sources(self) -> dict[str, list[str]]:
        return {} if self.demonstrations is None else {"policy.demonstrations": [self.demonstrations]}


def scheduled_rates(settings: Section, counters: Counters) -> Command:
    """Return the current value of every schedule in the settings, by its key. This is the default command mode."""
    command: Command = {}
    for name, value in settings:
        if isinstance(value, Schedule):
            rates = {name: value.at(counters.env_steps)}
        else:
            rates = scheduled_rates(value, counters) if isinstance(value, Section) else {}
        if clashes := rates.keys() & command.keys():
            raise ConfigError(f"policy: two schedules have the key {min(clashes)!r}. Rename one of them.")
        command |= rates
    return command
