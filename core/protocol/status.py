"""What a run tells the outside: its status while it lasts, and its summary at the end."""

from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from muster.core.data.versions import Versioned
from muster.core.protocol.league import League
from muster.core.protocol.messages import Phase, Role

StopReason = Literal[
    "eval_return",
    "eval_score",
    "env_steps",
    "simulator_steps",
    "episodes",
    "updates",
    "seconds",
    "interrupted",
    "failed",
]

State = Literal["starting", "running", "stalled", "stopping", "ended", "not answering"]

_FORMAT = Versioned("status and summary", 1)


class Change(BaseModel):
    """A setting that a resume changed."""

    env_steps: int
    """The env steps that had been learned from when the setting changed."""
    key: str
    change: str
    """The change, worded as "the new value, not the old"."""


class Spent(BaseModel):
    mean: float
    is_over: bool
    """Whether it breaks the limit. An episode that fails counts as over it, whatever it has cost."""


class Cost(BaseModel):
    """A limit of `policy.constraints`, and an episode's mean cost in the last evaluation and with the best policy."""

    limit: float
    last: Spent | None
    best: Spent | None
    """On fresh seeds, once the best policy has played those."""


class Summary(BaseModel):
    format_version: int = _FORMAT.version
    name: str
    dir: str
    stop_reason: StopReason | None
    error: str | None
    """The first cause of a failed run."""
    is_machine_fault: bool = False
    """Whether that cause lies with the machine or its operator, as a full disk does, and not with the settings."""
    exit_status: int
    env_steps: int
    episodes: int
    updates: int
    """Gradient steps."""
    version: int
    best_eval_return: float | None
    best_version: int | None
    dropped_steps: int
    """The steps that were accepted but never learned from, other than at the run's end."""
    restarts: int
    """Workers that were lost or started again, and coordinators that ended without a summary."""
    env_restarts: int
    seconds: float
    steps_per_second: float
    """Env steps over the time from the first collect task to the last learn result."""
    phase_seconds: dict[str, float]
    """Time per role and phase, summed over workers."""
    bottleneck: str | None = None
    """Which role holds the run back, and which setting would help."""
    skipped_evaluations: int = 0
    """The evaluations that a later version replaced while they waited for an earlier one to finish."""
    cut_eval_episodes: int = 0
    failed_eval_episodes: int = 0
    """The evaluation episodes whose env failed twice. Each got the worst return."""
    warnings: list[str] = Field(default_factory=list)
    """What a user must not miss, though the run may have ended well."""
    agent_steps: int | None = None
    """With several agents: their actions. `env_steps` counts calls of the env's `step`."""
    kept_steps: int = 0
    """The env steps in `experience/`."""
    eval_score: str = "eval_return"
    """`policy.eval.score`: the metric that picked the best policy."""
    best_eval_score: float | None = None
    final_eval_return: float | None = None
    """The best policy's mean return on fresh seeds. Unlike `best_eval_return`, it is no maximum over noise."""
    final_eval_score: float | None = None
    final_eval: dict[str, Any] | None = None
    """All metrics of the final evaluation, as in an eval row."""
    changes: list[Change] = Field(default_factory=list)
    simulator_steps: int = 0
    """Every call of an env's `step`: for training or evaluation, kept or discarded."""
    simulator_resets: int = 0
    failed_steps: int = 0
    """The steps of training and evaluation that got `env.failure_reward`."""
    meets_constraints: bool | None = None
    """Whether the best policy kept to `policy.constraints`, on fresh seeds if it played any. None without either."""
    costs: dict[str, Cost] = Field(default_factory=dict)
    simulator_budget: int | None = None
    """`stop.simulator_steps`."""
    episode_ends: dict[str, int] = Field(default_factory=dict)
    """The training episodes that were terminated, truncated or failed."""
    restarts_by_name: dict[str, int] = Field(default_factory=dict)
    """`restarts` by the worker's name, or "coordinator"."""

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, given: Any) -> Any:
        if not isinstance(given, dict) or "format_version" not in given:
            return given
        return _FORMAT.upgrade(given, given["format_version"], "This run") | {"format_version": _FORMAT.version}


class WorkerStatus(BaseModel):
    name: str
    role: Role
    host: str
    pid: int
    transport: str | None
    envs: int
    eval_only: bool
    tasks: list[str]
    activity: str
    steps_per_second: float | None
    """The env steps that a collector has lately taken per second, waits included. None once the run has ended."""
    lag: int | None
    """How many versions the newest is ahead of the one this worker acts with."""
    restarts: int


class Notice(BaseModel):
    id: str
    """A unique id, which begins with the incarnation of the coordinator that gave the notice."""
    text: str
    time: float | None = None
    """In seconds since 1970."""


class Status(Summary):
    run: str
    incarnation: str
    host: str
    pid: int
    phase: Phase
    state: State
    """The phase, told more finely. Only a status that was read from a run folder is ever "not answering"."""
    waiting_for: str
    stalled_seconds: float | None = None
    """How long a stalled run has made no progress."""
    recent_steps_per_second: float | None = None
    """The speed over the last few seconds or batches. None once the run has ended."""
    progress: float | None
    """The largest share of any budget that is used."""
    episode_return: float | None
    eval_return: float | None
    workers: list[WorkerStatus]
    notices: list[Notice]
    league: League | None = None
    groups: list[str] = Field(default_factory=list)
    """With several agents: the groups that each share one set of weights."""

    @model_validator(mode="before")
    @classmethod
    def _state_from_phase(cls, given: Any) -> Any:
        return {"state": given.get("phase")} | given if isinstance(given, dict) else given
