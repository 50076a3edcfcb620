"""The rows of `metrics.jsonl`: one per learn task, and one per evaluation."""

from statistics import fmean, pstdev
from typing import Any

from muster.commander.ledger import Ledger, OpenBatch
from muster.core.messages import EpisodesTask, Learned, Lesson, Played

Row = dict[str, Any]

_RESERVED = ("kind", "env_steps", "seconds", "version", "updates", "episodes", "lag")
"""A policy's own metric of such a name would bend the axes that all others are drawn on."""


def learn_row(ledger: Ledger, batch: OpenBatch, lesson: Lesson, result: Learned) -> Row:
    return {
        **_counters(ledger, "learn", lesson.version),
        "updates": ledger.updates,
        "episodes": ledger.episodes,
        "lag": batch.number - 1 - batch.version,
        **{name: total / count for name, (total, count) in batch.tallies.items() if count},
        **{name: value for name, value in (result.metrics | lesson.command).items() if name not in _RESERVED},
        **{f"seconds/collector/{phase}": seconds for phase, seconds in batch.seconds.items()},
        **{f"seconds/learner/{phase}": seconds for phase, seconds in result.seconds.items()},
    }


def eval_row(ledger: Ledger, task: EpisodesTask, result: Played) -> Row:
    return {
        **_counters(ledger, "eval", task.version),
        "eval_return": fmean(result.returns),
        "eval_return_std": pstdev(result.returns),
        "eval_length": fmean(result.lengths),
        "seeds": task.seeds,
        "returns": result.returns,
    }


def _counters(ledger: Ledger, kind: str, version: int) -> Row:
    return {
        "kind": kind,
        "env_steps": ledger.learned_steps,
        "seconds": round(ledger.seconds, 3),
        "version": version,
    }
