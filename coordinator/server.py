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
            """The server as one connection sees it. A thread that has changed the connection pulls the trigger.

            Mostly it has sent its whole reply and the connection is still watched, so there is nobody to wake.
            """

            def __init__(self, channel: HTTPChannel) -> None:
                self._channel = channel

            def pull_trigger(self) -> None:
                if not _wishes(self._channel) == _watched(selector, self._channel) == selectors.EVENT_READ:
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
        server.adj.channel_request_lookahead = 1  # so a connection stays watched while its request is answered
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


def _watched(selector: selectors.BaseSelector, channel: Any) -> int:
    descriptor = channel._fileno
    key = None if descriptor is None else (selector.get_map() or {}).get(descriptor)
    return 0 if key is None else key.events


def _watch(selector: selectors.BaseSelector, channel: Any, events: int) -> None:
    if (descriptor := channel._fileno) is None or (watched := _watched(selector, channel)) == events:
        return
    if watched:
        selector.unregister(descriptor)
    if events:
        selector.register(descriptor, events, channel)
