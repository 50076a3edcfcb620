"""Describes the state of a run for people: its summary, its workers, and what it is waiting for."""

import math
import os
import socket
from collections.abc import Iterator
from typing import Any

from muster.commander import ending
from muster.commander.commander import Commander
from muster.commander.evaluations import cut_advice, score_of
from muster.commander.leases import COLLECTING, Lease
from muster.commander.ledger import Ledger, Score
from muster.commander.plan import Plan
from muster.coordinator.roster import Member, Roster
from muster.coordinator.status.bottleneck import find_bottleneck
from muster.coordinator.status.progress import ProgressClock
from muster.core.data.folder import RunFolder
from muster.core.protocol.messages import ENV_RESTART, FAILED_STEP, NOT_FINITE, Role
from muster.core.protocol.status import Cost, Spent, State, Summary, WorkerStatus

_NAMED_WORKERS = 3


def summarize(commander: Commander, folder: RunFolder, kept_steps: int) -> Summary:
    ledger = commander.ledger
    best, failure = ledger.best_score, ledger.failure
    final = ledger.final_row if best and ledger.final_row and ledger.final_row["version"] == best.version else None
    final_score = score_of(final, ledger, commander.plan) if final else None
    has_costs = ledger.steering and all(own.given_steps for own in ledger.steering.values())
    judged = (final_score or best) if has_costs else None
    counters = {
        "stop_reason",
        "env_steps",
        "simulator_steps",
        "simulator_resets",
        "episodes",
        "updates",
        "dropped_steps",
        "restarts",
        "restarts_by_name",
        "episode_ends",
        "env_restarts",
        "failed_steps",
        "skipped_evaluations",
        "cut_eval_episodes",
        "failed_eval_episodes",
        "changes",
    }
    if failure:
        exit_status: int = failure.exit_status
    else:
        exit_status = 128 + ledger.signal if ledger.signal else 0
    return Summary(
        **{name: getattr(ledger, name) for name in counters},
        name=commander.plan.settings.name,
        dir=str(folder.path),
        error=failure.cause if failure else None,
        is_machine_fault=failure is not None and failure.is_machine_fault,
        exit_status=exit_status,
        version=ledger.version,
        best_eval_return=best.mean_return if best else None,
        best_version=best.version if best else None,
        agent_steps=ledger.agent_steps or None,
        kept_steps=kept_steps,
        eval_score=commander.plan.eval_score,
        best_eval_score=best.score if best else None,
        final_eval_return=final["eval_return"] if final else None,
        final_eval_score=final_score.score if final_score else None,
        final_eval=final,
        seconds=ledger.seconds,
        steps_per_second=min(ledger.env_steps, ledger.learned_steps) / (ledger.learned_seconds or math.inf),
        phase_seconds=dict(sorted(ledger.phase_seconds.items())),
        bottleneck=find_bottleneck(ledger.phase_seconds, commander.plan),
        meets_constraints=None if judged is None else not judged.broken,
        costs={
            key: Cost(limit=limit, last=_spent(ledger.last_score, key), best=_spent(final_score or best, key))
            for key, limit in commander.plan.constraints.items()
        },
        simulator_budget=commander.plan.settings.stop.simulator_steps,
        warnings=[*_warnings(commander), *_broken_limits(ledger, judged, commander.plan)],
    )


def _spent(score: Score | None, key: str) -> Spent | None:
    return Spent(mean=score.costs[key], is_over=key in score.broken) if score and key in score.costs else None


def _warnings(commander: Commander) -> Iterator[str]:
    ledger = commander.ledger
    if ledger.env_restarts:
        first = f" The first: {ledger.warnings[ENV_RESTART]}" if ENV_RESTART in ledger.warnings else ""
        advice = ""
        if commander.plan.settings.env.failure_reward is None:
            advice = " To have the policy learn from a step that fails, set env.failure_reward."
        yield f"Env failures: {ledger.env_restarts:,}. Each lost its step, and the env was restarted.{advice}{first}"
    if ledger.failed_steps:
        first = ledger.warnings.get(FAILED_STEP, "").partition("\n")[0]
        yield f"Failed steps: {ledger.failed_steps:,}. Each got env.failure_reward. The first: {first}"
    if ledger.dropped_steps:
        cause = "" if NOT_FINITE in ledger.warnings else ", as their files were missing or damaged"
        yield f"{ledger.dropped_steps:,} env steps were dropped{cause}."
    if ledger.cut_eval_episodes:
        yield (
            f"Evaluation episodes that were cut before they ended: {ledger.cut_eval_episodes:,}. "
            f"{cut_advice(commander.plan)}"
        )
    is_built_in = str(commander.plan.settings.policy["type"]).isidentifier()  # another may have its own optimizer
    if ledger.ended and ledger.stop_reason in ending.BUDGETS and not ledger.updates and is_built_in:
        yield f"The run made no update: {_why_no_update(commander)}."
    yield from (text for topic, text in ledger.warnings.items() if text and topic not in (ENV_RESTART, FAILED_STEP))


def _broken_limits(ledger: Ledger, judged: Score | None, plan: Plan) -> Iterator[str]:
    best = ledger.best_score
    if not (ledger.ended and best and judged and judged.broken):
        return
    limits = ", ".join(f"{key}={plan.constraints[key]:g}" for key in judged.broken)
    if ledger.failed_steps or ledger.failed_eval_episodes:
        limits += " (an episode that fails counts as over the limit)"
    if best.broken:
        yield f"No policy met policy.constraints. The best is only the nearest, and breaks {limits}."
    else:
        yield (
            f"The best policy met policy.constraints when it was picked, but breaks {limits} on fresh episodes. "
            "With more policy.eval.episodes, the pick is surer."
        )


def _why_no_update(commander: Commander) -> str:
    ledger, pacing = commander.ledger, commander.plan.pacing
    if ledger.version < 1:
        return (
            f"stop.{ledger.stop_reason} was reached before its first batch of {pacing.size:,} {pacing.unit.name} "
            f"({pacing.unit.size_key}) was learned from"
        )
    if ledger.dropped_steps == ledger.learned_steps:
        return "all of its steps were dropped"
    if pacing.is_replayed or pacing.updates:
        return "it ended before its steps had earned one, by policy.collect.warmup_steps and learn.updates_per_step"
    return "its only batch went to fitting the statistics of the preprocessor 'normalize'"


def present(commander: Commander, roster: Roster, pace: ProgressClock, now: float) -> dict[str, Any]:
    """Return the fields of a status that say how the run is doing at this moment."""
    ledger = commander.ledger
    stalled_seconds = None if ledger.ended else _stalled_seconds(commander, roster, pace, now)
    state: State = commander.phase
    if stalled_seconds is not None:
        state = "stalled"
    elif state == "running" and not pace.has_started:
        state = "starting"
    return {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "phase": commander.phase,
        "state": state,
        "waiting_for": _waiting_for(commander, roster, now),
        "stalled_seconds": stalled_seconds,
        "recent_steps_per_second": None if ledger.ended else 0 if stalled_seconds else pace.steps_per_second(now),
        "progress": _progress(commander),
        "episode_return": ledger.episode_return,
        "eval_return": ledger.last_score.mean_return if ledger.last_score else None,
        "league": ledger.league and ledger.league.model_copy(deep=True),
        "groups": list(ledger.spaces.groups) if ledger.spaces else [],
        "workers": [_describe_worker(member, commander, roster, now) for member in roster.members.values()],
    }


def _stalled_seconds(commander: Commander, roster: Roster, pace: ProgressClock, now: float) -> float | None:
    """Return for how long learning or all work has stood still, or None. Collectors go on a while without a learner."""
    under_way = _under_way(commander, roster, now)
    if commander.phase == "running" and not commander.plan.is_serial:
        quietest = _quietest_learner(commander, roster)
        pace.watch_learners(now, quietest.last_seen if quietest else None, is_learning="learn" in under_way)
        if (seconds := pace.learners_stalled_seconds(now)) is not None:
            return seconds
    return pace.stalled_seconds(now, under_way)


def _quietest_learner(commander: Commander, roster: Roster) -> Member | None:
    """Return the member of the team that was last heard from longest ago, or None if there is no team."""
    team = [roster.members[worker] for worker in commander.team.members] if commander.team else []
    return min(team, key=lambda member: member.last_seen, default=None)


def _under_way(commander: Commander, roster: Roster, now: float) -> set[str]:
    """Return the kinds of task that training may be waiting for, and whose holders are alive."""
    plan = commander.plan
    waits_for_evaluator = plan.is_serial or plan.settings.system.deterministic or commander.phase == "stopping"
    kinds: set[str] = set()
    for worker, state in commander.workers.items():
        member = roster.members[worker]
        if (waits_for_evaluator or not member.join.eval_only) and not roster.is_silent(member, now):
            kinds.update(lease.task.kind for lease in state.leases.values())
    return kinds


def _progress(commander: Commander) -> float | None:
    stop = commander.plan.settings.stop
    used = {key: getattr(commander.ledger, key) for key in ending.BUDGETS}
    used["env_steps"] = max(commander.ledger.env_steps, commander.ledger.learned_steps)
    shares = [amount / getattr(stop, key) for key, amount in used.items() if getattr(stop, key)]
    return min(1.0, max(shares)) if shares else None


def _describe_worker(member: Member, commander: Commander, roster: Roster, now: float) -> WorkerStatus:
    state, join = commander.workers.get(member.id), member.join
    is_collecting = state is not None and state.rank is not None and not commander.ledger.ended
    return WorkerStatus(
        name=join.name,
        role=join.role,
        host=join.host,
        pid=join.pid,
        transport=member.transport,
        envs=(member.seat.envs or member.seat.eval_envs) if member.seat else 0,
        eval_only=join.eval_only,
        tasks=[_describe_task(lease) for lease in state.leases.values()] if state else [],
        activity=roster.activity(member, now),
        steps_per_second=member.speed.steps_per_second(now) if is_collecting else None,
        lag=commander.ledger.version - state.version if state and state.version is not None else None,
        restarts=commander.ledger.restarts_by_name.get(join.name, 0),
    )


def _waiting_for(commander: Commander, roster: Roster, now: float) -> str:
    """Describe what has to happen before the next version, or before the run can end."""
    ledger, system = commander.ledger, commander.plan.settings.system
    if ledger.ended:
        return "nothing"
    if leases := commander.leases.of_kind("learn", "save"):
        return _holders(leases, commander, roster, now)
    learner = _quietest_learner(commander, roster)
    if learner is not None and commander.phase == "running" and roster.is_silent(learner, now):
        return f"{learner.label} ({roster.activity(learner, now)})"
    has_lost_learner = learner is None and commander.phase == "running" and bool(commander.leases.of_kind(*COLLECTING))
    if has_lost_learner or ledger.is_snapshot_lost or ending.may_learn(ledger, commander.plan):
        return _absent_learners(commander, roster, now)
    is_held_up = bool(ledger.evaluations_due) and (ledger.stop_reason in ending.BUDGETS or system.deterministic)
    is_held_up = is_held_up or ending.is_final_evaluation_due(ledger, commander.plan)
    if leases := commander.leases.of_kind(*(["evaluation"] if is_held_up else COLLECTING)):
        return _holders(leases, commander, roster, now)
    if system.deterministic and 0 < commander.speeds.size < system.collectors:
        return f"all {system.collectors} collectors of this deterministic run to join{_gone('collector', roster, now)}"
    if commander.plan.pacing.updates and not commander.learners:
        return _absent_learners(commander, roster, now)
    return _absent_collector(roster, now, evaluates=bool(commander.plan.pacing.updates))


def _holders(leases: list[Lease], commander: Commander, roster: Roster, now: float) -> str:
    """Describe the holders of these leases and their tasks, the silent holders first."""
    members = {id(state): roster.members[worker] for worker, state in commander.workers.items()}
    leases = sorted(leases, key=lambda lease: (not roster.is_silent(members[id(lease.holder)], now), lease.subject))
    named = [
        f"{lease.holder.name} to {_describe_task(lease)} ({roster.activity(members[id(lease.holder)], now)})"
        for lease in leases[:_NAMED_WORKERS]
    ]
    more = len(leases) - len(named)
    return "; ".join(named) + (f"; and {more} more" if more else "")


def _absent_learners(commander: Commander, roster: Roster, now: float) -> str:
    needed = commander.plan.settings.system.learners
    joined = [member for member in roster.members.values() if member.join.role == "learner"]
    if (missing := needed - len(joined)) > 0:
        count = "a" if needed == 1 else f"{missing} more" if joined else missing
        noun = "learners" if missing > 1 else "learner"
        return f"{count} {noun} to join{_gone('learner', roster, now)}"
    if (team := commander.team) is not None:
        member = roster.members[next(iter(team.untold or team.members))]
    else:
        member = next(member for member in joined if member.id not in commander.learners)
    return f"{member.label} ({roster.activity(member, now)})"


def _absent_collector(roster: Roster, now: float, *, evaluates: bool) -> str:
    for member in roster.members.values():
        if member.join.role == "collector" and (evaluates or not member.join.eval_only):
            return f"{member.label} ({roster.activity(member, now)})"
    return f"a collector to join{_gone('collector', roster, now)}"


def _gone(role: Role, roster: Roster, now: float) -> str:
    if (absence := roster.latest_absence(role)) is None:
        return ""
    how = f"has been silent for {now - absence.member.last_seen:.0f} s" if absence.is_lost else "has left"
    return f" ({absence.member.label} {how})"


def _describe_task(lease: Lease) -> str:
    if lease.task.kind in COLLECTING:
        return f"collect {lease.left:,} {lease.task.kind} of batch {lease.subject}"
    verb = {"evaluation": "evaluate", "learn": "learn", "save": "checkpoint"}[lease.task.kind]
    return f"{verb} version {lease.subject}"
