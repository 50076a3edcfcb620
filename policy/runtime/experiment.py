"""A whole config, validated: the run's settings and its policy."""

from dataclasses import dataclass, replace
from functools import cached_property

from muster.core.config.code import Json, differences, hide_secrets, resolve, restore_code, secrets_in, strip_code
from muster.core.config.combinations import Unfit
from muster.core.config.controls import Curriculum, scheduled
from muster.core.config.layout import Layout
from muster.core.config.section import Affects, validate
from muster.core.config.settings import Settings, SystemSettings
from muster.core.config.source import with_changes
from muster.core.config.stored import as_dict, effect_of, former_defaults, with_defaults
from muster.core.data.opponents import FixedOpponent, name_opponents
from muster.core.protocol.pacing import Pacing
from muster.core.system.errors import ConfigError
from muster.policy.runtime.configured import BUILT_IN, ConfiguredPolicy
from muster.policy.runtime.cores import available_cores, fit_to_cores
from muster.policy.runtime.device import Warn, choose_device
from muster.policy.runtime.games import with_game_defaults
from muster.policy.settings import PolicySettings

_EXTERNAL_ENVS = 256
_OF_EVALUATION = ("policy.eval.", "env.eval_")
_FIXED = (Affects.STATE, Affects.ACTING)
_REPLAY_SIZE = "policy.learn.replay.size"
_FORMER_MAX_FAILURES = 3
_FORMER_SAC_ROUND = 128
"""What earlier releases stored as SAC's `collect.steps`, if `collect` was given without it."""


@dataclass(frozen=True)
class Experiment:
    settings: Settings
    policy: ConfiguredPolicy

    @classmethod
    def parse(cls, config: Json) -> "Experiment":
        settings = validate(Settings, config)
        if any(secrets_in({"tracking": config.get("tracking")})):
            raise ConfigError(
                "tracking holds a key, a token or a password, and a config is stored. Put it in the coordinator's "
                "environment: WANDB_API_KEY, MLFLOW_TRACKING_TOKEN or MLFLOW_TRACKING_PASSWORD."
            )
        policy = with_game_defaults(ConfiguredPolicy.parse(settings.policy), settings)
        if settings.env.is_missing and (not policy.pacing.updates or policy.settings.eval.every_steps is not None):
            raise ConfigError("env: give either id or factory, as in env=dict(id='CartPole-v1').")
        settings = _with_cost_keys(settings, policy.settings)
        _check_evaluation(settings, policy.settings)
        _check_combinations(settings, policy)
        system = fit_to_cores(_with_default_envs(settings, policy.pacing), policy.pacing, available_cores())
        return cls(settings.model_copy(update={"system": system, "sweep": None}), policy)

    @classmethod
    def stored(cls, config: Json, local: Json | None) -> "Experiment":
        """Parse a config that was sent or stored, with the `local` config's code."""
        return cls.parse(restore_code(config, local))

    def for_collector(self, warn: Warn) -> "Experiment":
        """Return this experiment with its collect and eval modes on `system.collector_device`."""
        device = choose_device(self.settings.system.collector_device, "collector", warn)
        return replace(self, policy=replace(self.policy, acting_device=device))

    @cached_property
    def json(self) -> Json:
        """Every setting, defaults included, with placeholders for code. This is what is sent and stored."""
        return dict(strip_code(as_dict(self.settings) | {"policy": as_dict(self.policy.settings)}))

    @property
    def builds_no_env(self) -> bool:
        return bool(self.policy.pacing.updates) and self.policy.settings.eval.every_steps is None

    @property
    def layout(self) -> Layout:
        settings, env = self.settings, self.settings.env
        evaluates = self.policy.settings.eval.every_steps is not None
        has_work = not self.policy.pacing.updates or (env.is_external and evaluates)
        return Layout(
            name=settings.name,
            stop=settings.stop,
            system=settings.system,
            collectors=settings.system.collectors if has_work else 0,
            has_evaluator=evaluates and not env.is_external,
            needs_envs=not self.builds_no_env,
            external_address=(env.host, env.port) if env.is_external else None,
        )

    def with_system(self, **values: int) -> "Experiment":
        system = self.settings.system.model_copy(update=values)
        return replace(self, settings=self.settings.model_copy(update={"system": system}))

    def former_defaults(self, stored: Json) -> Json:
        """Return the values, by dotted key, that let a stored run go on as it ran although a default has changed."""
        given, ran = self.settings.policy, complete(stored, type(self.policy.settings)).get("policy", {})
        kept = former_defaults(self.policy.settings, given, ran, "policy")
        is_round_open = "steps" not in given.get("collect", {})
        if ran.get("type") == "sac" and is_round_open and ran["collect"]["steps"] == _FORMER_SAC_ROUND:
            kept["policy.collect.steps"] = _FORMER_SAC_ROUND
        is_open = "max_failures" not in self.settings.env.model_fields_set
        if is_open and stored.get("env", {}).get("max_failures") == _FORMER_MAX_FAILURES:
            kept["env.max_failures"] = _FORMER_MAX_FAILURES
        return kept

    def resuming(self, stored: Json) -> "Experiment":
        """Return this experiment with the stored run's `former_defaults`."""
        if not (kept := self.former_defaults(stored)):
            return self
        changed = with_changes({"policy": self.settings.policy, "env": {}}, kept)
        section, env = changed["policy"], self.settings.env.model_copy(update=changed["env"])
        settings = self.settings.model_copy(update={"policy": section, "env": env})
        return Experiment(settings, with_game_defaults(ConfiguredPolicy.parse(section), settings))

    def changes_from(self, stored: Json) -> dict[str, str]:
        """Return each key in which this differs from a stored config, with the text "OURS, not STORED"."""
        return differences(self.json, complete(stored, type(self.policy.settings)))

    def blocking_changes(self, stored: Json, *, has_scores: bool = True) -> dict[str, str]:
        """Return the changes that would make a resumed run another experiment.

        Until the run `has_scores`, how it is evaluated may still change.
        """
        changes = self.changes_from(stored)
        if not has_scores:
            changes = {key: change for key, change in changes.items() if not key.startswith(_OF_EVALUATION)}
        blocking = {key: change for key, change in changes.items() if self.effect_of(key) in _FIXED}
        if "policy.init_from" in changes and stored["policy"].get("init_from") is None:
            blocking["policy.init_from"] = f"{changes['policy.init_from']}, and only a new run loads it"
        if _REPLAY_SIZE in changes and _replay_size(self.json) < _replay_size(stored):
            blocking[_REPLAY_SIZE] = f"{changes[_REPLAY_SIZE]}, and a replay can only grow"
        return blocking

    def check_budget(self) -> None:
        """Refuse a new run whose given batch size exceeds its budget. A default size is cut to fit instead."""
        steps, budget = self.policy.pacing.steps, self.settings.stop.env_steps
        collect = self.settings.policy.get("collect")
        if budget is not None and steps > budget and isinstance(collect, dict) and "steps" in collect:
            raise ConfigError(
                f"policy.collect.steps is {steps:,}, which is more than the whole of stop.env_steps, {budget:,}. "
                "Lower the one, or raise the other."
            )

    @property
    def eval_envs(self) -> int:
        evaluation = self.policy.settings.eval
        return min(evaluation.episodes, evaluation.envs or self.settings.system.envs_per_collector)

    @property
    def final_episodes(self) -> int:
        evaluation = self.policy.settings.eval
        if evaluation.every_steps is None:
            return 0
        return evaluation.episodes if evaluation.final_episodes is None else evaluation.final_episodes

    @property
    def league_opponents(self) -> dict[str, FixedOpponent]:
        return name_opponents(self.settings.league.opponents if self.settings.league else [], "league.opponents")

    @property
    def eval_opponents(self) -> dict[str, FixedOpponent]:
        return name_opponents(self.policy.settings.eval.opponents, "policy.eval.opponents")

    def curriculum(self) -> Curriculum | None:
        controls = resolve(self.settings.env.controls, "env.controls")
        if isinstance(self.settings.env.controls, str) and not callable(controls):
            raise ConfigError(f"env.controls: {self.settings.env.controls!r} is not a function.")
        return controls if callable(controls) else scheduled(controls) if controls else None

    def effect_of(self, key: str) -> Affects:
        """Return what a dotted key of the whole config affects."""
        if key.startswith("policy."):
            return effect_of(type(self.policy.settings), key.removeprefix("policy."))
        return effect_of(Settings, key)


def _replay_size(config: Json) -> int:
    return int(config["policy"].get("learn", {}).get("replay", {}).get("size", 0))


def _with_cost_keys(settings: Settings, policy: PolicySettings) -> Settings:
    """Return the settings with the keys of `policy.constraints` among `env.info_keys`."""
    keys = settings.env.info_keys
    env = settings.env.model_copy(update={"info_keys": keys + [key for key in policy.constraints if key not in keys]})
    return settings.model_copy(update={"env": env}) if policy.constraints else settings


def _check_combinations(settings: Settings, policy: ConfiguredPolicy) -> None:
    env, system, pacing, own = settings.env, settings.system, policy.pacing, policy.settings
    has_agents = settings.league or own.eval.opponents or own.groups or own.has_central_critic
    Unfit.RETURNS_LEARNERS.refuse_if(system.learners > 1 and not pacing.unit.has_steps)
    Unfit.OFFLINE_EPISODES.refuse_if(pacing.updates and (settings.stop.episodes or env.controls))
    stop = settings.stop
    if pacing.updates and stop.simulator_steps and not (stop.updates or stop.env_steps or stop.seconds):
        raise ConfigError("stop.simulator_steps bounds only this policy's evaluations. Give stop.updates too.")
    Unfit.CONSTRAINTS_NO_STEPS.refuse_if(own.constraints and not pacing.steps)
    if settings.league or own.eval.opponents:
        Unfit.CONSTRAINTS_GAME.refuse_if(own.constraints)
        Unfit.FAILURE_REWARD_GAME.refuse_if(env.failure_reward is not None)
    if env.is_external:
        Unfit.EXTERNAL_DETERMINISTIC.refuse_if(system.deterministic)
        Unfit.EXTERNAL_RETURNS.refuse_if(not pacing.unit.has_steps)
        Unfit.EXTERNAL_AGENTS.refuse_if(has_agents)
    Unfit.VECTOR_AGENTS.refuse_if(has_agents and env.manager in ("vector", "envpool"))
    if env.is_vector:
        is_too_wide = 0 < pacing.steps < system.envs_per_collector and not pacing.is_replayed
        Unfit.VECTOR_WIDER_THAN_BATCH.refuse_if(is_too_wide, f"That is {system.envs_per_collector} for {pacing.steps}.")


def _with_default_envs(settings: Settings, pacing: Pacing) -> SystemSettings:
    """Return the system's settings, with as many envs as suit the manager or the policy unless the config says."""
    if settings.env.is_external:
        defaults = {"collectors": 1, "envs_per_collector": _EXTERNAL_ENVS}
    elif pacing.envs:
        defaults = {"collectors": 1, "envs_per_collector": pacing.envs}
    else:
        return settings.system
    return SystemSettings.model_validate(defaults | settings.system.model_dump(exclude_unset=True))


def _check_evaluation(settings: Settings, policy: PolicySettings) -> None:
    evaluation = policy.eval
    needs = {
        "stop.eval_return": settings.stop.eval_return is not None,
        "stop.eval_score": settings.stop.eval_score is not None,
        "policy.eval.final_episodes": bool(evaluation.final_episodes),
    }
    for key, is_given in needs.items():
        if is_given and evaluation.every_steps is None:
            raise ConfigError(f"{key} needs evaluations, but policy.eval.every_steps is None.")
    for key in ("episodes", "final_episodes"):
        if 0 < (getattr(evaluation, key) or 0) < len(evaluation.opponents):
            raise ConfigError(f"policy.eval.{key}: that is not even one game against each of policy.eval.opponents.")
    metrics = ["eval_return", "eval_return_std", "eval_length"]
    metrics += [f"eval_end/{end}" for end in ("terminated", "truncated", "failed")]
    metrics += [f"eval_cost/{key}" for key in policy.constraints]
    if evaluation.opponents:
        metrics += ["eval_wins", "eval_draws", "eval_losses", "eval_points"]
    metrics += [f"eval_against/{name}" for name in name_opponents(evaluation.opponents, "")]
    metrics += [f"eval_{kind}/{key}" for key in settings.env.info_keys for kind in ("final", "info")]
    if (score := evaluation.score.removeprefix("-")) not in metrics and not score.startswith("eval_return/"):
        raise ConfigError(
            f"policy.eval.score: {evaluation.score!r} is not one of {', '.join(metrics)}. "
            "Each KEY of env.info_keys adds eval_final/KEY and eval_info/KEY."
        )


def complete(stored: Json, policy: type[PolicySettings] = PolicySettings) -> Json:
    """Return a stored config with the keys that were added since. `policy` is for one that is not built in."""
    stored = dict(hide_secrets(stored))
    section = stored.get("policy")
    if not isinstance(section, dict):
        return stored
    built_in = BUILT_IN.get(str(section.get("type")))
    return with_defaults(Settings, stored) | {
        "policy": with_defaults(built_in.settings if built_in else policy, section)
    }
