"""The dashboard's server: who may open it, and what it says without a browser."""

import html
import re
import shlex
import threading
from functools import partial

import pytest
import requests
from typer.testing import CliRunner

from muster.coordinator.dashboard import curves, open_pages
from muster.coordinator.records.history import History
from muster.coordinator.status import progress
from muster.core.http.token import viewing_key
from muster.entry import train
from muster.entry.cli import app
from muster.entry.tools.viewer import viewer_app
from tests.machines.cluster import TOKEN, http, in_thread, plain_config
from tests.support.browsing import link_of
from tests.support.hosting import small_config
from tests.support.runs import wait_for_status, wait_until
from tests.support.unreliable import Sleepy


@pytest.fixture
def session(monkeypatch):
    monkeypatch.setattr(open_pages, "_DISMISSAL_SECONDS", 0)  # it opens pages, and never says that it has left
    with requests.Session() as session:
        session.trust_env = False
        yield session


def test_the_link_becomes_a_cookie_that_opens_the_dashboard_alone(cluster, session):
    run = cluster.serve(plain_config())
    link, key = link_of(run), viewing_key(TOKEN)
    assert TOKEN not in link and link in CliRunner().invoke(app, ["status", run.url]).output

    for route in ("", "state", "page.js", "plotly.js", "nowhere", "?key=", f"?key={key}x", "?key=%ff"):
        assert session.get(f"{run.url}/dashboard/{route}").status_code == 401, route

    reply = session.get(link)
    assert (reply.status_code, reply.url) == (200, f"{run.url}/dashboard/")
    assert "; HttpOnly; SameSite=Lax" in reply.history[0].headers["Set-Cookie"]
    assert "default-src 'none'" in (policy := reply.headers["Content-Security-Policy"]) and "unsafe" not in policy
    state = session.get(f"{run.url}/dashboard/state")
    assert state.json()["metrics"] == {} and TOKEN not in state.text
    assert session.post(f"{run.url}/dashboard/state").status_code == 405

    all_it_has = dict(cookies=session.cookies.get_dict(), headers={"Authorization": f"Bearer {key}"}, data="{}")
    for method, route in [("POST", "stop"), ("POST", "join"), ("GET", "status"), ("GET", "files/snapshots/1.1-v0")]:
        assert http(method, f"{run.url}/v1/{route}?key={key}", **all_it_has).status_code == 401
    assert run.coordinator.status().phase == "running"


def test_two_runs_on_one_host_keep_their_cookies_apart(cluster, session, monkeypatch):
    monkeypatch.delenv("MUSTER_TOKEN")
    first, second = (cluster.serve(plain_config(name=name), name) for name in ("first", "second"))
    session.get(link_of(first))
    assert session.get(f"{second.url}/dashboard/state").status_code == 401
    session.get(link_of(second))
    names = [session.get(f"{run.url}/dashboard/state").json()["status"]["name"] for run in (first, second)]
    assert names == ["first", "second"]


def test_a_slow_read_and_many_pages_hold_nothing_else_up(cluster, monkeypatch):
    reads, may_finish = [], threading.Event()

    class SlowHistory(History):
        def advance(self):
            reads.append(self)
            may_finish.wait(90)
            return super().advance()

    monkeypatch.setattr(curves, "History", SlowHistory)
    monkeypatch.setattr(open_pages, "_WAIT_SECONDS", 90)
    run = cluster.serve(plain_config())
    cluster.at_exit(may_finish.set)
    cluster.join(run, "learner")
    cluster.join(run, "collector")
    run.wait_for_progress()
    assert not reads, "nobody is watching"

    pages = [in_thread(http, "GET", f"{run.url}/dashboard/state?wait&key={viewing_key(TOKEN)}") for _ in range(20)]
    wait_until(lambda: sum(not page.done() for page in pages) == 4)  # one reads, and three wait for the end
    run.wait_for_progress()
    assert len(reads) == 1
    may_finish.set()
    run.stop()
    assert [page.result(90).json()["status"]["phase"] for page in pages].count("ended") >= 3


def test_the_bare_address_gives_the_command_that_prints_the_link(cluster, session):
    run = cluster.serve(plain_config(), "a run")
    reply = session.get(run.url)
    command = shlex.split(html.unescape(re.search("<code>(.*)</code>", reply.text)[1]))
    assert reply.status_code == 401 and link_of(run) in CliRunner().invoke(app, command[1:]).output

    served = viewer_app(run.folder, "key").test_client().get("/dashboard/")
    assert "--serve</code>" in served.text


def test_a_serial_run_answers_says_who_holds_it_up_and_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_FIRST_PATIENCE_SECONDS", {"steps": 0.5})
    env = dict(factory=Sleepy, kwargs=dict(sleeper=0, alarm=str(tmp_path / "alarm")))
    outcome = in_thread(partial(train, small_config(env, env_steps=None), dir=tmp_path / "run", serial=True))
    try:
        stalled = wait_for_status(tmp_path / "run", lambda status: "env 0 has been in a step" in status.waiting_for)
        assert (stalled.state, stalled.recent_steps_per_second) == ("stalled", 0)
    finally:
        (tmp_path / "alarm").touch()
    wait_for_status(tmp_path / "run", lambda status: status.state == "running" and status.version > 3)
    assert "Stopped" in CliRunner().invoke(app, ["stop", str(tmp_path / "run")]).output
    assert outcome.result(90).stop_reason == "interrupted"
