"""A policy together with its validated settings: what each mode is built from."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from muster.core.config.code import Json, resolve, restore_code
from muster.core.config.combinations import Unfit
from muster.core.config.section import validate
from muster.core.data.archive import Arrays
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command
from muster.core.protocol.pacing import Counters, Pacing
from muster.core.system.errors import ConfigError
from muster.core.system.packages import is_built_in
from muster.policy.algorithms.bc import BC
from muster.policy.algorithms.dqn import DQN
from muster.policy.algorithms.efficient_dqn import EFFICIENT_DQN
from muster.policy.algorithms.efficient_sac import EFFICIENT_SAC
from muster.policy.algorithms.es import ES
from muster.policy.algorithms.impala import IMPALA
from muster.policy.algorithms.iql import IQL
from muster.policy.algorithms.ppo import PPO
from muster.policy.algorithms.sac import SAC
from muster.policy.algorithms.td3 import TD3
from muster.policy.context import Context
from muster.policy.contract import Policy, Shared
from muster.policy.inspection.unsaved import Roots, check_builds
from muster.policy.observations.pipeline import Pipeline, check_steps
from muster.policy.replay.rounds import ReplaySettings
from muster.policy.runtime.footprint import COPIES_TO_ACT, COPIES_TO_LEARN, build_if_it_fits
from muster.policy.settings import FeedForward, PolicySettings
from muster.policy.state import OBSERVATION_NORMALIZER, ModeName, SharedState
from muster.policy.tape import check_speed_settings

BUILT_IN: dict[str, Policy[Any]] = {
    "ppo": PPO,
    "dqn": DQN,
    "impala": IMPALA,
    "sac": SAC,
    "td3": TD3,
    "efficient_sac": EFFICIENT_SAC,
    "efficient_dqn": EFFICIENT_DQN,
    "es": ES,
    "bc": BC,
    "iql": IQL,
}

_ACT_ON_STEPS = ("reward_scale", "reward_clip", "ignore_termination")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class ConfiguredPolicy:
    declaration: Policy[Any]
    settings: PolicySettings
    acting_device: torch.device = _CPU

    @classmethod
    def parse(cls, section: Json) -> "ConfiguredPolicy":
        """Validate the `policy` dict of a config whose code is the user's own."""
        policy = _find(section.get("type"))
        takes_experience = "experience" in policy.settings.model_fields
        Unfit.EXPERIENCE_NO_REPLAY.refuse_if("experience" in section and not takes_experience)
        settings = validate(policy.settings, section, "policy")
        pacing = policy.pacing(settings)
        if isinstance(settings, ReplaySettings) and pacing.initial_updates < settings.learn.initial_updates:
            raise ConfigError(
                "policy.learn.initial_updates: this policy's Pacing has no initial_updates. Remove the key."
            )
        check_steps(settings.preprocess)
        for key in _ACT_ON_STEPS:
            is_given = getattr(settings, key) != PolicySettings.model_fields[key].default
            Unfit.RETURNS_SHAPED.refuse_if(is_given and not pacing.unit.has_steps, f"Remove policy.{key}.")
        if settings.eval.sample and not (policy.is_stochastic and pacing.unit.has_steps):
            raise ConfigError(
                "policy.eval.sample: this policy has no distribution to sample from. "
                "'ppo', 'impala' and both SACs have."
            )
        return cls(policy, settings)

    @classmethod
    def stored(cls, config: Json, local: Json | None) -> "ConfiguredPolicy":
        """Parse the policy in a snapshot's whole config, with the `local` config's code."""
        return cls.parse(restore_code(for_acting(config["policy"]), local, ("policy",)))

    @cached_property
    def pacing(self) -> Pacing:
        return self.declaration.pacing(self.settings)

    def command(self, counters: Counters) -> Command:
        return self.declaration.command(self.settings, counters)

    def sampling_command(self, env_steps: int, version: int) -> Command:
        """Return collect mode's command for a stored version. A stochastic policy is sampled even in a warm-up."""
        command = self.command(Counters(env_steps, version))
        if self.declaration.is_stochastic:
            return command | dict.fromkeys(command.keys() & {"is_warmup", "random_share"}, 0.0)
        return command

    def build(
        self,
        mode: ModeName,
        spaces: Spaces,
        device: torch.device = _CPU,
        *,
        reads_all: bool = False,
        context: Context | None = None,
    ) -> tuple[Any, Pipeline]:
        """Return the mode with a fresh shared state of its own, and the preprocessing in front of it."""
        copies = COPIES_TO_LEARN if mode == "learn" and device.type == "cpu" else COPIES_TO_ACT
        pipeline = Pipeline(self.settings.preprocess, spaces, self.settings.critic_only)
        declared = build_if_it_fits(lambda: self._declare(pipeline), self.settings, pipeline.spaces, copies)
        modules = [shared.module for shared in declared.values()]
        sketches = self._check_unsaved(declared, pipeline, spaces)
        if reads_all:
            declared = {name: Shared(shared.module) for name, shared in declared.items()}
        state, kind = SharedState(declared, mode, device, sketches), getattr(self.declaration, mode)
        state.context, state.code = context or state.context, self._code()
        built = kind(self.settings, pipeline.spaces, state)
        if mode != "learn" and not is_built_in(kind):  # learn mode's own state is in checkpoints
            name = f"{mode} mode's self"
            check_builds({name: built}, lambda: {name: kind(self.settings, pipeline.spaces, state)}, modules)
        check_speed_settings(built)
        return built, pipeline

    def _code(self) -> list[Any]:
        model, encoder = getattr(self.settings, "model", None), None
        if isinstance(model, FeedForward) and model.encoder is not None:
            encoder = resolve(model.encoder, "policy.model.encoder")
            encoder = type(encoder) if isinstance(encoder, torch.nn.Module) else encoder
        optimizer = getattr(type(getattr(self.settings, "learn", None)), "optimizer", None)
        return [each for each in (self.declaration.state, encoder, optimizer) if each is not None]

    def _declare(self, pipeline: Pipeline) -> dict[str, Shared]:
        declared = dict(self.declaration.state(self.settings, pipeline.spaces))
        for name, shared in declared.items():
            if not isinstance(shared, Shared) or not isinstance(shared.module, torch.nn.Module):
                raise ConfigError(f"policy: declare {name!r} as Shared(module), around a torch.nn.Module.")
        if (normalizer := pipeline.normalizer()) is not None:
            declared[OBSERVATION_NORMALIZER] = Shared(normalizer)
        return declared

    def _check_unsaved(self, declared: dict[str, Shared], pipeline: Pipeline, spaces: Spaces) -> Arrays:
        def roots(declared: dict[str, Shared], pipeline: Pipeline) -> Roots:
            return {name: shared.module for name, shared in declared.items()} | pipeline.preprocessors

        def build_again() -> Roots:
            pipeline = Pipeline(self.settings.preprocess, spaces, self.settings.critic_only)
            return roots(self._declare(pipeline), pipeline)

        code = [self.declaration.state, *map(type, pipeline.preprocessors.values())]
        encoder = getattr(getattr(self.settings, "model", None), "encoder", None)
        if encoder is None and all(is_built_in(each) for each in code):
            return {}
        return check_builds(roots(declared, pipeline), build_again, [])


def for_acting(stored: Json) -> Json:
    """Return a stored `policy` dict without the code that acting never calls: opponents and hindsight's functions."""
    section = deepcopy(stored)
    section["eval"] = section.get("eval", {}) | {"opponents": []}
    with suppress(KeyError, TypeError):
        section["learn"]["replay"]["hindsight"] |= {"reward": None, "terminated": None}
    return section


def _find(name: Any) -> Policy[Any]:
    if name is None or (isinstance(name, str) and ":" not in name):
        if name not in BUILT_IN:
            problem = "this key is required" if name is None else f"{name!r} is not built in"
            raise ConfigError(f"policy.type: {problem}. Use {', '.join(map(repr, BUILT_IN))}, or your own Policy.")
        return BUILT_IN[name]
    policy = resolve(name, "policy.type")
    if not isinstance(policy, Policy):
        raise ConfigError(f"policy.type: {policy!r} is not a muster.policy.Policy.")
    return policy
