"""A cluster inside the test's own process. Its roles are threads, and all that they say goes over real HTTP."""

import select
import socket
import threading
from collections import Counter
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress

import requests

from muster.coordinator import service
from muster.coordinator.coordinator import Coordinator
from muster.core.config.source import ConfigSource
from muster.core.data.folder import RunFolder
from muster.core.http.client import Client
from muster.core.http.server import LOOPBACK, listen, url_of
from muster.core.protocol.messages import Failure, Join, Leave, Poll, Ready, Stop
from muster.core.system.errors import MusterError
from muster.entry.launch.roles import service_for
from muster.entry.launch.sharing import offer_of
from muster.policy.runtime.experiment import Experiment
from muster.worker.worker import Worker, WorkerOptions
from tests.support.runs import wait_until
from tests.support.spy import seen_batches, spy_policy

TOKEN = "a-token-for-tests"
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}


def counting_config(spy_dir, **sections):
    """A run whose learner writes down each step that it sees. Without a `stop`, it goes on until it is stopped."""
    return {
        "env": dict(factory="tests.support.envs:Counter", kwargs=dict(lengths=[5, 7])),
        "policy": spy_policy(spy_dir),
        "system": dict(envs_per_collector=2, heartbeat_timeout_seconds=60),
    } | sections


def plain_config(**sections):
    """One that holds no code."""
    policy = dict(type="ppo", collect=dict(steps=64), learn=dict(epochs=1), eval=dict(every_steps=None))
    system = dict(envs_per_collector=2, heartbeat_timeout_seconds=60)
    return {"env": dict(id="CartPole-v1"), "policy": policy, "system": system} | sections


def write_config(path, config):
    path.write_text(f"config = {config!r}\n")
    return path


def steps_by_slot(spy_dir):
    """How many steps of each slot were learned from. No step may have been seen twice."""
    steps, slots = Counter(), Counter()
    for batch in seen_batches(spy_dir):
        (observations,) = batch.observation.values()
        slots.update(observations[batch.rows, 0].astype(int).tolist())
        for stream, first, length in zip(batch.stream, batch.first_step, batch.length, strict=True):
            steps.update((int(stream), step) for step in range(first, first + length))
    assert not [step for step, count in steps.items() if count > 1]
    return slots


def hold_a_task(cluster, run):
    """Joins as a learner that takes the first task and sits on it."""
    cluster.join(run, "collector")
    client = Client(run.url, None)
    worker = client.join(Join(role="learner", name="idler", host="here", pid=1)).worker
    client.ready(Ready(worker=worker, transport="http"))
    task = wait_until(lambda: client.poll(Poll(worker=worker, serial=1, wait_seconds=1)).task)
    cluster.at_exit(client.leave, Leave(worker=worker))
    return task


def free_port():
    with listen(LOOPBACK, 0) as listener:
        return listener.getsockname()[1]


def http(method, url, **options):
    with requests.Session() as session:
        session.trust_env = False
        return session.request(method, url, timeout=30, **options)


def in_thread(function, *arguments):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Run:
    """A coordinator that is being served."""

    def __init__(self, config, folder, port=0, resume=False):
        self.source, self.folder = ConfigSource.of(config), folder
        self.source, (given, _) = self.source.pin() if self.source.path else (self.source, self.source.load())
        self.offer = offer_of(self.source, given)
        self.coordinator = Coordinator(
            Experiment.parse(given), RunFolder(folder), self.source.code, resume=resume, offer=self.offer.bundle
        )
        listener, is_up = listen(LOOPBACK, port), threading.Event()
        self.url, self.port = url_of(listener), listener.getsockname()[1]
        self._outcome = in_thread(service.serve, self.coordinator, listener, lambda _: is_up.set())
        wait_until(lambda: is_up.is_set() or self._outcome.done())

    def wait_for(self, condition):
        def look():
            status = self.coordinator.status()
            if condition(status):
                return status
            assert status.phase != "ended", status.error

        return wait_until(look, what="a status")

    def wait_for_progress(self):
        version = max(0, self.coordinator.status().version)
        return self.wait_for(lambda status: status.version > version + 2)

    def finish(self):
        """The last status of a run that ends by itself, and well."""
        status = self._outcome.result(90)
        assert status.error is None
        return status

    def stop(self):
        self.coordinator.stop(Stop())
        return self.finish()

    def close(self):
        if not self._outcome.done():
            self.coordinator.stop(Stop(failure=Failure(cause="The test is over.")))
        self._outcome.result(90)


class Member:
    """A worker and its heartbeats."""

    def __init__(self, url, options):
        self._is_closing = threading.Event()
        self.worker = Worker(Client(url, options.folder, 90, self._pause), options, service_for(options))
        self.outcome = in_thread(self._serve)
        in_thread(self._beat)

    def leave(self):
        self.worker.wrap_up()
        self._is_closing.set()
        return self.outcome.exception(90)

    def _serve(self):
        with closing(self.worker) as worker:
            while worker.phase != "ended" and (worker.holding or not self._is_closing.is_set()):
                worker.turn(wait_seconds=0.5)
            worker.leave()

    def _beat(self):
        while not self._is_closing.wait(0.2) and not self.outcome.done():
            with suppress(MusterError):
                self.worker.heartbeat()

    def _pause(self, seconds):
        if self._is_closing.wait(seconds):
            raise SystemExit


class Cluster:
    def __init__(self, root):
        self._root, self._open = root, ExitStack()
        self.at_exit, self.close = self._open.callback, self._open.close

    def serve(self, config, name="run", **options):
        return self._open.enter_context(closing(Run(config, self._root / name, **options)))

    def join(self, run, role, name=None, *, url=None, sees_folder=True, **options):
        """A worker that does not see the folder is told to look for it where there is nothing."""
        defaults = {"source": run.source, "folder": None if sees_folder else self._root / "not-mounted"}
        return self.start(url or run.url, WorkerOptions(role, name or role, **defaults | options))

    def start(self, url, options):
        member = Member(url, options)
        self.at_exit(member.leave)
        return member

    def relay(self, run, tls=None):
        return self._open.enter_context(closing(Relay(run.port, tls)))


class Relay:
    """Passes connections on to a loopback port. With an SSL context, it is a TLS proxy."""

    def __init__(self, target, tls):
        self.is_cut = False
        """While it is, every connection breaks at its next byte."""
        self.loses_reply_to = None
        """The next request that holds these bytes arrives, but its connection breaks instead of the reply."""
        self.target, self.connections, self._tls = target, set(), tls
        self._listener = listen(LOOPBACK, 0)
        self.url = url_of(self._listener).replace("http", "https" if tls else "http")
        in_thread(self._accept)

    def close(self):
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while True:
            in_thread(self._carry, self._listener.accept()[0])

    def _carry(self, near):
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        near = self._tls.wrap_socket(near, server_side=True) if self._tls else near
        with near, socket.create_connection((LOOPBACK, self.target)) as far, ExitStack() as stack:
            self.connections.add(far)
            stack.callback(self.connections.remove, far)
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            is_doomed = False
            while True:
                for source in select.select([near, far], [], [])[0]:
                    data = source.recv(2**16)
                    if not data or self.is_cut or (is_doomed and source is far):
                        return
                    if source is near and (mark := self.loses_reply_to) and mark in data:
                        self.loses_reply_to, is_doomed = None, True
                    (far if source is near else near).sendall(data)
