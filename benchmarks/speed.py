"""Every speed and scale figure, beside other libraries on the same cores.

python -m benchmarks.speed [ROW ...] [--sbx PYTHON] [--sample-factory PYTHON] [--rllib PYTHON]

Run it on an idle machine. The contenders take turns, each in a fresh process, and a result is the median of
the ratios. Figures are kept in benchmarks/results, and the tables of all of them are printed at the end,
with the targets that they miss.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import scale
from benchmarks.contenders.report import RESULT_FILE, Measured
from benchmarks.workloads import (
    HOPPER_EPISODES,
    HOPPER_RETURN,
    SOLVED_CHECK_STEPS,
    SOLVED_EPISODES,
    SOLVED_RETURN,
    WORKLOADS,
)
from muster.core.config.code import Json
from muster.core.data.folder import read_json, write_json

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results" / "speed.json"
PICTURE = ROOT / "docs" / "images" / "race.png"

CARTPOLE, HOPPER = "solve-cartpole", "solve-hopper"
REPEATS, CARTPOLE_SEEDS, SBX_PATIENCE = 3, 5, 5
PEERS = {"sb3": "SB3", "sbx": "SBX", "sample_factory": "Sample Factory", "rllib": "RLlib"}
NAMES = PEERS | {"muster": "Muster", "muster-inline": "Muster, inline", "muster-1-thread": "Muster, one thread"}
COMPILED = "muster-compiled"
OWN_WAYS = {"muster": "", COMPILED: ", compiled", "muster-1-collector": ", one collector"}
"""The ways to run Muster that get a line of their own, each with what is added to the workload's name."""
OTHER_WAYS = {"sb3": "sb3-2-threads", "sbx": "sbx-1-core", "sample_factory": "sample_factory-serial"}
_OWN_PYTHON = ("sbx", "sample_factory", "rllib")

_ENVIRONMENT = {"PYTHONPATH": str(ROOT), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""The last two keep Ray on loopback."""
_RLLIB_EXCESS = 0.08
"""RLlib adds a row to a batch for each piece of an episode, which gives it an extra minibatch now and then."""
_VECTOR_SHORTFALL = 0.01
"""A batch keeps the last call of a vector env whole, so the run's last batch may have a minibatch less."""


def run(python: str, module: str, *arguments: object, folder: str) -> None:
    command = [python, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=os.environ | _ENVIRONMENT, capture_output=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{(done.stdout + done.stderr).decode(errors='replace')[-3000:]}")


def measure(name: str, contender: str, seed: int, python: str) -> Measured:
    workload = WORKLOADS[name]
    rounds = workload.rounds.get(contender) or workload.rounds[contender.partition("-")[0]]
    module, *variant = contender.replace("muster", "ours").split("-", 1)
    with tempfile.TemporaryDirectory() as folder:
        run(python, f"benchmarks.contenders.{module}", name, seed, rounds, *variant, folder=folder)
        measured = Measured(*json.loads(Path(folder, RESULT_FILE).read_text()))
    due = measured.env_steps * workload.round_updates / workload.round_steps
    slack = _RLLIB_EXCESS if contender == "rllib" else _VECTOR_SHORTFALL if workload.manager == "vector" else 0
    if abs(measured.updates / due - 1) > slack:
        sys.exit(f"On {name}, {contender} took {measured.updates} gradient steps, where {due:.0f} were due.")
    return measured


def race(name: str, pythons: dict[str, str | None]) -> Json:
    """By contender, each seed's steps per second. A peer that can be run in two ways has those of the better."""
    runs: Json = {}
    for seed in range(REPEATS):
        for contender in WORKLOADS[name].rounds:
            ways = [contender, OTHER_WAYS.get(contender)] if (python := pythons.get(contender, sys.executable)) else []
            for way in filter(None, ways):
                measured = measure(name, way, seed, python)
                rate = measured.env_steps / measured.seconds
                runs.setdefault(way, []).append({"rate": round(rate, 1), "curve": measured.curve})
                print(f"{name}, seed {seed}: {way} {rate:,.0f} steps/s", flush=True)
    for peer in OTHER_WAYS.keys() & runs.keys():
        runs[peer] = max(runs[peer], runs.pop(OTHER_WAYS[peer]), key=lambda own: median(one["rate"] for one in own))
    if name == "ppo-cartpole":
        draw_race(runs)
    return {contender: [one["rate"] for one in own] for contender, own in runs.items()}


def draw_race(runs: Json) -> None:
    from muster.entry.tools.plot import draw

    curves = {NAMES[name]: [np.transpose(one["curve"]) for one in own] for name, own in runs.items() if name in NAMES}
    draw(curves, PICTURE, "seconds of training", "return of training episodes, ppo-cartpole")


def timed(python: str, module: str, *arguments: object, folder: str) -> float:
    """Return the seconds from a command to its exit."""
    started = time.perf_counter()
    run(python, module, *arguments, folder=folder)
    print(f"{module} {arguments}: {(seconds := round(time.perf_counter() - started, 1))} s", flush=True)
    return seconds


def seconds_to_solve(config: str, seed: int, score: float, episodes: int, every_steps: int) -> float:
    changes = {"stop.eval_return": score, "policy.eval.episodes": episodes, "policy.eval.every_steps": every_steps}
    options = ["--dir=run", f"--seed={seed}", *(f"--set={key}={value}" for key, value in changes.items())]
    with tempfile.TemporaryDirectory() as folder:
        seconds = timed(sys.executable, "muster.entry", "run", config, *options, folder=folder)
        if read_json(Path(folder, "run/summary.json"))["stop_reason"] != "eval_return":
            sys.exit(f"{config} did not reach {score} on seed {seed}.")
    return seconds


def solve_cartpole() -> Json:
    """By contender, each seed's seconds."""
    seconds: Json = {"muster": [], "sb3": []}
    for seed in range(CARTPOLE_SEEDS):
        ours = seconds_to_solve("cartpole_ppo", seed, SOLVED_RETURN, SOLVED_EPISODES, SOLVED_CHECK_STEPS)
        seconds["muster"].append(ours)
        with tempfile.TemporaryDirectory() as folder:
            seconds["sb3"].append(timed(sys.executable, "benchmarks.contenders.sb3", "solve", seed, folder=folder))
    return seconds


def solve_hopper(python: str | None) -> Json:
    """Muster's seconds for each seed, and how far each of SBX's algorithms gets in several times their median."""
    seconds = [seconds_to_solve("hopper_ppo", seed, HOPPER_RETURN, HOPPER_EPISODES, 20_000) for seed in range(REPEATS)]
    peers, limit = {}, SBX_PATIENCE * median(seconds)
    for algorithm in ("SAC", "TQC", "CrossQ") if python else ():
        with tempfile.TemporaryDirectory() as folder:
            took = timed(python, "benchmarks.contenders.sbx", "solve", algorithm, limit, folder=folder)
            peers[algorithm] = read_json(Path(folder, RESULT_FILE)) | {"seconds": took}
    return {"muster": seconds, "sbx": peers}


def ratio(row: Json, own: str, peer: str) -> float:
    return median(ours / theirs for ours, theirs in zip(row[own], row[peer], strict=True))


def table(results: Json) -> str:
    """A line for each workload and way to run it, with the ratio to each contender."""
    lines = ["| Workload | Muster's steps/s | Against | Theirs | Ratio |", "|---" * 5 + "|"]
    for name, workload in WORKLOADS.items():
        row = results.get(name, {})
        for own in filter(row.get, OWN_WAYS):
            peers = [peer for peer in (NAMES if own == "muster" else PEERS) if peer in row and peer != own]
            theirs = {NAMES[peer]: (median(row[peer]), ratio(row, own, peer)) for peer in peers}
            if workload.ideal:
                theirs["The ideal"] = workload.ideal, median(row[own]) / workload.ideal
            cells = [
                f"`{name}`{OWN_WAYS[own]}",
                ", ".join(f"{rate:,.0f}" for rate in row[own]),
                "; ".join(theirs),
                "; ".join(f"{rate:,.0f}" for rate, _ in theirs.values()),
                "; ".join(f"{times:.2f}" for _, times in theirs.values()),
            ]
            lines.append(f"| {' | '.join(cells)} |")

    lines += ["", "| Task | Muster's seconds | Against | Their seconds |", "|---" * 4 + "|"]
    for name in filter(results.get, (CARTPOLE, HOPPER)):
        row = results[name]
        theirs = {"SB3's PPO": ", ".join(map(str, row["sb3"]))} if name == CARTPOLE else {}
        for algorithm, end in row.get("sbx", {}).items():
            short = f"Stopped after {end['seconds']:.0f}, at a return of {end['score']:,}"
            theirs[f"SBX's {algorithm}"] = short if end["score"] < HOPPER_RETURN else str(end["seconds"])
        ours = ", ".join(map(str, row["muster"]))
        lines += [f"| `{name}` | {ours} | {peer} | {seconds} |" for peer, seconds in theirs.items()]
    return "\n".join(lines)


def misses(name: str, row: Json) -> Iterator[str]:
    workload = WORKLOADS[name]
    for peer, target in workload.targets.items():
        if peer == "ideal":
            result = median(row["muster"]) / workload.ideal
        elif peer in row:  # SBX compiles, so against it Muster may too
            result = max(ratio(row, own, peer) for own in ("muster", COMPILED if peer == "sbx" else "") if own in row)
        else:
            continue
        if result < target:
            yield f"{name} misses its target against {peer}: {result:.2f}, where it aims for {target}."


def main() -> None:
    rows = [*WORKLOADS, CARTPOLE, HOPPER, *scale.ROWS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=rows, help=", ".join(rows))
    for peer in _OWN_PYTHON:
        flag = f"--{peer.replace('_', '-')}"
        parser.add_argument(flag, type=os.path.abspath, metavar="PYTHON", help=f"one that has {NAMES[peer]}")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(rows):
        parser.error(f"There is no row {', '.join(unknown)}. Choose from {', '.join(rows)}.")
    pythons = {peer: getattr(arguments, peer) for peer in _OWN_PYTHON}
    for name in arguments.rows:
        if name in scale.ROWS:
            scale.run([name])
            continue
        if name in WORKLOADS:
            figures = race(name, pythons)
        else:
            figures = solve_cartpole() if name == CARTPOLE else solve_hopper(pythons["sbx"])
        write_json(RESULTS, read_json(RESULTS) | {name: figures})
    results = read_json(RESULTS)
    print(table(results), scale.table(read_json(scale.RESULTS)), sep="\n\n")
    for name in filter(results.get, WORKLOADS):
        for miss in misses(name, results[name]):
            print(miss)


if __name__ == "__main__":
    main()
