"""The collectors that collect for training, and how fast they are together."""

from muster.commander.leases import Hand

_KEPT_SHARE = 0.7
"""Of the earlier measurements, at each new one."""


class Crew:
    """It keeps running totals, so that sharing out a batch costs the same however many collectors there are."""

    def __init__(self) -> None:
        self.size = self.envs = 0
        self._measured_envs = 0
        self._measured_speed = 0.0

    def add(self, hand: Hand) -> None:
        self._count(hand, +1)

    def remove(self, hand: Hand) -> None:
        self._count(hand, -1)

    def measure(self, hand: Hand, steps: int, seconds: float) -> None:
        """Steps and seconds are summed apart. Where tasks overlap, one report may have the time of the next."""
        self.remove(hand)
        earlier = _KEPT_SHARE * hand.measured_seconds
        hand.measured_seconds = earlier + seconds
        hand.steps_per_second = (earlier * (hand.steps_per_second or 0) + steps) / hand.measured_seconds
        self.add(hand)

    def share_of(self, hand: Hand, expected: int) -> float:
        """Its share of the speed of all. An env that has not been measured counts as an average one.

        So do those of the `expected` collectors that are not here yet, or the first would take whole batches.
        """
        envs = self.envs * max(1, expected / self.size)
        if not hand.steps_per_second:
            return hand.envs / envs
        return hand.steps_per_second / max(self._measured_speed, hand.steps_per_second) * self._measured_envs / envs

    def _count(self, hand: Hand, sign: int) -> None:
        self.size += sign
        self.envs += sign * hand.envs
        if hand.steps_per_second:
            self._measured_envs += sign * hand.envs
            self._measured_speed += sign * hand.steps_per_second
