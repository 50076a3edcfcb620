"""Who may join a run, and what happens to one who comes, goes or is cut off."""

import dataclasses
import sys

import pytest

from muster.core.config.source import ConfigSource
from muster.core.http.client import Client
from muster.core.protocol.messages import PROTOCOL, Leave
from muster.core.system.errors import ConfigError
from muster.policy import load
from muster.policy.runtime.snapshot import Snapshot
from muster.worker.worker import WorkerOptions
from tests.machines.cluster import AUTHORIZED, counting_config, free_port, http, plain_config, steps_by_slot
from tests.support.envs import Counter
from tests.support.runs import wait_until


def names(status):
    return {worker.name for worker in status.workers}


def test_workers_that_start_first_wait_for_the_token_and_the_coordinator(cluster, tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("MUSTER_TOKEN")
    port = free_port()
    members = [
        cluster.start(f"127.0.0.1:{port}", WorkerOptions(role, role, folder=tmp_path / "run"))
        for role in ("learner", "collector")
    ]
    wait_until(lambda: f"there is no token file {tmp_path / 'run' / 'token'} yet" in caplog.text)

    status = cluster.serve(plain_config(stop=dict(env_steps=256)), port=port).finish()

    assert status.env_steps == 256
    assert [member.outcome.exception(90) for member in members] == [None, None]


def test_collectors_of_unequal_sizes_come_and_go_without_a_step_lost(cluster, spy_dir):
    run = cluster.serve(counting_config(spy_dir))
    cluster.join(run, "learner")
    small = cluster.join(run, "collector", "small", envs=1)
    run.wait_for_progress()
    cluster.join(run, "collector", "large", envs=3, sees_folder=False)
    status = run.wait_for(lambda status: sum(bool(worker.steps_per_second) for worker in status.workers) == 2)
    assert {worker.name: worker.envs for worker in status.workers} == {"learner": 0, "small": 1, "large": 3}

    assert small.leave() is None
    assert names(run.wait_for_progress()) == {"learner", "large"}

    status = run.stop()
    slots = steps_by_slot(spy_dir)
    assert slots[0] and slots.total() > slots[0]
    assert slots.total() == 64 * status.version
    assert (status.restarts, status.dropped_steps) == (0, 0)


def test_a_collector_that_is_cut_off_loses_its_lease_and_joins_again(cluster, spy_dir):
    run = cluster.serve(counting_config(spy_dir, system=dict(envs_per_collector=2, heartbeat_timeout_seconds=2)))
    relay = cluster.relay(run)
    cluster.join(run, "learner")
    far = cluster.join(run, "collector", "far", url=relay.url, sees_folder=False)
    run.wait_for_progress()
    cluster.join(run, "collector", "near")
    run.wait_for(lambda status: "near" in names(status))

    relay.is_cut = True
    status = run.wait_for(lambda status: "far" not in names(status))
    assert any("far on" in notice.text and "silent" in notice.text for notice in status.notices)
    run.wait_for_progress()
    before = steps_by_slot(spy_dir)[0]
    relay.is_cut = False
    wait_until(lambda: steps_by_slot(spy_dir)[0] > before)

    status = run.stop()
    assert far.outcome.exception(90) is None
    assert steps_by_slot(spy_dir).total() == 64 * status.version
    assert status.dropped_steps == 0


@pytest.mark.parametrize("request_with", [b"/v1/join", b"/v1/ready", b'"collected"', b'"learned"'])
def test_a_request_that_is_repeated_for_a_lost_reply_counts_once(cluster, spy_dir, request_with):
    run = cluster.serve(counting_config(spy_dir, stop=dict(env_steps=320)))
    relay = cluster.relay(run)
    relay.loses_reply_to = request_with
    for role in ("learner", "collector"):
        cluster.join(run, role, url=relay.url, sees_folder=False)

    status = run.finish()

    assert relay.loses_reply_to is None
    assert steps_by_slot(spy_dir).total() == status.env_steps == 320
    assert (status.version, status.restarts) == (5, 0)


def test_a_worker_given_the_folder_of_another_run_is_refused(cluster):
    run, other = cluster.serve(plain_config()), cluster.serve(plain_config(), "other")
    ours, theirs = run.coordinator.ledger.run, other.coordinator.ledger.run
    with pytest.raises(ConfigError, match=f"belongs to run {theirs}, and this is run {ours}"):
        cluster.join(run, "collector", folder=other.folder).outcome.result(90)


def test_a_worker_does_not_drift_into_the_next_run_at_the_same_address(cluster):
    first = cluster.serve(plain_config())
    relay = cluster.relay(first)
    collector = cluster.join(first, "collector", url=relay.url)
    first.wait_for(lambda status: any(worker.transport for worker in status.workers))
    second = cluster.serve(plain_config(), "second")

    relay.target, relay.is_cut = second.port, True
    wait_until(lambda: not relay.connections)
    relay.is_cut = False

    with pytest.raises(ConfigError, match=f"belongs to run {first.coordinator.ledger.run}"):
        collector.outcome.result(90)
    assert not second.coordinator.status().workers
    Client(first.url, None).leave(Leave(worker=collector.worker.welcome.worker))


def test_another_protocol_version_is_refused_whatever_its_join_looks_like(cluster):
    run = cluster.serve(plain_config())
    reply = http("POST", f"{run.url}/v1/join", json={"protocol": PROTOCOL + 1, "who": "?"}, headers=AUTHORIZED)
    assert reply.status_code == 409
    assert f"speaks protocol {PROTOCOL + 1}, and the coordinator {PROTOCOL}" in reply.json()["error"]


def test_a_collector_with_other_spaces_is_refused_and_the_run_goes_on(cluster, spy_dir):
    config = counting_config(spy_dir)
    run = cluster.serve(config)
    cluster.join(run, "learner")
    cluster.join(run, "collector")
    run.wait_for_progress()
    edited = config | {"env": dict(factory=lambda slot, lengths: Counter(slot, lengths, actions=5))}

    with pytest.raises(ConfigError, match=r"spaces on .* are not the run's: action\.\w+ is \[.+\], not \[.+\]"):
        cluster.join(run, "collector", "odd", source=ConfigSource.of(edited)).outcome.result(90)

    status = run.wait_for_progress()
    assert names(status) == {"learner", "collector"}
    assert any("odd on" in notice.text and "spaces" in notice.text for notice in status.notices)


@pytest.fixture
def tripwire(tmp_path, monkeypatch):
    """A module that could be imported. Calling the fixture tells whether it was."""
    (tmp_path / "tripwire.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: "tripwire" in sys.modules
    sys.modules.pop("tripwire", None)


@pytest.mark.parametrize("as_placeholder", [True, False])
@pytest.mark.parametrize(
    ("role", "section", "key"),
    [("collector", "env", "id"), ("collector", "env", "factory"), ("learner", "policy", "type")],
)
def test_an_import_path_from_the_coordinator_is_not_imported(cluster, tripwire, role, section, key, as_placeholder):
    run = cluster.serve(plain_config())
    sent = run.coordinator.experiment.json
    sent[section][key] = {"$code": "tripwire:Thing"} if as_placeholder else "tripwire:Thing"

    with pytest.raises(ConfigError, match=rf"{section}\.{key} is your own code \(tripwire:Thing\).*--config"):
        cluster.join(run, role, source=None).outcome.result(90)

    assert not tripwire()
    assert run.coordinator.status().phase == "running"


def test_an_import_path_in_a_snapshot_is_not_imported(cluster, tripwire, tmp_path):
    run = cluster.serve(plain_config(stop=dict(env_steps=64)))
    cluster.join(run, "learner")
    cluster.join(run, "collector")
    run.finish()
    snapshot = Snapshot.read(run.folder)
    config = snapshot.config | {"policy": snapshot.config["policy"] | {"type": "tripwire:Thing"}}
    (tmp_path / "forged.safetensors").write_bytes(dataclasses.replace(snapshot, config=config).to_bytes())

    with pytest.raises(ConfigError, match=r"policy\.type is your own code.*--config"):
        load(tmp_path / "forged.safetensors")
    assert not tripwire()


def test_a_local_config_supplies_code_and_the_coordinator_the_values(cluster, spy_dir):
    config = counting_config(spy_dir, stop=dict(env_steps=128))
    config["env"]["kwargs"] = dict(lengths=[4])
    run = cluster.serve(config)
    local = ConfigSource.of(config).changed({"env.kwargs.lengths": [1000], "system.envs_per_collector": 5})
    cluster.join(run, "learner", source=local)
    cluster.join(run, "collector", source=local)

    assert run.finish().episodes >= 30
    assert set(steps_by_slot(spy_dir)) == {0, 1}


@pytest.mark.parametrize("essential", [True, False])
def test_a_worker_that_cannot_be_set_up_fails_the_run_only_if_it_is_essential(cluster, essential):
    run = cluster.serve(plain_config(system=dict(learner_device="cuda:99")))
    with pytest.raises(ConfigError, match="cuda:99"):
        cluster.join(run, "learner", essential=essential).outcome.result(90)

    status = run.coordinator.status()
    assert (status.phase, status.exit_status) == (("ended", 2) if essential else ("running", 0))
    assert "cuda:99" in (status.error if essential else status.notices[0].text)
