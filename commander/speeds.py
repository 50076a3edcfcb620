"""The collectors that collect for training, and how fast they are together."""

from muster.commander.leases import WorkerState

_KEPT_SHARE = 0.7
"""The weight that earlier speed measurements keep at each new one."""


class CollectorSpeeds:
    """Running totals of collector speeds, so that a share costs the same to compute for any number of them."""

    def __init__(self) -> None:
        self.size = self.envs = 0
        self._measured_envs = 0
        self._measured_speed = 0.0

    def add(self, state: WorkerState) -> None:
        self._count(state, +1)

    def remove(self, state: WorkerState) -> None:
        self._count(state, -1)

    def measure(self, state: WorkerState, steps: int, seconds: float) -> None:
        """Update a collector's speed. Steps and seconds are summed separately, as tasks may overlap in a report."""
        self.remove(state)
        earlier = _KEPT_SHARE * state.measured_seconds
        state.measured_seconds = earlier + seconds
        state.steps_per_second = (earlier * (state.steps_per_second or 0) + steps) / state.measured_seconds
        self.add(state)

    def share_of(self, state: WorkerState, expected: int) -> float:
        """Return a collector's share of the total speed. An unmeasured env counts as an average one.

        So do the envs of `expected` collectors that have yet to join, or the first would take whole batches.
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
