"""`muster run --seeds`: one run for each seed, in turn, side by side in one folder."""

import re
import shlex
from dataclasses import replace
from pathlib import Path
from statistics import median

from muster.core.data.folder import RunFolder
from muster.core.protocol.status import Summary
from muster.core.system.errors import ConfigError
from muster.entry.launch.local import start_run
from muster.entry.launch.request import Request, has_finished, new_folder, runs_of
from muster.entry.terminal.display import Display

MAX_SEEDS = 1000


def parse_seeds(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not 0 < len(words) <= MAX_SEEDS or not all(re.fullmatch(r"[0-9]{1,18}", word) for word in words):
        raise ConfigError(f"--seeds takes up to {MAX_SEEDS} whole numbers, as in 0,1,2, not {text!r:.80}.")
    return list(dict.fromkeys(map(int, words)))


def run_seeds(request: Request, seeds: list[int], *, serial: bool) -> Summary:
    """Train each seed in turn, until one fails or is interrupted. Return the last run's summary."""
    request = replace(request, source=request.source.pin()[0])  # so that all seeds run the same code
    parent, summaries = _parent_folder(request, seeds), []
    for seed in seeds:
        own = replace(request, source=request.source.changed({"seed": seed}), dir=parent.of_seed(seed).path)
        summaries.append(start_run(own, Display(), serial=serial).wait())
        if summaries[-1].stop_reason in ("failed", "interrupted"):
            return summaries[-1]
    display = Display()
    kind = "best" if summaries[0].final_eval_return is None else "final"
    returns = [getattr(summary, f"{kind}_eval_return") for summary in summaries]
    scores = [score for score in returns if score is not None]
    if scores:
        listing = ", ".join(f"{score:,.5g}" for score in scores)
        display.say(f"The {kind} evaluations of the seeds: {listing}. Their median is {median(scores):,.5g}.")
    display.say(f"Draw the curves with: muster plot {shlex.quote(str(parent.path))}")
    return summaries[-1]


def _parent_folder(request: Request, seeds: list[int]) -> RunFolder:
    if request.dir is not None:
        parent = RunFolder(request.dir.expanduser())
        if parent.journal.exists():
            raise ConfigError(f"{request.dir} holds a single run. For --seeds, choose another --dir.")
        for run in map(parent.of_seed, seeds):
            if run.progress() and not request.resume:
                raise ConfigError(f"{run.path} already holds a run. Continue with --resume, or choose another --dir.")
        return parent
    experiment = request.parse(request.source.changed({"seed": seeds[0]}).load().config)
    if request.resume:
        for first in runs_of(experiment, str(RunFolder(Path("*")).of_seed(seeds[0]).path)):
            parent = RunFolder(first.path.parent)
            if not all(has_finished(parent.of_seed(seed)) for seed in seeds):
                return parent
    return RunFolder(new_folder(experiment.settings.name))
