"""Stalls, speeds, restart counts and notices in the status. Time passes only when a test says so."""

import json
from types import SimpleNamespace

import pytest

from muster.coordinator import clock
from muster.coordinator.records.history import History
from muster.coordinator.speedometer import Speedometer
from muster.core.protocol.messages import Heartbeat, Stop
from muster.entry.launch.remote import find_status
from muster.entry.terminal.display import print_status
from tests.support.hosting import small_config
from tests.support.turns import Turns


def config():
    config = small_config(dict(id="CartPole-v1"), dict(max_lag=8, collect=dict(steps=16)), envs=1, env_steps=None)
    config["system"]["heartbeat_timeout_seconds"] = 60
    return config


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run whose collector takes 16 steps a second."""

    def seconds(count, working=("collector-0", "learner"), beating=()):
        for _ in range(count):
            now[0] += 1
            for name in working:
                for _ in range(12 if name == "learner" else 1):
                    turns.workers[name].turn(0)
            for worker in map(turns.workers.get, beating):
                turns.coordinator.heartbeat(Heartbeat(worker=worker.welcome.worker, holding=worker.holding))
            status = turns.housekeeper.update()
        return status

    now = [0.0]
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with Turns(config(), tmp_path / "run", is_serial=False) as turns:
        turns.seconds = seconds
        assert seconds(10).state == "running"
        yield turns


def test_a_paused_learner_stalls_the_run_while_collectors_report_and_leaves_a_dip_in_the_speed(run):
    before = run.seconds(4, working=["collector-0"])
    status = run.seconds(1, working=["collector-0"])
    assert (before.state, status.state, status.stalled_seconds) == ("running", "stalled", 5)
    assert status.env_steps > before.env_steps and status.waiting_for.startswith("learner on")

    run.seconds(15, working=["collector-0"])
    assert run.seconds(12).state == "running"
    (history := History(run.folder.metrics, 512, bool)).advance()
    speeds = history.throughput().mean
    assert speeds.min() < 10 and speeds.max() == 16


def test_a_learner_that_answers_but_never_finishes_stalls_the_run_too(run):
    run.seconds(1, working=["collector-0"])
    run.workers["learner"].turn(0)  # which takes a task
    assert run.seconds(9, working=["collector-0"], beating=["learner"]).state == "running"
    assert run.seconds(1, working=["collector-0"], beating=["learner"]).state == "stalled"


def test_a_collector_whose_env_blocks_has_no_speed(run):
    def speed(status):
        return next(worker.steps_per_second for worker in status.workers if worker.role == "collector")

    assert speed(status := run.seconds(1)) == status.recent_steps_per_second == 16
    assert speed(run.seconds(6, working=["learner"], beating=["collector-0"])) == 0
    assert speed(run.seconds(6)) == 16


def test_an_env_that_takes_a_minute_for_each_step_keeps_its_speed_between_two():
    meter = Speedometer()
    for second in range(0, 170, 2):
        meter.record(second, second // 60)
    assert (meter.steps_per_second(170), meter.steps_per_second(400)) == (1 / 60, 0)


def test_restart_counts_and_notices_outlast_a_crash_a_resume_and_the_end(tmp_path, capsys):
    folder = tmp_path / "run"
    with Turns(config(), folder) as turns:  # which is left as a killed coordinator leaves it
        turns.run(until=lambda: turns.ledger.version > 1)
        turns.coordinator.notice("Something happened.")
        turns.coordinator._roster.named("collector-0").join.__dict__["pid"] = 0  # so that the next is another process
        turns.replace("collector-0")
        turns.run(until=lambda: turns.ledger.restarts)
    turns.folder.status.unlink()
    for _ in ("after the crash", "after a stop"):
        with Turns(config(), folder, resume=True) as turns:
            version = turns.ledger.version
            turns.run(until=lambda: turns.ledger.version > version)  # noqa: B023
            turns.coordinator.stop(Stop())
            turns.run()

        status, _ = find_status(str(folder))
        assert {worker.name: worker.restarts for worker in status.workers} == {"collector-0": 1, "learner": 0}
        assert json.loads(turns.folder.summary.read_text())["restarts_by_name"] == {"collector-0": 1, "coordinator": 1}
        print_status(status)
        told = capsys.readouterr().out
        assert "Restarts: 2 (collector-0 1, coordinator 1)." in told
        assert [told.count(news) for news in ("Something happened", "was restarted", "has restarted")] == [1, 1, 1]
