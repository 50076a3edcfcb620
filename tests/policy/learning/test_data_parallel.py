"""Several learners make the update that one would have made."""

import pickle
import subprocess
import sys

import pytest
import torch

from tests.support.lessons import BOX, CHOICES, MASKED, VECTOR, assert_same_state, train_on_noise
from tests.support.runs import ROOT

NORMALIZED = dict(preprocess=[dict(type="normalize")])
LSTM = dict(recurrent=dict(size=8))
REPLAY = dict(batch_size=33, updates_per_step=0.05, replay=dict(prioritized=True))
WARM = dict(warmup_steps=0)

CASES = {
    "ppo": (dict(type="ppo", learn=dict(epochs=2, batch_size=21)) | NORMALIZED, VECTOR, BOX),
    "ppo-lstm": (dict(type="ppo", model=LSTM, learn=dict(epochs=2, batch_size=21)), MASKED, CHOICES),
    "impala": (dict(type="impala") | NORMALIZED, VECTOR, CHOICES),
    "dqn": (dict(type="dqn", collect=WARM, learn=REPLAY | dict(n_step=3)) | NORMALIZED, MASKED, CHOICES),
    "dqn-uniform": (dict(type="dqn", collect=WARM, learn=REPLAY | dict(replay={})), VECTOR, CHOICES),
    "r2d2": (
        dict(type="dqn", model=LSTM, collect=WARM, learn=REPLAY | dict(batch_size=80, burn_in=4)),
        VECTOR,
        CHOICES,
    ),
    "sac": (dict(type="sac", model=dict(hidden=[32]), collect=WARM, learn=REPLAY), VECTOR, BOX),
    "efficient_sac": (
        dict(type="efficient_sac", model=dict(hidden=[16], critic_hidden=[16, 16]), collect=WARM, learn=REPLAY),
        VECTOR,
        BOX,
    ),
    "efficient_dqn-lstm": (
        dict(type="efficient_dqn", model=LSTM | dict(hidden=[16]), collect=WARM, learn=REPLAY | dict(batch_size=80)),
        MASKED,
        CHOICES,
    ),
    "td3": (dict(type="td3", model=dict(hidden=[32]), collect=WARM, learn=REPLAY), VECTOR, BOX),
}


def be_rank(rank, store):
    """Sends its parent each case's state, and the sizes of the minibatches that it took a part of."""
    from muster.policy.learning import data_parallel

    torch.distributed.init_process_group("gloo", store=torch.distributed.FileStore(store, 2), rank=rank, world_size=2)
    own_part, results = data_parallel.own_part, {}
    for name, case in CASES.items():
        parts = []
        data_parallel.own_part = lambda sizes, parts=parts: parts.append(own_part(sizes)) or parts[-1]
        results[name] = train_on_noise(*case)[0], parts
    sys.stdout.buffer.write(pickle.dumps(results))


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    store = tmp_path_factory.mktemp("ranks") / "store"
    code = "import sys, tests.policy.learning.test_data_parallel as t; t.be_rank(int(sys.argv[1]), sys.argv[2])"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        patch.setenv("OMP_NUM_THREADS", "1")
        started = [
            subprocess.Popen([sys.executable, "-c", code, str(rank), store], cwd=ROOT, stdout=subprocess.PIPE)
            for rank in range(2)
        ]
    try:
        return [pickle.loads(process.communicate(timeout=200)[0]) for process in started]
    finally:
        for process in started:
            process.kill()


@pytest.mark.skipif(sys.platform == "win32", reason="it names the loopback interface")
@pytest.mark.parametrize("case", CASES)
def test_two_learners_make_the_same_updates_as_one_on_the_same_data(case, two_ranks):
    (first, first_parts), (second, second_parts) = (results[case] for results in two_ranks)
    alone, _ = train_on_noise(*CASES[case])

    assert any(mine.stop == theirs.start is not None for mine, theirs in zip(first_parts, second_parts, strict=True))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert_same_state(first, alone)
