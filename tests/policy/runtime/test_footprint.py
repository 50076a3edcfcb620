"""What the memory cannot hold is refused before it is allocated."""

import sys

import psutil
import pytest
from gymnasium import spaces
from torch import nn

from muster.collector.envs.grouping import whole_spaces
from muster.core.data.spaces import Group, Space, Spaces
from muster.core.system.errors import ConfigError
from muster.core.system.memory import memory_limit
from muster.policy.runtime import footprint
from muster.policy.runtime.configured import ConfiguredPolicy
from tests.support.lessons import BOX, CHOICES, VECTOR

FRAME = spaces.Box(0, 255, (84, 84), "uint8")
WIDE = dict(hidden=[65536, 65536])
STACKED = dict(preprocess=[dict(type="stack", size=4)])


@pytest.fixture(autouse=True)
def machine_of_24_gib(monkeypatch):
    monkeypatch.setattr(footprint, "memory_limit", lambda: (24 * 2**30, "this machine has"))


def build(mode, observation, **policy):
    action = BOX if policy["type"] in ("sac", "td3") else CHOICES
    configured, described = ConfiguredPolicy.parse(policy), Spaces.of(observation, action, {})
    if mode == "learn":
        footprint.check_learner(configured.settings, configured.pacing, described)
    configured.build(mode, described)


@pytest.mark.parametrize(
    ("mode", "policy"),
    [("collect", dict(type=name, model=WIDE)) for name in ("ppo", "impala", "dqn", "sac", "td3", "es")]
    + [("learn", dict(type="ppo", model=dict(recurrent=dict(size=8192, layers=8))))],
)
def test_networks(mode, policy):
    with pytest.raises(
        ConfigError, match=r"policy\.model: its weights take at least [\d,.]+ GiB.* this machine has 24\.0 GiB"
    ):
        build(mode, VECTOR, **policy)


def test_a_discrete_observation_counts_as_its_one_hot_code():
    with pytest.raises(ConfigError, match=r"policy\.learn\.batch_size: 8,192 steps need 30\.\d GiB"):
        build("learn", spaces.Discrete(10**6), type="ppo", collect=dict(steps=8192), learn=dict(batch_size=8192))


def test_an_encoder_that_cannot_be_allocated():
    with pytest.raises(ConfigError, match=r"policy\.model: its weights do not fit"):
        build("learn", VECTOR, type="ppo", model=dict(encoder=lambda: nn.Embedding(10**7, 10**8)))


def test_each_agent_that_acts_in_a_step_counts_with_the_central_state():
    own = Spaces.of(spaces.Box(0, 1, (20,)), CHOICES, {})
    crowd = whole_spaces({"bot": Group(agents=[f"bot_{i}" for i in range(1000)], spaces=own)}, Space.box((20_000,)))
    configured = ConfiguredPolicy.parse(dict(type="ppo", model=dict(central_critic=True)))
    footprint.check_learner(configured.settings, configured.pacing, crowd.model_copy(update={"takes_turns": True}))
    with pytest.raises(ConfigError, match=r"collect\.steps: 2,048 steps need 30\d\.\d GiB"):
        footprint.check_learner(configured.settings, configured.pacing, crowd)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")
def test_an_address_space_limit_counts():
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**29, before[1]))
    try:
        limit, owner = memory_limit()
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)
    assert limit - process.memory_info().rss == pytest.approx(2**29, rel=0.2)
    assert "ulimit -v" in owner


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (
            dict(type="dqn", learn=dict(replay=dict(size=2**23))) | STACKED,
            r"learn\.replay\.size: 8,388,608 .* 55\.4 GiB",
        ),
        (dict(type="sac", learn=dict(replay=dict(size=2**23))), r"learn\.replay\.size"),
        (dict(type="td3", learn=dict(batch_size=10**7)), r"learn\.batch_size"),
        (dict(type="ppo", collect=dict(steps=10**7)), r"collect\.steps"),
    ],
)
def test_replays_and_batches(policy, message):
    with pytest.raises(ConfigError, match=rf"policy\.{message}.* this machine has 24\.0 GiB"):
        build("learn", FRAME, **policy)


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/job/step", "job/memory.max"), ("3:cpu:/\n4:memory:/docker/id", "memory/memory.limit_in_bytes")],
)
def test_a_containers_limit_counts(tmp_path, membership, file):
    assert memory_limit(tmp_path)[1] == "this machine has"
    files = {"proc/self/cgroup": membership, "sys/fs/cgroup/memory.max": "max", f"sys/fs/cgroup/{file}": "1000\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(tmp_path) == (1000, "this container or job may use")
