"""What a sweep shows and leaves behind: its progress, its table, `sweep.json`, `sweep.png` and `best.py`."""

import threading
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

from optuna.trial import FrozenTrial

from muster.core.config.code import Json, strip_code
from muster.core.data.folder import RunFolder, read_json, write_json
from muster.core.protocol.verdict import command_line
from muster.core.system.errors import MusterError
from muster.core.system.files import write_whole
from muster.entry.sweeps.best import best_config
from muster.entry.sweeps.pinned import PinnedSource
from muster.entry.sweeps.space import Space
from muster.entry.sweeps.study import FORMAT, Study
from muster.entry.terminal.display import Display, table_text
from muster.policy.runtime.experiment import Experiment

RESULTS = "sweep.json"

_STATES = {"COMPLETE": "complete", "PRUNED": "pruned", "FAIL": "failed", "RUNNING": "running"}
_PROGRESS_SECONDS = 15.0


class Report:
    def __init__(self, study: Study, space: Space, base: Experiment, source: PinnedSource, display: Display) -> None:
        self._study, self._space, self._source, self.display = study, space, source, display
        self._name, self._metric = base.settings.name, base.policy.settings.eval.score
        self._writing, self._said_at = threading.Lock(), time.monotonic()

    def begin(self) -> None:
        study, done = self._study, sum(trial.state.is_finished() for trial in self._study.trials)
        grid = ", which is every combination" if study.size < self._space.settings.trials else ""
        resumed = f" {done} have ended already." if done else ""
        self._say(f"Sweeping {study.size} trials{grid}, in {study.path}.{resumed}")
        if study.edited:
            self._say(f"From here on, its runs have your edits to {', '.join(study.edited)}. The earlier ones did not.")
        self.update()

    def update(self, **outcome: Any) -> Json:
        with self._writing:
            results = {"format_version": FORMAT.version, "name": self._name, "metric": self._metric, "best": None}
            results |= outcome | {"trials": list(map(self._describe, self._study.trials))}
            results["changes"] = self._study.changes
            write_json(self._study.path / RESULTS, results)
        return results

    def show_progress(self, running: list[Path]) -> None:
        if running and time.monotonic() - self._said_at >= _PROGRESS_SECONDS:
            self._say("  Running: " + "; ".join(sorted(map(self._progress, running))))

    def tell_trial(self, number: int) -> None:
        trials = self.update()["trials"]
        trial, done = trials[number], sum(each["state"] != "running" for each in trials)
        result = trial["error"].partition("\n")[0] if "error" in trial else _number(trial["score"])
        values = ", ".join(f"{key}={_value(value)}" for key, value in trial["values"].items())
        self._say(
            f"[{done}/{self._study.size}] Trial {number} {trial['state']} after {trial['env_steps']:,} env steps: "
            f"{result}  ({values})"
        )

    def tell_final(self, number: int, seed: int, score: float | None, outcome: object) -> None:
        result = f"failed: {outcome}".partition("\n")[0] if score is None else _number(score)
        self._say(f"Trial {number} again, on the fresh seed {seed}: {result}")

    def conclude(self, fresh: dict[int, dict[int, float | None]]) -> Json:
        """Name the winner, from each finalist's `fresh` scores by seed. One that failed on any seed cannot win."""
        trials, finalists = self._study.trials, []
        for number, by_seed in fresh.items():
            scores = [score for score in by_seed.values() if score is not None]
            score = fmean(scores) if scores else trials[number].value
            if len(scores) < len(by_seed):
                score = None
            values = self._describe(trials[number])["values"]
            finalists.append({"number": number, "values": values, "score": score, "scores": list(by_seed.values())})
        sound = [each for each in finalists if each["score"] is not None]
        if not sound:
            self.update(finalists=finalists)
            raise MusterError(f"Each of the best trials failed on a fresh seed. Their runs are in {self._study.path}.")
        best: Json = max(sound, key=lambda each: each["score"])
        seeds = "its mean on fresh seeds" if best["scores"] else "a maximum over noise"
        verdict = f"Trial {best['number']} of {len(trials)} won, with {self._metric} {_number(best['score'])}: {seeds}."
        path, params = self._study.path / "best.py", trials[best["number"]].params
        source = self._source.lasting(self._study.path)
        write_whole(path, best_config(source, self._space, params, verdict, self.display).encode())
        if modules := [name for name in source.own_code.edited() if name != source.own_code.config]:
            self.display.say(f"No trial had your edits to {', '.join(modules)}, but a run of best.py will.")
        results = self.update(best=best, finalists=finalists)
        self._show_table(results)
        if find_spec("matplotlib"):
            from muster.entry.sweeps.picture import draw_trials

            draw_trials(results, self._space.dimensions, self._study.path / "sweep.png")
            self._say(f"The score against each parameter: {self._study.path / 'sweep.png'}")
        self._say(f"{verdict}\nTrain it with: {command_line('muster', 'run', path)}")
        return results

    def _describe(self, trial: FrozenTrial) -> Json:
        """Return a trial's entry in `sweep.json`. A pruned trial's score is that of its last evaluation."""
        return {
            "number": trial.number,
            "values": strip_code(self._space.values(trial.params)),
            "score": trial.value,
            "env_steps": trial.user_attrs.get("env_steps", 0),
            "state": _STATES[trial.state.name],
            **({"error": trial.user_attrs["error"]} if "error" in trial.user_attrs else {}),
        }

    def _show_table(self, results: Json) -> None:
        fresh = {each["number"]: ", ".join(map(_number, each["scores"])) for each in results["finalists"]}
        states = list(_STATES.values())
        rows = []
        for trial in sorted(results["trials"], key=lambda each: (states.index(each["state"]), -(each["score"] or 0))):
            number, steps = trial["number"], f"{trial['env_steps']:,}"
            values = map(_value, trial["values"].values())
            rows.append([number, trial["state"], _number(trial["score"]), fresh.get(number, ""), steps, *values])
        self._say(table_text(["trial", "state", "score", "fresh seeds", "env steps", *self._space.dimensions], rows))

    def _progress(self, path: Path) -> str:
        name, status = path.relative_to(self._study.path).as_posix(), read_json(RunFolder(path).status)
        if not status:
            return f"{name} has yet to start"
        waiting = "" if status["state"] == "running" else f", waiting for {status['waiting_for']}"
        return f"{name} at {status['env_steps']:,} env steps, eval {_number(status['eval_return'])}{waiting}"

    def _say(self, text: str) -> None:
        self._said_at = time.monotonic()
        self.display.announce(text)


def _number(score: float | None) -> str:
    return "-" if score is None else f"{score:,.5g}"


def _value(value: Any) -> str:
    return f"{value.get('$code', value) if isinstance(value, dict) else value!s:.60}"
