"""Trains a league at its defaults on small games with mixed equilibria, and prints how exploitable the results are.

python -m benchmarks.equilibria [GAME ...] [--steps 100000] [--scale 1] [--seeds 0 1 2] [--set KEY=VALUE ...]
"""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks.mixed_games import GAMES
from muster.core.config.source import ConfigSource, parse_change
from muster.core.data.folder import read_json
from muster.entry import train
from muster.policy import load

TARGET = 0.15


def measure(name: str, seed: int, steps: int, scale: float, changes: list[str]) -> list[float]:
    """The exploitability of the best policy, of the final one, and of the worst in the later half of the pool."""
    game, arguments = GAMES[name]
    config = dict(
        env=dict(factory=game, kwargs=arguments | {"scale": scale}),
        policy=dict(type="ppo"),
        league=dict(),
        stop=dict(env_steps=steps),
        seed=seed,
    )
    config = ConfigSource.of(config).changed(dict(map(parse_change, changes))).load().config
    with tempfile.TemporaryDirectory() as temporary:
        run = Path(temporary, "run")
        train(config, dir=run, serial=True, quiet=True)
        members = read_json(run / "league.json")["members"]
        files = [run, run / "final.safetensors", *(run / each["snapshot"] for each in members[len(members) // 2 :])]
        best, final, *late = (game(**arguments).exploitability(load(file)) for file in files)
    return [best, final, max(late)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("games", nargs="*", default=list(GAMES), help=", ".join(GAMES))
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the payoffs, but not the printed figures")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], dest="changes", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if unknown := set(arguments.games) - GAMES.keys():
        parser.error(f"there is no game {', '.join(unknown)}")
    lines = ["| Game | `load(run)` | Final policy | Worst late member | Met |", "|---" * 5 + "|"]
    for name in arguments.games:
        runs = [measure(name, seed, arguments.steps, arguments.scale, arguments.changes) for seed in arguments.seeds]
        columns = [", ".join(f"{value:.2f}" for value in column) for column in zip(*runs, strict=True)]
        verdict = "yes" if all(best <= TARGET for best, *_ in runs) else "no"
        lines.append(f"| `{name}` | {' | '.join(columns)} | {verdict} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
