"""When a run stops, and what it still finishes before it ends."""

from muster.commander.leases import COLLECTING, Leases
from muster.commander.ledger import Ledger
from muster.commander.plan import Plan
from muster.core.protocol.status import StopReason

TARGETS = ("eval_return", "eval_score")
BUDGETS = ("env_steps", "simulator_steps", "episodes", "updates", "seconds")

INTERRUPT_SECONDS = 4.0
"""How long an interrupted run waits for reports. The journal has all that was accepted, either way."""
SAVE_SECONDS = 30.0
"""How long an interrupted run waits for a checkpoint that is being written."""
COUNT_SECONDS = 4.0
"""How long a stopping run waits to hear of the steps that collectors have taken for tasks still in hand."""


def conditions_met(ledger: Ledger, plan: Plan) -> list[StopReason]:
    stop, episodes = plan.settings.stop, ledger.episodes
    if plan.settings.system.deterministic:  # how far collecting has run ahead is a matter of timing
        episodes -= sum(batch.episodes for batch in ledger.batches)
    scores = [score for score in (ledger.best_score, ledger.last_score) if score is not None and not score.excess]
    reached: dict[StopReason, float | None] = {
        "eval_return": max((score.mean_return for score in scores), default=None),
        "eval_score": ledger.best_score.score if ledger.best_score and not ledger.best_score.excess else None,
        "env_steps": ledger.learned_steps,
        "episodes": episodes,
        "updates": ledger.updates,
        "seconds": ledger.seconds,
    }
    return [
        reason
        for reason, value in reached.items()
        if value is not None and getattr(stop, reason) is not None and value >= getattr(stop, reason)
    ]


def may_learn(ledger: Ledger, plan: Plan) -> bool:
    is_deterministic = plan.settings.system.deterministic
    if ledger.is_snapshot_lost:
        return False
    if ledger.stop_reason is not None and (ledger.stop_reason != "episodes" or is_deterministic):
        return False
    if is_deterministic and ledger.evaluations_due:  # so that a score always arrives at the same version
        return False
    if ledger.version < 0:
        return ledger.spaces is not None
    return bool(ledger.batches) and not ledger.batches[0].missing


def is_evaluation_due(ledger: Ledger) -> bool:
    return bool(ledger.evaluations_due) and ledger.stop_reason in (None, *BUDGETS)


def is_final_evaluation_due(ledger: Ledger, plan: Plan) -> bool:
    """Return whether the best policy is settled and still lacks a final evaluation of the configured size."""
    if ledger.stop_reason not in (*TARGETS, *BUDGETS) or ledger.best_score is None or is_evaluation_due(ledger):
        return False
    done = ledger.final_row and (ledger.final_row["version"], len(ledger.final_row["seeds"]))
    is_wanted = plan.final_episodes > 0 and not ledger.is_final_skipped
    return is_wanted and done != (ledger.best_score.version, plan.final_episodes)


def is_unsaved(ledger: Ledger) -> bool:
    return ledger.version >= 0 and ledger.checkpoints[0].version != ledger.version


def awaits_counts(ledger: Ledger, plan: Plan, leases: Leases, stopping_for: float) -> bool:
    """Return whether collectors may have taken steps that a run that stops normally has not heard of."""
    is_normal = ledger.stop_reason in (*TARGETS, *BUDGETS) and not plan.is_serial
    return is_normal and stopping_for < COUNT_SECONDS and bool(leases.of_kind(*COLLECTING))


def is_over(ledger: Ledger, plan: Plan, leases: Leases, has_learner: bool, interrupted_for: float | None) -> bool:
    if ledger.stop_reason in (None, "failed"):
        return ledger.stop_reason is not None
    is_saving = bool(leases.of_kind("learn", "save")) or (has_learner and is_unsaved(ledger))
    if interrupted_for is not None:
        limit = SAVE_SECONDS if leases.of_kind("save") else INTERRUPT_SECONDS
        return interrupted_for >= limit or not (is_saving or leases.of_kind("steps"))
    is_evaluating = is_evaluation_due(ledger) or is_final_evaluation_due(ledger, plan)
    return not (is_saving or is_evaluating or ledger.is_snapshot_lost or may_learn(ledger, plan))
