"""The collectors that collect for training, and how fast they are together."""

from muster.commander.leases import Hand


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

    def measure(self, hand: Hand, steps_per_second: float) -> None:
        self.remove(hand)
        hand.steps_per_second = 0.7 * (hand.steps_per_second or steps_per_second) + 0.3 * steps_per_second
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
