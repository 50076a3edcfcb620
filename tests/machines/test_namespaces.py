"""Three machines, as far as Linux can play them: each has its own network, and none sees another's disk."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.machines.cluster import TOKEN, counting_config, steps_by_slot, write_config
from tests.support.projects import write_files
from tests.support.runs import summary, wait_until

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="network namespaces need root on Linux"),
    pytest.mark.skipif(not (shutil.which("ip") and shutil.which("nft")), reason="needs iproute2 and nftables"),
]

OWN_ENV = {
    "own_sim.py": "from own_parts.base import Base\nclass Sim(Base): ...\n",
    "own_parts/base.py": "from tests.support.envs import Counter as Base\n",
}
"""It lies on the hub's disk alone."""

SILENCE = """
table inet cut {
    chain inward { type filter hook input priority 0; iifname "wire" drop; }
    chain outward { type filter hook postrouting priority 0; oifname "wire" drop; }
}
"""


def ip(arguments, **options):
    subprocess.run(["ip", *arguments.split()], check=True, text=True, **options)


@pytest.fixture
def machines():
    """The names of three namespaces on one bridge, which is inside the first. They are 10.0.0.1 to 10.0.0.3."""
    hub, *others = names = [f"muster-test-{secrets.token_hex(4)}" for _ in range(3)]
    with ExitStack() as stack:
        for name in names:
            try:
                ip(f"netns add {name}", capture_output=True)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"even root may not make a network namespace here: {error.stderr.strip()}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {hub} link add wire type bridge")
        for index, name in enumerate(others):
            ip(f"-n {hub} link add port{index} type veth peer name wire netns {name}")
            ip(f"-n {hub} link set port{index} master wire up")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.0.0.{number}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names


def test_own_code_trains_on_three_machines_and_a_cut_off_collector_comes_back(machines, muster, spy_dir, tmp_path):
    hub, near, far = machines
    (disk := tmp_path / "disk").mkdir()
    system = dict(envs_per_collector=2, heartbeat_timeout_seconds=4)
    env = dict(factory="own_sim:Sim", kwargs=dict(lengths=[5, 7]))
    config = write_config(disk / "counting.py", counting_config(spy_dir, env=env, system=system))
    write_files(disk, OWN_ENV)
    url = "http://10.0.0.1:7470"

    def on(machine, *arguments):
        """`ip netns exec` gives each command its own mounts, so an empty disk can cover the coordinator's."""
        cover = [] if machine == hub else ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(disk)]
        env = {"MUSTER_TOKEN": TOKEN, "http_proxy": "http://127.0.0.1:9"}
        return muster(*arguments, prefix=["ip", "netns", "exec", machine, *cover], env=env)

    def batches():
        return len(list(spy_dir.glob("*.batch")))

    coordinator = on(hub, "coordinator", config, "--dir", disk / "run", "--host", "0.0.0.0")
    code = wait_until(lambda: re.search(r"--code \w{64}", coordinator.output))[0].split()
    learner = on(near, "learner", "--coordinator", url, *code)
    victim = on(far, "collector", "--coordinator", url, *code)
    wait_until(lambda: "Joined run" in victim.output)  # first, so that slot 0 is its own
    steady = on(near, "collector", "--coordinator", url, *code)
    wait_until(lambda: "Files go through" in steady.output and batches())
    wait_until(lambda: len(steps_by_slot(spy_dir)) == 4)

    ip(f"netns exec {far} nft -f -", input=SILENCE)
    wait_until(lambda: "has been silent" in coordinator.output)
    stalled_at = batches()
    wait_until(lambda: batches() > stalled_at + 3)
    before = steps_by_slot(spy_dir)[0]
    ip(f"netns exec {far} nft delete table inet cut")
    wait_until(lambda: victim.output.count("Joined run") > 1)
    wait_until(lambda: steps_by_slot(spy_dir)[0] > before)

    status = json.loads(on(far, "status", url, "--json").finish())
    assert [worker["transport"] for worker in status["workers"]] == ["http"] * 3
    on(near, "stop", url).finish()
    for command in (coordinator, learner, victim, steady):
        command.finish()
    outcome = summary(disk / "run")
    assert steps_by_slot(spy_dir).total() == 64 * outcome["version"]
    assert outcome["dropped_steps"] == 0
