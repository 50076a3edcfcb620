"""Many workers that only speak the protocol: no env, no network and no fragment file.

They share one thread and a bare HTTP client, so that the load costs far less than the coordinator that it measures.
"""

import asyncio
import itertools
import json
import random
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from muster.core.data.spaces import Space, Spaces
from muster.worker.worker import FRESH_POLL_SECONDS

TASK_SECONDS = 1.0
TASK_STEPS = 32
HEARTBEAT_SECONDS = 1.5

_JOINING_AT_ONCE = 16
_SPACES = Spaces(observation={}, routes={}, action=Space.box((1,))).model_dump(mode="json")

Json = dict[str, Any]


class Connection:
    def __init__(self, url: str, token: str) -> None:
        self._address, self._token = urlsplit(url), token
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def ask(self, route: str, message: Json | None = None) -> bytes:
        self._streams = self._streams or await asyncio.open_connection(self._address.hostname, self._address.port)
        reader, writer = self._streams
        body = "" if message is None else json.dumps(message)
        writer.write(
            f"{'POST' if body else 'GET'} /v1/{route} HTTP/1.1\r\nHost: {self._address.netloc}\r\n"
            f"Authorization: Bearer {self._token}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        reply = await reader.readexactly(int(head.partition("content-length:")[2].split()[0]))
        if head.split()[1] != "200":
            raise ConnectionError(f"{route}: {reply.decode()}")
        return reply

    def close(self) -> None:
        if self._streams is not None:
            self._streams[1].close()


@dataclass
class Swarm:
    """A learner, collectors that take a second over each task, and someone who looks at the status each second."""

    url: str
    token: str
    folder: Path
    reply_seconds: list[float] = field(default_factory=list)
    """For each report of a collector, the time until it had its next task."""
    requests: int = 0
    lost: int = 0
    """Results that were not accepted, and workers that were dropped."""
    _polled_at: dict[str, float] = field(default_factory=dict)
    _jobs: list[asyncio.Task[None]] = field(default_factory=list)
    _connections: list[Connection] = field(default_factory=list)

    async def start(self, collectors: int) -> None:
        """They join a few at a time, and begin spread evenly over a second."""
        joined = []
        for first in range(0, collectors, _JOINING_AT_ONCE):
            indices = range(collectors)[first : first + _JOINING_AT_ONCE]
            joined += await asyncio.gather(*(self._join("collector", index) for index in indices))
        self._start(self._work(*await self._join("learner", 0), delay=0))
        for index, worker in enumerate(joined):
            self._start(self._work(*worker, delay=TASK_SECONDS * index / collectors))
        self._start(self._watch())

    async def stop(self) -> None:
        for job in self._jobs:
            job.cancel()
        for outcome in await asyncio.gather(*self._jobs, return_exceptions=True):
            if isinstance(outcome, ConnectionError | asyncio.IncompleteReadError):
                self.lost += 1
            elif isinstance(outcome, Exception):
                raise outcome
        for connection in self._connections:
            connection.close()

    async def _join(self, role: str, index: int) -> tuple[Connection, Json]:
        connection = self._connect()
        welcome = await self._ask(connection, "join", dict(role=role, name=f"{role}-{index}", host="swarm", pid=index))
        news = dict(worker=welcome["worker"], holding=[], activity="working")
        await self._ask(connection, "ready", dict(worker=news["worker"], transport="files", spaces=_SPACES))
        self._start(self._beat(news))
        return connection, news

    async def _work(self, connection: Connection, news: Json, delay: float) -> None:
        await asyncio.sleep(delay)
        results: list[Json] = []
        asked = time.monotonic()
        for serial in itertools.count(1):
            self._polled_at[news["worker"]] = time.monotonic()
            reply = await self._ask(connection, "poll", news | dict(serial=serial, results=results, wait_seconds=20))
            self.lost += reply["accepted"].count(False)
            task, results = reply["task"], []
            news["holding"] = [task["id"]] if task else []
            if task and task["kind"] == "steps":
                self.reply_seconds.append(time.monotonic() - asked)
                await asyncio.sleep(asked + TASK_SECONDS - time.monotonic())
                results, asked = [_collected(task)], time.monotonic()
            elif task:
                results = [self._learned(task)]

    async def _beat(self, news: Json) -> None:
        connection = self._connect()
        await asyncio.sleep(random.random() * HEARTBEAT_SECONDS)
        while True:
            if time.monotonic() - self._polled_at.get(news["worker"], 0) >= FRESH_POLL_SECONDS:  # as a real worker does
                await self._ask(connection, "heartbeat", news)
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _watch(self) -> None:
        connection = self._connect()
        while True:
            await asyncio.sleep(1)
            await connection.ask("status")

    def _learned(self, task: Json) -> Json:
        snapshot, version = f"snapshots/{task['id']}-v.safetensors", task["lesson"]["version"]
        (self.folder / snapshot).touch()
        checkpoint = dict(version=version, files=[f"checkpoints/{task['id']}-v.safetensors"])
        result = dict(kind="learned", task=task["id"], snapshot=snapshot, updates=1)
        return result | dict(checkpoint=checkpoint if task["checkpoint"] else None)

    async def _ask(self, connection: Connection, route: str, message: Json) -> Json:
        self.requests += 1
        return dict(json.loads(await connection.ask(route, message)))

    def _connect(self) -> Connection:
        self._connections.append(Connection(self.url, self.token))
        return self._connections[-1]

    def _start(self, job: Any) -> None:
        self._jobs.append(asyncio.create_task(job))


def _collected(task: Json) -> Json:
    return dict(
        kind="collected",
        task=task["id"],
        fragment=f"fragments/{task['id']}-0.safetensors",
        steps=task["steps"],
        episodes=1,
        tallies=dict(episode_return=[1.0, 1], episode_length=[1.0, 1]),
        seconds=dict(env=TASK_SECONDS * task["steps"] / TASK_STEPS, acting=0.0, transfer=0.0, waiting=0.0),
    )
