"""Syncing on macOS, against a stand-in for its `fcntl`."""

import errno
import os
import sys
from types import SimpleNamespace

import pytest

from muster.core.system import files


@pytest.mark.parametrize(
    ("failure", "expected"),
    [(None, ["full"]), (errno.ENOTSUP, ["full", "plain"]), (errno.EIO, ["full", "raised"])],
)
def test_macos_is_asked_for_a_full_sync_where_the_file_system_has_one(tmp_path, monkeypatch, failure, expected):
    calls = []

    def fcntl(descriptor, command):
        calls.append(command)
        if failure:
            raise OSError(failure, os.strerror(failure))

    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "fcntl", SimpleNamespace(fcntl=fcntl, F_FULLFSYNC="full"))
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("plain"))
    try:
        files.write_whole(tmp_path / "file", b"data", durable=True)
    except OSError:
        calls.append("raised")
    assert calls == expected
