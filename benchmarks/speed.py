"""Every speed and scale figure, beside Stable-Baselines3 and RLlib on the same cores.

python -m benchmarks.speed [ROW ...] [--rllib PYTHON]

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
from benchmarks.workloads import SOLVED_CHECK_STEPS, SOLVED_EPISODES, SOLVED_RETURN, WORKLOADS
from muster.core.config.code import Json
from muster.core.data.folder import read_json, write_json

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results" / "speed.json"
PICTURE = ROOT / "docs" / "images" / "race.png"

SOLVE, SOLVE_REQUIRED, SOLVE_GOAL = "solve-cartpole", 0.8, 0.4
REPEATS, SOLVE_SEEDS = 3, 5
NAMES = {
    "muster": "Muster",
    "muster-lag-0": "Muster, lag 0",
    "muster-envpool": "Muster, EnvPool",
    "sb3": "SB3",
    "rllib": "RLlib",
}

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
    module, *variant = contender.replace("muster", "ours").split("-", 1)
    with tempfile.TemporaryDirectory() as folder:
        run(python, f"benchmarks.contenders.{module}", name, seed, workload.rounds[contender], *variant, folder=folder)
        measured = Measured(*json.loads(Path(folder, RESULT_FILE).read_text()))
    due = measured.env_steps * workload.round_updates / workload.round_steps
    if abs(measured.updates / due - 1) > (_RLLIB_EXCESS if contender == "rllib" else 0):
        sys.exit(f"On {name}, {contender} took {measured.updates} gradient steps, where {due:.0f} were due.")
    return measured


def race(name: str, rllib: str | None) -> Json:
    """By contender, each seed's steps per second. SB3's are those of its better thread count."""
    runs: Json = {}
    for seed in range(REPEATS):
        for contender in WORKLOADS[name].rounds:
            if python := rllib if contender == "rllib" else sys.executable:
                measured = measure(name, contender, seed, python)
                rate = measured.env_steps / measured.seconds
                runs.setdefault(contender, []).append({"rate": round(rate, 1), "curve": measured.curve})
                print(f"{name}, seed {seed}: {contender} {rate:,.0f} steps/s", flush=True)
    runs["sb3"] = max(runs["sb3"], runs.pop("sb3-2-threads"), key=lambda own: median(one["rate"] for one in own))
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
    lines = [
        "| Workload | " + " | ".join(NAMES.values()) + " | Result | Required | Goal |",
        "|---" * (len(NAMES) + 4) + "|",
    ]
    for name in (name for name in (*WORKLOADS, SOLVE) if name in results):
        row, cell = results[name], "{:.1f} s" if name == SOLVE else "{:,.0f}"
        if name == SOLVE:
            share = median(row["muster"]) / median(row["sb3"])
            result = f"{share:.2f} of SB3's time"
            targets = [(f"{limit}", share <= limit) for limit in (SOLVE_REQUIRED, SOLVE_GOAL)]
        else:
            workload = WORKLOADS[name]
            result = ", ".join(f"{ratio(row, peer):.2f}x {NAMES[peer]}" for peer in ("sb3", "rllib") if peer in row)
            score, form = (median(row["muster"]) / workload.ideal, ".0%") if workload.ideal else (ratio(row, "sb3"), "")
            result += f", {score:.1%} of the ideal" if workload.ideal else ""
            targets = [
                (f"{low:{form}}{'' if form else 'x'}", score >= low) for low in (workload.required, workload.goal)
            ]
        cells = ["<br>".join(map(cell.format, row.get(key, []))) for key in NAMES]
        verdicts = [f"{target}: {'met' if is_met else 'missed'}" for target, is_met in targets]
        lines.append("| " + " | ".join([f"`{name}`", *cells, result, *verdicts]) + " |")
    return "\n".join(lines)


def main() -> None:
    rows = [*WORKLOADS, SOLVE, *scale.ROWS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=rows, help=", ".join(rows))
    parser.add_argument("--rllib", type=os.path.abspath, metavar="PYTHON", help="an interpreter that has RLlib")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(rows):
        parser.error(f"There is no row {', '.join(unknown)}. Choose from {', '.join(rows)}.")
    for name in arguments.rows:
        if name in scale.ROWS:
            scale.run([name])
        else:
            figures = solve() if name == SOLVE else race(name, arguments.rllib)
            write_json(RESULTS, read_json(RESULTS) | {name: figures})
    print(table(read_json(RESULTS)), scale.table(read_json(scale.RESULTS)), sep="\n\n")


if __name__ == "__main__":
    main()
