"""What a real browser shows, above all when something is wrong."""

import json
import re
import shlex
import shutil
import signal
import sys
from contextlib import ExitStack, closing

import psutil
import pytest
from flask import Flask, request
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

from muster.coordinator.dashboard import open_pages
from muster.core.http.server import LOOPBACK, Server, listen
from muster.core.protocol.messages import Failure, Stop
from muster.entry import train
from muster.entry.cli import app
from muster.entry.launch.remote import stop
from muster.entry.terminal.display import print_status
from muster.entry.tools.viewer import viewer_app
from tests.machines.cluster import http, plain_config, write_config
from tests.support.browsing import chart, drawn, figure, link_in, link_of
from tests.support.envs import Tunable
from tests.support.games import RockPaperScissors
from tests.support.hosting import small_config
from tests.support.runs import metrics, wait_for_status, wait_until

MARKUP = "<img src=x onerror=alert(1)><b>$x$</b>"
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

LOWEST_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colors) => {
    for (const color of colors) { canvas.fillStyle = color; canvas.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((value) => value / 255)
      .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) => (node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : []);
  const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
  return Math.min(...[...document.body.querySelectorAll("*")].filter((node) => hasText(node) && node.checkVisibility())
    .map((node) => {
      const style = getComputedStyle(node), ink = node instanceof SVGElement ? style.fill : style.color;
      const ratio = luminance([...behind(node), ink]) / luminance(behind(node));
      return Math.max(ratio, 1 / ratio);
    }));
}"""


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=90_000)
    with sync_playwright() as play, closing(play.chromium.launch(executable_path=chromium, args=OFFLINE)) as browser:
        yield browser


@pytest.fixture
def new_page(browser):
    """Any error in the console fails the test, but for a server that has gone and for Plotly's styles for maps."""
    problems = []

    def note(message):
        is_map_style = "inline style" in message.text and message.location["url"].endswith("/plotly.js")
        if message.type == "error" and not is_map_style:
            problems.append(message.text)

    def open_page(**options):
        page = contexts.enter_context(closing(browser.new_context(**options))).new_page()
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", note)
        return page

    with ExitStack() as contexts:
        yield open_page
    assert not [problem for problem in problems if "net::ERR_" not in problem]


@pytest.fixture
def serve():
    def start(app):
        (server := servers.enter_context(closing(Server(app, listen(LOOPBACK, 0))))).start()
        return server.url

    with ExitStack() as servers:
        yield start


@pytest.fixture
def finished(tmp_path, serve):
    """The link to a run that had env restarts, controls and a constant learning rate of 0.0003."""
    controls = dict(level=dict(start=1, end=5, env_steps=512))
    env = dict(factory=Tunable, kwargs=dict(crash_at=100), controls=controls, max_failures=99)
    train(small_config(env, dict(eval=dict(every_steps=128)), env_steps=1024), dir="run", serial=True, quiet=True)
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        for step in range(999):
            row = {"kind": "eval", "env_steps": step, "seconds": step, MARKUP: step, "eval_final/success": 1}
            print(json.dumps(row), file=file)
    return serve(viewer_app(tmp_path / "run", "secret")) + "/dashboard/?key=secret"


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_a_page_tells_of_a_kill_a_pause_a_restart_and_a_stop_as_the_terminal_does(new_page, muster, tmp_path, capsys):
    def process(name):
        status = wait_for_status(folder, lambda status: status.state == "running" and len(status.workers) == 2)
        return psutil.Process(next((worker.pid for worker in status.workers if worker.name == name), status.pid))

    config = plain_config(env=dict(factory="tests.support.envs:Counter", kwargs=dict(step_seconds=[0.005])))
    config["system"]["collectors"] = 1
    page, folder = new_page(), tmp_path / "a run's folder"
    command = muster("run", write_config(tmp_path / "task.py", config), "--dir", folder)
    page.goto(wait_until(lambda: link_in(command.output)))
    expect(page.locator("#phase")).to_have_text("Running")

    process("collector-0").terminate()
    for news in ("has left", "was restarted, and is back"):
        expect(page.locator("#notices")).to_contain_text(re.compile(rf"\d\d:\d\d:\d\d collector-0 on \S+ {news}"))
    expect(figure(page, "Restarts")).to_have_text("1")

    (learner := process("learner")).suspend()
    expect(page.locator("#phase")).to_have_text("Stalled")
    expect(page.locator("#detail")).to_contain_text(re.compile(r"No progress for \d+ s. Waiting for learner.*silent"))
    expect(figure(page, "Steps/s now")).to_have_text("0")
    print_status(wait_for_status(folder, bool))
    assert ": Stalled" in capsys.readouterr().out
    wait_until(lambda: "Stalled. No progress for" in command.output)
    expect(page.locator("#workers tr", has_text="collector-0").locator("[data-title='Steps/s']")).to_have_text("0")
    learner.resume()

    process("coordinator").kill()
    expect(page.locator("#fresh-notices")).to_contain_text("The coordinator has restarted")
    expect(page.locator("#phase")).to_have_text("Running")

    stop(str(folder))
    command.finish()
    expect(page.locator("#phase")).to_have_text("Interrupted")
    expect(page.locator("#banner")).to_contain_text("The run has ended")
    viewer = muster(*shlex.split(page.locator("#command").inner_text())[1:], env={"PYTHONPROFILEIMPORTTIME": "1"})
    page.goto(wait_until(lambda: link_in(viewer.output)))
    assert drawn(page, "value_loss")
    expect(page.locator("#workers")).to_contain_text(re.compile(r"Restarts: \d \(collector-0 1.*coordinator 1"))
    expect(page.locator("#notices")).to_contain_text(re.compile("has restarted.*was restarted", re.DOTALL))
    viewer.process.send_signal(signal.SIGTERM)
    imported = re.findall(r"\| +(\w+)$", viewer.finish(), re.MULTILINE)
    assert "flask" in imported and not {"torch", "plotly.graph_objs"} & set(imported)


def test_a_page_shows_a_failure_and_users_text_as_text(cluster, new_page, monkeypatch):
    monkeypatch.setattr(open_pages, "_DISMISSAL_SECONDS", 90)  # a starved browser may be between two requests
    monkeypatch.setattr(open_pages, "_OPEN_SECONDS", 90)
    page, addresses = new_page(), []
    page.on("request", lambda request: addresses.append(request.url))
    run = cluster.serve(plain_config(name=MARKUP))
    page.goto(link_of(run))
    expect(page.locator("#detail")).to_contain_text("Waiting for a collector to join")
    assert page.url == f"{run.url}/dashboard/" and page.evaluate("document.cookie") == ""

    cluster.join(run, "collector", name=MARKUP)
    learner = cluster.join(run, "learner")
    run.wait_for_progress()
    learner.leave()  # which stills the run, and leaves the cores to the browser
    run.coordinator.notice(MARKUP)
    for part in ("notices", "workers", "name", "config"):
        expect(page.locator(f"#{part}")).to_contain_text(MARKUP)

    run.coordinator.stop(Stop(failure=Failure(cause=MARKUP)))
    expect(page.locator("#phase")).to_have_text("Failed")
    expect(page.locator("#detail")).to_have_text(MARKUP)
    assert drawn(page, "value_loss") == [[row["value_loss"] for row in metrics(run.folder, "learn")]]
    assert page.locator("img").count() == 0
    assert all(address.startswith(f"{run.url}/dashboard/") for address in addresses)


def test_the_outcome_does_not_wait_for_the_large_script(cluster, new_page):
    page, run = new_page(), cluster.serve(plain_config())
    page.route("**/plotly.js", lambda route: route.abort())
    page.goto(link_of(run))
    run.stop()
    expect(page.locator("#phase")).to_have_text("Interrupted")
    expect(page.locator("#command")).to_be_visible()


def test_warnings_controls_and_a_small_constant_show_and_a_replaced_folder_is_read_anew(finished, new_page, tmp_path):
    (page := new_page()).goto(finished)
    expect(page.locator("#cautions")).to_contain_text("Env failures")
    assert drawn(page, "controls/level")[0][-1] == 5 and drawn(page, "final/success")
    page.get_by_text("Other metrics").click()
    assert "0.0003" in chart(page, "learning_rate").locator(".ytick").all_text_contents()
    low, high, _ = drawn(page, MARKUP)
    assert (low[0], high[-1]) == (0, 998) and len(low) <= 512

    shutil.rmtree(tmp_path / "run")
    expect(page.locator("#banner")).to_contain_text("cannot be read")
    train(plain_config(name="second", stop=dict(env_steps=128)), dir="run", serial=True)
    expect(figure(page, "Env steps")).to_have_text("128")
    expect(page.locator("#name")).to_have_text("second")
    assert len(drawn(page, "value_loss")[0]) == 2 and not page.get_by_role("heading", name="controls/level").count()


def width(page):
    return chart(page, "controls/level").evaluate("({ layout: { xaxis: { range } } }) => range[1] - range[0]")


def test_behind_a_proxy_with_a_path_prefix_zooming_has_a_way_back_by_mouse_and_keyboard(finished, new_page, serve):
    proxy, target = Flask("proxy"), finished.partition("/dashboard")[0]

    @proxy.get("/runs/7/<path:rest>")
    def forward(rest):
        cookie = {"Cookie": request.headers.get("Cookie", "")}
        reply = http("GET", f"{target}/{rest}", params=request.args, headers=cookie, allow_redirects=False)
        return reply.content, reply.status_code, dict(reply.headers)

    (page := new_page()).goto(f"{serve(proxy)}/runs/7/dashboard?key=secret")
    assert page.url.endswith("/runs/7/dashboard/")
    expect(page.get_by_text("Drag over a chart to zoom")).to_be_visible()
    whole, box = width(page), chart(page, "Return").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.3, middle := box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.5, middle, steps=5)
    page.mouse.up()
    wait_until(lambda: width(page) < whole / 2)
    page.get_by_role("button", name="Show all").press("Enter")
    wait_until(lambda: width(page) > 0.9 * whole)
    page.get_by_role("button", name="Zoom in").press("Enter")
    wait_until(lambda: width(page) < 0.6 * whole)
    chart(page, "Return").dblclick()
    wait_until(lambda: width(page) > 0.9 * whole)


def test_a_phone_fits_the_page_zooms_by_touch_and_has_aa_contrast_in_both_themes(finished, new_page):
    (page := new_page(has_touch=True, is_mobile=True, viewport=dict(width=360, height=800))).goto(finished)
    whole = width(page)
    page.get_by_role("button", name="Zoom in").tap()
    wait_until(lambda: width(page) < 0.6 * whole)
    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        wait_until(lambda: page.evaluate(LOWEST_CONTRAST) >= 4.5, what=f"enough contrast in the {theme} theme")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("#workers").evaluate("table => table.scrollWidth <= table.clientWidth")


def test_a_hidden_tab_keeps_its_title_true_and_catches_up_when_it_comes_back(cluster, new_page):
    def hide(is_hidden):
        page.evaluate(
            """(value) => {
              Object.defineProperty(document, "hidden", { value, configurable: true });
              document.dispatchEvent(new Event("visibilitychange"));
            }""",
            is_hidden,
        )

    page, run = new_page(), cluster.serve(plain_config(stop=dict(env_steps=128)))
    page.route("**/plotly.js", lambda route: route.abort())
    page.goto(link_of(run))
    expect(figure(page, "Env steps")).to_have_text("0")
    hide(True)
    for role in ("collector", "learner"):
        cluster.join(run, role)
    run.finish()
    expect(page).to_have_title(re.compile("^Used up stop.env_steps"))
    hide(False)
    expect(figure(page, "Env steps")).to_have_text("128")


def test_a_costly_run_shows_its_policy_budget_ends_and_cost_and_every_chart_can_be_found(new_page, serve, tmp_path):
    env = dict(
        factory="tests.support.metered:Metered", kwargs=dict(fault="reward"), failure_reward=-1, max_episode_steps=10
    )
    config = small_config(env, dict(constraints=dict(cost=3), eval=dict(every_steps=128, episodes=4)), env_steps=None)
    path = write_config(tmp_path / "a task.py", config | dict(stop=dict(simulator_steps=600)))
    result, folder = train(path, dir="a run", serial=True, quiet=True), tmp_path / "a run"
    evaluations, ends = metrics(folder, "eval"), result.episode_ends
    info = {f"{kind}/key{number}": number for number in range(100) for kind in ("info", "final")}
    groups = {f"{name}/{group}": len(group) for name in ("episode_return", "value_loss") for group in ("a", MARKUP)}
    with (folder / "metrics.jsonl").open("a") as file:
        print(json.dumps({"kind": "learn", "env_steps": 15_000, "seconds": 9} | info | groups), file=file)

    (page := new_page()).goto(serve(viewer_app(folder, "secret")) + "/dashboard/?key=secret")
    scores = {"Last evaluation": evaluations[-1]["eval_return"], "Best policy, fresh seeds": result.final_eval_return}
    assert {label: float(figure(page, label).inner_text()) for label in scores} == scores
    expect(figure(page, "Simulator steps")).to_have_text(f"{result.simulator_steps} of 600")
    assert sum(ends.values()) == result.episodes
    expect(page.locator("#episodes")).to_contain_text(f"failed {ends['failed']}")
    expect(page.locator("#episodes [data-title='Last evaluation']")).to_contain_text(re.compile("over|but failed"))
    assert drawn(page, "cost/cost")[1:] == [[row["eval_cost/cost"] for row in evaluations], [3, 3]]
    assert len(drawn(page, "How training episodes end")) == 3

    expect(page.locator("#policy")).to_contain_text(f"version {result.best_version}")
    evaluate, export = map(shlex.split, page.locator("#policy li").all_inner_texts())
    assert export[:5] == ["muster", "export", str(folder / "best.safetensors"), "--config", str(path)]
    assert "Mean return" in CliRunner().invoke(app, evaluate[1:]).output

    assert drawn(page, "value_loss")[1:] == [[len(MARKUP)], [1]]
    chart(page, "episode_return by group").hover(position=dict(x=page.viewport_size["width"] / 3.7, y=40))
    expect(page.locator(".hoverlayer", has_text=MARKUP)).to_be_attached()
    page.get_by_label("Find a chart").fill("info/key99")
    assert drawn(page, "info/key99") == [[99]] and not page.get_by_role("heading", name="Return").count()
    assert chart(page, "info/key99").locator(".xtick").all_text_contents() == ["0", "5k", "10k", "15k"]


def test_a_full_league_keeps_its_headings_in_view_and_marks_what_few_games_say(new_page, serve, tmp_path):
    config = small_config(dict(factory=RockPaperScissors), dict(collect=dict(steps=32)), env_steps=640)
    league = dict(latest_share=0.1, opponents=["random"], add_every_steps=32)
    train(config | dict(league=league), dir="run", serial=True, quiet=True)
    standings = json.loads((tmp_path / "run" / "league.json").read_text())
    page = new_page(viewport=dict(width=500, height=400))
    page.route("**/plotly.js", lambda route: route.abort())
    page.goto(serve(viewer_app(tmp_path / "run", "secret")) + "/dashboard/?key=secret")
    (table := page.locator(".payoffs")).scroll_into_view_if_needed()
    table.evaluate("table => { table.scrollTo(9999, 9999); scrollBy(0, table.getBoundingClientRect().top + 99) }")
    for heading in (table.locator("th").last, table.locator("td.name").last):
        expect(heading).to_be_in_viewport()

    heads, *rows = table.locator("tr").evaluate_all("rows => rows.map(row => [...row.cells].map(at => at.innerText))")
    rows = {row[0]: dict(zip(heads, row, strict=True)) for row in rows}
    cells = {(player, other): row[other].split() for player, row in rows.items() for other in heads[4:] if row[other]}
    assert len(standings["members"]) == 16
    for member in standings["members"]:
        row, games = rows[member["name"]], sum(int(cell[1]) for pair, cell in cells.items() if member["name"] in pair)
        assert (row["Env steps"], row["Games"]) == (str(member["env_steps"]), str(games))
        assert row["Rating"].endswith("?") == (games < 30)
    assert {(share.endswith("?"), int(games) < 30) for share, games in cells.values()} == {(True, True), (False, False)}
