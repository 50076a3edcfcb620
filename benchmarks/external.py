"""External simulators: CartPole solved through each client, their speed, and an audit under kills.

python -m benchmarks.external [solve] [speed] [audit]

`solve` needs Node, and the Python 3.7 that `.ci/run` makes, with `gym==0.26.2` installed in it.
"""

import os
import random
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks import chaos
from muster.core.http.token import simulator_key
from muster.entry import derive, train

ROOT = Path(__file__).parents[1]
OLD_PYTHON = ROOT / "build" / "python3.7" / "bin" / "python"
CARTPOLE = "import {0}, muster_client; muster_client.serve([{0}.make('CartPole-v1') for _ in range(16)])"
COUNTER = "from benchmarks.counter import Counter; import muster_client as m; m.serve([Counter() for _ in range(4)])"


def simulator(*command: object) -> subprocess.Popen:
    path = os.pathsep.join(map(str, (ROOT / "clients", ROOT)))
    return subprocess.Popen([*map(str, command)], env=os.environ | {"PYTHONPATH": path})


def trained(config: dict, *command: object) -> dict:
    with tempfile.TemporaryDirectory() as folder, simulator(*command):
        return train(config, dir=folder, quiet=True)


def solve() -> None:
    for name, command in {
        "Python 3.7": (OLD_PYTHON, "-c", CARTPOLE.format("gym")),
        "JavaScript": ("node", ROOT / "clients" / "cartpole.js"),
    }.items():
        summary = trained(derive("cartpole_external"), *command)
        print(f"{name}: {summary['final_eval_return']} on fresh seeds, after {summary['env_steps']:,} env steps.")


def speed() -> None:
    """The workload is `ppo-cartpole`'s."""
    policy = dict(type="ppo", learn=dict(epochs=4), eval=dict(every_steps=None))
    inline = dict(env=dict(id="CartPole-v1"), policy=policy, system=dict(collectors=1, envs_per_collector=16))
    outside = dict(env=derive("cartpole_external")["env"], policy=policy, stop=dict(env_steps=51_200))
    pairs = [
        (
            trained(outside, sys.executable, "-c", CARTPOLE.format("gymnasium"))["steps_per_second"],
            trained(inline | dict(stop=dict(env_steps=102_400)), sys.executable, "-c", "")["steps_per_second"],
        )
        for _ in range(3)
    ]
    rates = ", ".join(f"{ours:,.0f} against {base:,.0f}" for ours, base in pairs)
    print(f"{median(ours / base for ours, base in pairs):.0%} of inline. Env steps per second: {rates}.")


def audit() -> None:
    """20 kills of simulators, and 5 of the collector."""
    with tempfile.TemporaryDirectory(prefix="muster-chaos-") as scratch:
        os.environ.update(CHAOS_FOLDER=scratch, CHAOS_ALGORITHM="ppo", CHAOS_GAME="external")
        victim, chance, version = chaos.Victim(Path(scratch, "run"), 0, chaos.CONFIG), random.Random(0), 0
        simulators = [simulator(sys.executable, "-c", COUNTER) for _ in range(3)]
        try:
            for kill in range(25):
                status = victim.wait_for(lambda status, past=version: status.version > past)
                time.sleep(chance.uniform(0, 1))
                if kill % 5 == 4:
                    victim.kill(status, "collector")
                else:
                    simulators.pop(chance.randrange(3)).kill()
                    simulators.append(simulator(sys.executable, "-c", COUNTER))
                    victim.kills["simulator"] += 1
                version = victim.wait_for(lambda status: True).version
            last = lambda: simulators.append(simulator(sys.executable, "-c", COUNTER))  # noqa: E731
            if not chaos.compare(victim, "external", before_resume=last):
                sys.exit(1)
        finally:
            for each in simulators:
                each.kill()


if __name__ == "__main__":
    os.environ.update(MUSTER_TOKEN=(token := secrets.token_hex(16)), MUSTER_SIMULATOR_KEY=simulator_key(token))
    for name in sys.argv[1:] or ("solve", "speed", "audit"):
        {"solve": solve, "speed": speed, "audit": audit}[name]()
