"""What workers and the coordinator say to each other. Messages name files and never hold arrays."""

from typing import Annotated, Any, Literal, Protocol

from pydantic import ConfigDict, Field

from muster.core.config.bundle import Manifest
from muster.core.config.controls import Controls
from muster.core.config.settings import MAX_ENVS
from muster.core.data.provenance import Provenance
from muster.core.data.spaces import Spaces
from muster.core.system.errors import MusterError
from muster.core.system.fail_fast import FailFastModel

PROTOCOL = 2
MAX_BODY_BYTES = 8 * 2**20
MAX_POLL_SECONDS = 20.0
ENV_RESTART = "env restart"
"""The topic of the warning that gives the cause of the first env restart."""
FAILED_STEP = "failed step"
"""The topic of the warning that gives the cause of the first step that got `env.failure_reward`."""
NOT_FINITE = "not finite"
"""The topic of the warning that a batch was dropped for its NaN or infinite update."""

FILE_NAME = r"(fragments|snapshots|checkpoints)/[0-9]{1,9}\.[0-9]{1,18}-[a-z0-9-]{1,64}\.safetensors"
FileName = Annotated[str, Field(pattern=f"^{FILE_NAME}$")]
"""A path relative to the run folder. Its last part starts with the id of the task that wrote the file."""

Natural = Annotated[int, Field(ge=0, lt=2**63)]
Label = Annotated[str, Field(max_length=200)]
Nonce = Annotated[str, Field(pattern="^[0-9a-f]{1,32}$")]
Role = Literal["learner", "collector"]
Phase = Literal["running", "stopping", "ended"]
Command = dict[str, float]
"""What command mode sends with a task: a learning rate, an epsilon."""
Tallies = dict[Label, tuple[float, int]]
"""The sum and the count of each quantity whose mean is logged, unless its name begins with an underscore."""
REWARD_SIZE, COST_SIZE, COST_SQUARE = "_reward_size", "_cost_size/", "_cost_square/"
"""The tallies from which `policy.constraints` gets the usual size of a step's reward, and of each key's cost."""


class Message(FailFastModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, ser_json_inf_nan="strings")


class Forgotten(MusterError):
    """The coordinator does not know this worker: one was cut off, or the other restarted."""


class Record(Message):
    """The results of games against one opponent. The side whose agents have the higher mean return wins."""

    wins: Natural = 0
    draws: Natural = 0
    losses: Natural = 0

    def __add__(self, other: "Record") -> "Record":
        return Record(wins=self.wins + other.wins, draws=self.draws + other.draws, losses=self.losses + other.losses)

    @property
    def games(self) -> int:
        return self.wins + self.draws + self.losses

    @property
    def points(self) -> float:
        return self.wins + self.draws / 2


# Tasks


class Opponent(Message):
    name: str
    share: float
    """This opponent's share of the games that begin during a task."""
    snapshot: FileName | None = None
    """The snapshot of a pool member. None for one of `league.opponents`."""


class StepsTask(Message):
    """Send this many actions with this snapshot."""

    kind: Literal["steps"] = "steps"
    id: str
    snapshot: FileName
    acting: FileName | None = None
    """A smaller file to read in place of the snapshot, with only the components that collect mode reads."""
    version: int
    steps: int
    spare_steps: int = 0
    """How many steps beyond `steps` the collector may send, to keep the last step of a vector env whole."""
    command: Command
    seed: int
    controls: Controls = Field(default_factory=dict)
    """The env controls, applied at each reset from this task on."""
    opponents: list[Opponent] = Field(default_factory=list)
    """The opponents for games that begin from this task on. The remaining share of games is self-play."""


class EpisodesTask(Message):
    """Play one whole episode per seed with this snapshot: in eval mode, or for a batch in collect mode."""

    kind: Literal["evaluation", "episodes"] = "evaluation"
    id: str
    snapshot: FileName
    version: int
    seeds: list[int]
    numbers: list[int] = Field(default_factory=list)
    """Each episode's place in its batch."""
    command: Command = Field(default_factory=dict)
    controls: Controls = Field(default_factory=dict)
    is_final: bool = False
    """Whether this is the final evaluation of the best policy, on fresh seeds."""
    lowest_return: float | None = None
    """The lowest return of the run's evaluation episodes so far. A failed episode scores no higher."""
    members: list[FileName] = Field(default_factory=list)
    """In a league that picks the best policy: the members of the pool to play besides."""
    rival: FileName | None = None
    """The best policy so far, which plays those members too."""
    max_steps: int | None = None
    """The most steps that all its episodes may take, under `stop.simulator_steps`. Each gets an even share."""


class Price(Message):
    """What one key of `policy.constraints` is charged in a lesson."""

    multiplier: float = 0
    """The reward that a unit of the cost takes away."""
    weight: float = 0
    """The multiplier without its units: how many usual rewards a usual cost takes away."""
    failure_cost: float = 0
    """The cost of a failed step, which gives no `info`."""


class Lesson(Message):
    """All that it takes to make one version from the one before. Version 0 has no fragments."""

    version: int
    env_steps: int
    fragments: list[FileName]
    command: Command
    seed: int
    fragment_steps: dict[str, int] = Field(default_factory=dict)
    """In a stored lesson: the env steps in each fragment of its batch, even if the batch was dropped."""
    updates_left: int | None = None
    """The updates that remain of `stop.updates`."""
    has_no_batch: bool = False
    """Whether learn mode is to take its updates on the data that it has already."""
    prices: dict[str, Price] = Field(default_factory=dict)


class Place(Message):
    """A learner's place among several that share each minibatch."""

    group: str
    """The team's id. It changes when a member leaves or drops a task, and all then restart from a checkpoint."""
    rank: Natural
    members: list[str]
    """The members' names, by rank."""


class LearnerTask(Message):
    id: str
    newest_checkpoint: FileName | None = None
    """The main file of the newest accepted checkpoint, whose other files the next may reuse."""
    place: Place | None = None
    """The learner's place in its team. None for a learner that works alone."""

    @property
    def publishes(self) -> bool:
        return self.place is None or self.place.rank == 0


class LearnTask(LearnerTask):
    kind: Literal["learn"] = "learn"
    lesson: Lesson
    checkpoint: bool


class SaveTask(LearnerTask):
    """Checkpoint this version, as the run is ending or has lost its snapshot."""

    kind: Literal["save"] = "save"
    version: int
    snapshot: bool = False
    """Whether to write the version's snapshot again too."""


Task = StepsTask | EpisodesTask | LearnTask | SaveTask


def snapshots_of(task: Task) -> list[str]:
    """Return the snapshot files that a collector reads for this task."""
    if isinstance(task, StepsTask):
        return [task.snapshot, *(opponent.snapshot for opponent in task.opponents if opponent.snapshot)]
    if isinstance(task, EpisodesTask):
        return [task.snapshot, *task.members, *filter(None, [task.rival])]
    return []


# Results


class Report(Message):
    task: Label
    part: Natural = 0
    """Counts the reports on one task, so that a repeated one is recognised."""
    done: bool = True
    seconds: dict[Label, float] = Field(default_factory=dict)
    """The worker's time per phase since its last report."""


class Collected(Report):
    kind: Literal["collected"] = "collected"
    fragment: FileName | None
    steps: Natural
    agent_steps: Natural = 0
    """With several agents: the actions whose outcomes these env steps brought."""
    oldest_version: Natural | None = None
    """The oldest version that chose one of the actions."""
    episodes: Natural = 0
    longest_episode: Natural = 0
    """The steps of the longest episode that its env has ended."""
    tallies: Tallies = Field(default_factory=dict)
    games: dict[Label, Record] = Field(default_factory=dict)
    """The results of the episodes that were played against an opponent, by its name."""


class WorstMatch(Message):
    """A policy's mean return against the opponent that it did worst against, with its standard error."""

    mean: float
    error: float


class Played(Report):
    kind: Literal["played"] = "played"
    returns: list[float] = Field(min_length=1)
    lengths: list[Natural] = Field(min_length=1)
    cut: Natural = 0
    """Episodes that were cut at `policy.eval.max_episode_steps`."""
    longest_episode: Natural = 0
    """The steps of the longest episode that was not cut."""
    failed_seeds: list[int] = Field(default_factory=list)
    """The seeds of the episodes whose env failed twice. Each gets the worst return."""
    worst_matches: list[WorstMatch] = Field(default_factory=list)
    """The worst matches against the task's members: the evaluated version's, then its rival's."""
    tallies: Tallies = Field(default_factory=dict)


class Checkpoint(Message):
    version: Natural
    files: list[FileName] = Field(min_length=1)


class Learned(Report):
    kind: Literal["learned"] = "learned"
    snapshot: FileName
    acting: FileName | None = None
    """The snapshot's components that collect mode reads, if they are a much smaller file."""
    updates: Natural
    metrics: dict[Label, float] = Field(default_factory=dict)
    dropped: list[FileName] = Field(default_factory=list)
    """Fragments that were damaged, and not learned from."""
    prior_steps: Natural = 0
    """With version 0: the steps that were read from `policy.experience`."""
    checkpoint: Checkpoint | None = None


class Saved(Report):
    kind: Literal["saved"] = "saved"
    checkpoint: Checkpoint
    snapshot: FileName | None = None
    dropped_steps: dict[Natural, Natural] = Field(default_factory=dict)
    """By version: the steps whose fragments were lost when its lesson was redone."""


class Followed(Report):
    """From a learner other than rank 0: it has done the task too."""

    kind: Literal["followed"] = "followed"


class Failed(Report):
    kind: Literal["failed"] = "failed"
    error: str
    is_machine_fault: bool = False
    is_not_finite: bool = False
    """Whether learning from the task's batch gave NaN or infinite numbers."""


Result = Collected | Played | Learned | Saved | Followed | Failed


# Requests and their replies


class Seat(Message):
    """A collector's place in the run, from which its slots and its seeds follow."""

    rank: Natural | None
    """The index among training collectors, from 0. None for an evaluation-only collector."""
    life: Natural
    """How often this rank was taken before, so that no two collectors replay the same seeds."""
    first_slot: Natural
    envs: Natural
    eval_envs: Natural

    @property
    def slots(self) -> range:
        return range(self.first_slot, self.first_slot + self.envs + self.eval_envs)


class Join(Message):
    protocol: int = PROTOCOL
    role: Role
    name: Label
    host: Label
    pid: int
    envs: Annotated[int, Field(ge=1, le=MAX_ENVS)] | None = None
    eval_only: bool = False
    run: Label | None = None
    """The run that the worker already belongs to."""
    seat: Seat | None = None
    """The worker's previous seat, which it asks for again so as to keep its envs."""


class Welcome(Message):
    worker: str
    run: Nonce
    incarnation: Nonce
    """An id that is new with each start of the coordinator."""
    config: dict[str, Any]
    code: Manifest
    """The hashes of the user's code. A worker's own copy has to have the same."""
    provenance: Provenance
    folder: str
    """The run folder, as the coordinator sees it."""
    seat: Seat | None
    phase: Phase
    has_spaces: bool = True
    """Whether the run knows its spaces. One that builds no env takes them from the learner's data."""


class FromWorker(Message):
    worker: Label


class Ready(FromWorker):
    transport: Literal["files", "http"]
    spaces: Spaces | None = None
    time_limit: Natural | None = None
    """The most steps in an episode, if the config or the env says."""


class Calls(Message):
    """How often a collector has called its envs since it started. These are totals, so a repeat counts once."""

    counter: Nonce
    steps: Natural
    resets: Natural


class Heartbeat(FromWorker):
    calls: Calls | None = None
    holding: list[Label] = Field(default_factory=list)
    activity: Label = ""
    notices: list[str] = Field(default_factory=list)
    warnings: dict[Label, str] = Field(default_factory=dict)
    """Warnings by topic. The first of each is shown and kept for the summary. An empty one withdraws it."""
    env_restarts: Natural = 0
    failed_steps: Natural = 0
    """The steps that got `env.failure_reward`."""
    news: Nonce | None = None
    """An id for the four fields above. They are sent again until a request is answered, and count once."""


class Notes(Message):
    """What the learners of a team tell each other in the middle of a task, such as their addresses."""

    task: Label
    given: dict[Label, str] = Field(default_factory=dict)
    wanted: list[Label] = Field(default_factory=list)


class Poll(Heartbeat):
    """Reports results and asks for the next task, in one round trip."""

    serial: Natural
    results: list[Annotated[Result, Field(discriminator="kind")]] = Field(default_factory=list)
    wants_task: bool = True
    wait_seconds: Annotated[float, Field(ge=0, le=MAX_POLL_SECONDS)] = 0
    notes: Notes | None = None
    """Notes for the team. With these, the poll waits for the wanted notes and not for a task."""


class Dispatch(Message):
    phase: Phase
    task: Annotated[Task, Field(discriminator="kind")] | None = None
    accepted: list[bool] = Field(default_factory=list)
    """For each result of a poll: whether it is now in the journal, and was not before."""
    notes: dict[str, str] | None = None
    """The poll's wanted notes that have arrived. None if the worker's team has broken up."""


class Failure(Message):
    cause: str
    exit_status: Literal[1, 2] = 1
    fatal: bool = True
    """False for a worker that could not be set up, which need not end a run that others can carry."""
    is_machine_fault: bool = False
    """Whether the machine or its operator is to blame, and not the run's settings."""


class Leave(Heartbeat):
    failure: Failure | None = None


class Recovery(Message):
    """How a new learner catches up: a checkpoint, newest first, and then the lessons after it."""

    spaces: Spaces
    checkpoints: list[Checkpoint]
    lessons: list[Lesson]


class Stop(Message):
    failure: Failure | None = None
    signal: Annotated[int, Field(ge=1, le=64)] | None = None


class Link(Protocol):
    """A worker's way to the coordinator: HTTP, or in a serial run the coordinator itself."""

    def join(self, message: Join) -> Welcome: ...
    def ready(self, message: Ready) -> Dispatch: ...
    def poll(self, message: Poll) -> Dispatch: ...
    def heartbeat(self, message: Heartbeat) -> Dispatch: ...
    def recovery(self, message: FromWorker) -> Recovery: ...
    def leave(self, message: Leave) -> Dispatch: ...
    def download(self, name: str) -> bytes: ...
    def upload(self, name: str, data: bytes) -> None: ...
