"""Trains bundled configs through real processes, and scores each best policy on 100 fresh episodes.

python -m benchmarks.learning [CONFIG ...] [--set KEY=VALUE ...]

Scores are kept in benchmarks/results/learning.json. A seed whose config is unchanged is not run again, and
one that was cut short is resumed. The table of all scores is printed at the end.
"""

import argparse
import hashlib
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from muster.core.code import strip_code
from muster.core.config import ConfigSource, parse_change
from muster.core.folder import read_json, write_json
from muster.entry.evaluate import evaluate

RESULTS = Path(__file__).parent / "results" / "learning.json"
EPISODES = 100


class Target(NamedTuple):
    """Within `env_steps`, most seeds (or `passing` of them) must reach `score`, and every seed `floor`."""

    score: float
    env_steps: int
    floor: float
    seeds: tuple[int, ...] = (0, 1, 2)
    passing: int | None = None


def halfway(score: float, env_steps: int, random_play: float) -> Target:
    return Target(score, env_steps, floor=(score + random_play) / 2)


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
    "lunarlander_ppo": halfway(200, 1_000_000, random_play=-192),
    "lunarlander_dqn": halfway(200, 300_000, random_play=-192),
    "hopper_ppo": halfway(2300, 1_000_000, random_play=17),
    "halfcheetah_ppo": halfway(4000, 1_000_000, random_play=-274),
    "pong_ram_dqn": Target(-10, 2_000_000, floor=-10, seeds=(0,)),
    "bipedalwalker_es": Target(200, 3_000_000, floor=100, seeds=(0, 1, 2, 3, 4), passing=4),
}


def fingerprint(name: str, changes: list[str]) -> str:
    config = ConfigSource.of(name).changed(dict(map(parse_change, changes))).load().config
    return hashlib.sha256(json.dumps(strip_code(config), sort_keys=True).encode()).hexdigest()[:12]


def run_seed(name: str, changes: list[str], seed: int, config: str) -> dict[str, object]:
    folder = Path("runs", "learning", f"{name}-{config}-{seed}")
    options = [f"--seed={seed}", f"--dir={folder}", "--resume", *(f"--set={change}" for change in changes)]
    subprocess.run([sys.executable, "-m", "muster.entry", "run", name, *options], check=True, stdout=subprocess.DEVNULL)
    summary = read_json(folder / "summary.json")
    scored = evaluate(folder, ConfigSource.of(name), EPISODES, seed=0)
    return {"config": config, "score": round(scored["mean_return"], 1), "env_steps": summary["env_steps"]}


def table(results: dict[str, dict[str, dict[str, float]]]) -> str:
    lines = ["| Config | Target | Within | Score of each seed | Env steps of each | Met |", "|---" * 6 + "|"]
    for label in sorted(results, key=lambda label: (list(TARGETS).index(label.split()[0]), label)):
        target = TARGETS[label.split()[0]]
        runs = [results[label][str(seed)] for seed in target.seeds if str(seed) in results[label]]
        scores, steps = [run["score"] for run in runs], [run["env_steps"] for run in runs]
        passing = target.passing or len(target.seeds) // 2 + 1
        is_met = sum(score >= target.score for score in scores) >= passing and min(scores) >= target.floor
        verdict = "yes" if is_met and max(steps) <= target.env_steps else "no"
        lines.append(
            f"| `{label}` | {target.score:,} | {target.env_steps / 1000:,.0f}k "
            f"| {', '.join(f'{score:.0f}' for score in scores)} | {', '.join(f'{n / 1000:.0f}k' for n in steps)} "
            f"| {verdict if len(runs) == len(target.seeds) else 'unfinished'} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="*", default=list(TARGETS), help=", ".join(TARGETS))
    parser.add_argument("--set", action="append", default=[], dest="changes", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.configs:
        label, config = " ".join([name, *arguments.changes]), fingerprint(name, arguments.changes)
        for seed in TARGETS[name].seeds:
            if read_json(RESULTS).get(label, {}).get(str(seed), {}).get("config") != config:
                run = run_seed(name, arguments.changes, seed, config)
                print(f"{label}, seed {seed}: {run['score']} after {run['env_steps']:,} env steps", flush=True)
                results = read_json(RESULTS)
                current = {key: old for key, old in results.get(label, {}).items() if old["config"] == config}
                write_json(RESULTS, results | {label: current | {str(seed): run}})
    print(table(read_json(RESULTS)))


if __name__ == "__main__":
    main()
