"""Every worker runs the coordinator's code: its own copy is checked, or it fetches one with `--code`."""

import gzip
import re
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from flask import Flask

from muster.core.config import bundle
from muster.core.config.bundle import Bundle
from muster.core.config.source import ConfigSource
from muster.core.http import client
from muster.core.http.server import LOOPBACK, Server, listen
from muster.core.system.errors import ConfigError
from muster.entry.launch.sharing import offer_of, worker_source
from muster.policy.runtime.experiment import Experiment
from muster.worker.daemon import Contact
from muster.worker.worker import WorkerOptions
from tests.support.projects import FILES, SIM, TASK, flip_pay, own_imports, write_files  # noqa: F401
from tests.support.runs import metrics
from tests.support.turns import Turns

BUDGET = FILES | {"task.py": TASK + "config['stop'] = dict(env_steps=64)\n"}


def join(turns, path):
    turns.start(WorkerOptions("collector", "late", source=ConfigSource.of(path)))
    turns.workers.pop("late").turn(0)


def welcoming(monkeypatch, turns, **provenance):
    """Makes the coordinator seem to have other versions than this machine."""
    real = turns.coordinator._provenance
    monkeypatch.setattr(turns.coordinator, "_provenance", real.model_copy(update=provenance))


def test_a_worker_with_other_code_is_refused_with_the_files_named(tmp_path):
    copies = {
        r"own_pay\.py differs\.": BUDGET | {"own_pay.py": "PAY = -1\n"},
        r"task\.py differs, own_sim\.py differs\.": FILES | {"own_sim.py": SIM + "\nraise SystemExit"},
        r"own_pay\.py is missing\.": {name: BUDGET[name] for name in ("task.py", "own_sim.py")},
        r"gymnasium\.py is no part of it\.": BUDGET | {"gymnasium.py": ""},
    }
    with Turns(write_files("hub", BUDGET), tmp_path / "run") as turns:
        for index, (faults, files) in enumerate(copies.items()):
            with pytest.raises(ConfigError, match="code is not the run's") as refusal:
                join(turns, write_files(f"copy-{index}", files))
            assert all(re.search(fault.removesuffix(r"\."), str(refusal.value)) for fault in faults.split(", "))
        windows = {name: text.replace("\n", "\r\n") for name, text in BUDGET.items()} | {"unrelated.py": ""}
        join(turns, write_files("else where", windows).rename("else where/renamed.py"))
        status = turns.run()
    assert any("own_pay.py differs" in notice.text for notice in status.notices)
    assert {row["episode_return"] for row in metrics(tmp_path / "run", "learn")} == {1}


@pytest.mark.parametrize("has_the_edit", [True, False])
def test_a_worker_that_outlasts_a_resume_with_edited_code_takes_it_up_or_is_refused(has_the_edit, cluster, tmp_path):
    hub, copy = write_files("hub"), write_files("copy")
    first = cluster.serve(hub)
    relay = cluster.relay(first)
    collector = cluster.join(first, "collector", url=relay.url, source=ConfigSource.of(copy))
    cluster.join(first, "learner")
    first.wait_for_progress()
    relay.is_cut = True
    cluster.at_exit(setattr, relay, "is_cut", False)
    first.close()

    for folder in ("hub", "copy") if has_the_edit else ("hub",):
        flip_pay(folder)
    second = cluster.serve(hub, resume=True)
    cluster.join(second, "learner")
    relay.target, relay.is_cut = second.port, False
    if has_the_edit:
        second.wait_for(lambda status: status.episode_return == -1)
    else:
        assert "own_pay.py differs" in str(collector.outcome.exception(60))


def test_other_versions_are_shown_and_the_run_goes_on(tmp_path, monkeypatch):
    with Turns(write_files(".", BUDGET), tmp_path / "run") as turns:
        welcoming(monkeypatch, turns, muster="0.0.9+abc", packages={"gymnasium": "0.1"})
        (warning,) = [text for text in turns.run().warnings if "versions" in text]
    assert re.search(r"gymnasium [\d.]+, not 0\.1; Muster \S+, not 0\.0\.9\+abc", warning)


def test_a_missing_package_is_named_with_the_line_that_installs_it(tmp_path, monkeypatch):
    sim = SIM + "\n    def __init__(self):\n        import absent_simulator\n"
    with Turns(path := write_files(".", FILES | {"own_sim.py": sim}), tmp_path / "run") as turns:
        welcoming(monkeypatch, turns, packages={"absent-sim": "1.2+cpu", "numpy": "2"})
        with pytest.raises(ConfigError, match=r"(?s)'absent_simulator'.*Run: pip install absent-sim==1\.2$"):
            join(turns, path)
        assert not turns.ledger.ended


def test_code_is_fetched_by_its_hash_into_a_folder_that_goes_with_the_worker(cluster, tmp_path):
    run = cluster.serve(write_files("hub", FILES | {"levels/1.txt": "maze", ".env": "KEY=1"}))
    sha256, contact = run.offer.options.removeprefix("--code "), Contact(run.url)
    flip_pay("hub")

    with worker_source(None, sha256.upper(), contact, None) as source:
        assert Path("levels/1.txt").read_text() == "maze" and not Path(".env").exists()
        for role in ("learner", "collector"):
            cluster.join(run, role, source=source)
        assert run.wait_for_progress().episode_return == 1
        run.stop()

    assert Path.cwd() == tmp_path and not source.path.parent.exists()


@pytest.mark.parametrize(
    ("config", "sha256", "message"),
    [(None, "0" * 64, "no code with that hash"), (None, "abc", "all 64 digits"), ("task.py", "0" * 64, "not both")],
)
def test_a_wrong_hash_is_refused(config, sha256, message, cluster):
    run = cluster.serve(write_files("."))
    with pytest.raises(ConfigError, match=message), worker_source(config, sha256, Contact(run.url), None):
        pass


@contextmanager
def answering(body, **headers):
    app = Flask(__name__)
    app.get("/v1/code/<sha256>")(lambda sha256: (body, headers))
    with closing(Server(app, listen(LOOPBACK, 0))) as server:
        server.start()
        yield Contact(server.url)


def test_nothing_is_written_of_a_reply_that_is_not_the_bundle_asked_for(cluster, tmp_path, monkeypatch):
    def refusal(files, sha256=None, pack=bytes, **headers):
        sent = Bundle.model_construct(config="task.py", files=files)
        sha256 = sha256 or Bundle.model_construct(config="task.py", files={}).manifest.sha256
        with (
            answering(pack(sent.model_dump_json().encode()), **headers) as contact,
            pytest.raises(ConfigError) as error,
        ):
            worker_source(None, sha256, contact, None).__enter__()
        return str(error.value)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(client, "MAX_PACKED_BYTES", 2**20)
    monkeypatch.setattr(bundle, "MAX_FILES", 2)
    many = dict.fromkeys("abc", b"")
    assert "does not have the hash" in refusal({"task.py": b"print()"})
    for name in ("../outside.py", "a/../../outside.py", str(tmp_path / "outside.py"), ""):
        assert "not a path inside" in refusal({name: b""})
    assert "more or larger files" in refusal(many, Bundle(config="task.py", files=many).manifest.sha256)
    assert "more than 1 MB" in refusal({"a": bytes(2**22)}, pack=gzip.compress, **{"Content-Encoding": "gzip"})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("import os", []),
        ("import sys; sys.path.append('lib'); import own_pay", ["--config", "--config"]),
        ("import gymnasium", ["--code", "--code"]),
        ("import gymnasium; config['policy']['init_from'] = 'runs/first'", ["--config", "--code"]),
        ("config['env']['kwargs'] = dict(password='hunter2')", ["--config", "--config"]),
    ],
)
def test_workers_are_told_to_fetch_code_only_if_there_is_some_and_that_would_do(line, options):
    text = f"config = dict(env=dict(id='CartPole-v1'), policy=dict(type='ppo'))\n{line}"
    flip_pay("lib")
    source, (config, _) = ConfigSource.of(write_files("configs", {"task.py": text})).pin()
    offer = offer_of(source, config)
    assert re.findall(r"--co(?:de|nfig)", str(offer.commands("URL", Experiment.parse(config).layout))) == options
    assert (offer.bundle is not None) == ("--code " in str(offer))
