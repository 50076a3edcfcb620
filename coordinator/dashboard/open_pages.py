"""The pages that are open, so that a coordinator tells each the outcome before it goes."""

import threading
import time

_WAIT_SECONDS = 2.0
_WAITING_PAGES = 3
"""How many pages may wait for the end at once. The others are answered without a wait."""
_OPEN_SECONDS = 10.0
"""A page that has not asked for this long counts as closed."""
_DISMISSAL_SECONDS = 5.0


class OpenPages:
    def __init__(self) -> None:
        self.is_over = threading.Event()
        """Set once the run's outcome is written down, and will not change."""
        self._seats = threading.Semaphore(_WAITING_PAGES)
        self._changed = threading.Condition()
        self._seen: dict[str, float] = {}

    def see(self, page: str) -> None:
        with self._changed:
            self._seen = self._open_pages() | {page: time.monotonic()}

    def forget(self, page: str) -> None:
        """Stop waiting for a page, which has seen the outcome or was closed."""
        with self._changed:
            self._seen.pop(page, None)
            self._changed.notify_all()

    def wait_for_end(self) -> None:
        """Wait briefly for the run to end. A page pauses here and not on a timer, which a hidden tab slows down."""
        if self._seats.acquire(blocking=False):
            self.is_over.wait(_WAIT_SECONDS)
            self._seats.release()

    def dismiss(self) -> None:
        """Announce the end, and wait a few seconds at most until every open page has seen it."""
        self.is_over.set()
        with self._changed:
            self._changed.wait_for(lambda: not self._open_pages(), _DISMISSAL_SECONDS)

    def _open_pages(self) -> dict[str, float]:
        return {page: seen for page, seen in self._seen.items() if time.monotonic() - seen < _OPEN_SECONDS}
