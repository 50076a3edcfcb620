"""Runs steps tasks. Envs live on from task to task, and none waits for another."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from muster.collector.env_set import EnvSet
from muster.collector.envs.checks import Arrivals
from muster.collector.info_metrics import InfoMeans
from muster.collector.recorder import Recorder
from muster.core.data.archive import Array
from muster.core.data.file_names import file_name
from muster.core.protocol.messages import Collected, Result, StepsTask
from muster.policy.inspection.seeded import seed_torch
from muster.policy.runtime.actor import Acted
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.snapshot import Snapshot
from muster.worker.exchange import Exchange
from muster.worker.service import WorkerSignals

REPORT_SECONDS = 10.0


@dataclass(eq=False)
class Job:
    task: StepsTask
    serial: int
    recorder: Recorder
    unsent: int
    report_at: float
    part: int = 0


class StepsRunner:
    """A step belongs to the task that sent its action, so an old task may wait for a slow env while the
    other envs have gone on to a new one."""

    def __init__(
        self, experiment: Experiment, envs: EnvSet, actor: Any, exchange: Exchange, signals: WorkerSignals
    ) -> None:
        self._max_length = experiment.policy.settings.sequence_length
        self._is_deterministic = experiment.settings.system.deterministic
        self._info = InfoMeans(envs.info_keys, envs.spaces.groups, len(envs))
        self._waits_for_episodes = experiment.settings.stop.waits_for_episodes
        self._envs, self._actor, self._exchange, self._signals = envs, actor, exchange, signals
        self._snapshot: str | None = None
        self._jobs: list[Job] = []
        self._serial = 0
        self._idle = np.zeros(0, np.int64)
        """Envs whose observation awaits an action, the longest waiting first."""
        self._sender = np.zeros(len(envs), np.int64)
        """The serial of the job whose action each env is working on, or 0."""
        self._tickets, self._next_ticket = np.zeros(len(envs), np.int64), 0
        """By which that job's recorder knows the action."""
        self._returns, self._lengths = np.zeros(len(envs)), np.zeros(len(envs), np.int64)
        self._ask_at = self._ask_delay = 0.0

    @property
    def wants_task(self) -> bool:
        return not self._jobs or (not self._jobs[-1].unsent and not self._is_deterministic)

    def accept(self, task: StepsTask) -> None:
        self._serial += 1
        recorder = self._new_recorder(task)
        self._jobs.append(Job(task, self._serial, recorder, task.steps, self._next_report()))
        self._ask_at, self._ask_delay = 0.0, 0.01

    def drop_tasks(self) -> None:
        """An error may have struck between an env's answer and its next action. Such an env starts afresh."""
        self._jobs.clear()
        for env in set(self._envs.idle) - set(self._idle.tolist()):
            self._sender[env] = 0
            self._envs.step_count[env] += 1  # a gap, so that no learner joins its steps across the reset
            self._envs.reset(env)

    def work(self) -> list[Result]:
        signals, newest = self._signals, self._jobs[-1]
        if newest.unsent == newest.task.steps:
            self._begin(newest.task)
        signals.activity = self._envs.describe_wait
        while True:
            if signals.wrap_up or signals.stopping:
                return [self._report(job, done=True) for job in list(self._jobs)]
            if newest.unsent and len(self._idle):
                self._send(newest)
            signals.stopwatch.lap("acting")
            news = self._envs.receive()
            signals.stopwatch.lap("env")
            for env in news.lost:  # the commander hands such a step out again
                self._sender[env] = 0
            if news.steps is not None:
                self._take_steps(news.steps)
            if news.resets is not None:
                self._take_resets(news.resets)

            now = time.monotonic()
            if due := [job for job in self._jobs if self._is_finished(job) or now >= job.report_at]:
                return [self._report(job, done=self._is_finished(job)) for job in due]
            if self.wants_task and len(self._idle) and now >= self._ask_at:
                self._ask_at, self._ask_delay = now + self._ask_delay, min(2 * self._ask_delay, 1.0)
                return []  # to ask for the next task, which the idle envs could start on

    def _begin(self, task: StepsTask) -> None:
        if task.snapshot != self._snapshot:
            self._actor.load(Snapshot.from_bytes(self._exchange.read(task.snapshot), task.snapshot))
            self._snapshot = task.snapshot
        self._envs.set_controls(task.controls)
        seed_torch(task.seed)
        self._signals.stopwatch.lap("transfer")

    def _send(self, job: Job) -> None:
        envs, self._idle = self._idle[: job.unsent], self._idle[job.unsent :]
        self._envs.step(envs, self._act(job, envs))
        self._sender[envs] = job.serial
        job.unsent -= len(envs)

    def _take_steps(self, steps: Arrivals) -> None:
        envs = steps.envs
        steps = self._observe(steps)
        self._returns[envs] += steps.reward
        self._lengths[envs] += 1
        self._info.add(envs, steps.numbers)
        is_over = steps.terminated | steps.truncated
        is_cut = self._cut_endless(envs, is_over) if self._waits_for_episodes else None
        if is_cut is not None:
            steps, is_over = steps._replace(truncated=steps.truncated | is_cut), is_over | is_cut
        ended, senders = envs[is_over], self._sender[envs]
        for job in self._jobs:
            if count := np.count_nonzero(is_its := senders == job.serial):
                self._record(job.recorder, its := steps if count == len(envs) else steps.take(is_its))
                job.recorder.tally_info(self._envs.info_keys, its.numbers)
                if len(ended) and len(own := envs[is_over & is_its]):
                    self._note_ends(job, own)
                    if is_cut is not None:
                        job.recorder.tally("episode_cut", is_cut[is_over & is_its])
        self._sender[envs] = 0
        for env in ended.tolist():
            self._envs.reset(env)
        self._idle = np.concatenate([self._idle, envs[~is_over]])

    def _note_ends(self, job: Job, envs: Array) -> None:
        job.recorder.tally_episodes(self._returns[envs], self._lengths[envs], self._info.finals(envs))

    def _cut_endless(self, envs: Array, is_over: Array) -> Array:
        is_cut: Array = (self._lengths[envs] >= self._envs.longest_episode) & ~is_over
        if is_cut.any():
            self._signals.warn(
                f"Training episodes that have not ended after {self._envs.longest_episode:,} steps are cut, since "
                "stop.episodes waits for them. episode_cut in the metrics is their share. env.max_episode_steps sets "
                "a limit, and with stop.env_steps or stop.seconds none is needed.",
                topic="cut episodes",
            )
        return is_cut

    def _take_resets(self, resets: Arrivals) -> None:
        self._actor.observe(resets.envs, resets.observation, first=True)
        self._returns[resets.envs] = self._lengths[resets.envs] = 0
        self._info.clear(resets.envs)
        self._idle = np.concatenate([self._idle, resets.envs])

    def _is_finished(self, job: Job) -> bool:
        return not job.unsent and job.serial not in self._sender

    def _report(self, job: Job, *, done: bool) -> Collected:
        part, name, tallies = job.part, None, job.recorder.take_tallies()
        if (fragment := job.recorder.pack()) is not None:
            name = self._exchange.write(file_name("fragments", job.task.id, part), fragment.to_bytes())
        job.part, job.report_at = part + 1, self._next_report()
        if done:
            self._jobs.remove(job)
        self._signals.stopwatch.lap("transfer")
        return Collected(
            task=job.task.id,
            part=part,
            done=done,
            fragment=name,
            steps=0 if fragment is None else fragment.steps,
            agent_steps=getattr(fragment, "agent_steps", 0),
            episodes=tallies.get("episode_return", (0, 0))[1],
            tallies=tallies,
            seconds=self._signals.stopwatch.drain(),
        )

    def _new_tickets(self, count: int) -> Array:
        self._next_ticket += count
        return np.arange(self._next_ticket - count, self._next_ticket)

    def _next_report(self) -> float:
        """Where fragments are cut must not depend on timing in a deterministic run."""
        return float("inf") if self._is_deterministic else time.monotonic() + REPORT_SECONDS

    # What a step of an env is to its agent. With several agents, `AgentStepsRunner` has its own of these.

    def _new_recorder(self, task: StepsTask) -> Recorder:
        return Recorder(task.version, self._max_length)

    def _act(self, job: Job, envs: Array) -> Any:
        acted: Acted = self._actor.act(envs, job.task.command)
        self._tickets[envs] = tickets = self._new_tickets(len(envs))
        job.recorder.add_actions(
            acted.observation, acted.record, ticket=tickets, action=acted.action, memory=acted.memory
        )
        return acted.env_action

    def _observe(self, steps: Arrivals) -> Arrivals:
        return steps._replace(observation=self._actor.observe(steps.envs, steps.observation, first=False))

    def _record(self, recorder: Recorder, steps: Arrivals) -> None:
        recorder.add_results(
            steps.observation,
            ticket=self._tickets[steps.envs],
            stream=self._envs.stream[steps.envs],
            step=self._envs.step_count[steps.envs] - 1,
            reward=steps.reward,
            terminated=steps.terminated,
            truncated=steps.truncated,
        )
