"""Collectors get only the components that collect mode reads."""

from pathlib import Path

import numpy as np
import pytest

from muster.core.system.errors import DamagedFile
from muster.entry import train
from muster.policy.runtime.snapshot import Snapshot
from muster.worker.exchange import Exchange


@pytest.fixture
def snapshots_read(monkeypatch):
    """Trains SAC, and returns the components of each snapshot file that was read, and the final snapshot."""

    def run(folder, width=128, spoil=lambda name: False):
        components, read = [], Exchange.read

        def watched(self, name):
            if spoil(name):
                raise DamagedFile(name)
            data = read(self, name)
            if name.startswith("snapshots/"):
                components.append(set(Snapshot.from_bytes(data).state))
            return data

        policy = dict(type="sac", model=dict(hidden=[width] * 2), eval=dict(every_steps=None))
        policy |= dict(collect=dict(steps=8, warmup_steps=16), learn=dict(batch_size=8, updates_per_step=0.25))
        config = dict(env=dict(id="Pendulum-v1"), policy=policy, stop=dict(env_steps=80))
        with monkeypatch.context() as patch:
            patch.setattr(Exchange, "read", watched)
            train(config | dict(system=dict(deterministic=True, collectors=1)), dir=folder, serial=True)
        return components, Snapshot.read(Path(folder))

    return run


def test_collectors_read_no_critics_and_learn_the_same_if_their_file_is_damaged(snapshots_read):
    parts, final = snapshots_read("parts")
    wholes, other = snapshots_read("wholes", spoil=lambda name: "acting" in name)

    assert len(parts) == len(wholes) > 5
    assert all(each == {"actor"} for each in parts) and all(each == set(final.state) > {"actor"} for each in wholes)
    np.testing.assert_equal(final.state, other.state)
    assert len(list(Path("parts/snapshots").glob("*acting*"))) <= 2


def test_small_critics_get_no_file_of_their_own(snapshots_read):
    components, final = snapshots_read("small", width=16)
    assert components and all(each == set(final.state) for each in components)
