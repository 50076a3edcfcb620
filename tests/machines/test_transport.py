"""A run's files reach every worker, whatever it sees of the run folder."""

import shutil
import tempfile
import time

import numpy as np
import pytest

from muster.core.data.folder import EXCHANGE, RunFolder
from muster.core.http.client import CHUNK_BYTES, Client, Unreachable
from muster.core.http.server import LOOPBACK, listen, url_of
from muster.core.protocol.messages import MAX_BODY_BYTES, Forgotten
from muster.core.system.errors import ConfigError, DamagedFile
from muster.policy import load
from muster.worker.exchange import Exchange
from tests.machines.cluster import (
    AUTHORIZED,
    counting_config,
    hold_a_task,
    http,
    in_thread,
    plain_config,
    steps_by_slot,
)
from tests.support.runs import wait_until


def transports(status):
    return {worker.name: worker.transport for worker in status.workers}


def test_one_run_mixes_the_folder_another_mount_point_and_http(cluster, spy_dir, tmp_path):
    run = cluster.serve(counting_config(spy_dir, stop=dict(env_steps=640)))
    (tmp_path / "mount").symlink_to(run.folder)
    cluster.join(run, "collector", "same-path")
    cluster.join(run, "collector", "other-path", folder=tmp_path / "mount")
    cluster.join(run, "collector", "no-disk", sees_folder=False)
    expected = {"same-path": "files", "other-path": "files", "no-disk": "http"}
    run.wait_for(lambda status: transports(status) == expected)
    cluster.join(run, "learner", sees_folder=False)

    status = run.finish()

    slots = steps_by_slot(spy_dir)
    assert len(slots) == 6
    assert slots.total() == status.env_steps == 640
    assert load(run.folder, config=run.source.given).version == status.version == 10


def test_a_new_learner_without_a_disk_goes_on_from_a_checkpoint_sent_over_http(cluster):
    run = cluster.serve(plain_config(checkpoint=dict(every_updates=1)))
    cluster.join(run, "collector", sees_folder=False)
    first = cluster.join(run, "learner", "first", sees_folder=False)
    run.wait_for_progress()
    assert first.leave() is None

    cluster.join(run, "learner", "second", sees_folder=False)
    run.wait_for_progress()

    status = run.stop()
    assert status.dropped_steps == 0
    assert list(run.folder.glob(f"checkpoints/*-v{status.version}.safetensors"))


def test_a_stale_copy_of_the_run_folder_is_not_mistaken_for_it(cluster, tmp_path):
    earlier = cluster.serve(plain_config())
    shutil.copytree(earlier.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("journal*", "*.partial"))
    earlier.stop()
    run = cluster.serve(plain_config(), resume=True)

    cluster.join(run, "collector", folder=tmp_path / "copy")

    assert transports(run.wait_for(lambda status: any(transports(status).values()))) == {"collector": "http"}


def test_transport_http_is_used_even_where_the_folder_is_visible(cluster):
    run = cluster.serve(plain_config(system=dict(transport="http")))
    cluster.join(run, "collector")
    assert transports(run.wait_for(lambda status: any(transports(status).values()))) == {"collector": "http"}


def test_transport_files_turns_away_a_worker_without_the_folder_and_the_run_goes_on(cluster):
    run = cluster.serve(plain_config(system=dict(transport="files", envs_per_collector=2)))
    with pytest.raises(ConfigError, match="Say where it is mounted with --dir"):
        cluster.join(run, "collector", sees_folder=False).outcome.result(90)

    cluster.join(run, "collector")
    cluster.join(run, "learner")
    run.wait_for_progress()


def test_a_worker_without_the_folder_leaves_no_scratch_files(cluster, spy_dir, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    run = cluster.serve(counting_config(spy_dir))
    collector = cluster.join(run, "collector", sees_folder=False)
    wait_until(lambda: list(scratch.glob("muster-*/slots/0")))

    assert collector.leave() is None
    assert not list(scratch.glob("muster-*"))


def test_a_fragment_that_shows_three_seconds_after_its_notice_is_waited_for(cluster, spy_dir, tmp_path):
    run = cluster.serve(counting_config(spy_dir, stop=dict(env_steps=64)))
    cache = tmp_path / "write-cache"  # the collector takes it for the run folder
    for name in EXCHANGE:
        (cache / name).mkdir(parents=True)
    RunFolder(cache).probe(run.coordinator.incarnation).touch()
    cluster.join(run, "collector", folder=cache)
    cluster.join(run, "learner")
    run.wait_for(lambda status: ".safetensors to appear" in status.waiting_for)

    time.sleep(3)  # the delay under test
    for fragment in (cache / "fragments").iterdir():
        fragment.rename(run.folder / "fragments" / fragment.name)

    assert run.finish().dropped_steps == 0
    assert steps_by_slot(spy_dir).total() == 64


@pytest.mark.parametrize("sees_folder", [True, False])
def test_half_an_upload_is_never_read(cluster, sees_folder):
    run = cluster.serve(plain_config())
    name = f"snapshots/{hold_a_task(cluster, run).id}-halves.safetensors"

    def send(offset, data):
        url = f"{run.url}/v1/files/{name}?offset={offset}&size=8"
        assert http("PUT", url, data=data, headers=AUTHORIZED).status_code == 200

    send(0, b"abcd")
    place = Client(run.url, None), run.folder if sees_folder else None
    with pytest.raises(DamagedFile, match="is missing"):
        Exchange(*place, wait=None).read(name)
    assert Exchange(*place, wait=lambda _: send(4, b"efgh")).read(name) == b"abcdefgh"


def test_a_file_larger_than_any_body_arrives_whole_though_a_chunk_is_repeated(cluster):
    run = cluster.serve(plain_config())
    name = f"checkpoints/{hold_a_task(cluster, run).id}-large.safetensors"
    data = np.random.default_rng(0).bytes(MAX_BODY_BYTES + CHUNK_BYTES // 2)
    relay = cluster.relay(run)
    relay.loses_reply_to = f"offset={2 * CHUNK_BYTES}&".encode()
    client = Client(relay.url, None, patience_seconds=60)

    client.upload(name, data)
    client.upload(name, b"a file never changes")

    assert relay.loses_reply_to is None
    assert client.download(name) == (run.folder / name).read_bytes() == data


def test_only_a_live_task_may_upload(cluster):
    run = cluster.serve(plain_config())
    with pytest.raises(Forgotten, match="Nobody holds the task"):
        Client(run.url, None).upload("fragments/1.99-0.safetensors", b"data")
    assert not list(run.folder.glob("fragments/*"))


def test_a_download_that_is_cut_short_is_not_taken_for_whole(cluster):
    def answer_half():
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\nabcd")

    with listen(LOOPBACK, 0) as listener, pytest.raises(Unreachable):
        in_thread(answer_half)
        Client(url_of(listener), None).download("fragments/1.1-0.safetensors")
