"""Reads from where the time went which role holds a run back, and which setting would help."""

from muster.commander.plan import Plan
from muster.core.system.timing import shares_of

_IDLE_SHARE = 0.3
"""A role that waits for this much of its time is not what holds the run back."""

_LARGER_BATCHES = "Larger batches would help: raise {size}."
_ADVICE = {
    "collector/env": "Add collectors if cores are free, or use env.manager='process' if the env mostly waits.",
    "collector/env in processes": "Raise system.envs_per_collector if cores are free or the env mostly waits.",
    "collector/env outside": "Connect more simulators, or send more envs with each request.",
    "collector/acting": "Raise system.envs_per_collector, so that each call to the policy serves more envs.",
    "collector/transfer": _LARGER_BATCHES,
    "learner/learning": "Raise system.learner_threads if cores are free, or set system.learner_device to a GPU.",
    "learner/checkpoint": "Checkpoint less often: raise checkpoint.every_seconds.",
    "learner/transfer": _LARGER_BATCHES,
}
_WORK = {"env": "in the env", "transfer": "moving files", "checkpoint": "writing checkpoints"}


def find_bottleneck(phase_seconds: dict[str, float], plan: Plan) -> str | None:
    """Describe the bottleneck and its remedy. Return None until both roles have done some work."""
    shares = {role: shares_of(phase_seconds, role) for role in ("collector", "learner")}
    if not all(phases.keys() - {"waiting"} for phases in shares.values()):
        return None
    if plan.is_serial:
        return "The roles take turns in one process. Without --serial they would work at once."
    size = plan.pacing.unit.size_key
    role = min(shares, key=lambda role: shares[role].get("waiting", 0))
    if shares[role].pop("waiting", 0) >= _IDLE_SHARE and plan.pacing.unit.has_steps:
        if not plan.pacing.max_lag:
            setting = "policy.max_lag=1" if "max_lag" in plan.settings.policy else "Pacing(max_lag=1)"
            return f"Collectors and the learner take turns. With {setting} they would work at once, on older data."
        return f"No role is the bottleneck: each often waits for the other. {_LARGER_BATCHES.format(size=size)}"
    phase = max(shares[role], key=shares[role].__getitem__)
    subject = "Collectors are" if role == "collector" else "The learner is"
    place = " in processes" if phase == "env" and plan.settings.env.in_processes else ""
    place = " outside" if phase == "env" and plan.settings.env.is_external else place
    advice = _ADVICE[f"{role}/{phase}{place}"].format(size=size)
    if phase == "learning":
        advice = f"{advice} {plan.advice_on_updates}".rstrip()
    return f"{subject} the bottleneck, mostly {_WORK.get(phase, phase)}. {advice}"
