"""Which versions are evaluated, and which of them is best."""

from muster.commander import ending, rows
from muster.commander.ledger import Ledger, Score
from muster.commander.plan import Plan
from muster.core.protocol.messages import EpisodesTask, Played
from muster.core.system.errors import ConfigError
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
    """The final evaluation's seeds follow on from those of the others."""
    seeds = evaluation_seeds(plan.settings.seed, plan.eval_episodes + plan.final_episodes)
    if is_final := not ending.is_evaluation_due(ledger):
        assert ledger.best_score is not None
        version, seeds = ledger.best_score.version, seeds[plan.eval_episodes :]
    else:
        version, seeds = ledger.evaluations_due[0], seeds[: plan.eval_episodes]
    return EpisodesTask(id=task, snapshot=ledger.snapshots[version], version=version, seeds=seeds, is_final=is_final)


def record(ledger: Ledger, plan: Plan, task: EpisodesTask, result: Played) -> rows.Row | None:
    """Returns the row of metrics. The final evaluation has none, as it is no point of the learning curve.

    A tie goes to the later version, which has had more training.
    """
    ledger.cut_eval_episodes += result.cut
    if task.is_final:
        ledger.final_row = {"version": task.version} | rows.eval_metrics(task, result)
        return None
    row = rows.eval_row(ledger, task, result)
    if (score := score_of(row, plan)) is None:
        raise ConfigError(
            f"policy.eval.score: the evaluation of version {task.version} has no {plan.eval_score}, as the info of "
            "none of its steps had that number. The env must give it in every evaluation."
        )
    ledger.evaluations_due.remove(task.version)
    ledger.last_score = score
    if ledger.best_score is None or score.score >= ledger.best_score.score:
        ledger.best_score = score
    return row


def score_of(row: rows.Row, plan: Plan) -> Score | None:
    if (value := row.get(name := plan.eval_score.removeprefix("-"))) is None:
        return None
    return Score(
        version=row["version"], mean_return=row["eval_return"], value=value if name == plan.eval_score else -value
    )
