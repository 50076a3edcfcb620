"""Every speed and scale figure, beside Stable-Baselines3, SBX and RLlib on the same cores.

python -m benchmarks.speed [ROW ...] [--sbx PYTHON] [--rllib PYTHON]

Run it on an idle machine. The contenders take turns, each in a fresh process, and a result is the median of
the ratios. Figures are kept in benchmarks/results, and the tables of all of them are printed at the end.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import scale
from benchmarks.contenders.report import RESULT_FILE, Measured
from benchmarks.workloads import SOLVED_CHECK_STEPS, SOLVED_EPISODES, SOLVED_RETURN, WORKLOADS, Target
from muster.core.config.code import Json
from muster.core.data.folder import read_json, write_json

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results" / "speed.json"
PICTURE = ROOT / "docs" / "images" / "race.png"

SOLVE, SOLVE_TARGET = "solve-cartpole", Target(0.55, 0.3)
REPEATS, SOLVE_SEEDS = 3, 5
NAMES = {"muster": "Muster", "muster-inline": "Muster, inline", "sb3": "SB3", "sbx": "SBX", "rllib": "RLlib"}
OTHER_WAYS = {"sb3": "sb3-2-threads", "sbx": "sbx-1-core"}

_ENVIRONMENT = {"PYTHONPATH": str(ROOT), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""The last two keep Ray on loopback."""
_RLLIB_EXCESS = 0.08
"""RLlib adds a row to a batch for each piece of an episode, which gives it an extra minibatch now and then."""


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
    if abs(measured.updates / due - 1) > (_RLLIB_EXCESS if contender == "rllib" else 0):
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

    curves = {NAMES[contender]: [np.transpose(one["curve"]) for one in own] for contender, own in runs.items()}
    draw(curves, PICTURE, "seconds of training", "return of training episodes, ppo-cartpole")


def solve() -> Json:
    """By contender, each seed's seconds from the command to its exit."""
    changes = {
        "stop.eval_return": SOLVED_RETURN,
        "policy.eval.episodes": SOLVED_EPISODES,
        "policy.eval.every_steps": SOLVED_CHECK_STEPS,
    }
    commands = {
        "muster": ["muster.entry", "run", "cartpole_ppo", "--dir=run", *(f"--set={k}={v}" for k, v in changes.items())],
        "sb3": ["benchmarks.contenders.sb3", "solve"],
    }
    seconds: Json = {contender: [] for contender in commands}
    for seed in range(SOLVE_SEEDS):
        for contender, command in commands.items():
            with tempfile.TemporaryDirectory() as folder:
                started = time.perf_counter()
                run(sys.executable, *command, *["--seed"] * (contender == "muster"), seed, folder=folder)
                seconds[contender].append(round(time.perf_counter() - started, 1))
                if (
                    contender == "muster"
                    and read_json(Path(folder, "run/summary.json"))["stop_reason"] != "eval_return"
                ):
                    sys.exit(f"Muster did not solve CartPole on seed {seed}.")
            print(f"{SOLVE}, seed {seed}: {contender} {seconds[contender][-1]} s", flush=True)
    return seconds


def ratio(row: Json, contender: str) -> float:
    return median(ours / theirs for ours, theirs in zip(row["muster"], row[contender], strict=True))


def table(results: Json) -> str:
    """A line for each workload and peer."""
    lines = ["| Workload | Muster | Against | Theirs | Result | Required | Goal |", "|---" * 7 + "|"]

    def add(name: str, peer: str, theirs: list[float], result: float, target: Target | None, form: str) -> None:
        cell, sign = ("{:.1f} s", -1) if name == SOLVE else ("{:,.0f}", 1)
        ours, others = (", ".join(map(cell.format, each)) for each in (results[name]["muster"], theirs))
        verdicts = [f"{form.format(low)}: {'met' if sign * result >= sign * low else 'missed'}" for low in target or ()]
        cells = [f"`{name}`", ours, peer, others, form.format(result), *(verdicts or ["", ""])]
        lines.append(f"| {' | '.join(cells)} |")

    for name, workload in WORKLOADS.items():
        row = results.get(name, {})
        for peer in (peer for peer in row if peer != "muster"):
            add(name, NAMES[peer], row[peer], ratio(row, peer), workload.targets.get(peer), "{:.2f}x")
        if row and (ideal := workload.ideal):
            add(name, "The ideal", [ideal], median(row["muster"]) / ideal, workload.targets["ideal"], "{:.1%}")
    if row := results.get(SOLVE):
        add(SOLVE, NAMES["sb3"], row["sb3"], median(row["muster"]) / median(row["sb3"]), SOLVE_TARGET, "{:.2f}")
    return "\n".join(lines)


def main() -> None:
    rows = [*WORKLOADS, SOLVE, *scale.ROWS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=rows, help=", ".join(rows))
    for peer in ("sbx", "rllib"):
        parser.add_argument(f"--{peer}", type=os.path.abspath, metavar="PYTHON", help=f"one that has {NAMES[peer]}")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(rows):
        parser.error(f"There is no row {', '.join(unknown)}. Choose from {', '.join(rows)}.")
    for name in arguments.rows:
        if name in scale.ROWS:
            scale.run([name])
        else:
            figures = solve() if name == SOLVE else race(name, {"sbx": arguments.sbx, "rllib": arguments.rllib})
            write_json(RESULTS, read_json(RESULTS) | {name: figures})
    print(table(read_json(RESULTS)), scale.table(read_json(scale.RESULTS)), sep="\n\n")


if __name__ == "__main__":
    main()
