"""Describes the state of a run for people: its summary, its workers, and what it is waiting for."""

from collections.abc import Iterator

from muster.commander import ending
from muster.commander.commander import Commander
from muster.commander.leases import COLLECTING, Lease
from muster.coordinator.bottleneck import find_bottleneck
from muster.coordinator.roster import Member, Roster
from muster.core.folder import RunFolder
from muster.core.messages import ENV_RESTART
from muster.core.status import Summary, WorkerStatus

_NAMED_WORKERS = 3


def summarize(commander: Commander, folder: RunFolder) -> Summary:
    ledger = commander.ledger
    best, failure = ledger.best_score, ledger.failure
    counters = {
        "stop_reason",
        "env_steps",
        "episodes",
        "updates",
        "dropped_steps",
        "restarts",
        "env_restarts",
        "skipped_evaluations",
        "cut_eval_episodes",
        "changes",
    }
    return Summary(
        **{name: getattr(ledger, name) for name in counters},
        name=commander.plan.settings.name,
        dir=str(folder.path),
        error=failure.cause if failure else None,
        exit_status=failure.exit_status if failure else 128 + ledger.signal if ledger.signal else 0,
        version=ledger.version,
        best_eval_return=best.mean_return if best else None,
        best_version=best.version if best else None,
        seconds=ledger.seconds,
        steps_per_second=ledger.learned_steps / ledger.learned_seconds if ledger.learned_seconds else 0,
        phase_seconds=dict(sorted(ledger.phase_seconds.items())),
        bottleneck=find_bottleneck(ledger.phase_seconds, commander.plan),
        warnings=list(_warnings(commander)),
    )


def _warnings(commander: Commander) -> Iterator[str]:
    ledger = commander.ledger
    if ledger.env_restarts:
        first = f" The first: {ledger.warnings[ENV_RESTART]}" if ENV_RESTART in ledger.warnings else ""
        yield f"Env failures: {ledger.env_restarts:,}. Each lost its step, and the env was restarted.{first}"
    if ledger.dropped_steps:
        yield f"{ledger.dropped_steps:,} env steps were dropped, as their files were missing or damaged."
    if ledger.cut_eval_episodes:
        yield (
            f"Evaluation episodes that were cut before they ended: {ledger.cut_eval_episodes:,}. "
            "policy.eval.max_episode_steps sets the limit."
        )
    is_built_in = str(commander.plan.settings.policy["type"]).isalnum()  # another may have an optimizer of its own
    if ledger.ended and ledger.stop_reason in ending.BUDGETS and not ledger.updates and is_built_in:
        yield "The run made no update: its budget went to the warm-up, or to the batch that only fits the statistics."
    yield from (text for topic, text in ledger.warnings.items() if text and topic != ENV_RESTART)


def progress(commander: Commander) -> float | None:
    stop = commander.plan.settings.stop
    shares = [getattr(commander.ledger, key) / limit for key in ending.BUDGETS if (limit := getattr(stop, key))]
    return min(1.0, max(shares)) if shares else None


def describe_worker(member: Member, commander: Commander, roster: Roster) -> WorkerStatus:
    hand, join = commander.hands.get(member.id), member.join
    return WorkerStatus(
        name=join.name,
        role=join.role,
        host=join.host,
        pid=join.pid,
        transport=member.transport,
        envs=(member.seat.envs or member.seat.eval_envs) if member.seat else 0,
        eval_only=join.eval_only,
        tasks=[_describe_task(lease) for lease in hand.leases.values()] if hand else [],
        activity=member.activity,
        steps_per_second=hand.steps_per_second if hand else None,
        lag=commander.ledger.version - hand.version if hand and hand.version is not None else None,
        restarts=roster.losses[join.name],
    )


def waiting_for(commander: Commander, roster: Roster) -> str:
    """What has to happen before the next version, or before the run can end."""
    ledger, system = commander.ledger, commander.plan.settings.system
    if ledger.ended:
        return "nothing"
    if leases := commander.leases.of_kind("learn", "save"):
        return _holders(leases, commander, roster)
    if ledger.is_snapshot_lost or ending.may_learn(ledger, commander.plan):
        return _absent_learners(commander, roster)
    is_held_up = ledger.evaluations_due and (ledger.stop_reason in ending.BUDGETS or system.deterministic)
    if leases := commander.leases.of_kind(*(["evaluation"] if is_held_up else COLLECTING)):
        return _holders(sorted(leases, key=lambda lease: lease.subject), commander, roster)
    if system.deterministic and 0 < commander.crew.size < system.collectors:
        return f"all {system.collectors} collectors of this deterministic run to join"
    return _absent_collector(roster)


def _holders(leases: list[Lease], commander: Commander, roster: Roster) -> str:
    activities = {id(hand): roster.members[worker].activity for worker, hand in commander.hands.items()}
    named = [
        f"{lease.hand.name} to {_describe_task(lease)} ({activities[id(lease.hand)]})"
        for lease in leases[:_NAMED_WORKERS]
    ]
    more = len(leases) - len(named)
    return "; ".join(named) + (f"; and {more} more" if more else "")


def _absent_learners(commander: Commander, roster: Roster) -> str:
    needed = commander.plan.settings.system.learners
    joined = [member for member in roster.members.values() if member.join.role == "learner"]
    if (missing := needed - len(joined)) > 0:
        count = f"{missing} more" if joined else missing
        return "a learner to join" if needed == 1 else f"{count} learner{'s' * (missing > 1)} to join"
    if (group := commander.group) is not None:
        member = roster.members[next(iter(group.untold or group.members))]
    else:
        member = next(member for member in joined if member.id not in commander.learners)
    return f"{member.label} ({member.activity})"


def _absent_collector(roster: Roster) -> str:
    for member in roster.members.values():
        if member.join.role == "collector" and not member.join.eval_only:
            return f"{member.label} ({member.activity})"
    return "a collector to join"


def _describe_task(lease: Lease) -> str:
    if lease.task.kind in COLLECTING:
        return f"collect {lease.left:,} {lease.task.kind} of batch {lease.subject}"
    verb = {"evaluation": "evaluate", "learn": "learn", "save": "checkpoint"}[lease.task.kind]
    return f"{verb} version {lease.subject}"
