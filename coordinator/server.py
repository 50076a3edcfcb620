"""A server whose cost per request does not grow with the number of connections.

Before every wait, waitress asks each connection what it waits for. With two for each of hundreds of workers, that
takes more time than their requests do. Here a connection is asked only after something has happened to it.
"""

import selectors
import time
from collections import deque
from typing import Any, cast

from waitress import wasyncore
from waitress.channel import HTTPChannel

from muster.core.http.server import Server

_ASK_ALL_SECONDS = 1.0
"""waitress closes idle connections by marking them, and tells nobody."""


class ScalableServer(Server):
    def _serve(self) -> None:
        server, channels, ask_all_at = self._server, self._channels, 0.0
        changed: deque[Any] = deque()

        class Caller:
            """The server as one connection sees it. A thread that has changed the connection pulls the trigger."""

            def __init__(self, channel: HTTPChannel) -> None:
                self._channel = channel

            def pull_trigger(self) -> None:
                changed.append(self._channel)
                server.pull_trigger()

            def __getattr__(self, name: str) -> Any:
                return getattr(server, name)

        class Channel(HTTPChannel):
            def __init__(self, _: object, *arguments: Any, **options: Any) -> None:
                super().__init__(cast(Any, Caller(self)), *arguments, **options)
                changed.append(self)

            def del_channel(self, map: Any = None) -> None:
                _watch(selector, self, events=0)  # while its descriptor is still its own
                super().del_channel(map)

        server.channel_class = Channel
        with selectors.DefaultSelector() as selector:
            while not self._closing:
                if time.monotonic() >= ask_all_at:
                    ask_all_at = time.monotonic() + _ASK_ALL_SECONDS
                    changed.extend(channels.values())
                while changed:
                    _watch(selector, channel := changed.popleft(), _wishes(channel))
                for key, events in selector.select(_ASK_ALL_SECONDS):
                    changed.append(key.data)
                    if events & selectors.EVENT_READ:
                        wasyncore.read(key.data)
                    if events & selectors.EVENT_WRITE and key.data.connected:
                        wasyncore.write(key.data)


def _wishes(channel: Any) -> int:
    writes = channel.writable() and not channel.accepting
    return selectors.EVENT_READ * bool(channel.readable()) | selectors.EVENT_WRITE * bool(writes)


def _watch(selector: selectors.BaseSelector, channel: Any, events: int) -> None:
    if (descriptor := channel._fileno) is None:  # it is closed
        return
    key = (selector.get_map() or {}).get(descriptor)
    if key is not None and key.events != events:
        selector.unregister(descriptor)
    if events and (key is None or key.events != events):
        selector.register(descriptor, events, channel)
