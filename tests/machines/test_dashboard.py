"""The dashboard: who may open it, and what a real browser shows."""

import re
import shutil
import signal
import threading
from contextlib import closing

import pytest
import requests
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

from muster.coordinator import service
from muster.coordinator.dashboard import curves, routes
from muster.coordinator.records.history import History
from muster.core.data.folder import RunFolder
from muster.core.http.token import read_token, viewing_key
from muster.core.protocol.messages import Failure, Join, Leave, Stop
from muster.entry.cli import app
from muster.entry.terminal.banner import watch_advice
from tests.machines.cluster import TOKEN, http, in_thread, plain_config
from tests.support.runs import metrics, wait_until

MARKUP = "<img src=x onerror=alert(1)><b>$x$</b>"
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def link_in(text):
    return found[0] if (found := re.search(r"http://\S+\?key=\w+", text)) else None


def link_of(run):
    return link_in(watch_advice(run.url, read_token(run.folder)))


@pytest.fixture
def session():
    with requests.Session() as session:
        session.trust_env = False
        yield session


@pytest.fixture
def page():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=90_000)
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=chromium, args=OFFLINE)) as browser,
    ):
        page = browser.new_page()
        page.set_default_timeout(90_000)
        yield page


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
    monkeypatch.setattr(routes, "_WAIT_SECONDS", 90)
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


def test_a_browser_follows_a_run_to_its_end_and_finds_it_again(cluster, page, muster, monkeypatch):
    def drawn(title):
        """The y values of each line in a chart."""
        chart = page.locator(".card", has=page.get_by_role("heading", name=title, exact=True)).locator(".chart")
        expect(chart.locator("path.js-line").first).to_be_attached()
        return chart.evaluate("chart => chart.data.map(line => line.y)")

    problems, addresses = [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: addresses.append(request.url))
    config = plain_config(name=MARKUP)
    config["policy"]["eval"] = dict(every_steps=64, episodes=1)
    run = cluster.serve(config)

    page.goto(link_of(run))
    expect(page.locator("#waiting")).to_have_text("Waiting for a collector to join")
    assert page.url == f"{run.url}/dashboard/" and page.evaluate("document.cookie") == ""

    cluster.join(run, "collector", name=MARKUP)
    learner = cluster.join(run, "learner")
    run.wait_for(lambda status: status.version > 2 and status.eval_return is not None)
    learner.leave()  # which stills the run, and leaves the cores to the browser
    run.coordinator.notice(MARKUP)
    expect(page.locator("#notices")).to_contain_text(MARKUP)
    expect(page.locator("#workers")).to_contain_text(MARKUP)
    expect(page.locator("#name")).to_have_text(MARKUP)
    expect(page.locator("#config")).to_contain_text(MARKUP)
    expect(page.locator("#bottleneck")).to_contain_text(re.compile(r"system\.|policy\.|checkpoint\."))
    expect(page.locator("#roles")).to_contain_text("learning")
    assert len(drawn("Return")) == 2 and min(drawn("Env steps per second")[0]) > 0

    monkeypatch.setattr(service, "_DISMISSAL_SECONDS", 90)  # a starved browser may be between two requests
    idler = run.coordinator.join(Join(role="learner", name="idler", host="here", pid=1)).worker
    run.coordinator.stop(Stop(failure=Failure(cause=MARKUP)))
    expect(page.locator("#phase")).to_have_text("Failed")
    run.coordinator.leave(Leave(worker=idler))
    expect(page.locator("#banner")).to_contain_text("The run has ended")
    expect(page.locator("#failure")).to_have_text(MARKUP)
    losses = [row["value_loss"] for row in metrics(run.folder, "learn") if "value_loss" in row]
    assert drawn("value_loss") == [losses]
    assert all(address.startswith(f"{run.url}/dashboard/") for address in addresses)

    with RunFolder(run.folder).metrics.open("a") as file:
        file.writelines(f'{{"kind": "eval", "env_steps": {n}, "seconds": {n}, "{MARKUP}": {n}}}\n' for n in range(999))
    viewer = muster("status", run.folder, "--serve", env={"PYTHONPROFILEIMPORTTIME": "1"})
    page.set_viewport_size({"width": 360, "height": 800})
    page.goto(wait_until(lambda: link_in(viewer.output)))
    page.get_by_text("Other metrics").click()
    assert drawn("value_loss") == [losses]
    low, high, _ = drawn(MARKUP)
    assert (low[0], high[-1]) == (0, 998) and len(low) <= 512
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("img").count() == 0 and not problems

    viewer.process.send_signal(signal.SIGTERM)
    imported = re.findall(r"\| +(\w+)$", viewer.finish(), re.MULTILINE)
    assert "flask" in imported and not {"torch", "plotly"} & set(imported)
