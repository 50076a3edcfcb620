"""Opens batches as the pacing allows, and shares them out among the collectors."""

from collections.abc import Collection

from muster.commander.leases import Hand, Lease
from muster.commander.ledger import Ledger, OpenBatch, add_up
from muster.commander.plan import Plan
from muster.core.messages import Collected, EpisodesTask

THIN_STEPS_PER_ENV = 16


def open_batches(ledger: Ledger, plan: Plan) -> None:
    """Open every batch whose version exists, within the budget. This is the only back-pressure."""
    pacing, budget = plan.pacing, plan.settings.stop.env_steps
    while ledger.version >= 0 and len(ledger.batches) <= pacing.max_lag:
        number = ledger.version + len(ledger.batches) + 1
        planned = ledger.learned_steps + sum(batch.size for batch in ledger.batches)
        size = pacing.steps or pacing.episodes
        if pacing.steps and budget is not None and budget - planned < 1.5 * size:
            size = budget - planned  # the budget is met exactly, and without a sliver of a last batch
        if size <= 0:
            return
        version = min(known for known in ledger.snapshots if known >= number - 1 - pacing.max_lag)
        ledger.batches.append(OpenBatch(number=number, env_steps=planned, size=size, version=version))


def share(batch: OpenBatch, hand: Hand, leases: Collection[Lease], collectors: Collection[Hand], plan: Plan) -> int:
    """How much of the batch to give this collector now. `leases` are those on the batch."""
    assert hand.rank is not None
    unassigned, system = batch.missing - sum(lease.left for lease in leases), plan.settings.system
    if not system.deterministic:
        return _share_by_speed(batch, unassigned, hand, collectors) if unassigned else 0
    if plan.pacing.episodes:
        return len(open_episodes(batch, hand, leases, plan))
    return 0 if hand.leases else min(unassigned, _equal_share(batch, hand.rank, system.collectors))


def open_episodes(batch: OpenBatch, hand: Hand, leases: Collection[Lease], plan: Plan) -> list[int]:
    """The numbers of the episodes that nobody has, and that this collector may play."""
    taken = {
        *batch.played,
        *(n for lease in leases if isinstance(lease.task, EpisodesTask) for n in lease.task.numbers),
    }
    system = plan.settings.system
    mine = range(hand.rank or 0, batch.size, system.collectors) if system.deterministic else range(batch.size)
    return [number for number in mine if number not in taken]


def _share_by_speed(batch: OpenBatch, unassigned: int, hand: Hand, collectors: Collection[Hand]) -> int:
    """A share that the collector should finish when the others finish theirs."""
    measured = [other for other in collectors if other.steps_per_second]
    per_env = sum(other.steps_per_second or 0 for other in measured) / sum(map(_envs, measured)) if measured else 1

    def speed(collector: Hand) -> float:
        return collector.steps_per_second or per_env * _envs(collector)

    share = batch.size * speed(hand) / sum(map(speed, collectors))
    share = max(1, round(share / _envs(hand))) * _envs(hand)
    return unassigned if unassigned < 1.25 * share else share


def _equal_share(batch: OpenBatch, rank: int, collectors: int) -> int:
    """What is left of this rank's fixed quota, in a deterministic run."""
    quota = batch.size // collectors + (rank < batch.size % collectors)
    return min(quota - batch.done_by_rank.get(rank, 0), batch.missing)


def credit(batch: OpenBatch, lease: Lease, result: Collected) -> None:
    """Add accepted work to its batch, and update the estimate of the collector's speed."""
    hand, amount = lease.hand, result.steps
    assert hand.rank is not None
    if isinstance(lease.task, EpisodesTask):
        batch.played += lease.task.numbers
        amount = lease.left
    lease.left -= amount
    if result.fragment is not None:
        batch.fragments[result.fragment] = result.steps
    batch.done_by_rank[hand.rank] = batch.done_by_rank.get(hand.rank, 0) + amount
    batch.episodes += result.episodes
    add_up(batch.seconds, result.seconds)
    for name, (total, count) in result.tallies.items():
        before = batch.tallies.get(name, (0.0, 0))
        batch.tallies[name] = (before[0] + total, before[1] + count)
    if result.steps and (busy := result.seconds.get("env", 0) + result.seconds.get("acting", 0)) > 0:
        speed = result.steps / busy
        hand.steps_per_second = 0.7 * (hand.steps_per_second or speed) + 0.3 * speed


def thin_batch_warning(plan: Plan, collectors: Collection[Hand]) -> str | None:
    envs = sum(map(_envs, collectors))
    if plan.pacing.is_replayed or plan.pacing.episodes or plan.pacing.steps >= THIN_STEPS_PER_ENV * envs:
        return None
    return (
        f"A batch of {plan.pacing.steps} steps is spread over {envs} envs, so each gives under "
        f"{THIN_STEPS_PER_ENV} steps to it. Raise policy.collect.steps, or use fewer envs."
    )


def _envs(hand: Hand) -> int:
    assert hand.seat is not None
    return hand.seat.envs
