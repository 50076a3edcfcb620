"""Makes the graph that every export starts from, and refuses one that would not act as the policy does."""

from typing import Any

import torch

from muster.core.system.errors import ConfigError, MusterError
from muster.policy.export.float32 import to_float32
from muster.policy.export.traceable import TraceablePolicy
from muster.policy.export.tracing import first_cause, trace
from muster.policy.export.trial import ACTIONS, FAR, Trial
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.snapshot import Snapshot

_TOLERANCE, _FLOAT32_TOLERANCE = 1e-3, 1e-4
"""As shares of an action's scale. The first also covers the rounding by which torch and onnxruntime differ."""
_TIES_ALLOWED = 2
"""Actions that may differ in a trial, since rounding can tip a near tie between two discrete actions."""
_ADVICE = (
    "Eval mode, preprocessors and encoders must be plain torch operations on their arguments: no NumPy, no .item(), "
    "no `if` or loop over a tensor, no random numbers, and no memory but what they return. "
    "muster.policy.load runs any policy."
)


@torch.random.fork_rng(devices=[])  # building a network draws from the caller's generator
def verified_model(
    snapshot: Snapshot, policy: ConfiguredPolicy, *, samples: bool, float32: bool | None
) -> tuple[TraceablePolicy, Any]:
    """Return the policy as a module, and as a traced model that does not check its readings.

    With `samples`, its actions are drawn as in collect mode. `float32=None` means float32 if the actions stay the same.
    """
    graph = TraceablePolicy(snapshot, policy, samples=samples).eval()
    try:
        model, trial = trace(graph), Trial(graph, goes_far=False)
        differing = trial.count_differences(trial.play_model(model), trial.play_policy(snapshot, policy), _TOLERANCE)
    except MusterError:
        raise
    except Exception as error:
        raise ConfigError(f"This policy cannot be exported. {first_cause(error)}\n{_ADVICE}") from error
    if differing > _TIES_ALLOWED:
        raise ConfigError(
            f"This policy cannot be exported. In a trial, {differing} of the model's {ACTIONS} actions were not the "
            f"policy's.\n{_ADVICE}"
        )
    if float32 is False:
        return graph, model
    narrow, trial = to_float32(model), Trial(graph, goes_far=True)
    differing = trial.count_differences(trial.play_model(narrow), trial.play_model(model), _FLOAT32_TOLERANCE)
    if differing <= _TIES_ALLOWED:
        return graph, narrow
    if float32 is None:
        return graph, model
    raise ConfigError(
        f"--float32 would change this policy's actions: in a trial, {differing} of {ACTIONS} differed. float32 has 7 "
        "digits, too few for a value that varies little beside its size, such as a timestamp. Export without "
        "--float32, or subtract the offset in the env and train again. Where neither bounds nor `normalize` tell "
        f"the size of a float64 or an integer observation, the trial goes up to {FAR:g}."
    )
