"""Opens batches as the pacing allows, and shares them out among the collectors."""

from collections.abc import Iterable

from muster.commander.speeds import Crew
from muster.commander.leases import Hand, Leases
from muster.commander.ledger import Ledger, OpenBatch, Receipt, add_up
from muster.commander.plan import Plan
from muster.core.protocol.messages import EpisodesTask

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


def unassigned(batch: OpenBatch, leases: Leases) -> int:
    return batch.missing - leases.owed(batch.number)


def steps_for(hand: Hand, batch: OpenBatch, leases: Leases, crew: Crew, plan: Plan) -> int:
    """How many steps of the batch to give this collector now."""
    assert hand.rank is not None
    left, system = unassigned(batch, leases), plan.settings.system
    if not system.deterministic:
        return _share_by_speed(hand, batch, left, crew, plan)
    return 0 if hand.leases else min(left, _equal_share(batch, hand.rank, system.collectors))


def episodes_for(hand: Hand, batch: OpenBatch, leases: Leases, crew: Crew, plan: Plan) -> list[int]:
    """The numbers of the episodes of the batch to give this collector now."""
    assert hand.rank is not None
    taken, system = set(batch.played), plan.settings.system
    for lease in leases.of_kind("episodes"):
        if lease.subject == batch.number and isinstance(lease.task, EpisodesTask):
            taken.update(lease.task.numbers)
    mine = range(hand.rank, batch.size, system.collectors) if system.deterministic else range(batch.size)
    free = [number for number in mine if number not in taken]
    return free if system.deterministic else free[: _share_by_speed(hand, batch, len(free), crew, plan)]


def _share_by_speed(hand: Hand, batch: OpenBatch, left: int, crew: Crew, plan: Plan) -> int:
    """A share that the collector should finish when the others finish theirs."""
    share = batch.size * crew.share_of(hand, expected=plan.settings.system.collectors)
    share = max(1, round(share / hand.envs)) * hand.envs
    return left if left < 1.25 * share else share


def _equal_share(batch: OpenBatch, rank: int, collectors: int) -> int:
    """What is left of this rank's fixed quota, in a deterministic run."""
    quota = batch.size // collectors + (rank < batch.size % collectors)
    return min(quota - batch.done_by_rank.get(rank, 0), batch.missing)


def credit(ledger: Ledger, receipt: Receipt) -> None:
    """Add accepted work to its batch, and to the run's counters."""
    batch, result = next(batch for batch in ledger.batches if batch.number == receipt.batch), receipt.result
    ledger.env_steps += result.steps
    ledger.episodes += result.episodes
    if result.fragment is not None:
        batch.fragments[result.fragment] = result.steps
    batch.played += receipt.numbers
    batch.done_by_rank[receipt.rank] = batch.done_by_rank.get(receipt.rank, 0) + receipt.amount
    batch.episodes += result.episodes
    add_up(batch.seconds, result.seconds)
    for name, (total, count) in result.tallies.items():
        before = batch.tallies.get(name, (0.0, 0))
        batch.tallies[name] = (before[0] + total, before[1] + count)


def with_receipts(ledger: Ledger, receipts: Iterable[Receipt]) -> Ledger:
    """A stored ledger, with the work that was accepted after it was stored."""
    for receipt in receipts:
        credit(ledger, receipt)
    return ledger


def thin_batch_warning(plan: Plan, envs: int) -> str | None:
    if plan.pacing.is_replayed or plan.pacing.episodes or plan.pacing.steps >= THIN_STEPS_PER_ENV * envs:
        return None
    return (
        f"A batch of {plan.pacing.steps} steps is spread over {envs} envs, so each gives under "
        f"{THIN_STEPS_PER_ENV} steps to it. Raise policy.collect.steps, or use fewer envs."
    )
