"""A sweep's folder, and in it Optuna's study: the one record of which trials there are and how they ended."""

import shutil
import sqlite3
import threading
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from muster.core.config.bundle import Manifest
from muster.core.config.code import Json, differences, strip_code
from muster.core.config.section import Affects
from muster.core.data.folder import EXCHANGE, RunFolder
from muster.core.data.versions import Versioned
from muster.core.system.errors import ConfigError
from muster.core.system.seeding import derive_seed
from muster.entry.sweeps.sampling import next_params, untried_combinations
from muster.entry.sweeps.space import Space
from muster.policy.runtime.experiment import Experiment

FORMAT = Versioned("sweep", 1)
STUDY = "study.sqlite"

_UNPRUNED_TRIALS = 4
_UNPRUNED_SHARE = 0.2
"""The share of `stop.env_steps` in which no trial is pruned, as early scores say little."""


class Study:
    """The trials of one sweep. Any thread may call its methods."""

    def __init__(self, path: Path, experiment: Experiment, space: Space, *, resume: bool) -> None:
        self.path, self._space, self._seed = path, space, experiment.settings.seed
        self.edited: list[str] = []
        self.changes: list[Json] = []
        RunFolder(path).make()
        if not (path / STUDY).exists() and (RunFolder(path).journal.exists() or any(path.glob("trial-*"))):
            raise ConfigError(f"{path} holds runs, but no {STUDY} to resume a sweep from. Choose another --dir.")
        self._lock, self._asking = _lock(path), threading.Lock()
        try:
            self._open(experiment, resume)
        except BaseException:
            self.close()
            raise

    def _open(self, experiment: Experiment, resume: bool) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        connect = {"creator": lambda: sqlite3.connect(self.path / STUDY, timeout=60, check_same_thread=False)}
        self._storage = optuna.storages.RDBStorage(
            f"sqlite:///{STUDY}", engine_kwargs=connect
        )  # a URL cannot hold every path
        stop = experiment.settings.stop
        warmup = int(_UNPRUNED_SHARE * (stop.env_steps or stop.simulator_steps or 0))
        pruner = optuna.pruners.MedianPruner(_UNPRUNED_TRIALS, warmup) if self._space.settings.prune else None
        self._study = study = optuna.create_study(
            storage=self._storage,
            pruner=pruner or optuna.pruners.NopPruner(),
            study_name="sweep",
            direction="maximize",
            load_if_exists=True,
        )
        space = strip_code(self._space.settings.space, ("sweep", "space"))
        if not study.trials:
            study.set_user_attr("sweep", {"version": FORMAT.version, "config": experiment.json, "space": space})
        elif not resume:
            raise ConfigError(f"{self.path} already holds a sweep. Continue it with --resume, or choose another --dir.")
        stored = study.user_attrs["sweep"]
        FORMAT.check(stored["version"], self.path)
        self.former_defaults = experiment.former_defaults(stored["config"])
        changes = experiment.resuming(stored["config"]).changes_from(stored["config"])
        changes |= differences(space, stored["space"], "sweep.space")
        changes = {key: new for key, new in changes.items() if experiment.effect_of(key) != Affects.LAYOUT}
        if listing := "".join(f"\n  {key} is {new}" for key, new in changes.items()):
            raise ConfigError(f"The sweep in {self.path} cannot be resumed with this config:{listing}")

        self.size = self._space.settings.trials
        untried = untried_combinations(self._space, self.trials)
        if untried is not None:
            begun = [trial for trial in self.trials if len(trial.params) == len(self._space.dimensions)]
            self.size = min(self.size, len(begun) + len(untried))
        self._in_hand = [trial.number for trial in study.trials if trial.state == TrialState.RUNNING]
        for trial in study.get_trials(states=[TrialState.PRUNED]):
            self._free_disk(trial.number)

    @property
    def trials(self) -> list[FrozenTrial]:
        return [trial for trial in self._study.get_trials(deepcopy=False) if trial.state != TrialState.WAITING]

    def folder(self, number: int) -> RunFolder:
        return RunFolder(self.path / f"trial-{number}")

    def next_trial(self) -> optuna.Trial | None:
        """Return a trial to run, or None if all have begun. Those that an earlier sweep left unfinished come first."""
        with self._asking:
            trials = self.trials
            if self._in_hand:
                study_id = self._storage.get_study_id_from_name(self._study.study_name)
                trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, self._in_hand.pop(0))
                trial = optuna.Trial(self._study, trial_id)
            elif len(trials) < self.size:
                if not self._study.get_trials(deepcopy=False, states=[TrialState.WAITING]):
                    seed = derive_seed(self._seed, "sweep", len(trials))  # so that a resume repeats no draw
                    self._study.enqueue_trial(next_params(self._space, trials, seed))
                trial = self._study.ask()
            else:
                return None
            self._space.suggest(trial)
            return trial

    def finish(self, trial: optuna.Trial, state: TrialState, score: float | None = None, **notes: Any) -> None:
        for name, value in notes.items():
            trial.set_user_attr(name, value)
        self._study.tell(trial, score, state)
        if state == TrialState.PRUNED:
            self._free_disk(trial.number)

    def note_code(self, code: Manifest) -> None:
        """Record the code that trials run from now on, and which of its files a resume has changed."""
        stored = self._study.user_attrs.get("code") if self.trials else None
        edits = code.changes_from(Manifest(**stored)) if stored else {}
        ended = sum(trial.state.is_finished() for trial in self.trials)
        self.edited = list(edits)
        self.changes = self._study.user_attrs.get("changes", [])
        self.changes += [{"trials": ended, "key": f"code:{name}", "change": change} for name, change in edits.items()]
        self._study.set_user_attr("changes", self.changes)
        self._study.set_user_attr("code", code.model_dump())

    def close(self) -> None:
        if hasattr(self, "_storage"):
            self._storage.engine.dispose()
        self._lock.close()

    def _free_disk(self, number: int) -> None:
        """Delete a pruned trial's large files. Its config, metrics, logs and summary stay."""
        folder = self.folder(number)
        for name in (*EXCHANGE, "policies", "slots", folder.tensorboard.name):
            shutil.rmtree(folder.path / name, ignore_errors=True)
        for path in (folder.best, folder.final, *folder.path.glob(f"{folder.journal.name}*")):
            path.unlink(missing_ok=True)


def _lock(path: Path) -> sqlite3.Connection:
    """Lock the folder against a second sweep. SQLite's lock is portable, and is released when its process dies."""
    lock = sqlite3.connect(path / "sweep.lock", timeout=1)
    try:
        lock.execute("BEGIN EXCLUSIVE")
    except sqlite3.OperationalError:
        lock.close()
        raise ConfigError(f"Another sweep is running in {path}.") from None
    return lock
