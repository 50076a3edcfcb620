"""Runs a sweep: its trials, some at a time, and then the best of them again on fresh seeds."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import optuna
from optuna.exceptions import StorageInternalError
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import OperationalError

from muster.coordinator.records.history import parse_row
from muster.core.config.code import Json
from muster.core.config.source import ConfigSource
from muster.core.data.folder import RunFolder, read_json, read_record
from muster.core.protocol.status import Summary
from muster.core.system.errors import ConfigError, DamagedFile, MachineFault, MusterError, error_for, is_machine_fault
from muster.core.system.processes import BROKEN_PIPE, HANG_UP, on_stop_signals
from muster.entry.engines.slurm import SlurmError
from muster.entry.launch.request import RUNS, Request, has_finished, new_folder
from muster.entry.launch.run import Run
from muster.entry.sweeps.launchers import Launcher, Placement, launcher
from muster.entry.sweeps.pinned import PinnedSource
from muster.entry.sweeps.report import RESULTS, Report
from muster.entry.sweeps.space import Space
from muster.entry.sweeps.study import Study
from muster.entry.terminal.display import Display
from muster.policy.runtime.experiment import Experiment

_FINALISTS = 3
_BROKE_LIMITS = "Its best policy breaks policy.constraints."
_FAILURES_ALIKE = 3
_ATTEMPTS = 3
_WORKER_OR_NUMBER = re.compile(r"^\S+ on \S+: |[\d.e+-]*\d")

_Outcome = Summary | MusterError | None
"""How a run ended. None means that it was pruned."""


class Interrupted(Exception):
    """A signal has stopped the sweep."""

    def __init__(self, exit_status: int) -> None:
        self.exit_status = exit_status


def run_sweep(request: Request, placement: Placement, display: Display) -> Json:
    """Return what `sweep.json` holds. On a signal, checkpoint the running trials and raise `Interrupted`."""
    request, _ = request.pin(display)
    pinned = PinnedSource.with_values_of(request.source)
    with pinned.own_code.imported():
        return _run_pinned(request, pinned, placement, display)


def _run_pinned(request: Request, pinned: PinnedSource, placement: Placement, display: Display) -> Json:
    config = pinned.load().config
    experiment, space = Experiment.parse(config), Space(config)
    stop = experiment.settings.stop
    if experiment.policy.settings.eval.every_steps is None:
        raise ConfigError("A sweep scores trials by their evaluations, but policy.eval.every_steps is None.")
    is_budget_swept = any(key.startswith("stop") for key in space.dimensions)
    budgets = (stop.env_steps, stop.simulator_steps, stop.episodes, stop.updates, stop.seconds)
    if not (any(budgets) or is_budget_swept):
        raise ConfigError("A sweep needs a budget for each trial, such as stop=dict(env_steps=100_000).")
    with launcher(placement, request.source, display) as launch:
        path = _folder(request, experiment.settings.name)
        try:
            with closing(Study(path, experiment, space, resume=request.resume)) as study:
                study.note_code(pinned.own_code.manifest)
                source = replace(pinned, changes=study.former_defaults | pinned.changes)
                report = Report(study, space, experiment, source, display)
                return _Search(source, experiment, space, study, launch, report).run(placement.parallel)
        except (OSError, StorageInternalError, OperationalError) as error:  # the last two are from Optuna's storage
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise MachineFault(f"The sweep in {path} cannot go on: {cause}. Mend that, then --resume.") from error


def _folder(request: Request, name: str) -> Path:
    """Return the sweep's folder: the given one, or on a resume the newest unfinished one of this name, or a new one."""
    if request.dir is not None:
        return request.dir.expanduser().resolve()
    unfinished = []
    if request.resume:
        for results in RUNS.glob(f"*/{RESULTS}"):
            stored = read_json(results)
            if stored.get("name") == name and stored.get("best") is None:
                unfinished.append(results)
    if unfinished:
        return max(unfinished, key=lambda path: path.stat().st_mtime).parent.resolve()
    return new_folder(f"{name}-sweep").resolve()


class _Search:
    def __init__(
        self, source: ConfigSource, base: Experiment, space: Space, study: Study, launch: Launcher, report: Report
    ) -> None:
        self._source, self._base, self._space = source, base, space
        self._study, self._launch, self._report = study, launch, report
        self._keeps_experience = "max_bytes" in base.settings.experience.model_fields_set
        self._starting = threading.Lock()
        """The lock under which a run starts, as loading a config file briefly changes the interpreter's globals."""
        self._running: set[Run] = set()
        self._ending: BaseException | None = None

    def run(self, parallel: int) -> Json:
        self._report.begin()
        self._share_out(parallel, self._study.next_trial, self._run_trial)
        finalists = self._finalists()
        if not finalists:
            raise self._first_failure("No trial was completed.")
        seeds = [self._base.settings.seed + 1 + index for index in range(self._space.settings.final_seeds)]
        scores: dict[int, dict[int, float | None]] = {trial.number: dict.fromkeys(seeds) for trial in finalists}

        def run_again(job: tuple[FrozenTrial, int]) -> None:
            trial, seed = job
            folder = RunFolder(self._study.path / f"final-{trial.number}").of_seed(seed)
            outcome = self._train(self._space.values(trial.params) | {"seed": seed}, folder, lambda row: False)
            if isinstance(outcome, Summary):
                if outcome.stop_reason == "interrupted":
                    raise MachineFault(f"{folder.path} was stopped, so there is no winner yet. Continue with --resume.")
                scores[trial.number][seed] = _score(outcome)
            self._report.tell_final(trial.number, seed, scores[trial.number][seed], outcome)

        jobs = iter([(trial, seed) for trial in finalists for seed in seeds])
        self._share_out(parallel, lambda: next(jobs, None), run_again)
        return self._report.conclude(scores)

    def _finalists(self) -> list[FrozenTrial]:
        """Return the best completed trials, no two of which have the same settings."""
        complete = [trial for trial in self._study.trials if trial.state == TrialState.COMPLETE]
        distinct: dict[object, FrozenTrial] = {}
        for trial in sorted(complete, key=lambda trial: -(trial.value or 0)):
            distinct.setdefault(self._space.identity(trial.params), trial)
        return list(distinct.values())[:_FINALISTS]

    def _share_out(self, parallel: int, take: Callable[[], Any], work: Callable[[Any], None]) -> None:
        """Do jobs in `parallel` threads until `take` returns None. An error or a signal stops them all."""

        def keep_working() -> None:
            try:
                while self._ending is None and (job := take()) is not None:
                    work(job)
            except BaseException as error:
                self._end(error)

        def on_signal(number: int) -> None:
            if self._ending is not None and number != HANG_UP:
                raise KeyboardInterrupt
            self._end(Interrupted(128 + number))

        threads = [threading.Thread(target=keep_working, daemon=True) for _ in range(parallel)]
        with on_stop_signals(on_signal):
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    thread.join(0.5)
                    self._report.show_progress([run.dir for run in list(self._running)])
                    if self._report.display.has_lost_reader:
                        self._end(Interrupted(128 + BROKEN_PIPE))
        if self._ending is not None:
            raise self._ending

    def _end(self, cause: BaseException) -> None:
        self._ending = self._ending or cause
        for run in list(self._running):
            run.interrupt(None)

    def _run_trial(self, trial: optuna.Trial) -> None:
        evaluation, budget = self._base.policy.settings.eval, self._base.settings.stop.env_steps
        metric, sign = evaluation.score.removeprefix("-"), -1 if evaluation.score.startswith("-") else 1
        reported: set[int] = set(self._study.trials[trial.number].intermediate_values)

        def should_prune(row: Json) -> bool:
            """Report an evaluation to the pruner, under the multiple of `every_steps` at which it fell due."""
            if row.get("kind") != "eval" or not evaluation.every_steps:
                return False
            if self._base.policy.settings.constraints:  # a trial that breaks them scores higher than one that does not
                return False
            clock = row["env_steps"] or row.get("updates", 0)
            step = clock // evaluation.every_steps * evaluation.every_steps
            if step not in reported:
                trial.report(sign * row[metric], step)
                reported.add(step)
            return clock != budget and step == max(reported) and trial.should_prune()

        folder = self._study.folder(trial.number)
        self._report.update()
        outcome = self._train(self._space.values(trial.params), folder, should_prune)
        steps = {"env_steps": read_json(folder.status).get("env_steps", 0)}
        if isinstance(outcome, MusterError):
            self._study.finish(trial, TrialState.FAIL, error=str(outcome), exit_status=outcome.exit_status, **steps)
        elif outcome is None or outcome.stop_reason == "interrupted":  # `muster stop` prunes a trial by hand
            self._study.finish(trial, TrialState.PRUNED, None, **steps)
        else:
            self._study.finish(trial, TrialState.COMPLETE, _score(outcome), **steps)
        self._report.tell_trial(trial.number)
        self._end_if_all_fail()

    def _end_if_all_fail(self) -> None:
        """End the sweep if its first trials have all failed alike, and no value that they share can be the cause."""
        ended = [trial for trial in self._study.trials if trial.state.is_finished()]
        if len(ended) < _FAILURES_ALIKE or any(trial.state != TrialState.FAIL for trial in ended):
            return
        if any(trial.user_attrs["error"] == _BROKE_LIMITS for trial in ended):
            return
        first_lines = [trial.user_attrs["error"].partition("\n")[0] for trial in ended]
        causes = {_WORKER_OR_NUMBER.sub("", line) for line in first_lines}
        varied = [key for key, each in self._space.dimensions.items() if not isinstance(each, list) or len(each) > 1]
        shares_a_value = any(len({trial.params[key] for trial in ended}) == 1 for key in varied)  # as in a grid
        if len(causes) == 1 and (not shares_a_value or len(ended) >= self._study.size):
            raise self._first_failure(f"The first {len(ended)} trials failed alike.")

    def _first_failure(self, words: str) -> MusterError:
        notes = next((trial.user_attrs for trial in self._study.trials if trial.state == TrialState.FAIL), {})
        return error_for(notes.get("exit_status", 1), f"{words} {notes.get('error', '')}")

    def _train(self, values: Json, folder: RunFolder, should_prune: Callable[[Json], bool]) -> _Outcome:
        """Train a run to its end. Resume it after a machine fault, which says nothing about its settings.

        If that keeps happening, the sweep ends and leaves the run for `--resume`.
        """
        for _ in range(_ATTEMPTS):
            outcome = self._attempt(values, folder, should_prune)
            if (
                isinstance(outcome, Summary)
                and outcome.meets_constraints is False
                and outcome.stop_reason != "interrupted"
            ):
                return MusterError(_BROKE_LIMITS)
            if not isinstance(outcome, MusterError) or not is_machine_fault(outcome):
                return outcome
        if self._space.settings.fail_on_machine_fault:
            return outcome
        raise MachineFault(
            f"The machine ended the run in {folder.path} {_ATTEMPTS} times, so the sweep stops. {outcome}\n"
            "--resume continues the sweep and that run. If the run's own settings are the cause, as when they need too "
            "much memory, add --set sweep.fail_on_machine_fault=True."
        )

    def _attempt(self, values: Json, folder: RunFolder, should_prune: Callable[[Json], bool]) -> _Outcome:
        """Start or resume the run in the folder, and follow it until it ends."""
        is_pruned = any(map(should_prune, _rows_so_far(folder)))
        if has_finished(folder):
            with suppress(DamagedFile):  # a resume writes the summary again
                return None if is_pruned else read_record(folder.summary, Summary)
        folder.make()  # here, where a refusal ends the sweep and does not count against the trial
        own = {"sweep": None} | ({} if self._keeps_experience else {"experience.max_bytes": 0})
        request = Request(self._source.changed(own | values), folder.path, resume=True)
        try:
            with self._starting:
                run = self._launch(request)
        except SlurmError:  # Slurm's failure ends the sweep, and does not count against the trial
            raise
        except MusterError as error:
            return error
        self._running.add(run)
        outcome: Summary | MusterError
        try:
            with run, suppress(KeyboardInterrupt, SystemExit):  # a run raises these after a signal
                if is_pruned or self._ending is not None:
                    run.stop()
                for row in run.metrics():
                    if not is_pruned and should_prune(row):
                        is_pruned = True
                        run.stop()
            outcome = run.wait()
        except MusterError as error:
            outcome = error
        finally:
            self._running.discard(run)
        if isinstance(outcome, Summary) and outcome.exit_status > 128 and not is_pruned:
            self._end(Interrupted(outcome.exit_status))
        if self._ending is not None and not has_finished(folder):
            raise self._ending
        return None if is_pruned else outcome


def _rows_so_far(folder: RunFolder) -> Iterator[Json]:
    if folder.metrics.exists():
        with folder.metrics.open("rb") as file:
            yield from (parse_row(line) for line in file if b'"kind": "eval"' in line)


def _score(summary: Summary) -> float | None:
    """Return the best policy's score on fresh episodes, or its best score if `policy.eval.final_episodes` is 0."""
    return summary.best_eval_score if summary.final_eval_score is None else summary.final_eval_score
