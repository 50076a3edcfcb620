"""Which snapshots a run still needs, and how it goes on without one."""

from muster.commander import league
from muster.commander.ledger import Ledger, Score
from muster.commander.plan import Plan


def forget_unused(ledger: Ledger, plan: Plan, in_use: list[str]) -> None:
    collecting = {batch.version for batch in ledger.batches}
    collecting |= {*range(ledger.version - plan.pacing.max_lag, ledger.version + 1)}
    names = {ledger.snapshots.get(version) for version in collecting}
    ledger.acting = {name: acting for name, acting in ledger.acting.items() if name in names}
    needed = {*ledger.evaluations_due, *ledger.policies_due, *collecting}
    needed |= {ledger.best_score.version} if ledger.best_score else set()
    pool = league.needed_snapshots(ledger) | set(in_use)
    ledger.snapshots = {
        version: name for version, name in ledger.snapshots.items() if version in needed or name in pool
    }


def lose(ledger: Ledger, version: int) -> None:
    """Handle a lost snapshot: have the newest version made again, or use the newest in place of an older one."""
    if version == ledger.version:
        ledger.is_snapshot_lost = True
        return
    _replace_opponent(ledger, ledger.snapshots.pop(version), None)
    if ledger.league is not None:
        league.remove(ledger.league, version)
    ledger.policies_due.pop(version, None)
    for batch in ledger.batches:
        if batch.version == version:
            batch.version = ledger.version
    if version in ledger.evaluations_due:
        ledger.evaluations_due.remove(version)
        ledger.skipped_evaluations += 1


def take_remade(ledger: Ledger, name: str) -> None:
    """Record the file that replaces the newest version's lost snapshot."""
    _replace_opponent(ledger, ledger.snapshots[ledger.version], name)
    ledger.snapshots[ledger.version], ledger.is_snapshot_lost = name, False
    if ledger.league is not None:
        for member in ledger.league.members:
            member.snapshot = ledger.snapshots[member.version]


def _replace_opponent(ledger: Ledger, lost: str, name: str | None) -> None:
    """Replace a lost opponent's snapshot in the open batches. If `name` is None, its games go to self-play."""
    for batch in ledger.batches:
        if batch.orders is not None:
            kept = [each for each in batch.orders.opponents if name or each.snapshot != lost]
            kept = [each.model_copy(update={"snapshot": name}) if each.snapshot == lost else each for each in kept]
            batch.orders = batch.orders.model_copy(update={"opponents": kept})


def replace_best(ledger: Ledger, earlier: tuple[Score, str] | None) -> None:
    """Forget the best score, as a remade snapshot may differ from the scored one. Fall back to `earlier`, if any."""
    ledger.best_score = ledger.last_score = ledger.final_row = None
    if earlier is not None:
        ledger.best_score, name = earlier
        ledger.snapshots[ledger.best_score.version] = name
    ledger.evaluated_steps = 0  # so an evaluation is due
