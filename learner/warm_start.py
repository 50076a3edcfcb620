"""Reads `policy.init_from`, and refuses it if its weights would compute something else under this config."""

import inspect
import json
from typing import Any

import numpy as np
import torch

from muster.core.config.code import Json, differences, restore_code, strip_code
from muster.core.config.section import Affects
from muster.core.config.stored import as_dict, effect_of, with_defaults
from muster.core.data.archive import Array
from muster.core.data.spaces import MASK, Space, Spaces
from muster.core.system.errors import ConfigError, MusterError
from muster.core.system.packages import is_built_in
from muster.policy.inspection.seeded import seeded
from muster.policy.observations.pipeline import NormalizeOptions, Pipeline, check_steps
from muster.policy.observations.preprocess import Rescale
from muster.policy.runtime.configured import BUILT_IN, ConfiguredPolicy
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.snapshot import Snapshot
from muster.policy.settings import FeedForward, PolicySettings, PreprocessStep
from muster.policy.state import SharedState
from muster.policy.tensors import Inputs

_TRIAL_ROWS = 512

Changes = dict[str, str]
"""The keys that differ, each with the text "STORED, not OURS"."""


def warm_start(state: SharedState, experiment: Experiment, spaces: Spaces) -> None:
    """Load `policy.init_from` into the state. A group starts from the stored group of its name, or from one agent."""
    policy, path = experiment.policy, experiment.policy.settings.init_from
    try:
        snapshot = state.context.initial_snapshot()
        if found := differences(describe_spaces(snapshot.spaces), describe_spaces(spaces)):
            raise MusterError(f"{path} was trained on other spaces: its {listed(found)}.")
        stored, ours = with_defaults(type(policy.settings), snapshot.config["policy"]), experiment.json["policy"]
        found = _other_type(stored, policy) or _other_model(stored, ours, policy)
        found |= other_preprocessing(stored["preprocess"], policy.settings.preprocess, snapshot.spaces, spaces)
        if not found:
            fresh = {"temperature": state.dump()["temperature"]} if _is_sac_after_iql(stored, policy) else {}
            state.load(fresh | snapshot.state)
            state.context.initial_type = stored["type"]
            found = _other_own_settings(stored, ours, policy, snapshot)
        if found:
            raise MusterError(
                f"{path} does not fit this config, under which its weights would compute something else: its "
                f"{listed(found)}. Use its values."
            )
    except MusterError as error:
        raise ConfigError(f"policy.init_from: {error}") from None


def describe_spaces(spaces: Spaces) -> Json:
    """Return what must be equal for two envs to share weights or data. A Box observation's bounds need not be."""
    described: Json = {"action": str(spaces.action), "action bounds": _bounds(spaces.action)}
    for name, space in spaces.observation.items():
        described[name] = str(space) + (f" from {list(space.low)}" if space.kind == "discrete" else "")
    return described


def _bounds(space: Space) -> str:
    return " to ".join(str([float(f"{value:.6g}") for value in side]) for side in (space.low, space.high))


def _other_type(stored: Json, policy: ConfiguredPolicy) -> Changes:
    """Return the change of `policy.type`, unless both algorithms have the same networks, as PPO and IMPALA do."""
    theirs, name = BUILT_IN.get(str(stored["type"])), policy.settings.type
    if theirs is None or theirs.state is policy.declaration.state or not is_built_in(policy.declaration.state):
        return {}
    return {} if _is_sac_after_iql(stored, policy) else differences(stored["type"], strip_code(name), "policy.type")


def _is_sac_after_iql(stored: Json, policy: ConfiguredPolicy) -> bool:
    """Return whether SAC starts from IQL, which has all of SAC's state but the temperature."""
    return bool(stored["type"] == "iql" and policy.declaration.state is BUILT_IN["sac"].state)


def _other_model(stored: Json, ours: Json, policy: ConfiguredPolicy) -> Changes:
    """Return the changed settings that decide what the weights compute. All of a built-in model's do."""
    kind, model = type(policy.settings), getattr(policy.settings, "model", None)
    of_model = Affects.ACTING if isinstance(model, FeedForward) or is_built_in(type(model)) else Affects.STATE
    return {
        f"policy.{key}": change
        for key, change in differences(_by_name(stored), _by_name(ours)).items()
        if effect_of(kind, key, of_model if key.startswith("model.") else Affects.STATE) == Affects.ACTING
    }


def _by_name(value: Any) -> Any:
    """Return a config value with each class reduced to its name, so that a class equals its import path."""
    if not isinstance(value, dict):
        return value
    if "$code" not in value:
        return {key: _by_name(item) for key, item in value.items()}
    return value | {"$code": value["$code"].rpartition(":")[2]}


def other_preprocessing(stored: list[Json], steps: list[PreprocessStep], theirs: Spaces, spaces: Spaces) -> Changes:
    """Return the keys in which the stored steps treat their spaces otherwise than these steps treat ours."""
    ours = strip_code(as_dict(steps), ("policy", "preprocess"))
    kinds = [[_by_name(step["type"]) for step in side] for side in (stored, ours)]
    if differences(kinds[0], kinds[1]):
        names = [json.dumps([kind["$code"] if isinstance(kind, dict) else kind for kind in side]) for side in kinds]
        return {"policy.preprocess": ", not ".join(names)}
    found: Changes = {}
    applied = Pipeline(steps, spaces).applied
    for index, step in enumerate(check_steps(steps)):
        defaults = _default_options(step.preprocessor)
        old, new = (defaults | side[index] | {"type": None, "keys": None} for side in (stored, ours))
        found |= differences(_by_name(old), _by_name(new), step.at)
        as_stored = [*steps[:index], steps[index].model_copy(update={"keys": stored[index]["keys"]})]
        try:
            parts = Pipeline(as_stored, theirs).applied[index]
        except ConfigError:
            parts = {}
        arranged: Any = list if step.preprocessor is None else sorted  # the others treat each part alone
        if arranged(parts) != arranged(applied[index]):
            return found | {f"{step.at}.keys": f"{stored[index]['keys'] or list(parts)}, not {list(applied[index])}"}
        if step.preprocessor is Rescale:
            was, now = ({name: _bounds(part) for name, part in side.items()} for side in (parts, applied[index]))
            found |= {f"range of {name} in {step.at}": change for name, change in differences(was, now).items()}
    return found


def _default_options(preprocessor: Any) -> Json:
    options = NormalizeOptions if preprocessor is None else preprocessor.Options
    if options is not None:
        return with_defaults(options, {})
    parameters = inspect.signature(preprocessor).parameters.values()
    return {each.name: strip_code(each.default) for each in parameters if each.default is not each.empty}


def _other_own_settings(stored: Json, ours: Json, policy: ConfiguredPolicy, snapshot: Snapshot) -> Changes:
    """Return the changed keys of a user's policy that change eval mode's actions, by trying each stored value."""
    if all(is_built_in(part) for part in (policy.declaration.state, policy.declaration.eval)):
        return {}
    found, actions = {}, None
    for key, change in differences(stored, ours).items():
        route = key.split(".")
        if route[0] in PolicySettings.model_fields or (settings := _with(policy.settings, route, stored)) is None:
            continue
        actions = _actions(policy, snapshot) if actions is None else actions
        if not torch.equal(_actions(ConfiguredPolicy(policy.declaration, settings), snapshot), actions):
            found[f"policy.{key}"] = change
    return found


def _with(section: Any, route: list[str], stored: Json) -> Any:
    """Return the settings with one stored value in place of theirs. None if it is code, or no value of theirs."""
    name, own = route[0], getattr(section, route[0], None)
    if route[1:] and hasattr(type(own), "model_fields") and isinstance(stored[name], dict):
        value = _with(own, route[1:], stored[name])
        return None if value is None else section.model_copy(update={name: value})
    if name not in type(section).model_fields or name not in stored or "$code" in json.dumps(stored[name]):
        return None
    try:
        return type(section).model_validate(dict(section) | {name: restore_code(stored[name], None)})
    except ValueError:
        return None


@torch.no_grad()
def _actions(policy: ConfiguredPolicy, snapshot: Snapshot) -> torch.Tensor:
    """Return eval mode's actions for made-up observations, of the size that normalized ones have."""
    with seeded(0):
        mode, _ = policy.build("eval", snapshot.spaces)
        mode.state.load(snapshot.state)
        parts = {name: torch.from_numpy(_sample(space)) for name, space in mode.spaces.stored.items()}
        mask = torch.ones_like(parts.pop(MASK)) if MASK in parts else None
        action: torch.Tensor = mode.act(Inputs(parts, torch.zeros(_TRIAL_ROWS, mode.memory_size), mask), {}).action
        return action


def _sample(space: Space) -> Array:
    shape = (_TRIAL_ROWS, *space.shape)
    if np.dtype(space.dtype).kind == "f":
        return np.random.standard_normal(shape).astype(space.dtype)
    low, high = np.clip(space.bounds, -1000, 1000)
    return np.random.randint(low, high + 1, shape).astype(space.dtype)


def listed(changes: Changes) -> str:
    return "; ".join(f"{key} is {change}" for key, change in changes.items())
