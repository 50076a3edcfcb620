"""Scores a stored policy, by the same code that evaluates during a run."""

import logging
import sys
import tempfile
from contextlib import closing, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, pstdev

from muster.collector.envs import Envs
from muster.collector.episodes import play
from muster.collector.factory import EnvFactory
from muster.core.code import Json, restore_code
from muster.core.config import ConfigSource
from muster.core.errors import ConfigError
from muster.core.service import Desk
from muster.entry.video import Camera
from muster.policy.actor import Actor
from muster.policy.experiment import Experiment
from muster.policy.snapshot import Snapshot

log = logging.getLogger(__name__)


def evaluate(path: Path, source: ConfigSource | None, episodes: int, seed: int, video: Path | None = None) -> Json:
    """Play the seeds `seed`, `seed + 1` and so on. The first is also filmed if there is a `video` to write."""
    snapshot = Snapshot.read(path)
    with redirect_stdout(sys.stderr):
        experiment = Experiment.parse(restore_code(snapshot.config, source.load().config if source else None))
        factory = EnvFactory.of(experiment.settings.env, source)
        if video is not None:
            log.info("Filming the episode with seed %d.", seed)
            _play(snapshot, experiment, _filming(factory, video), range(seed, seed + 1))
        returns, lengths = _play(snapshot, experiment, factory, range(seed, seed + episodes))
    return {
        "mean_return": fmean(returns),
        "std_return": pstdev(returns),
        "returns": returns,
        "lengths": lengths,
        "seed": seed,
        "version": snapshot.version,
    }


def _filming(factory: EnvFactory, video: Path) -> EnvFactory:
    """In a process of its own, so that nothing that rendering does can reach the envs that are scored."""
    settings = factory.settings.model_copy(update={"manager": "process"})
    return replace(factory, settings=settings, camera=partial(Camera, path=video, limit=settings.max_episode_steps))


def _play(
    snapshot: Snapshot, experiment: Experiment, factory: EnvFactory, seeds: range
) -> tuple[list[float], list[int]]:
    slots, desk = range(min(len(seeds), experiment.eval_envs)), Desk()
    with (
        tempfile.TemporaryDirectory(prefix="muster-eval-") as scratch,
        closing(Envs(factory, slots, "eval", seed=seeds[0], workspace=Path(scratch), desk=desk)) as envs,
    ):
        if found := envs.spaces.differences(snapshot.spaces):
            raise ConfigError(f"The env's spaces are not those that the policy was trained on: {found}.")
        actor = Actor(experiment.recipe, "eval", envs.spaces, len(envs))
        actor.mode.state.load(snapshot.state)
        return play(actor, envs, seeds, desk)
