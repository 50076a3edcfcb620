"""`stop.simulator_steps`: shares one budget out between training and evaluation.

Each task may take only so many steps, which are set aside while its lease lasts. So collectors that draw on the budget
at once cannot pass it, and what a task has not used comes back when it ends.
"""

import math

from muster.commander import batches, ending, evaluations
from muster.commander.leases import COLLECTING, Leases
from muster.commander.ledger import Ledger, OpenBatch
from muster.commander.plan import Plan
from muster.commander.speeds import CollectorSpeeds

_TIMES_THE_NEED = 4
"""What an evaluation may take where the budget has it, for episodes that are lost or longer than any so far."""
_SMALLEST_BATCH = 1 / 8
"""The share of an on-policy batch under which a last one is not worth an update."""


class Budget:
    def __init__(self, steps: int, ledger: Ledger, plan: Plan, leases: Leases, speeds: CollectorSpeeds) -> None:
        self._steps, self._ledger, self._plan, self._leases, self._speeds = steps, ledger, plan, leases, speeds

    def refusal(self) -> str | None:
        """Return why the budget leaves nothing for training, or None if it does leave some."""
        if self._eval_limit is None or not self._end_episodes or self._kept_for_end + self._overshoot < self._steps:
            return None
        return self._plan.settings.stop.too_small_for(self._end_episodes, self._eval_limit)

    # Training

    @property
    def for_training(self) -> int:
        """The steps that can still be handed out for training."""
        return max(0, self._left - self._kept_for_end - self._overshoot)

    def may_collect(self, batch: OpenBatch) -> bool:
        if self._plan.pacing.unit.has_steps:
            return self.for_training > 0
        return self.for_training >= batches.unassigned(batch, self._leases) * self._training_episode_steps(batch)

    def for_episodes(self, count: int, batch: OpenBatch) -> int:
        """Return the most steps that some episodes of a batch may take: their even share of what is left."""
        return self.for_training * count // batches.unassigned(batch, self._leases)

    def fit_batches(self) -> bool:
        """Fit the open batches to the budget. Return True if training has used up its part."""
        ledger, pacing = self._ledger, self._plan.pacing
        if ledger.version < 0 or ledger.evaluations_due or pacing.updates:  # an evaluation may give steps back
            return False
        if not pacing.unit.has_steps:
            is_idle = not self._leases.of_kind(*COLLECTING)
            return is_idle and any(batch.missing and not self.may_collect(batch) for batch in ledger.batches)
        spare = self.for_training - sum(batches.unassigned(batch, self._leases) for batch in ledger.batches)
        if spare < 0:
            self._shrink_batches(-spare)
        elif spare < pacing.size / 2 and ledger.batches and ledger.batches[-1].orders is None:
            is_free = not (pacing.is_replayed or self._plan.settings.stop.env_steps)
            ledger.batches[-1].size += spare * is_free  # so that no sliver of a batch is left
        return not ledger.batches

    def _shrink_batches(self, steps: int) -> None:
        open_batches, pacing = self._ledger.batches, self._plan.pacing
        for batch in reversed(open_batches):
            cut = min(steps, batches.unassigned(batch, self._leases))
            batch.size, steps = batch.size - cut, steps - cut
        while open_batches and not (last := open_batches[-1]).updates:
            smallest = 1 if pacing.is_replayed or last.number == 1 else pacing.size * _SMALLEST_BATCH
            if last.size >= smallest or batches.unassigned(last, self._leases) < last.size:
                break
            open_batches.pop()

    def _training_episode_steps(self, batch: OpenBatch) -> int:
        limits = [self._ledger.time_limit, batch.command.get("max_episode_steps") if batch.orders else None]
        return math.ceil(min(filter(None, limits), default=self._ledger.longest_episode or 1))

    # Evaluation

    def for_evaluation(self) -> int | None:
        """Return the most steps that the evaluation that is due may take, or None if too few are left for it."""
        ledger, plan = self._ledger, self._plan
        if not ending.is_evaluation_due(ledger):
            episodes, room = plan.final_episodes, self._left
        elif ledger.stop_reason is not None and ledger.evaluations_due[0] == ledger.version:
            episodes = self._evaluation_episodes
            room = max(self._left - plan.final_episodes * self._episode_steps, self._even_share_of_last())
        else:
            episodes, room = self._evaluation_episodes, self.for_training
            need = episodes * self._episode_steps
            is_length_known = self._eval_limit or ledger.longest_episode
            return None if room < need else min(room, need * (_TIMES_THE_NEED if is_length_known else 1))
        return None if room < episodes * (self._eval_limit or 1) else room

    def _even_share_of_last(self) -> int:
        """Return the last evaluation's share of what is left, where that is too little for both it and the final."""
        if self._eval_limit is not None:  # whole episodes or none, and then picking a policy comes first
            return min(self._left, self._evaluation_episodes * self._eval_limit)
        return self._left * self._evaluation_episodes // self._end_episodes

    def skip_evaluations(self) -> str | None:
        """Drop the evaluations that are due and cannot be paid for. Return a warning if one was of the run's end."""
        ledger, skipped = self._ledger, None
        while not self._leases.of_kind("evaluation"):
            is_final = ending.is_final_evaluation_due(ledger, self._plan)
            if not (is_final or ending.is_evaluation_due(ledger)) or self.for_evaluation() is not None:
                break
            if is_final:
                ledger.is_final_skipped, skipped = True, "the final evaluation"
            elif ledger.evaluations_due.pop(0) == ledger.version and ledger.stop_reason is not None:
                skipped = "the last version's evaluation"
        return skipped and f"stop.simulator_steps had too few steps left for {skipped}. Raise it, and resume."

    # Amounts

    @property
    def _left(self) -> int:
        return self._steps - self._ledger.simulator_steps - self._leases.reserved_steps()

    @property
    def _overshoot(self) -> int:
        """The most steps by which vector envs, whose rows step together, can pass their tasks."""
        system = self._plan.settings.system
        is_vector = self._plan.settings.env.is_vector and self._plan.pacing.steps
        return max(self._speeds.envs, system.collectors * system.envs_per_collector) if is_vector else 0

    @property
    def _kept_for_end(self) -> int:
        return self._end_episodes * self._episode_steps

    @property
    def _evaluation_episodes(self) -> int:
        return self._plan.eval_episodes * evaluations.most_rounds(self._plan)

    @property
    def _end_episodes(self) -> int:
        """The episodes of the last version's evaluation and of the final one."""
        return self._evaluation_episodes + self._plan.final_episodes if self._plan.eval_every_steps else 0

    @property
    def _eval_limit(self) -> int | None:
        return min(filter(None, [self._ledger.time_limit, self._plan.eval_episode_steps]), default=None)

    @property
    def _episode_steps(self) -> int:
        """The steps to reckon with for an evaluation episode: its limit, or else the longest episode so far.

        Without a limit, the end of the run gets at most half the budget, and a quarter until an episode has ended.
        """
        half = self._steps // 2 // max(1, self._end_episodes)
        return self._eval_limit or max(1, min(half, self._ledger.longest_episode or half // 2))
