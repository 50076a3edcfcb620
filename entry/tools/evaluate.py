"""Scores a stored policy, by the same code that evaluates during a run."""

import logging
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from muster.collector.env_set import EnvSet, env_factory
from muster.collector.episodes import finish
from muster.collector.evaluation import Evaluator
from muster.collector.league.players import Player, fixed_player
from muster.core.config.code import Json, differences, other_code, restore_code, strip_code
from muster.core.config.settings import EnvSettings
from muster.core.config.source import ConfigSource, parse_change
from muster.core.config.stored import may_change, with_defaults
from muster.core.data.folder import RunFolder
from muster.core.data.opponents import name_opponents
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import ENV_RESTART, FAILED_STEP, Played
from muster.core.system.errors import ConfigError, Fatal
from muster.entry.tools.recording import RecordedEnvs
from muster.entry.tools.video import Camera
from muster.policy.inspection.seeded import seeded
from muster.policy.runtime.agent import Agent
from muster.policy.runtime.configured import for_acting
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.snapshot import Snapshot, read_opponent
from muster.worker.env_factory import EnvFactory, longest_episode
from muster.worker.service import WorkerSignals

log = logging.getLogger(__name__)

_LIMIT = "policy.eval.max_episode_steps"
_WORST = 3
_SETTABLE = (_LIMIT, "policy.eval.envs", "policy.eval.sample")


def evaluate(
    path: Path,
    source: ConfigSource | None,
    episodes: int | None,
    seed: int,
    video: Path | None = None,
    changes: Mapping[str, Any] | None = None,
    against: Any = None,
    record: Path | None = None,
    trace: Path | None = None,
) -> Json:
    """Play the seeds `seed`, `seed + 1` and so on. The first is also played for a `video` or a `trace`.

    `changes` are new values for the env's settings, by dotted key. `against` takes the place of the run's opponents.
    """
    snapshot, signals = Snapshot.read(path), WorkerSignals()
    changes = changes or {}
    if record is not None and snapshot.spaces.groups:
        raise ConfigError("--record is for an env of one agent, as Minari's datasets are.")
    if trace is not None and snapshot.spaces.groups:
        raise ConfigError("--trace is for an env of one agent. --video shows several.")
    stored = _without_training(snapshot.config, has_other_opponent=against is not None)
    if stored["env"].get("manager") == "external":
        if not {"env.id", "env.factory"} & set(changes):
            raise ConfigError(
                "This policy's env is external, so there is none to play here. Name one with --set env.id=ID or "
                "--set env.factory=module:name, or drive your simulator with muster.policy.load or an ONNX export."
            )
        outside = ("manager", "observation_space", "action_space", "host", "port", "step_timeout_seconds")
        stored["env"] = {key: value for key, value in stored["env"].items() if key not in outside}
    with redirect_stdout(sys.stderr), seeded(0):  # the caller's random generators stay as they are
        local = source.load().config if source else None
        config = restore_code(stored, local)
        warnings = list(_other_code(stored, config))
        if against is not None:
            config["policy"]["eval"]["opponents"] = [against]
        config = _changed(config, changes)
        experiment = Experiment.parse(config)
        if experiment.settings.env.is_missing:
            raise ConfigError(
                "This policy was trained without an env. Give --set env.id=ID or --set env.factory=module:name."
            )
        if against is None:
            opponents = experiment.eval_opponents
        else:
            opponents = name_opponents(experiment.policy.settings.eval.opponents, "--against")
        episodes = episodes or (100 * len(opponents) if opponents else 10)
        folder = RunFolder(path if path.is_dir() else path.parent) if against is None else None
        seat = partial(fixed_player, read=partial(read_opponent, folder=folder), local=local)
        play = partial(_play, snapshot, experiment, {name: partial(seat, each) for name, each in opponents.items()})
        if local:
            warnings += _unused(local, config, changes)
        factory = env_factory(experiment, source and source.changed(changes))
        if video is not None:
            log.info("Filming the episode with seed %d.", seed)
            play(_filming(factory, video, experiment), range(seed, seed + 1), WorkerSignals())
        if trace is not None and episodes > 1:
            play(factory, range(seed, seed + 1), WorkerSignals(), trace=trace)
        played = play(factory, range(seed, seed + episodes), signals, record, trace if episodes == 1 else None)
    returns, lengths, cut, tallies = played.returns, played.lengths, played.cut, played.tallies
    if played.failed_seeds:
        warnings.append(f"The env failed twice on the seeds {played.failed_seeds}. Each counts as the worst episode.")
    warnings += _broken_limits(experiment.policy.settings.constraints, played)
    if cut:
        warnings.append(
            f"{cut} of {episodes} episodes had not ended after {max(lengths):,} steps, and were cut. "
            f"--set {_LIMIT}=STEPS sets that limit."
        )
    return {
        "mean_return": fmean(returns),
        "std_return": pstdev(returns),
        "returns": returns,
        "lengths": lengths,
        "cut_episodes": cut,
        "failed_seeds": played.failed_seeds,
        "worst_seeds": [seed + at for at in sorted(range(episodes), key=returns.__getitem__)[:_WORST]],
        **{name: round(tallies[f"eval_{name}"][0]) for name in ("wins", "draws", "losses") if opponents},
        **{name: total / count for name, (total, count) in tallies.items() if count},
        "sample": experiment.policy.settings.eval.sample,
        "seed": seed,
        "version": snapshot.version,
        "warnings": [*warnings, *_warnings_of(signals)],
    }


def _without_training(config: Json, *, has_other_opponent: bool) -> Json:
    """Return the config without what only training uses, so that such code needs no --config."""
    policy, league = for_acting(config["policy"]), config.get("league")
    if has_other_opponent:
        policy["eval"]["score"] = "eval_return"
    else:
        policy["eval"] = config["policy"].get("eval", {})
    env = config["env"] | {"controls": None}
    return config | {"env": env, "policy": policy, "league": league and league | {"opponents": []}}


def _broken_limits(limits: Mapping[str, float], played: Played) -> Iterator[str]:
    """Yield a warning for each limit that is broken. As in a run, a failed episode costs the whole limit more."""
    episodes = len(played.returns)
    failed = played.tallies["eval_end/failed"][0] / episodes
    for key, limit in limits.items():
        cost = played.tallies[f"eval_cost/{key}"][0] / episodes
        if not played.tallies[f"eval_info/{key}"][1]:
            yield f"eval_cost/{key} is 0 only because no step had that key in its info."
        if cost > limit:
            yield f"eval_cost/{key} is {cost:.4g}, which is over its limit of {limit:g}."
        elif failed and cost + failed * abs(limit) >= limit:
            yield f"eval_cost/{key} is under its limit of {limit:g} only if failed episodes, {failed:.0%}, are free."


def _warnings_of(signals: WorkerSignals) -> Iterator[str]:
    news = signals.drain()
    failures = f"Env failures: {news['env_restarts']:,}. Each episode was played again, once. The first: "
    failed_steps = f"Failed steps: {news['failed_steps']:,}. Each got env.failure_reward. The first: "
    for topic, text in news["warnings"].items():
        if text:
            text = text.partition("\n")[0] if topic == FAILED_STEP else text
            yield {ENV_RESTART: failures, FAILED_STEP: failed_steps}.get(topic, "") + text


def _changed(config: Json, changes: Mapping[str, Any]) -> Json:
    """Apply the changes of --set. One to `env.kwargs` holds even where the run's `eval_kwargs` had that key."""
    for key in changes:
        if not key.startswith("env.") and key not in _SETTABLE:
            raise ConfigError(f"--set {key}: muster eval can change only env.KEY, {', '.join(_SETTABLE)}.")
    overrides = config["env"].get("eval_kwargs") or {}
    if any(key.split(".")[1] == "kwargs" for key in changes):
        config = config | {"env": config["env"] | {"kwargs": _eval_kwargs(config["env"]), "eval_kwargs": {}}}
        if any(key.split(".")[1] == "eval_kwargs" for key in changes):  # so that a nested change keeps its neighbours
            names = {key.split(".")[2] for key in changes if key.startswith("env.eval_kwargs.")}
            config["env"]["eval_kwargs"] = {name: value for name, value in overrides.items() if name in names}
    return ConfigSource(given=config, changes=dict(changes)).load().config


def _eval_kwargs(env: Json) -> Json:
    return dict(env.get("kwargs") or {}) | dict(env.get("eval_kwargs") or {})


def _other_code(stored: Json, restored: Json) -> Iterator[str]:
    for key, change in other_code(stored["env"], strip_code(restored["env"], ("env",)), "env").items():
        yield f"{key} is taken from the --config file, where it is {change}: the policy was not trained on that."


def _unused(local: Json, used: Json, changes: Mapping[str, Any]) -> Iterator[str]:
    """Yield a warning for each value of the --config file that was not used, and would give other episodes."""
    if not isinstance(local.get("env"), dict):
        return
    given, taken = _deciding(local), _deciding(used)
    for key in given | taken:
        found = differences(*(strip_code(side.get(key), tuple(key.split("."))) for side in (given, taken)))
        places = (f"{key}.", f"{key.replace('.kwargs.', '.eval_kwargs.')}.")
        if not found or any(f"{changed}.".startswith(places) for changed in changes):
            continue
        flag = f"{key}={given[key]!r}" if key in given else f"env.kwargs={_eval_kwargs(local['env'])!r}"
        is_literal = parse_change(flag)[1] != flag.partition("=")[2]
        values = (f"{side[key]!r:.200}" if key in side else "not set" for side in (given, taken))
        yield (
            "{} is {} in the --config file, which supplies code only, and was {} here. ".format(key, *values)
            + (f"To apply it, add --set {shlex.quote(flag)}" if is_literal else "--set cannot spell such a value.")
        )


def _deciding(config: Json) -> Json:
    """Return the settings that decide what an evaluation plays, by dotted key."""
    env = with_defaults(EnvSettings, config["env"])
    evaluation = (config.get("policy") or {}).get("eval") or {}
    return {
        **{f"env.{key}": env[key] for key in env if "kwargs" not in key and not may_change(EnvSettings, key)},
        **{f"env.kwargs.{key}": value for key, value in _eval_kwargs(env).items()},
        _LIMIT: evaluation.get("max_episode_steps"),
    }


def _draw(envs: RecordedEnvs, seed: int, snapshot: Snapshot, experiment: Experiment, info: Path, output: Path) -> None:
    from muster.entry.tools.trace import draw  # which needs an extra

    episode, policy = envs.by_seed[seed], experiment.policy
    if not episode.actions:
        raise Fatal(f"--trace: the env failed in the reset with seed {seed}, so there is no step to draw.")
    end = "failed" if episode.end == "lost" else episode.end
    title = f"Seed {seed}: return {sum(episode.rewards):.4g}, {end} at step {len(episode.actions):,}"
    draw(episode, envs.spaces, Agent(snapshot, policy), policy.settings, info, title, output)


def _filming(factory: EnvFactory, video: Path, experiment: Experiment) -> EnvFactory:
    """Return a factory that films its env, in a process of its own so that rendering cannot affect the scores."""
    settings = factory.settings.model_copy(update={"manager": "process"})
    limits = (settings.max_episode_steps, experiment.policy.settings.eval.max_episode_steps)
    camera = partial(Camera, path=video, limit=min(filter(None, limits), default=None))
    return replace(factory, settings=settings, camera=camera)


def _play(
    snapshot: Snapshot,
    experiment: Experiment,
    opponents: Mapping[str, Callable[[Spaces, int], Player]],
    factory: EnvFactory,
    seeds: range,
    signals: WorkerSignals,
    record: Path | None = None,
    trace: Path | None = None,
) -> Played:
    kind = EnvSet if record is None and trace is None else RecordedEnvs
    if trace is not None:  # which is a draft, in a scratch folder of its own
        factory = replace(factory, info_log=trace.with_suffix(".jsonl"))
    slots, limit = range(min(len(seeds), experiment.eval_envs)), experiment.policy.settings.eval.max_episode_steps
    with (
        tempfile.TemporaryDirectory(prefix="muster-eval-") as scratch,
        closing(kind(factory, slots, "eval", seed=seeds[0], workspace=Path(scratch), signals=signals)) as envs,
    ):
        trained = snapshot.spaces
        if trained.mask_in is None and envs.spaces.mask_in == "info":  # the weights are the same either way
            signals.warn("The policy was trained without the env's action mask, and was scored with it.", topic="mask")
            trained = trained.model_copy(update={"mask_in": "info"})
        if found := envs.spaces.differences(trained):
            raise ConfigError(f"The env's spaces are not those that the policy was trained on: {found}.")
        if envs.time_limit is None and limit is None and factory.camera is not None:
            log.info("If it does not end, that takes %d frames. --set %s=STEPS cuts it.", longest_episode(None), _LIMIT)
        players = {name: build(envs.spaces, len(envs)) for name, build in opponents.items()}
        evaluator = Evaluator(experiment, envs.spaces, len(envs), players, signals)
        played = finish(evaluator.score(snapshot, envs, seeds))
        if trace is None:  # a trace shows the steps up to the failure
            evaluator.refuse_if_all_failed(played)
        if isinstance(envs, RecordedEnvs) and trace is not None and factory.info_log is not None:
            _draw(envs, seeds[0], snapshot, experiment, factory.info_log, trace)
        if isinstance(envs, RecordedEnvs) and record is not None:
            finished = [seed for seed in seeds if seed not in played.failed_seeds]
            envs.write(record, finished, f"{experiment.settings.name}, version {snapshot.version}")
        return played
