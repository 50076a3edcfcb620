"""Several learners, as real processes."""

import sys

import numpy as np
import pytest

from muster.core.system.errors import ConfigError
from muster.entry import train
from muster.policy.runtime.snapshot import Snapshot
from tests.support.runs import metrics, summary


def config_for(policy, **system):
    return dict(
        env=dict(id="Pendulum-v1"),
        policy=dict(
            type=policy,
            model=dict(hidden=[8]),
            preprocess=[dict(type="normalize")],
            collect=dict(steps=50),
            learn=dict(epochs=2, batch_size=25, learning_rate=0.01),
            eval=dict(every_steps=None),
        ),
        stop=dict(env_steps=300),
        checkpoint=dict(every_seconds=None, every_updates=8),
        system=dict(collectors=1, envs_per_collector=5, deterministic=True) | system,
    )


@pytest.mark.skipif(sys.platform == "win32", reason="stops a process with a signal")
def test_two_learners_end_with_the_weights_of_one_though_one_is_killed_fails_and_freezes(muster, tmp_path):
    config = config_for("tests.learner.mishaps:UNLUCKY", learners=2, transport="http", heartbeat_timeout_seconds=4)
    (tmp_path / "two.py").write_text(f"config = {config!r}")
    command = muster("run", "two.py", "--dir", "two")
    train(config_for("ppo"), dir="one", serial=True)

    output = command.finish()

    for news in ("was restarted", "ValueError: a made-up fault", "was ended for a silence of over 4 s"):
        assert news in output
    rows = metrics(tmp_path / "two", "learn")
    assert [row["version"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert {(row["ranks"], row["is_on_loopback"]) for row in rows[1:]} == {(2, True)}
    assert summary(tmp_path / "two")["updates"] == summary(tmp_path / "one")["updates"] == 20
    one, two = (Snapshot.read(tmp_path / name / "final.safetensors").state for name in ("one", "two"))
    for component, arrays in one.items():
        for name, array in arrays.items():
            np.testing.assert_allclose(two[component][name], array, rtol=1e-4, atol=1e-4, err_msg=name)


def test_a_serial_run_refuses_several_learners(tmp_path):
    with pytest.raises(ConfigError, match="Leave out --serial"):
        train(config_for("ppo", learners=2), dir="run", serial=True)
    assert not (tmp_path / "run").exists()
