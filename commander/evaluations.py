"""Which versions are evaluated, and which of them is best."""

import math
from collections.abc import Iterator

from muster.commander import constraints, ending, league, rows
from muster.commander.ledger import Ledger, Score
from muster.commander.plan import Plan
from muster.core.protocol.messages import EpisodesTask, Played
from muster.core.system.errors import ConfigError
from muster.core.system.seeding import evaluation_seeds

_MEMBERS_TO_PLAY = 3


def consider(ledger: Ledger, plan: Plan, *, is_last: bool = False) -> None:
    """Queue the newest version for evaluation if it is due, replacing any version that was waiting."""
    every = plan.eval_every_steps
    if every is None or ledger.version < 0:
        return
    is_due = is_last or ledger.learned_steps // every > ledger.evaluated_steps // every
    is_scored = ledger.last_score is not None and ledger.last_score.version == ledger.version
    if is_due and not is_scored and ledger.version not in (*ledger.evaluations_due, ledger.unscored_version):
        ledger.skipped_evaluations += len(ledger.evaluations_due[1:])
        ledger.evaluations_due[1:] = [ledger.version]
        ledger.due_steps = {due: ledger.due_steps.get(due, ledger.learned_steps) for due in ledger.evaluations_due}
        ledger.due_updates = {due: ledger.due_updates.get(due, ledger.updates) for due in ledger.evaluations_due}
        ledger.evaluated_steps = ledger.learned_steps


def next_task(ledger: Ledger, plan: Plan, task: str) -> EpisodesTask:
    """Build the task for the evaluation that is due. The final evaluation gets seeds that no other has used."""
    seeds = evaluation_seeds(plan.settings.seed, plan.eval_episodes + plan.final_episodes)
    is_final = not ending.is_evaluation_due(ledger)
    if is_final:
        assert ledger.best_score is not None
        version, seeds = ledger.best_score.version, seeds[plan.eval_episodes :]
    else:
        version, seeds = ledger.evaluations_due[0], seeds[: plan.eval_episodes]
    best = ledger.best_score
    members = [] if is_final else _strongest_members(ledger, plan, version)
    return EpisodesTask(
        id=task,
        snapshot=ledger.snapshots[version],
        version=version,
        seeds=seeds,
        is_final=is_final,
        lowest_return=ledger.lowest_eval_return,
        members=members,
        rival=ledger.snapshots[best.version] if members and best else None,
    )


def cut_advice(plan: Plan) -> str:
    if plan.settings.stop.simulator_steps is None:
        return "policy.eval.max_episode_steps sets the limit."
    return "policy.eval.max_episode_steps sets the limit, and has stop.simulator_steps keep room for that many."


def most_rounds(plan: Plan) -> int:
    """Return how often an evaluation may play its seeds: in a league, it and its rival also play members."""
    return 3 if plan.settings.league is not None and plan.best_by == "league" else 1


def _strongest_members(ledger: Ledger, plan: Plan, version: int) -> list[str]:
    """Pick the pool's newest member and those that lately beat the policy most, other than this version itself."""
    if ledger.league is None or plan.best_by != "league":
        return []
    *older, newest = [member for member in ledger.league.members if member.version != version] or ledger.league.members
    chances = league.chances(ledger.league)
    older.sort(key=lambda member: chances[member.name], reverse=True)
    return [member.snapshot for member in (newest, *older)][:_MEMBERS_TO_PLAY]


def warnings_of(ledger: Ledger, task: EpisodesTask, result: Played) -> Iterator[tuple[str, str]]:
    """Yield the topic and the text of each warning about an evaluation."""
    if len(result.failed_seeds) == len(result.returns):
        yield "no score", f"Every episode failed in an evaluation of version {task.version}, which has no score."
    elif result.failed_seeds:
        seed = result.failed_seeds[0]
        text = f"The env failed twice in the evaluation episode with seed {seed}, which counts as the worst."
        yield "failed episodes", f"{text} To repeat it, give `muster eval` --seed {seed} --episodes 1."
    for key in constraints.not_given(ledger, result):
        text = f"No step had {key!r} in its info in the evaluation of version {task.version}, so its cost counts as 0."
        yield f"no cost/{key}", f"{text} If that is right, give it at each step, even where it is 0."


def record(ledger: Ledger, plan: Plan, task: EpisodesTask, result: Played) -> rows.Row | None:
    """Record an evaluation and return its metrics row. The final one has none, nor has one that gave no score."""
    constraints.check_given(ledger, result)
    ledger.cut_eval_episodes += result.cut
    ledger.longest_episode = max(ledger.longest_episode, result.longest_episode)
    ledger.failed_eval_episodes += len(result.failed_seeds)
    if len(result.failed_seeds) == len(result.returns):  # returns that have all broken off are no score
        if task.is_final:
            ledger.is_final_skipped = True
        else:
            ledger.evaluations_due.remove(task.version)
            ledger.unscored_version = task.version
        return None
    known = [] if ledger.lowest_eval_return is None else [ledger.lowest_eval_return]
    ledger.lowest_eval_return = min(result.returns + known)
    if task.is_final:
        ledger.final_row = {"version": task.version} | rows.eval_metrics(task, result)
        return None
    row = rows.eval_row(ledger, plan, task, result)
    if (score := score_of(row, ledger, plan)) is None:
        raise ConfigError(
            f"policy.eval.score: the evaluation of version {task.version} has no {plan.eval_score}, as the info of "
            "none of its steps had that number. The env must give it in every evaluation."
        )
    ledger.evaluations_due.remove(task.version)
    ledger.last_score = score
    constraints.note_evaluation(ledger, plan, row)
    if ledger.best_score is None or _is_better(score, ledger.best_score, result, plan):
        ledger.best_score = score
    return row


def _is_better(score: Score, best: Score, result: Played, plan: Plan) -> bool:
    """Return whether `score` replaces `best`: by the limits first, and then by the score.

    The later version wins a tie, and in a league a gap within noise.
    """
    if score.excess != best.excess:
        return (bool(score.broken), score.excess) < (bool(best.broken), best.excess)
    if len(result.worst_matches) < 2:
        return score.score >= best.score
    targets = [(score.mean_return, plan.settings.stop.eval_return), (score.score, plan.settings.stop.eval_score)]
    if any(target is not None and value >= target for value, target in targets):
        return True
    own, rivals = result.worst_matches
    return own.mean + math.hypot(own.error, rivals.error) > rivals.mean


def score_of(row: rows.Row, ledger: Ledger, plan: Plan) -> Score | None:
    name = plan.eval_score.removeprefix("-")
    if (value := row.get(name)) is None:
        return None
    return Score(
        version=row["version"],
        mean_return=row["eval_return"],
        value=value if name == plan.eval_score else -value,
        excess=constraints.excess(ledger, plan, row),
        broken=constraints.broken(ledger, plan, row),
        costs={key: row[f"eval_cost/{key}"] for key in plan.constraints},
    )
