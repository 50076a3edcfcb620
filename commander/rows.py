"""The rows of `metrics.jsonl`: one per learn task, and one per evaluation."""

from statistics import fmean, pstdev
from typing import Any

from muster.commander.ledger import Ledger, OpenBatch
from muster.commander.plan import Plan
from muster.core.protocol.messages import EpisodesTask, Learned, Lesson, Played, Price, Tallies

Row = dict[str, Any]

_RESERVED = ("kind", "env_steps", "seconds", "version", "updates", "episodes", "agent_steps", "lag")
"""Names that a policy's own metrics may not take, as the curves use them for axes and counters."""


def learn_row(ledger: Ledger, plan: Plan, batch: OpenBatch, lesson: Lesson, result: Learned) -> Row:
    agent_steps = ledger.agent_steps - sum(later.agent_steps for later in ledger.batches)
    controls = batch.orders.controls if batch.orders else {}
    return {
        **_counters(ledger, plan, "learn", lesson.version, ledger.learned_steps),
        "updates": ledger.updates,
        "episodes": ledger.episodes,
        **({"agent_steps": agent_steps} if agent_steps else {}),
        "lag": batch.number - 1 - (batch.version if batch.oldest_version is None else batch.oldest_version),
        **_means(batch.tallies),
        **{name: value for name, value in (lesson.command | result.metrics).items() if name not in _RESERVED},
        **{f"multiplier/{key}": lesson.prices.get(key, Price()).multiplier for key in plan.constraints},
        **{f"controls/{name}": value for name, value in controls.items()},
        **({} if batch.collected_seconds is None else {"seconds/collected": round(batch.collected_seconds, 3)}),
        **{f"seconds/collector/{phase}": seconds for phase, seconds in batch.seconds.items()},
        **{f"seconds/learner/{phase}": seconds for phase, seconds in result.seconds.items()},
    }


def eval_row(ledger: Ledger, plan: Plan, task: EpisodesTask, result: Played) -> Row:
    return {
        **_counters(ledger, plan, "eval", task.version, ledger.due_steps[task.version]),
        **({"updates": ledger.due_updates.get(task.version, ledger.updates)} if plan.pacing.updates else {}),
        **({"skipped_evaluations": ledger.skipped_evaluations} if ledger.skipped_evaluations else {}),
        **eval_metrics(task, result),
    }


def eval_metrics(task: EpisodesTask, result: Played) -> Row:
    return {
        "eval_return": fmean(result.returns),
        "eval_return_std": pstdev(result.returns),
        "eval_length": fmean(result.lengths),
        **({"eval_cut_episodes": result.cut} if result.cut else {}),
        **({"eval_failed_episodes": len(result.failed_seeds)} if result.failed_seeds else {}),
        **({"eval_league": result.worst_matches[0].mean} if result.worst_matches else {}),
        **{name: mean for name, mean in _means(result.tallies).items() if name not in _RESERVED},
        "seeds": task.seeds,
        "returns": result.returns,
    }


def is_recorded(row: Row, ledger: Ledger) -> bool:
    """Return whether the ledger has reached this row. After a power cut, `metrics.jsonl` may be ahead of it."""
    version, kind = row.get("version"), row.get("kind")
    if not isinstance(version, int) or version > ledger.version:
        return False
    return kind != "eval" or version not in ledger.evaluations_due


def _counters(ledger: Ledger, plan: Plan, kind: str, version: int, clock: int) -> Row:
    env_steps = ledger.env_steps if plan.pacing.updates else clock
    return {"kind": kind, "env_steps": env_steps, "seconds": round(ledger.seconds, 3), "version": version}


def _means(tallies: Tallies) -> Row:
    return {name: total / count for name, (total, count) in tallies.items() if count and name[0] != "_"}
