"""The collectors that collect for training, and how fast they are together."""

from muster.commander.leases import WorkerState

_KEPT_SHARE = 0.7
"""Of the earlier measurements, at each new one."""


class CollectorSpeeds:
    """It keeps running totals, so that sharing out a batch costs the same however many collectors there are."""

    def __init__(self) -> None:
        self.size = self.envs = 0
        self._measured_envs = 0
        self._measured_speed = 0.0

    def add(self, state: WorkerState) -> None:
        self._count(state, +1)

    def remove(self, state: WorkerState) -> None:
        self._count(state, -1)

    def measure(self, state: WorkerState, steps: int, seconds: float) -> None:
        """Steps and seconds are summed apart. Where tasks overlap, one report may have the time of the next."""
        self.remove(state)
        earlier = _KEPT_SHARE * state.measured_seconds
        state.measured_seconds = earlier + seconds
        state.steps_per_second = (earlier * (state.steps_per_second or 0) + steps) / state.measured_seconds
        self.add(state)

    def share_of(self, state: WorkerState, expected: int) -> float:
        """Its share of the speed of all. An env that has not been measured counts as an average one.

        So do those of the `expected` collectors that are not here yet, or the first would take whole batches.
        """
        envs = self.envs * max(1, expected / self.size)
        if not state.steps_per_second:
            return state.envs / envs
        return state.steps_per_second / max(self._measured_speed, state.steps_per_second) * self._measured_envs / envs

    def _count(self, state: WorkerState, sign: int) -> None:
        self.size += sign
        self.envs += sign * state.envs
        if state.steps_per_second:
            self._measured_envs += sign * state.envs
            self._measured_speed += sign * state.steps_per_second
