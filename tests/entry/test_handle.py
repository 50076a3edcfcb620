"""A program drives a run: rows as they come, a stop, and an error in its own code."""

import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from muster.coordinator import housekeeper
from muster.entry import ConfigError, MusterError, start, train
from muster.entry.launch import remote
from muster.entry.launch.remote import find_status
from tests.support.hosting import small_config
from tests.support.runs import is_running, summary
from tests.support.unreliable import Flaky

CARTPOLE = dict(id="CartPole-v1")
EVALUATED = dict(eval=dict(episodes=1, every_steps=128))


def written(folder):
    return list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))


def test_each_row_arrives_once_across_a_coordinators_restart_and_an_error_leaves_a_checkpoint_and_no_process(tmp_path):
    rows, before, family = [], set(psutil.Process().children(recursive=True)), set()
    with pytest.raises(ZeroDivisionError), start(small_config(CARTPOLE, EVALUATED, env_steps=None), dir="run") as run:
        for row in run.metrics():
            rows.append(row)
            if len(rows) == 3:
                status = find_status(str(run.dir))[0]
                family = set(psutil.Process().children(recursive=True)) - before
                psutil.Process(status.pid).kill()
            elif len(rows) > 3 and row["version"] > status.version + 100:
                raise ZeroDivisionError

    result = run.result()
    assert rows + list(run.metrics()) == written(tmp_path / "run")
    assert (result.stop_reason, result.restarts) == ("interrupted", 1)
    assert list((tmp_path / "run" / "checkpoints").glob(f"*-v{result.version}.safetensors"))
    assert family and not any(map(is_running, family))


def test_a_stop_ends_a_serial_run_and_its_resume_yields_only_new_rows(tmp_path, capsys):
    config = small_config(CARTPOLE, EVALUATED, env_steps=None)
    with start(config, dir="run", serial=True, quiet=True) as run:
        rows = [row for row in run.metrics() if not run.stop()]
    assert run.result() == summary(tmp_path / "run")

    longer = config | dict(stop=dict(env_steps=run.result().env_steps + 256))
    train(longer, dir="run", resume=True, serial=True, quiet=True, on_metrics=rows.append)
    assert rows == written(tmp_path / "run")
    assert capsys.readouterr().out == ""


def test_a_serial_run_and_its_caller_keep_their_random_generators_apart():
    np.random.seed(0)
    expected, drawn = np.random.random(2).tolist(), []
    np.random.seed(0)
    train(small_config(CARTPOLE), serial=True, on_metrics=lambda row: drawn.append(np.random.random()))
    assert drawn == expected


def test_a_failed_run_raises_after_its_last_row(tmp_path):
    env = dict(factory=Flaky, kwargs=dict(notes=str(tmp_path), faults=["raise"], at_step=70), max_failures=1)
    rows = []
    with start(small_config(env, env_steps=None), serial=True) as run, pytest.raises(MusterError, match="diverged"):
        rows.extend(run.metrics())
    assert rows


def test_a_failure_that_nobody_asked_for_is_raised_as_the_block_is_left(capsys):
    def controls(progress):
        if progress.env_steps:
            raise ValueError("my own bug")
        return {}

    config = small_config(CARTPOLE | dict(controls=controls), env_steps=None)
    with pytest.raises(MusterError, match="my own bug"), start(config, serial=True, quiet=True) as run:
        run.wait()
    with pytest.raises(ZeroDivisionError), start(config, serial=True, quiet=True) as run:
        run.wait()
        capsys.readouterr()
        raise ZeroDivisionError
    assert "my own bug" in capsys.readouterr().err


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize(("handler", "exit_status"), [(signal.SIG_DFL, 129), (signal.SIG_IGN, 0)], ids=["", "nohup"])
def test_hang_ups_stop_a_run_in_order_unless_they_are_ignored(handler, exit_status):
    def controls(progress):
        if progress.env_steps:
            assert signal.getsignal(signal.SIGHUP) != signal.SIG_DFL  # which would end pytest
            signal.raise_signal(signal.SIGHUP)
            signal.raise_signal(signal.SIGHUP)
        return {}

    previous = signal.signal(signal.SIGHUP, handler)
    try:
        run = start(small_config(CARTPOLE | dict(controls=controls), env_steps=256), serial=True)
        assert run.wait().exit_status == exit_status
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert (run.dir / "final.safetensors").exists()


@pytest.mark.parametrize(("first_signal", "exit_status"), [(None, 141), (signal.SIGINT, 130)])
def test_a_run_whose_output_has_no_reader_stops_in_order(first_signal, exit_status, monkeypatch):
    reader, writer = os.pipe()
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        run = start(small_config(CARTPOLE, EVALUATED, env_steps=None), serial=True)
        os.close(reader)
        if first_signal:
            run.interrupt(first_signal)
        assert run.wait().exit_status == summary(run.dir)["exit_status"] == exit_status


@pytest.mark.parametrize("is_on_another_machine", [False, True])
def test_stop_reaches_a_run_under_any_path_but_not_through_a_copy(is_on_another_machine, monkeypatch):
    def stop_while_it_runs(target):
        with ThreadPoolExecutor() as pool:
            stopping = pool.submit(remote.stop, target)
            for _ in run.metrics():
                if stopping.done():
                    break
            return stopping.result()

    monkeypatch.setattr(housekeeper, "_STATUS_SECONDS", 0)
    with start(small_config(CARTPOLE, env_steps=None), dir="run", serial=True) as run:
        shutil.copytree("run", "copy")
        Path("link").symlink_to("run")
        if is_on_another_machine:
            monkeypatch.setattr(remote, "_is_visible", lambda _: False)
        else:
            assert find_status("copy")[0].state == "not answering"
        with monkeypatch.context() as patch, pytest.raises(MusterError, match="No coordinator serves copy"):
            patch.setattr(remote, "_NEXT_WRITE_SECONDS", 0.5)
            stop_while_it_runs("copy")
        assert find_status("link")[0].phase not in ("stopping", "ended")
        assert stop_while_it_runs("link").startswith("Stopped")


def test_a_callback_that_is_none_is_refused_before_the_run(tmp_path):
    with pytest.raises(ConfigError, match="on_metrics"):
        train(small_config(CARTPOLE), on_metrics=[])
    assert not (tmp_path / "runs").exists()
