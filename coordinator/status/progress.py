"""Detects a stalled run, from how long its workers usually take to report."""

from collections import deque
from collections.abc import Collection

from muster.core.protocol.messages import Result

_SHORTEST_SECONDS = 5.0
"""The shortest stall while no task is under way or no learner answers, and the shortest window for the recent speed."""
_LEAST_PATIENCE_SECONDS = 10.0
_FIRST_PATIENCE_SECONDS = {"steps": 20.0}
"""The seconds to wait for the first report on a kind of task. Collectors report steps every 10 seconds."""
_OTHER_FIRST_PATIENCE_SECONDS = 60.0
_TIMES_THE_USUAL = 3
_KEPT_SHARE = 0.8
"""The factor by which a kind of task's usual time decays at each quicker report."""


class ProgressClock:
    def __init__(self, now: float) -> None:
        self._moved_at = now
        self._usual: dict[str, float] = {}
        """By kind of task: the longest that a worker has lately worked for one report."""
        self._steps: deque[tuple[float, int]] = deque()
        """The time and step count of each report since `_counted_from`. `_recent_steps` is their sum."""
        self._recent_steps = 0
        self._counted_from: float | None = None
        self._has_updated = False
        self._learners_seen_at: float | None = None
        self._learning_since = now

    @property
    def has_started(self) -> bool:
        """Whether a learner has reported to this coordinator, and steps or updates have been taken."""
        return "learn" in self._usual and (self._counted_from is not None or self._has_updated)

    def record(self, now: float, kind: str, result: Result) -> None:
        """Take in an accepted result of a task of that kind."""
        if result.kind == "failed" or (result.kind == "collected" and not result.steps):
            return
        busy = sum(seconds for phase, seconds in result.seconds.items() if phase not in ("waiting", "start-up"))
        # A stall raises the patience by one factor only, and a task that is always slow does so again and again.
        self._usual[kind] = max(min(busy, self._patience(kind)), _KEPT_SHARE * self._usual.get(kind, 0))
        self._moved_at = now
        if kind == "learn":
            self._learning_since = now
        self._has_updated |= result.kind == "learned" and result.updates > 0
        if result.kind == "collected":
            self._counted_from = now - busy if self._counted_from is None else self._counted_from
            self._steps.append((now, result.steps))
            self._recent_steps += result.steps

    def watch_learners(self, now: float, seen_at: float | None, *, is_learning: bool) -> None:
        """Note when the whole team of learners was last heard from, or None if there is no team. Call it often."""
        self._learners_seen_at = self._learners_seen_at if seen_at is None else seen_at
        self._learning_since = self._learning_since if is_learning else now

    def learners_stalled_seconds(self, now: float) -> float | None:
        """Return for how long the learners have been silent, gone or at one task, if that is too long, or else None."""
        if self._learners_seen_at is not None and now - self._learners_seen_at >= _SHORTEST_SECONDS:
            return now - self._learners_seen_at
        return now - self._learning_since if now - self._learning_since >= self._patience("learn") else None

    def stalled_seconds(self, now: float, under_way: Collection[str]) -> float | None:
        """Return the seconds since the last report if that is too long for the tasks `under_way`, or else None."""
        if under_way:
            patience = max(map(self._patience, under_way))
        else:
            patience = _SHORTEST_SECONDS if self.has_started else _OTHER_FIRST_PATIENCE_SECONDS
        return now - self._moved_at if now - self._moved_at >= patience else None

    def steps_per_second(self, now: float) -> float:
        """Return the speed over the last few seconds, or over the last few batches if those take longer."""
        if self._counted_from is None:
            return 0
        cycle = sum(self._usual.get(kind, 0) for kind in ("steps", "episodes", "learn"))
        window = max(_SHORTEST_SECONDS, _TIMES_THE_USUAL * cycle)
        while self._steps and self._steps[0][0] < now - window:
            self._counted_from, steps = self._steps.popleft()  # the later reports' steps were taken since this one
            self._recent_steps -= steps
        self._counted_from = max(self._counted_from, now - 2 * window)
        return self._recent_steps / (now - self._counted_from) if now > self._counted_from else 0

    def _patience(self, kind: str) -> float:
        if kind not in self._usual:
            return _FIRST_PATIENCE_SECONDS.get(kind, _OTHER_FIRST_PATIENCE_SECONDS)
        return max(_LEAST_PATIENCE_SECONDS, _TIMES_THE_USUAL * self._usual[kind])
