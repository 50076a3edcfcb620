from contextlib import closing

import pytest

from tests.machines.cluster import TOKEN, Cluster


@pytest.fixture
def cluster(tmp_path, monkeypatch, own_folder):
    monkeypatch.setenv("MUSTER_TOKEN", TOKEN)
    with closing(Cluster(tmp_path)) as cluster:
        yield cluster


@pytest.fixture
def spy_dir(tmp_path):
    return tmp_path / "spy"
