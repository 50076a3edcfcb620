"""Runs a sweep: its trials, some at a time, and then the best of them again on fresh seeds."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from muster.coordinator.records.history import parse_row
from muster.core.config.code import Json
from muster.core.config.source import ConfigSource
from muster.core.data.folder import RunFolder, read_json, read_record
from muster.core.protocol.status import Summary
from muster.core.system.errors import ConfigError, MusterError, error_for
from muster.core.system.processes import on_stop_signals
from muster.entry.engines.slurm import SlurmError
from muster.entry.launch.request import RUNS, Request, has_finished, new_folder
from muster.entry.launch.run import Run
from muster.entry.sweeps.launchers import Launcher, Placement, launcher
from muster.entry.sweeps.report import RESULTS, Report
from muster.entry.sweeps.space import Space
from muster.entry.sweeps.study import Study
from muster.entry.terminal.display import Display
from muster.policy.runtime.experiment import Experiment

_FINALISTS = 3
_FAILURES_ALIKE = 3
_ATTEMPTS = 3


class Interrupted(Exception):
    def __init__(self, exit_status: int) -> None:
        self.exit_status = exit_status


def run_sweep(request: Request, placement: Placement, display: Display) -> Json:
    """Returns what `sweep.json` holds. Raises `Interrupted` on a signal, once the trials in hand are checkpointed."""
    config = request.load(display)
    experiment, space = Experiment.parse(config), Space(config)
    stop = experiment.settings.stop
    if experiment.policy.settings.eval.every_steps is None:
        raise ConfigError("A sweep scores trials by their evaluations, but policy.eval.every_steps is None.")
    if not (
        stop.env_steps
        or stop.episodes
        or stop.updates
        or stop.seconds
        or any(key.startswith("stop") for key in space.dimensions)
    ):
        raise ConfigError("A sweep needs a budget for each trial, such as stop=dict(env_steps=100_000).")
    with (
        launcher(placement, request.source, display) as launch,
        closing(Study(_folder(request, experiment.settings.name), experiment, space, resume=request.resume)) as study,
    ):
        report = Report(study, space, experiment, request.source, display)
        return _Search(request.source, experiment, space, study, launch, report).run(placement.parallel)


def _folder(request: Request, name: str) -> Path:
    def is_unfinished(results: Path) -> bool:
        return (stored := read_json(results)).get("name") == name and stored.get("best") is None

    found = filter(is_unfinished, RUNS.glob(f"*/{RESULTS}")) if request.resume and not request.dir else ()
    newest = max(found, key=lambda path: path.stat().st_mtime, default=None)
    return (request.dir or (newest.parent if newest else new_folder(f"{name}-sweep"))).expanduser().resolve()


class _Search:
    def __init__(
        self, source: ConfigSource, base: Experiment, space: Space, study: Study, launch: Launcher, report: Report
    ) -> None:
        self._source, self._base, self._space = source, base, space
        self._study, self._launch, self._report = study, launch, report
        self._starting = threading.Lock()
        """Loading a config file changes the interpreter's globals for a moment."""
        self._running: set[Run] = set()
        self._ending: BaseException | None = None

    def run(self, parallel: int) -> Json:
        self._report.begin()
        self._share_out(parallel, self._study.next_trial, self._run_trial)
        if not (complete := [trial for trial in self._study.trials if trial.state == TrialState.COMPLETE]):
            raise self._first_failure("No trial was completed.")
        finalists = sorted(complete, key=lambda trial: -(trial.value or 0))[:_FINALISTS]
        seeds = [self._base.settings.seed + 1 + index for index in range(self._space.settings.final_seeds)]
        scores: dict[int, dict[int, float | None]] = {trial.number: dict.fromkeys(seeds) for trial in finalists}

        def run_again(job: tuple[FrozenTrial, int]) -> None:
            trial, seed = job
            folder = RunFolder(self._study.path / f"final-{trial.number}").of_seed(seed)
            outcome = self._train(self._space.values(trial.params) | {"seed": seed}, folder, lambda row: False)
            scores[trial.number][seed] = None if isinstance(outcome, MusterError) else _score(outcome)
            self._report.tell_final(trial.number, seed, scores[trial.number][seed], outcome)

        jobs = iter([(trial, seed) for trial in finalists for seed in seeds])
        self._share_out(parallel, lambda: next(jobs, None), run_again)
        return self._report.conclude(scores)

    def _share_out(self, parallel: int, take: Callable[[], Any], work: Callable[[Any], None]) -> None:
        def keep_working() -> None:
            try:
                while self._ending is None and (job := take()) is not None:
                    work(job)
            except BaseException as error:
                self._end(error)

        def on_signal(number: int) -> None:
            if self._ending is not None:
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
        is_pruned = False

        def should_stop(row: Json) -> bool:
            """An evaluation is of the first version past a multiple of `every_steps`, and counts for that."""
            nonlocal is_pruned
            if row.get("kind") == "eval" and not is_pruned and evaluation.every_steps:
                if (step := row["env_steps"] // evaluation.every_steps * evaluation.every_steps) not in reported:
                    trial.report(sign * row[metric], step)
                    reported.add(step)
                is_pruned = row["env_steps"] != budget and step == max(reported) and trial.should_prune()
            return is_pruned

        folder = self._study.folder(trial.number)
        self._report.update()
        outcome = self._train(self._space.values(trial.params), folder, should_stop)
        steps = {"env_steps": read_json(folder.status).get("env_steps", 0)}
        if is_pruned or (isinstance(outcome, Summary) and outcome.stop_reason == "interrupted"):  # as by `muster stop`
            self._study.finish(trial, TrialState.PRUNED, None, **steps)
        elif isinstance(outcome, Summary):
            self._study.finish(trial, TrialState.COMPLETE, _score(outcome), **steps)
        else:
            self._study.finish(trial, TrialState.FAIL, error=str(outcome), exit_status=outcome.exit_status, **steps)
        self._report.tell_trial(trial.number)
        ended = [each.user_attrs.get("error", "") for each in self._study.trials if each.state.is_finished()]
        causes = {re.sub(r"^\S+ on \S+: |[\d.e+-]*\d", "", error.partition("\n")[0]) for error in ended}
        if len(ended) >= _FAILURES_ALIKE and len(causes) == 1 and all(ended) and not self._may_be_the_values(ended):
            raise self._first_failure(f"The first {len(ended)} trials failed alike.")

    def _may_be_the_values(self, errors: list[str]) -> bool:
        """A grid's first trials have some values in common, and those after them may work."""
        failed = [each.params for each in self._study.trials if each.state == TrialState.FAIL]
        varied = [key for key, each in self._space.dimensions.items() if not isinstance(each, list) or len(each) > 1]
        return len(errors) < self._study.size and any(len({params[key] for params in failed}) == 1 for key in varied)

    def _first_failure(self, words: str) -> MusterError:
        notes = next((trial.user_attrs for trial in self._study.trials if trial.state == TrialState.FAIL), {})
        return error_for(notes.get("exit_status", 1), f"{words} {notes.get('error', '')}")

    def _train(self, values: Json, folder: RunFolder, should_stop: Callable[[Json], bool]) -> Summary | MusterError:
        """A run that has lost its supervisor or its job has not failed, and is resumed."""
        for _ in range(_ATTEMPTS):
            outcome = self._attempt(values, folder, should_stop)
            if not isinstance(outcome, MusterError) or isinstance(outcome, ConfigError) or folder.summary.exists():
                break
        return outcome

    def _attempt(self, values: Json, folder: RunFolder, should_stop: Callable[[Json], bool]) -> Summary | MusterError:
        """Goes on with whatever is in the folder."""
        is_stopped = any(map(should_stop, _rows_so_far(folder)))
        if has_finished(folder) and folder.summary.exists():
            return read_record(folder.summary, Summary)
        request = Request(self._source.changed(values | {"sweep": None}), folder.path, resume=True)
        try:
            with self._starting:
                self._running.add(run := self._launch(request))
        except SlurmError:  # which is no fault of this trial's
            raise
        except MusterError as error:
            return error
        outcome: Summary | MusterError
        try:
            with run, suppress(KeyboardInterrupt, SystemExit):  # which is how a run tells of a signal
                if is_stopped or self._ending is not None:
                    run.stop()
                for row in run.metrics():
                    if not is_stopped and (is_stopped := should_stop(row)):
                        run.stop()
            outcome = run.wait()
        except MusterError as error:
            outcome = error
        finally:
            self._running.discard(run)
        if isinstance(outcome, Summary) and outcome.exit_status > 128 and not is_stopped:
            self._end(Interrupted(outcome.exit_status))
        if self._ending is not None and not has_finished(folder):
            raise self._ending
        return outcome


def _rows_so_far(folder: RunFolder) -> Iterator[Json]:
    if folder.metrics.exists():
        with folder.metrics.open("rb") as file:
            yield from (parse_row(line) for line in file if b'"kind": "eval"' in line)


def _score(summary: Summary) -> float | None:
    """Of its best policy on fresh episodes, unless `policy.eval.final_episodes` is 0."""
    return summary.best_eval_score if summary.final_eval_score is None else summary.final_eval_score
