"""The settings of a run, apart from the policy's own."""

from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from muster.core.config.combinations import Unfit
from muster.core.config.controls import check_controls
from muster.core.config.league import LeagueSettings
from muster.core.config.section import MAY_CHANGE, Affects, Count, Positive, Section
from muster.core.config.sweep import SweepSettings
from muster.core.config.tracking import TrackingSettings

MAX_ENVS = 65_536
MAX_COLLECTORS = 4096

_HOST, _PORT = "127.0.0.1", 7480
_BUILT_HERE = ("id", "factory", "kwargs", "eval_kwargs", "atari", "discrete_actions", "wrappers")
_FACTORY_ADVICE = (
    "Each env is built in the process that steps it, so give a way to build one: "
    "env=dict(factory=lambda: MyEnv(...)), or the class itself."
)


def _is_live_env(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_live_env, value))
    return not isinstance(value, type) and hasattr(value, "step") and hasattr(value, "reset")


class EnvSettings(Section):
    id: str | None = None
    """A Gymnasium id. `"module:Id"` imports the module first."""
    factory: Any = None
    """Instead of `id`: a class, function, lambda or `"module:name"`. It may take a `slot` parameter."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the env. Each env gets its own copy."""
    eval_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Changes to `kwargs` for evaluation."""
    max_episode_steps: Count | None = None
    """Truncates episodes at this length."""
    atari: bool = False
    """The usual Atari frames: up to 30 no-ops at the start, 4 frames a step, 84 x 84 grey."""
    discrete_actions: Annotated[int, Field(ge=2, le=65_536)] | None = None
    """Replaces a bounded Box action of one entry with this many, evenly spaced."""
    wrappers: list[Any] = Field(default_factory=list)
    """Classes, functions or `"module:name"`, each from an env to another. They apply in order, after `atari`."""
    controls: Annotated[Any, MAY_CHANGE] = None
    """Attributes to set on training envs at each reset: a dict of values and schedules, or a function of progress."""
    eval_controls: dict[str, Any] = Field(default_factory=dict)
    """The fixed values of the `controls` in evaluation."""
    manager: Annotated[Literal["inline", "process", "vector", "envpool", "external"] | None, Affects.LAYOUT] = None
    """Envs are `"inline"` (the default), in a `"process"` each, one `"vector"` env, `"envpool"`, or `"external"`."""
    observation_space: Any = None
    """The Gymnasium observation space of external simulators, which have no `id`."""
    action_space: Any = None
    """The Gymnasium action space of external simulators."""
    host: Annotated[str, Affects.LAYOUT] = _HOST
    """The address at which collectors listen for external simulators. `"0.0.0.0"` lets other machines in."""
    port: Annotated[int, Field(ge=0, le=65_535), Affects.LAYOUT] = _PORT
    """The first collector's port for external simulators. The others count up. 0 takes free ones."""
    step_timeout_seconds: Annotated[Positive | None, Affects.LAYOUT] = None
    """Seconds after which a step or reset is hung, and the env is restarted. Implies `"process"`, unless external."""
    failure_reward: Annotated[Annotated[float, Field(ge=-1e18, le=1e18)] | None, MAY_CHANGE] = None
    """A step that raises, hangs or gives NaN ends its episode with this reward, and is learned from."""
    max_failures: Annotated[Count | None, MAY_CHANGE] = None
    """The run fails once one env has lost this many episodes. By default, if it keeps failing within 20 steps."""
    info_keys: Annotated[list[str], MAY_CHANGE] = Field(default_factory=list)
    """Numbers in `info` to log, dotted where nested: the mean over steps, and that of each episode's last value."""
    observation_shape: list[int] | None = None
    """The expected shape of observations. If it is given, an env with another shape is refused."""
    action_size: Count | None = None
    """The expected number of discrete actions, or of entries in a Box action. An env with another is refused."""

    @property
    def in_processes(self) -> bool:
        return self.manager == "process" or (self.manager is None and self.step_timeout_seconds is not None)

    @property
    def is_missing(self) -> bool:
        """True if the config names no env, which only a policy that learns from stored steps can do without."""
        return self.id is None and self.factory is None and not self.is_external

    @property
    def is_vector(self) -> bool:
        return self.manager == "vector"

    @property
    def is_external(self) -> bool:
        return self.manager == "external"

    @model_validator(mode="before")
    @classmethod
    def _refuse_live_envs(cls, given: Any) -> Any:
        values = [given.get("id"), given.get("factory")] if isinstance(given, dict) else [given]
        if _is_live_env(values):
            raise ValueError(f"this holds a live env. {_FACTORY_ADVICE}")
        return given

    @field_validator("factory")
    @classmethod
    def _check_factory(cls, factory: Any) -> Any:
        if factory is not None and not callable(factory) and not isinstance(factory, str):
            raise ValueError(f"a {type(factory).__name__} cannot be called. {_FACTORY_ADVICE}")
        return factory

    @field_validator("wrappers")
    @classmethod
    def _check_wrappers(cls, wrappers: list[Any]) -> list[Any]:
        for index, wrapper in enumerate(wrappers):
            if _is_live_env(wrapper) or not (callable(wrapper) or isinstance(wrapper, str)):
                raise ValueError(
                    f"number {index} is a {type(wrapper).__name__}. Give the wrapper's class, or for one with "
                    "arguments: lambda env: Wrapper(env, ...)."
                )
        return wrappers

    @field_validator("controls")
    @classmethod
    def _check_controls(cls, controls: Any) -> Any:
        is_code = callable(controls) or isinstance(controls, str)
        return controls if controls is None or is_code else check_controls(controls, with_schedules=True)

    @field_validator("eval_controls")
    @classmethod
    def _check_eval_controls(cls, controls: dict[str, Any]) -> dict[str, Any]:
        return check_controls(controls)

    @model_validator(mode="after")
    def _check_combination(self) -> "EnvSettings":
        given = {
            key
            for key, field in type(self).model_fields.items()
            if getattr(self, key) != field.get_default(call_default_factory=True)
        }
        for key in ("observation_space", "action_space", "host", "port"):
            if key in given and not self.is_external:
                raise ValueError(f"{key} needs manager='external', whose simulators build their own envs.")
        if self.is_external:
            if self.observation_space is None or self.action_space is None:
                raise ValueError("manager='external' needs observation_space and action_space, as Gymnasium spaces.")
            for key in _BUILT_HERE:
                Unfit.EXTERNAL_ENV_KEYS.refuse_if(key in given, f"Remove env.{key}.")
            return self
        if self.id is not None and self.factory is not None:
            raise ValueError("give either id or factory, as in env=dict(id='CartPole-v1').")
        if self.is_vector and "num_envs" in self.kwargs | self.eval_kwargs:
            raise ValueError("with manager='vector', num_envs is system.envs_per_collector. Take it out of kwargs.")
        Unfit.TIMEOUT_INLINE.refuse_if(self.manager not in (None, "process") and self.step_timeout_seconds)
        Unfit.VECTOR_WRAPPERS.refuse_if(self.is_vector and (self.atari or self.discrete_actions))
        Unfit.ENVPOOL_CODE.refuse_if(
            self.manager == "envpool" and given & {"factory", "wrappers", "controls", "discrete_actions"}
        )
        return self


class StopSettings(Section):
    eval_return: float | None = None
    """Stop once an evaluation's mean return reaches this."""
    eval_score: float | None = None
    """Stop once an evaluation's `policy.eval.score` reaches this."""
    env_steps: Count | None = None
    """Stop once this many env steps are learned from."""
    simulator_steps: Count | None = None
    """Stop in time for all calls of the envs' `step`, evaluations included, to stay within this."""
    episodes: Count | None = None
    """Stop once this many training episodes have ended."""
    updates: Count | None = None
    """Stop once this many gradient steps are taken. PPO finishes the batch that it is in."""
    seconds: Positive | None = None
    """Stop after this much training time, summed over resumes."""

    def too_small_for(self, episodes: int, episode_steps: int) -> str:
        """Return the refusal of a `simulator_steps` that the evaluations at a run's end could use up."""
        return (
            f"stop.simulator_steps is {self.simulator_steps:,}, which leaves nothing for training: the last evaluation "
            f"and the final one may take {episodes * episode_steps:,}, in {episodes:,} episodes of up to "
            f"{episode_steps:,} steps. Raise it, or lower policy.eval.episodes, final_episodes or max_episode_steps."
        )

    @property
    def waits_for_episodes(self) -> bool:
        """Whether only `episodes` limits the run, so that an endless episode would keep it from ending."""
        return self.episodes is not None and not (
            self.env_steps or self.simulator_steps or self.updates or self.seconds
        )


class CheckpointSettings(Section):
    every_seconds: Positive | None = 10.0
    """Time between checkpoints. It bounds the work that a new learner redoes."""
    every_updates: Count | None = None
    """Gradient steps between checkpoints."""
    policy_every_steps: Count | None = None
    """Keeps `policies/<env steps>.safetensors`, from the first version past each multiple of this."""
    keep: Count = 2
    """Checkpoints kept. The older ones are the fallback if the newest is damaged."""

    @model_validator(mode="after")
    def _check_interval(self) -> "CheckpointSettings":
        if self.every_seconds is None and self.every_updates is None:
            raise ValueError("set every_seconds or every_updates: used files go only after a checkpoint.")
        return self


class ExperienceSettings(Section):
    max_bytes: Annotated[int, Field(ge=0, le=10**15)] = 256_000_000
    """The run keeps its training steps in `experience/`, up to this size. 0 keeps none, the default in a sweep."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_sources(cls, given: Any) -> Any:
        if isinstance(given, str | list | PurePath):
            raise ValueError("this is dict(max_bytes=...). The runs to learn from go in policy.experience.")
        return given


class SystemSettings(Section):
    collectors: Annotated[int, Field(ge=0, le=MAX_COLLECTORS)] = 2
    """Collector processes that a launcher starts. More may join. If not given, it is fitted to the cores."""
    envs_per_collector: Annotated[int, Field(ge=1, le=MAX_ENVS)] = 8
    """Envs in each collector, unless it is started with `--envs`. For external simulators, the most: by default 256."""
    learners: Annotated[int, Field(ge=1, le=256)] = 1
    """Learner processes that share each minibatch. Learning waits until that many have joined."""
    learner_threads: Annotated[int, Field(ge=1, le=1024)] = 1
    """Maths threads in each learner. If not given, it is fitted to the cores that collectors leave free."""
    tune_threads: bool = True
    """A learner also takes a thread for each idle core, up to 4. Off by default if `learner_threads` is given."""
    learner_device: str = "cpu"
    """The learner's torch device. `"auto"` is CUDA where there is one."""
    collector_device: str = "cpu"
    """The torch device of collectors' networks, in training and in evaluation. `"auto"` is CUDA where there is one."""
    deterministic: bool = False
    """The same seed and layout give the same weights, bit for bit, at some cost in speed."""
    transport: Literal["auto", "files", "http"] = "auto"
    """How workers reach the run's files. `"auto"` uses the run folder where a worker sees it."""
    heartbeat_timeout_seconds: Annotated[float, Field(ge=0.5)] = 10.0
    """A worker that is silent for this long loses its tasks."""

    @model_validator(mode="before")
    @classmethod
    def _none_is_automatic(cls, given: Any) -> Any:
        fitted = ("collectors", "envs_per_collector", "learner_threads", "tune_threads")
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None or key not in fitted}

    @model_validator(mode="after")
    def _check_layout(self) -> "SystemSettings":
        if self.deterministic and not self.collectors:
            raise ValueError("a deterministic run has a fixed layout, so collectors must be at least 1.")
        return self


class Settings(Section):
    name: Annotated[str, Field(min_length=1, max_length=100), Affects.LAYOUT] = "run"
    """Names the run folder. By default, the config file's name."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The root of every random stream in the run."""
    env: EnvSettings = EnvSettings()
    """The env. Required, unless the policy learns from stored steps alone and is not evaluated."""
    policy: dict[str, Any]
    league: LeagueSettings | None = None
    """Turns self-play on, for a game of two sides. `dict()` has defaults that work."""
    stop: Annotated[StopSettings, MAY_CHANGE] = StopSettings()
    checkpoint: Annotated[CheckpointSettings, Affects.LAYOUT] = CheckpointSettings()
    experience: Annotated[ExperienceSettings, Affects.LAYOUT] = ExperienceSettings()
    system: Annotated[SystemSettings, Affects.LAYOUT] = SystemSettings()
    tracking: Annotated[TrackingSettings | None, Affects.LAYOUT] = None
    """Sends the config, the metrics and the summary to Weights & Biases or MLflow."""
    sweep: SweepSettings | None = None
    """What `muster sweep` searches. Every other command takes the config's own values."""
