"""Opens batches as the pacing allows, and shares them out among the collectors."""

from collections.abc import Iterable, Sequence
from typing import Any

from muster.commander.leases import Leases, WorkerState
from muster.commander.ledger import Ledger, OpenBatch, Receipt, add_up
from muster.commander.plan import Plan
from muster.commander.speeds import CollectorSpeeds
from muster.core.protocol.messages import EpisodesTask, Record, StepsTask, Task
from muster.core.system.seeding import derive_seed

THIN_STEPS_PER_ENV = 16
_INITIAL_UPDATES_AT_ONCE = 250
"""The most initial updates in one version. A run can be stopped and checkpointed between two versions."""


def open_batches(ledger: Ledger, plan: Plan) -> None:
    """Open every batch whose version exists, within the budget. This is the only back-pressure."""
    pacing, budget = plan.pacing, plan.settings.stop.env_steps
    if (left := pacing.initial_updates - ledger.initial_updates) > 0 and not ledger.env_steps:
        if ledger.version >= 0 and not ledger.batches:
            updates, version = min(left, _INITIAL_UPDATES_AT_ONCE), ledger.version
            ledger.batches.append(OpenBatch(number=version + 1, env_steps=0, size=0, updates=updates, version=version))
        return
    while ledger.version >= 0 and len(ledger.batches) <= pacing.max_lag:
        number = ledger.version + len(ledger.batches) + 1
        planned = ledger.learned_steps + sum(batch.size for batch in ledger.batches)
        size = pacing.size
        first = 0 if ledger.learned_steps else ledger.version
        if pacing.unit.has_steps and budget is not None and budget - planned < 1.5 * size:
            size = budget - planned  # the budget is met exactly, and without a sliver of a last batch
        if size <= 0:
            break
        version = min(known for known in ledger.snapshots if known >= max(first, number - 1 - pacing.max_lag))
        size, updates = (0, size) if pacing.updates else (size, 0)
        ledger.batches.append(OpenBatch(number=number, env_steps=planned, size=size, updates=updates, version=version))


def fit_to_budget(ledger: Ledger, plan: Plan, leases: Leases) -> None:
    """Take out of the last open batch what the earlier ones have run over, or what a resume has cut the budget by."""
    budget, system = plan.settings.stop.env_steps, plan.settings.system
    if budget is None or not ledger.batches or ledger.batches[-1].updates or not plan.pacing.steps:
        return
    if not system.deterministic or system.collectors == 1:  # or else its size would be a matter of timing
        last = ledger.batches[-1]
        excess = _steps_up_to(last, ledger) - budget
        last.size -= max(0, min(excess, unassigned(last, leases), last.size - 1))


def unassigned(batch: OpenBatch, leases: Leases) -> int:
    return batch.missing - leases.owed(batch.number)


def share_for(
    state: WorkerState, batch: OpenBatch, leases: Leases, speeds: CollectorSpeeds, plan: Plan
) -> Sequence[int]:
    """Return this collector's share of the batch now: the numbers of episodes, or as many numbers as steps."""
    assert state.rank is not None
    system = plan.settings.system
    if plan.pacing.unit.has_steps:
        free: Sequence[int] = range(unassigned(batch, leases))
        if system.deterministic:
            return free[: 0 if state.leases else max(0, _equal_share(batch, state.rank, system.collectors))]
    else:
        taken = set(batch.played)
        for lease in leases.of_kind("episodes"):
            if lease.subject == batch.number and isinstance(lease.task, EpisodesTask):
                taken.update(lease.task.numbers)
        free = [number for number in range(batch.size) if number not in taken]
        if system.deterministic:
            return [number for number in free if number % system.collectors == state.rank]
    return free[: _share_by_speed(state, batch, len(free), speeds, plan)]


def task_for(share: Sequence[int], state: WorkerState, batch: OpenBatch, ledger: Ledger, plan: Plan, task: str) -> Task:
    assert batch.orders is not None
    terms: dict[str, Any] = {"id": task, "version": batch.version, "snapshot": ledger.snapshots[batch.version]}
    terms |= {"command": batch.command, "controls": batch.orders.controls}
    seed = plan.settings.seed
    if plan.pacing.unit.has_steps:
        turn = (batch.number, str(state.rank), batch.done_by_rank.get(state.rank or 0, 0), len(state.leases))
        if ledger.prior_steps:  # or a run of the same seed as its source would pay for the same steps again
            seed = derive_seed(seed, "after", ledger.prior_steps)
        seed = derive_seed(seed, "collect", *turn)
        spare = _spare_steps(state, batch, ledger, plan)
        terms |= {"acting": ledger.acting.get(terms["snapshot"]), "opponents": batch.orders.opponents}
        return StepsTask(steps=len(share), spare_steps=spare, seed=seed, **terms)
    seeds = [derive_seed(seed, "episode", batch.number, number // plan.pacing.episodes_per_seed) for number in share]
    return EpisodesTask(kind="episodes", numbers=list(share), seeds=seeds, **terms)


def _spare_steps(state: WorkerState, batch: OpenBatch, ledger: Ledger, plan: Plan) -> int:
    """Return how far a vector env, whose rows step together, may overrun a task, so that `max_lag` holds.

    A replay has no such promise, and needs rounds of exactly their size.
    """
    if not plan.settings.env.is_vector or plan.pacing.is_replayed:
        return 0
    budget = plan.settings.stop.env_steps
    return state.envs if budget is None else max(0, min(state.envs, budget - _steps_up_to(batch, ledger)))


def _steps_up_to(last: OpenBatch, ledger: Ledger) -> int:
    """Return the env steps that the run will have learned from, once it has learned from this batch."""
    return ledger.learned_steps + sum(each.size + each.overrun for each in ledger.batches if each.number <= last.number)


def _share_by_speed(state: WorkerState, batch: OpenBatch, left: int, speeds: CollectorSpeeds, plan: Plan) -> int:
    """Return a share that the collector should finish when the others finish theirs."""
    share = batch.size * speeds.share_of(state, expected=plan.settings.system.collectors)
    share = max(1, round(share / state.envs)) * state.envs
    return left if left < 1.25 * share else share


def _equal_share(batch: OpenBatch, rank: int, collectors: int) -> int:
    """Return what is left of this rank's fixed quota, in a deterministic run."""
    quota = batch.size // collectors + (rank < batch.size % collectors)
    return min(quota - batch.done_by_rank.get(rank, 0), batch.missing)


def credit(ledger: Ledger, receipt: Receipt) -> None:
    """Add accepted work to its batch, and to the run's counters."""
    batch, result = next(batch for batch in ledger.batches if batch.number == receipt.batch), receipt.result
    ledger.env_steps += result.steps
    ledger.episodes += result.episodes
    ledger.longest_episode = max(ledger.longest_episode, result.longest_episode)
    if result.fragment is not None:
        batch.fragments[result.fragment] = result.steps
    batch.collected_seconds = receipt.seconds
    batch.played += receipt.numbers
    batch.overrun += receipt.overrun
    if result.oldest_version is not None:
        known = batch.version if batch.oldest_version is None else batch.oldest_version
        batch.oldest_version = min(known, result.oldest_version)
    batch.done_by_rank[receipt.rank] = batch.done_by_rank.get(receipt.rank, 0) + receipt.amount
    batch.episodes += result.episodes
    batch.agent_steps += result.agent_steps
    ledger.agent_steps += result.agent_steps
    add_up(batch.seconds, result.seconds)
    for name, games in result.games.items():
        batch.games[name] = batch.games.get(name, Record()) + games
    for name, (total, count) in result.tallies.items():
        before = batch.tallies.get(name, (0.0, 0))
        batch.tallies[name] = (before[0] + total, before[1] + count)
        if (end := name.removeprefix("episode_end/")) != name:
            ledger.episode_ends[end] = ledger.episode_ends.get(end, 0) + round(total)


def with_receipts(ledger: Ledger, receipts: Iterable[Receipt]) -> Ledger:
    """Return a stored ledger, with the work that was accepted after it was stored."""
    for receipt in receipts:
        credit(ledger, receipt)
    return ledger


def thin_batch_warning(plan: Plan, envs: int) -> str | None:
    if envs == 1 or plan.settings.env.is_external:  # an external seat's envs are only the most that may come
        return None
    if plan.pacing.is_replayed or not plan.pacing.steps or plan.pacing.size >= THIN_STEPS_PER_ENV * envs:
        return None
    return (
        f"A batch of {plan.pacing.steps} steps is spread over {envs} envs, so each gives under "
        f"{THIN_STEPS_PER_ENV} steps to it. Raise policy.collect.steps, or use fewer envs."
    )
