"""Which versions are evaluated, and which of them is best."""

from muster.commander import rows
from muster.commander.ledger import Ledger, Score
from muster.commander.plan import Plan
from muster.core.protocol.messages import EpisodesTask, Played
from muster.core.system.seeding import evaluation_seeds


def consider(ledger: Ledger, plan: Plan, *, is_last: bool = False) -> None:
    """Queue the newest version if it is due. It takes the place of one that was waiting."""
    every = plan.eval_every_steps
    if every is None or ledger.version < 0:
        return
    is_due = is_last or ledger.learned_steps // every > ledger.evaluated_steps // every
    is_scored = ledger.last_score is not None and ledger.last_score.version == ledger.version
    if is_due and not is_scored and ledger.version not in ledger.evaluations_due:
        ledger.skipped_evaluations += len(ledger.evaluations_due[1:])
        ledger.evaluations_due[1:] = [ledger.version]
        ledger.due_steps = {due: ledger.due_steps.get(due, ledger.learned_steps) for due in ledger.evaluations_due}
        ledger.evaluated_steps = ledger.learned_steps


def next_task(ledger: Ledger, plan: Plan, task: str) -> EpisodesTask:
    version, seeds = ledger.evaluations_due[0], evaluation_seeds(plan.settings.seed, plan.eval_episodes)
    return EpisodesTask(id=task, snapshot=ledger.snapshots[version], version=version, seeds=seeds)


def record(ledger: Ledger, task: EpisodesTask, result: Played) -> rows.Row:
    """A tie goes to the later version, which has had more training."""
    ledger.evaluations_due.remove(task.version)
    ledger.cut_eval_episodes += result.cut
    row = rows.eval_row(ledger, task, result)
    score = ledger.last_score = Score(version=task.version, mean_return=row["eval_return"])
    if ledger.best_score is None or score.mean_return >= ledger.best_score.mean_return:
        ledger.best_score = score
    return row
