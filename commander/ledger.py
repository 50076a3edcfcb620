"""All that a run has accepted so far. The journal stores it, and a new commander carries on from it."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field

from muster.core.config.controls import Controls
from muster.core.data.spaces import Spaces
from muster.core.protocol.league import League
from muster.core.protocol.messages import Checkpoint, Collected, Command, Failure, Message, Opponent, Price, Record
from muster.core.protocol.status import Change, StopReason


class Orders(Message):
    """All that steers a batch, decided once when it opens."""

    command: Command = Field(default_factory=dict)
    controls: Controls = Field(default_factory=dict)
    opponents: list[Opponent] = Field(default_factory=list)
    prices: dict[str, Price] = Field(default_factory=dict)


class OpenBatch(BaseModel):
    """A batch that is being collected, or waits for the learner."""

    number: int
    """The batch's number, which is also the version that learning from it makes."""
    env_steps: int
    """The env steps in all earlier batches."""
    size: int
    """What is to be collected: steps, or episodes for a policy that is paced by those."""
    updates: int = 0
    """In a batch of size 0: the updates to take on the data that the learner has already."""
    version: int
    """The version that collects it."""
    orders: Orders | None = None
    """What steers the batch. None only between its opening and the end of that event."""
    played_under: Orders | None = None
    """The earlier orders of a batch that was full before a resume. It keeps their controls and opponents."""
    controls_before: Controls | None = None
    """The controls of the batch before, from which a resume decides this one's again."""
    fragments: dict[str, int] = Field(default_factory=dict)
    """The step count of each accepted fragment, by file name."""
    done_by_rank: dict[int, int] = Field(default_factory=dict)
    """The steps or episodes accepted from each collector rank."""
    played: list[int] = Field(default_factory=list)
    """The numbers of the accepted episodes, in a batch that is made of episodes."""
    overrun: int = 0
    """The steps beyond `size`, which come from keeping the last step of a vector env whole."""
    oldest_version: int | None = None
    """The oldest version that chose one of the batch's actions."""
    collected_seconds: float | None = None
    """The run's `seconds` at the batch's latest report."""
    agent_steps: int = 0
    episodes: int = 0
    tallies: dict[str, tuple[float, int]] = Field(default_factory=dict)
    seconds: dict[str, float] = Field(default_factory=dict)
    games: dict[str, Record] = Field(default_factory=dict)
    is_dropped: bool = False
    """Whether learning from it gave NaN, so that its lesson has no fragments."""

    @property
    def command(self) -> Command:
        assert self.orders is not None
        return self.orders.command

    @property
    def missing(self) -> int:
        return self.size - sum(self.done_by_rank.values())

    @property
    def steps(self) -> int:
        return sum(self.fragments.values())


class Receipt(BaseModel):
    """A collector's accepted result: all that it takes to add it to the ledger."""

    batch: int
    rank: int
    numbers: list[int]
    """The numbers of the result's episodes, in a batch that is counted in episodes."""
    result: Collected
    overrun: int = 0
    """The result's steps beyond those that the task asked for."""
    seconds: float | None = None
    """The run's `seconds` when the result was accepted."""

    @property
    def amount(self) -> int:
        return len(self.numbers) or self.result.steps - self.overrun


class Score(BaseModel):
    version: int
    mean_return: float
    value: float | None = None
    """The value of `policy.eval.score`. None in older journals, where the score is the mean return."""
    excess: float = 0
    """By what share of its limit the worst cost may be too high. 0 if it clearly meets `policy.constraints`."""
    broken: list[str] = Field(default_factory=list)
    """The keys of `policy.constraints` whose mean cost was over the limit."""
    costs: dict[str, float] = Field(default_factory=dict)
    """The mean cost of an episode, by key of `policy.constraints`."""

    @property
    def score(self) -> float:
        return self.mean_return if self.value is None else self.value


class Steering(BaseModel):
    """The state of the PID rule for one key of `policy.constraints`. Errors are in units of the limit."""

    price: Price = Price()
    excess: float = 0
    """The smoothed cost of a training episode, less the limit."""
    gap: float = 0
    """How much more an episode costs in evaluations than in training."""
    slow_error: float = 0
    integral: float = 0
    ended_steps: float = 0
    ended_episodes: float = 0
    """With `ended_steps`: fading sums over the episodes that have ended."""
    steps: int = 0
    given_steps: int = 0
    """How many of the good `steps` had the key in their `info`."""
    reward_sizes: float = 0
    cost_sizes: float = 0
    cost_squares: float = 0

    @property
    def episode_steps(self) -> float | None:
        return self.ended_steps / self.ended_episodes if self.ended_episodes else None

    @property
    def step_reward(self) -> float:
        """The mean size of a reward, or 1 until there has been any."""
        return self.reward_sizes / self.steps if self.reward_sizes else 1.0

    @property
    def step_cost(self) -> float:
        """The usual size of a cost on the steps that have one, or 1 until there has been any."""
        return self.cost_squares / self.cost_sizes if self.cost_squares else 1.0


class Stretch(BaseModel):
    """Sums over consecutive training episodes."""

    episodes: int = 0
    returns: float = 0
    steps: float = 0

    @property
    def mean_return(self) -> float:
        return self.returns / self.episodes

    @property
    def mean_length(self) -> float:
        return self.steps / self.episodes


class Ledger(BaseModel):
    run: str
    incarnations: int = 0
    """How often a coordinator has started on this run. Task ids begin with it, so none is used twice."""
    spaces: Spaces | None = None
    lives: dict[int, int] = Field(default_factory=dict)
    """How often each collector rank has been given out."""

    version: int = -1
    snapshots: dict[int, str] = Field(default_factory=dict)
    """The file of each version that is still needed."""
    acting: dict[str, str] = Field(default_factory=dict)
    """For each snapshot that may still collect: the smaller file that collectors read in its place, if it has one."""
    is_snapshot_lost: bool = False
    """Whether the newest version's snapshot is lost. The run waits until a learner has made it again."""
    batches: list[OpenBatch] = Field(default_factory=list)
    checkpoints: list[Checkpoint] = Field(default_factory=list)
    """The kept checkpoints, newest first."""
    checkpoint_seconds: float = 0
    checkpoint_updates: int = 0
    last_updates: int = 0
    """Gradient steps in the latest learn task."""

    evaluations_due: list[int] = Field(default_factory=list)
    """The version being evaluated, and at most one that waits."""
    due_steps: dict[int, int] = Field(default_factory=dict)
    """The env steps that each version in `evaluations_due` has learned from."""
    due_updates: dict[int, int] = Field(default_factory=dict)
    evaluated_steps: int = 0
    """`learned_steps` when the last evaluation fell due."""
    skipped_evaluations: int = 0
    cut_eval_episodes: int = 0
    failed_eval_episodes: int = 0
    unscored_version: int | None = None
    """The latest version whose evaluation gave no score, as all its episodes failed."""
    lowest_eval_return: float | None = None
    last_score: Score | None = None
    best_score: Score | None = None
    final_row: dict[str, Any] | None = None
    """The evaluation on fresh seeds of the policy that was best at the time."""
    is_final_skipped: bool = False
    """Whether that evaluation has been given up: its episodes all failed, or the budget had too few steps left."""
    episode_return: float | None = None
    policies_due: dict[int, int] = Field(default_factory=dict)
    """The versions that have yet to be copied to `policies/`, each with its env steps."""
    controls: Controls = Field(default_factory=dict)
    """The env controls of the newest batch."""
    latest_rows: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """The latest metrics row of each kind. Kept only in a run with `env.controls`."""
    league: League | None = None
    steering: dict[str, Steering] = Field(default_factory=dict)
    latest_stretch: Stretch = Field(default_factory=Stretch)
    longest_stretch: Stretch | None = None
    """The earlier stretch whose episodes were longest."""

    env_steps: int = 0
    agent_steps: int = 0
    simulator_steps: int = 0
    simulator_resets: int = 0
    calls: dict[str, tuple[int, int]] = Field(default_factory=dict)
    """The steps and resets that are in those totals, by each collector's counter."""
    time_limit: int | None = None
    """The most steps in an episode, if the config or the env says."""
    longest_episode: int = 0
    learned_steps: int = 0
    """The run's clock: the env steps learned from, or the updates in a run that is paced by updates."""
    prior_steps: int = 0
    """The steps of `policy.experience`."""
    initial_updates: int = 0
    """The updates that were scheduled in batches without steps."""
    dropped_steps: int = 0
    dropped_in_redo: dict[int, int] = Field(default_factory=dict)
    """By version that may be redone again: the dropped steps whose fragments were lost after learning."""
    episodes: int = 0
    episode_ends: dict[str, int] = Field(default_factory=dict)
    """The training episodes, by how they ended."""
    updates: int = 0
    restarts: int = 0
    restarts_by_name: dict[str, int] = Field(default_factory=dict)
    env_restarts: int = 0
    failed_steps: int = 0
    seconds: float = 0
    """The time since the first collect task, not counting any time without a coordinator."""
    learned_seconds: float = 0
    """`seconds` at the last learn result."""
    phase_seconds: dict[str, float] = Field(default_factory=dict)
    warnings: dict[str, str] = Field(default_factory=dict)
    """The first warning on each topic."""
    changes: list[Change] = Field(default_factory=list)

    stop_reason: StopReason | None = None
    failure: Failure | None = None
    signal: int | None = None
    ended: bool = False


def add_up(totals: dict[str, float], amounts: Mapping[str, float], prefix: str = "") -> None:
    for name, amount in amounts.items():
        totals[prefix + name] = totals.get(prefix + name, 0.0) + amount
