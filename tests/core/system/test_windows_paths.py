"""What Windows does differently, as far as it can be acted out on any system."""

from pathlib import Path

import pytest

from muster.core.system import files
from muster.core.system.processes import describe_exit


def refuse(monkeypatch, method, times):
    """As when another process has the file open."""
    real, refusals = getattr(Path, method), iter(range(times))

    def maybe(*arguments, **options):
        if next(refusals, None) is not None:
            raise PermissionError("in use by another process")
        return real(*arguments, **options)

    monkeypatch.setattr(Path, method, maybe)


def test_a_file_that_is_briefly_in_use_is_replaced_read_and_removed(tmp_path, monkeypatch):
    (path := tmp_path / "best").write_bytes(b"old")
    for method in ("replace", "read_bytes", "unlink"):
        refuse(monkeypatch, method, times=3)

    files.write_whole(path, b"new")
    assert files.read_whole(path) == b"new"
    files.remove(path)
    assert list(tmp_path.iterdir()) == []


def test_a_file_that_stays_in_use_is_an_error_and_keeps_its_content(tmp_path, monkeypatch):
    (path := tmp_path / "best").write_bytes(b"old")
    refuse(monkeypatch, "replace", times=1000)

    with pytest.raises(PermissionError):
        files.write_whole(path, b"new")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


def test_a_crash_status_is_shown_in_hexadecimal():
    assert describe_exit(3221225477) == "exited with code 0xc0000005"
