"""Scores a stored policy, by the same code that evaluates during a run."""

import sys
import tempfile
from contextlib import closing, redirect_stdout
from pathlib import Path
from statistics import fmean, pstdev

from muster.collector.envs import Envs
from muster.collector.episodes import play
from muster.collector.factory import EnvFactory
from muster.core.code import Json, restore_code
from muster.core.config import ConfigSource
from muster.core.errors import ConfigError
from muster.core.service import Desk
from muster.policy.actor import Actor
from muster.policy.experiment import Experiment
from muster.policy.snapshot import Snapshot


def evaluate(path: Path, source: ConfigSource | None, episodes: int, seed: int) -> Json:
    """Play the seeds `seed`, `seed + 1` and so on."""
    snapshot, desk = Snapshot.read(path), Desk()
    with redirect_stdout(sys.stderr), tempfile.TemporaryDirectory(prefix="muster-eval-") as scratch:
        experiment = Experiment.parse(restore_code(snapshot.config, source.load().config if source else None))
        factory = EnvFactory.of(experiment.settings.env, source)
        slots = range(min(episodes, experiment.eval_envs))
        with closing(Envs(factory, slots, "eval", seed=seed, workspace=Path(scratch), desk=desk)) as envs:
            if found := envs.spaces.differences(snapshot.spaces):
                raise ConfigError(f"The env's spaces are not those that the policy was trained on: {found}.")
            actor = Actor(experiment.recipe, "eval", envs.spaces, len(envs))
            actor.mode.state.load(snapshot.state)
            returns, lengths = play(actor, envs, range(seed, seed + episodes), desk)
    return {
        "mean_return": fmean(returns),
        "std_return": pstdev(returns),
        "returns": returns,
        "lengths": lengths,
        "seed": seed,
        "version": snapshot.version,
    }
