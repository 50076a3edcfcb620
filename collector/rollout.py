"""Collects training steps: acts for the envs that are ready, and reports each task's steps as fragments."""

import math
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from muster.collector.actor import Actor
from muster.collector.envs.checks import Arrivals
from muster.collector.open_steps import OpenSteps
from muster.collector.rows import Rows
from muster.collector.tally import EpisodeTally, add_columns, end_columns, finite_column
from muster.core.data.agents import GroupFragments
from muster.core.data.archive import Array
from muster.core.data.file_names import file_name
from muster.core.data.fragment import End
from muster.core.data.spaces import STATE
from muster.core.protocol.messages import (
    COST_SIZE,
    COST_SQUARE,
    REWARD_SIZE,
    Collected,
    Record,
    Result,
    StepsTask,
    Tallies,
)
from muster.core.system.errors import ConfigError
from muster.core.system.seeding import derive_seed
from muster.policy.inspection.seeded import seed_all
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.snapshot import read_snapshot
from muster.worker.env_factory import longest_episode
from muster.worker.service import Assignment

REPORT_SECONDS = 10.0
FRAGMENT_BYTES = 2**25
"""The size of observations at which a task reports, so that a collector's memory does not grow with the batch."""


@dataclass(eq=False)
class _Job:
    """A task in hand, with what it has collected since its last report."""

    task: StepsTask
    serial: int
    unsent: int
    report_at: float
    sent_at: float
    has_begun: bool = False
    part: int = 0
    steps: int = 0
    longest_episode: int = 0
    tallies: Tallies = field(default_factory=dict)
    games: dict[str, Record] = field(default_factory=dict)


class Rollout:
    """Collects the steps of training tasks. Envs live on from task to task, and none waits for another.

    A step belongs to the task that sent its action, so an old task may wait for a slow env while the other envs have
    gone on to a new one. A step that is over its task's quota, or too late for it, goes to the next task.
    """

    def __init__(self, experiment: Experiment, rows: Rows, actor: Actor, seed: int, assignment: Assignment) -> None:
        self._settings, self._rows, self._actor, self._seed = experiment.settings, rows, actor, seed
        self._exchange, self._signals = assignment.exchange, assignment.signals
        self._policy = experiment.policy.settings
        cut_at = longest_episode(rows.time_limit) if self._settings.stop.waits_for_episodes else None
        self._tally = EpisodeTally(len(rows), rows.spaces, self._settings.env, cut_at)
        self._states = np.empty(len(rows), object) if STATE in rows.spaces.observation else None
        max_length = experiment.policy.settings.sequence_length
        self._open = {
            name: OpenSteps(len(rows), span, max_length, self._states, self._settings.env.info_keys)
            for name, span in rows.spaces.group_spans.items()
        }
        self._fragment_steps = FRAGMENT_BYTES // sum(part.nbytes for part in rows.spaces.stored.values())
        self._jobs: list[_Job] = []
        self._serial = 0
        self._idle = np.zeros(0, np.int64)
        """Envs whose observation awaits an action, the longest waiting first."""
        self._sender = np.zeros(len(rows), np.int64)
        """The serial of the job that each env's step in flight belongs to, or 0."""
        self._unassigned: deque[Arrivals] = deque()
        """Steps that have come, and belong to no job yet."""
        self._lives = [-1] * len(rows)
        self._ask_at = self._ask_delay = 0.0
        self._abandon(list(range(len(rows))))

    @property
    def has_task(self) -> bool:
        return bool(self._jobs)

    @property
    def wants_task(self) -> bool:
        return not self._jobs or (not self._jobs[-1].unsent and not self._settings.system.deterministic)

    def accept(self, task: StepsTask) -> None:
        self._serial += 1
        self._jobs.append(_Job(task, self._serial, task.steps, self._next_report(), time.monotonic()))
        self._ask_at, self._ask_delay = 0.0, 0.01

    def drop_tasks(self) -> None:
        """Forget the tasks. An env that an error has caught between its answer and its next action starts afresh."""
        self._jobs.clear()
        self._sender[:] = 0
        for steps in self._open.values():
            steps.recorder.forget_results()
        accounted_for = np.concatenate([self._idle, *(steps.envs for steps in self._unassigned)])
        stray = np.setdiff1d(self._rows.idle, accounted_for).tolist()
        self._abandon(stray)
        for env in stray:
            self._rows.reset(env)

    def advance(self) -> list[Result] | None:
        """Take one turn with the envs. Return None to be called again, or else the reports that are due.

        With an empty list, the worker asks for a further task, which the idle envs could start on.
        """
        signals = self._signals
        if self._jobs and (signals.wrap_up or signals.stopping):
            return [self._report(job, done=True) for job in list(self._jobs)]
        if self._jobs and not self._jobs[-1].has_begun:
            self._begin(self._jobs[-1])
        self._send()
        signals.stopwatch.lap("acting")
        if not self._jobs or not self._is_finished(self._jobs[0]):
            self._receive()

        now = time.monotonic()
        reports: list[Result] = []
        for job in list(self._jobs):
            if self._is_finished(job) or now > job.sent_at + self._rows.patience_seconds:
                reports.append(self._report(job, done=True))
            elif now >= job.report_at or job.steps > self._fragment_steps:
                reports.append(self._report(job, done=False))
        if not reports and self._jobs and self.wants_task and len(self._idle) and now >= self._ask_at:
            self._ask_at, self._ask_delay = now + self._ask_delay, min(2 * self._ask_delay, 1.0)
            return []
        return reports or None

    def _begin(self, job: _Job) -> None:
        """Begin a task, or its next part. In a serial run, other roles have drawn from the generators meanwhile."""
        task = job.task
        if not job.part:
            self._actor.prepare(task, partial(read_snapshot, self._exchange.read))
            self._rows.set_controls(task.controls)
            for steps in self._open.values():
                steps.recorder.set_version(task.version)
            job.sent_at = time.monotonic()
        seed_all(derive_seed(task.seed, job.part) if job.part else task.seed)
        job.has_begun = True
        self._signals.stopwatch.lap("transfer")

    def _send(self) -> None:
        """Give the newest job the unassigned steps that it has room for, and then send its actions."""
        if not self._jobs or not self._jobs[-1].unsent:
            return
        job = self._jobs[-1]
        while self._unassigned and job.unsent:
            steps = self._unassigned.popleft()
            if len(steps.envs) > job.unsent:
                self._unassigned.appendleft(steps.take(np.arange(job.unsent, len(steps.envs))))
                steps = steps.take(np.arange(job.unsent))
            job.unsent -= len(steps.envs)
            self._take_steps(job, steps)
        if not self._rows.steps_together:
            envs = own = self._idle[: job.unsent]
            self._idle = self._idle[len(own) :]
        elif job.unsent and len(self._rows.idle) == len(self._rows):
            envs, own = np.arange(len(self._rows)), self._idle[: job.unsent + job.task.spare_steps]
            self._idle = self._idle[:0]
        else:
            return
        if len(envs):
            actions = self._actor.act(envs, job.task.command)
            for name, (rows, acted) in actions.groups.items():
                self._open[name].open(rows, acted)
            self._rows.step(envs, actions.for_envs)
            self._sender[own] = job.serial
            job.unsent, job.sent_at = max(0, job.unsent - len(own)), time.monotonic()

    def _receive(self) -> None:
        news = self._rows.receive()
        self._signals.stopwatch.lap("env")
        if news.lost:  # the commander hands such a step out again
            self._tally_lost_steps(news.lost)
            self._tally.lose(news.lost)
            self._abandon(news.lost)
        if news.steps is not None:
            self._share_out(news.steps)
        if news.resets is not None:
            self._take_resets(news.resets)
        if self._rows.is_shared:  # act now, or the evaluation's turn would reply to these simulators with no actions
            self._send()

    def _tally_lost_steps(self, lost: list[int]) -> None:
        """Count an episode that broke off in a step among the failed ones, though it has no return."""
        for job in [] if self._rows.is_shared else self._jobs:  # a shared env may only have been taken away
            count = np.count_nonzero(self._sender[lost] == job.serial)
            add_columns(job.tallies, end_columns(np.full(count, End.FAILED), "episode"))

    def _tally_sizes(self, job: _Job, steps: Arrivals) -> None:
        """Tally how large rewards and costs are, from which their exchange rate follows."""
        rewards = np.abs(self._policy.shaped(steps.reward))
        columns = {
            REWARD_SIZE: finite_column(np.where(steps.failed, np.nan, rewards) if steps.failed.size else rewards)
        }
        for key in self._policy.constraints:
            sizes = np.abs(steps.numbers[:, self._settings.env.info_keys.index(key)])
            columns |= {COST_SIZE + key: finite_column(sizes), COST_SQUARE + key: finite_column(sizes**2)}
        add_columns(job.tallies, columns)

    def _is_finished(self, job: _Job) -> bool:
        return not job.unsent and job.serial not in self._sender

    def _share_out(self, steps: Arrivals) -> None:
        senders = self._sender[steps.envs]
        self._sender[steps.envs] = 0
        if self._jobs and set(senders.tolist()) == {self._jobs[-1].serial}:  # as nearly always
            return self._take_steps(self._jobs[-1], steps)
        left = len(senders)
        for job in self._jobs:
            is_its = senders == job.serial
            if count := int(np.count_nonzero(is_its)):
                self._take_steps(job, steps if count == len(senders) else steps.take(is_its))
                left -= count
        if left:
            self._unassigned.append(steps.take(senders == 0))

    def _take_steps(self, job: _Job, answers: Arrivals) -> None:
        envs = answers.envs
        steps = self._tally.add(envs, self._actor.own_side(answers))
        self._note_states(steps)
        closed = self._actor.observe(steps, first=False)
        for name, open_steps in self._open.items():
            open_steps.close(job.serial, closed.get(name), steps)
        job.steps += len(envs)
        for at, key in enumerate(self._settings.env.info_keys):
            add_columns(job.tallies, {f"info/{key}": finite_column(steps.numbers[:, at])})
        if self._policy.constraints:
            self._tally_sizes(job, steps)
        if np.count_nonzero(is_over := steps.terminated | steps.truncated):
            self._end_episodes(job, envs[is_over])
            envs = envs[~is_over]
        self._idle = np.concatenate([self._idle, envs]) if len(self._idle) else envs

    def _end_episodes(self, job: _Job, envs: Array) -> None:
        tally = self._tally
        add_columns(job.tallies, tally.episode_columns(envs))
        for key, costs in tally.costs(envs, self._policy.constraints).items():
            add_columns(job.tallies, {f"cost/{key}": finite_column(costs)})
        job.longest_episode = max(job.longest_episode, tally.longest(envs))
        for name, result in self._actor.games(envs):
            job.games[name] = job.games.get(name, Record()) + result
        if self._settings.stop.waits_for_episodes:
            add_columns(job.tallies, {"episode_cut": finite_column(tally.is_cut[envs])})
        if len(stopped := envs[tally.is_stopped[envs]]):
            self._note_stopped(stopped)
        tally.end(envs)
        for env in envs.tolist():
            self._rows.reset(env)

    def _note_stopped(self, envs: Array) -> None:
        """Handle episodes that the tally has ended at a limit, though their envs have not."""
        if self._tally.is_cut[envs].any():
            limit = longest_episode(self._rows.time_limit)
            self._signals.warn(
                f"Training episodes that have not ended after {limit:,} steps are cut, since "
                "stop.episodes waits for them. episode_cut in the metrics is their share. env.max_episode_steps sets "
                "a limit, and with stop.env_steps or stop.seconds none is needed.",
                topic="cut episodes",
            )
            self._abandon(envs.tolist())
        elif not self._rows.can_cut:
            raise ConfigError(
                "env.max_episode_steps: this vector env resets its own rows, and has let one go past that limit. "
                "Have it take max_episode_steps and truncate them, or give it the autoreset_mode Disabled."
            )

    def _take_resets(self, resets: Arrivals) -> None:
        self._note_states(resets)
        self._actor.observe(resets, first=True)
        self._tally.begin(resets.envs)
        self._idle = np.concatenate([self._idle, resets.envs])

    def _abandon(self, envs: list[int]) -> None:
        """Give up these envs' episodes. Their next steps are on new streams."""
        self._sender[envs] = 0
        self._idle = self._idle[~np.isin(self._idle, envs)]
        kept = (steps.take(~np.isin(steps.envs, envs)) for steps in self._unassigned)
        self._unassigned = deque(steps for steps in kept if len(steps.envs))
        for env in envs:
            self._lives[env] += 1
            for steps in self._open.values():
                steps.new_stream(env, derive_seed(self._seed, env, self._lives[env], bits=63))

    def _note_states(self, answers: Arrivals) -> None:
        if self._states is not None:
            for env, state in zip(answers.envs.tolist(), answers.observation[STATE], strict=True):
                self._states[env] = state

    def _report(self, job: _Job, *, done: bool) -> Collected:
        packed = {name: steps.pack(job.serial) for name, steps in self._open.items()} if job.steps else {}
        fragments = GroupFragments(job.steps, {name: own for name, own in packed.items() if own is not None})
        name = file_name("fragments", job.task.id, job.part) if job.steps else None
        if name is not None:
            self._exchange.write(name, fragments.to_bytes())
        self._signals.stopwatch.lap("transfer")
        report = Collected(
            task=job.task.id,
            part=job.part,
            done=done,
            fragment=name,
            steps=job.steps,
            agent_steps=fragments.agent_steps if self._rows.spaces.groups else 0,
            oldest_version=min((int(own.version.min()) for own in fragments.groups.values()), default=None),
            episodes=job.tallies.get("episode_return", (0, 0))[1],
            longest_episode=job.longest_episode,
            tallies=job.tallies,
            games=job.games,
            seconds=self._signals.stopwatch.drain(),
        )
        job.part, job.steps, job.tallies, job.games = job.part + 1, 0, {}, {}
        job.report_at, job.has_begun = self._next_report(), False
        if done:
            self._jobs.remove(job)
            self._sender[self._sender == job.serial] = 0
        return report

    def _next_report(self) -> float:
        """Return when a task's next report is due. In a deterministic run, no report depends on the time."""
        return math.inf if self._settings.system.deterministic else time.monotonic() + REPORT_SECONDS
