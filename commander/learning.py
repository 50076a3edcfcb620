"""The learner's next task, and what its result changes in the ledger."""

from collections.abc import Iterator

from muster.commander import constraints, ending, evaluations, league, rows, snapshots
from muster.commander.ledger import Ledger
from muster.commander.plan import Plan
from muster.core.protocol.messages import Checkpoint, Learned, LearnTask, Lesson, Saved, SaveTask
from muster.core.system.seeding import derive_seed


def next_task(ledger: Ledger, plan: Plan, ids: Iterator[str]) -> LearnTask | SaveTask | None:
    newest = ledger.checkpoints[0].files[0] if ledger.checkpoints else None
    if ending.may_learn(ledger, plan):
        lesson, is_due = _next_lesson(ledger, plan), _is_checkpoint_due(ledger, plan)
        return LearnTask(id=next(ids), lesson=lesson, checkpoint=is_due, newest_checkpoint=newest)
    is_lost = ledger.is_snapshot_lost
    if is_lost or (ledger.stop_reason is not None and ending.is_unsaved(ledger)):
        return SaveTask(id=next(ids), version=ledger.version, snapshot=is_lost, newest_checkpoint=newest)
    return None


def record(ledger: Ledger, plan: Plan, lesson: Lesson, result: Learned) -> tuple[Lesson | None, rows.Row | None]:
    """Record a learned lesson. Return it as it would be redone, and its row of metrics. Version 0 has neither."""
    ledger.version, ledger.snapshots[lesson.version] = lesson.version, result.snapshot
    if result.acting is not None:
        ledger.acting[result.snapshot] = result.acting
    ledger.updates += result.updates
    ledger.last_updates, ledger.learned_seconds = result.updates, ledger.seconds
    if result.checkpoint is not None:
        _add_checkpoint(ledger, plan, result.checkpoint)
    if lesson.version == 0:
        ledger.prior_steps = result.prior_steps
        league.begin(ledger, plan)
        return None, None
    batch = ledger.batches.pop(0)
    before = ledger.learned_steps
    ledger.initial_updates += batch.updates
    ledger.learned_steps += batch.updates if plan.pacing.updates else batch.steps
    used = {name: batch.fragments[name] for name in lesson.fragments if name not in result.dropped}
    ledger.dropped_steps += batch.steps - sum(used.values())
    row = rows.learn_row(ledger, plan, batch, lesson, result) | league.record(ledger, plan, batch)
    if plan.settings.system.deterministic:  # how far collecting has run ahead is a matter of timing
        row["episodes"] -= sum(later.episodes for later in ledger.batches)
    every = plan.settings.checkpoint.policy_every_steps
    if every and ledger.learned_steps // every > before // every:
        ledger.policies_due[lesson.version] = ledger.learned_steps
    ledger.episode_return = row.get("episode_return", ledger.episode_return)
    constraints.steer(ledger, plan, batch)
    evaluations.consider(ledger, plan)
    steps = {name: count for name, count in batch.fragments.items() if name not in result.dropped}
    return lesson.model_copy(update={"fragments": list(used), "fragment_steps": steps}), row


def record_saved(ledger: Ledger, plan: Plan, result: Saved) -> None:
    """Record a checkpoint, and the steps found missing while redoing lessons, each counted only once."""
    for version, steps in result.dropped_steps.items():
        counted = ledger.dropped_in_redo.get(version, 0)
        ledger.dropped_steps += max(0, steps - counted)
        ledger.dropped_in_redo[version] = max(steps, counted)
    if result.snapshot is not None and result.checkpoint.version == ledger.version:
        snapshots.take_remade(ledger, result.snapshot)
    _add_checkpoint(ledger, plan, result.checkpoint)


def _add_checkpoint(ledger: Ledger, plan: Plan, checkpoint: Checkpoint) -> None:
    """Add a checkpoint, and drop any of a later version: the learner fell back past those, as damaged."""
    older = [known for known in ledger.checkpoints if known.version < checkpoint.version]
    ledger.checkpoints = [checkpoint, *older][: plan.settings.checkpoint.keep]
    ledger.checkpoint_seconds, ledger.checkpoint_updates = ledger.seconds, ledger.updates
    oldest = ledger.checkpoints[-1].version
    ledger.dropped_in_redo = {version: n for version, n in ledger.dropped_in_redo.items() if version > oldest}


def _next_lesson(ledger: Ledger, plan: Plan) -> Lesson:
    """Return the next lesson. It depends on the ledger alone, so a task that is handed out again is the same."""
    version = ledger.version + 1
    seed = derive_seed(plan.settings.seed, "learn", version)
    if version == 0:
        return Lesson(version=0, env_steps=0, fragments=[], command={}, seed=seed)
    batch = ledger.batches[0]
    budget = plan.settings.stop.updates
    return Lesson(
        version=version,
        env_steps=ledger.env_steps if plan.pacing.updates else batch.env_steps + batch.steps,
        fragments=[] if batch.is_dropped else list(batch.fragments),
        command=batch.command,
        seed=seed,
        updates_left=None if budget is None else max(0, budget - ledger.updates),
        has_no_batch=bool(batch.updates) and not batch.is_dropped,
        prices=batch.orders.prices if batch.orders else {},
    )


def _is_checkpoint_due(ledger: Ledger, plan: Plan) -> bool:
    every = plan.settings.checkpoint
    seconds = ledger.seconds - ledger.checkpoint_seconds
    updates = ledger.updates + ledger.last_updates - ledger.checkpoint_updates
    return (
        not ledger.checkpoints
        or (every.every_seconds is not None and seconds >= every.every_seconds)
        or (every.every_updates is not None and updates >= every.every_updates)
    )
