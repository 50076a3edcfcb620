"""Trains bundled configs through real processes, and scores each best policy on 100 fresh episodes.

python -m benchmarks.learning [CONFIG ...] [--set KEY=VALUE ...]

Every seed is trained anew, and its score replaces the one in benchmarks/results/learning.json. If the command is cut
short, the same command on the same source goes on where it was. The table of its scores is printed at the end,
with the targets that they miss.
"""

import argparse
import hashlib
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

from benchmarks.judges import JUDGES, mean_return
from muster.core.config.code import strip_code
from muster.core.config.source import BUNDLED, ConfigSource, parse_change
from muster.core.data.folder import read_json, write_json

RESULTS = Path(__file__).parent / "results" / "learning.json"
SOURCE = BUNDLED.parent

Results = dict[str, dict[str, dict[str, float]]]
"""The measures of each run, by config and seed."""


class Target(NamedTuple):
    """Within `env_steps`, most seeds (or `passing` of them) must reach `score`, and every seed `floor`."""

    score: float
    env_steps: int
    floor: float
    seeds: tuple[int, ...] = (0, 1, 2)
    passing: int | None = None
    is_loss: bool = False
    """A lower score is better."""
    also: tuple[str, float] | None = None
    """Another of the judge's measures, and what its median must reach."""
    after: str | None = None
    """The key in `EARLIER` of the run whose steps it learns from."""
    starts_from: str | None = None
    """The config whose policy it starts from."""


EARLIER = {
    "pendulum_td3": ["stop=dict(env_steps=10_000)"],
    "pendulum_sac": ["stop=dict(env_steps=15_000)"],
    "lunarlander_dqn": [],
    "hopper_sac": [],
}
"""The configs whose steps others learn from, with their changes."""


def halfway(score: float, env_steps: int, random_play: float) -> Target:
    return Target(score, env_steps, floor=(score + random_play) / 2)


WITHIN_LIMIT = ("room", 0)
"""The share of a constraint's limit that is left unused."""

TARGETS = {
    "cartpole_ppo": halfway(475, 100_000, random_play=24),
    "pendulum_ppo": halfway(-200, 200_000, random_play=-1208),
    "pendulum_ppo_lstm": halfway(-200, 300_000, random_play=-1208),
    "cartpole_novel_ppo_lstm": halfway(475, 200_000, random_play=24),
    "cartpole_dqn": halfway(475, 100_000, random_play=24),
    "cartpole_impala": halfway(475, 1_000_000, random_play=24),
    "pendulum_sac": halfway(-200, 20_000, random_play=-1208),
    "pendulum_td3": halfway(-200, 20_000, random_play=-1208),
    "cartpole_es": halfway(475, 500_000, random_play=24),
    "corridor_curriculum": halfway(0.9, 500_000, random_play=0),
    "minigrid_ppo": halfway(0.9, 200_000, random_play=0.3),
    "catch_pixels_ppo": halfway(0.9, 200_000, random_play=0.25),
    "spread_mappo": halfway(-18, 2_000_000, random_play=-27),
    "speaker_listener_mappo": halfway(-14, 2_000_000, random_play=-40),
    "tictactoe_league": Target(0, 2_000_000, floor=math.inf, is_loss=True),
    "kuhn_league": Target(0.05, 2_000_000, floor=math.inf, is_loss=True),
    "leduc_league": Target(0.3, 8_000_000, floor=math.inf, is_loss=True),
    "connect_four_league": Target(0.5, 10_000_000, floor=0, also=("wins_against_random", 0.97)),
    "bitflip_her": halfway(0.9, 100_000, random_play=0),
    "reach_her": halfway(0.95, 30_000, random_play=0),
    "lunarlander_bc": halfway(0.85, 6000, random_play=0),
    "halfcheetah_sac": Target(5000, 100_000, floor=5000, seeds=(0,)),
    "lunarlander_ppo": halfway(200, 1_000_000, random_play=-192),
    "lunarlander_dqn": halfway(200, 300_000, random_play=-192),
    "hopper_ppo": halfway(2300, 1_000_000, random_play=17),
    "halfcheetah_ppo": halfway(4000, 1_000_000, random_play=-274),
    "pong_ram_dqn": Target(-10, 2_000_000, floor=-10, seeds=(0,)),
    "bipedalwalker_es": Target(200, 3_000_000, floor=100, seeds=(0, 1, 2, 3, 4), passing=4),
    "hopper_efficient": halfway(2000, 30_000, random_play=17),
    "halfcheetah_efficient": halfway(4000, 30_000, random_play=-274),
    "lunarlander_continuous_efficient": halfway(150, 25_000, random_play=-192),
    "pendulum_efficient": halfway(-200, 5000, random_play=-1208),
    "mountaincar_efficient": halfway(85, 30_000, random_play=-33),
    "dmc_cheetah_efficient": Target(400, 50_000, floor=400, seeds=(0,)),
    "parking_efficient": Target(0.8, 50_000, floor=0.8, seeds=(0,)),
    "pendulum_novel_efficient": halfway(-250, 30_000, random_play=-1208),
    "lunarlander_efficient": halfway(200, 100_000, random_play=-192),
    "minatar_efficient": Target(8, 300_000, floor=8, seeds=(0,)),
    "halfcheetah_limit_ppo": halfway(2200, 1_000_000, random_play=-274)._replace(also=WITHIN_LIMIT),
    "fuel_ppo": Target(0.9, 100_000, floor=0.8, also=WITHIN_LIMIT),
    "fuel_sac": Target(0.9, 60_000, floor=0.8, also=WITHIN_LIMIT),
    "fuel_dqn": Target(0.9, 60_000, floor=0.8, also=WITHIN_LIMIT),
    "pendulum_sac_experience": halfway(-200, 500, random_play=-1208)._replace(after="pendulum_td3"),
    "pendulum_iql": halfway(-250, 0, random_play=-1208)._replace(after="pendulum_sac"),
    "lunarlander_iql": Target(150, 0, floor=150, seeds=(0,), after="lunarlander_dqn"),
    "hopper_iql_sac": Target(0.5, 7000, floor=0.5, seeds=(0,), after="hopper_sac", starts_from="hopper_iql"),
}


def work_folder(names: list[str], changes: list[str]) -> Path:
    """Its name follows from the configs and from Muster's source, so no other measurement is taken for this one."""
    configs = [ConfigSource.of(name).changed(dict(map(parse_change, changes))).load().config for name in names]
    digest = hashlib.sha256(json.dumps(strip_code(configs), sort_keys=True).encode())
    for path in sorted(path for package in SOURCE.glob("*/__init__.py") for path in package.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return Path("runs", "learning", digest.hexdigest()[:12])


def train(name: str, changes: list[str], seed: int, folder: Path) -> Path:
    """A run that has ended repeats its outcome."""
    options = [f"--seed={seed}", f"--dir={folder}", "--resume", *(f"--set={change}" for change in changes)]
    subprocess.run([sys.executable, "-m", "muster.entry", "run", name, *options], check=True, stdout=subprocess.DEVNULL)
    return folder


def run_seed(name: str, changes: list[str], seed: int, folder: Path) -> dict[str, float]:
    target, earlier = TARGETS[name], []
    if target.after:
        steps = train(target.after, EARLIER[target.after], seed, Path(f"{folder}-steps"))
        earlier.append(f"policy.experience={steps}")
    if target.starts_from:
        earlier.append(f"policy.init_from={train(target.starts_from, earlier, seed, Path(f'{folder}-start'))}")
    train(name, [*earlier, *changes], seed, folder)
    return JUDGES.get(name, mean_return)(name, folder) | {"env_steps": read_json(folder / "summary.json")["env_steps"]}


def measure(names: list[str], changes: list[str], results: Path) -> Results:
    work, measured = work_folder(names, changes), {}
    for name in names:
        runs = measured[label := " ".join([name, *changes])] = {}
        for seed in TARGETS[name].seeds:
            run = runs[str(seed)] = run_seed(name, changes, seed, work / f"{name}-{seed}")
            print(f"{label}, seed {seed}: {run['score']} after {run['env_steps']:,} env steps", flush=True)
        write_json(results, read_json(results) | {label: runs})
    shutil.rmtree(work)
    return measured


def table(results: Results) -> str:
    lines = ["| Config | Score of each seed | Env steps of each |", "|---" * 3 + "|"]
    for label in sorted(results, key=lambda label: (list(TARGETS).index(label.split()[0]), label)):
        target, runs = TARGETS[label.split()[0]], [results[label][seed] for seed in sorted(results[label])]
        size = abs(target.score)
        decimals = 3 if 0 < size < 0.1 else 2 if 0 < size < 1 else 1 if 0 < size < 20 else 0
        scores = ", ".join(f"{run['score']:.{decimals}f}" for run in runs)
        if target.also:
            scores += "; " + ", ".join(f"{run[target.also[0]]:.2f}" for run in runs)
        steps = ", ".join(f"{run['env_steps'] / 1000:.{int(0 < run['env_steps'] < 3000)}f}k" for run in runs)
        lines.append(f"| `{label}` | {scores} | {steps} |")
    return "\n".join(lines)


def is_met(target: Target, runs: list[dict[str, float]]) -> bool:
    sign = -1 if target.is_loss else 1
    scores, passing = [sign * run["score"] for run in runs], target.passing or len(target.seeds) // 2 + 1
    return (
        sum(score >= sign * target.score for score in scores) >= passing
        and min(scores) >= sign * target.floor
        and all(run["env_steps"] <= target.env_steps for run in runs)
        and (target.also is None or median(run[target.also[0]] for run in runs) >= target.also[1])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="*", default=list(TARGETS), help=", ".join(TARGETS))
    parser.add_argument("--set", action="append", default=[], dest="changes", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if unknown := set(arguments.configs) - TARGETS.keys():
        parser.error(f"there is no target for {', '.join(unknown)}")
    measured = measure(arguments.configs, arguments.changes, RESULTS)
    print(table(measured))
    for label, runs in measured.items():
        if not is_met(target := TARGETS[label.split()[0]], list(runs.values())):
            print(f"{label} misses its target of {target.score:,} within {target.env_steps:,} env steps.")


if __name__ == "__main__":
    main()
