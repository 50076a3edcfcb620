"""Two machines on one wire, as far as Linux can play them. Neither has a route to anywhere else.

Each has its own network, host name, mounts and processes, so nothing that is started on one outlives it.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psutil

from muster.coordinator.records.journal import Journal
from muster.core.data.folder import read_json
from tests.support.runs import ROOT, Command, is_running, wait_until

ADDRESSES = {"hub": "10.0.0.1", "far": "10.0.0.2"}
NAME_FILES = {
    "hosts": "127.0.0.1 localhost\n" + "".join(f"{address} {name}\n" for name, address in ADDRESSES.items()),
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    "resolv.conf": "nameserver 127.0.0.1\n",
}

# Its env is slow for as long as the file `slow` is there, so that a run lasts until the test lets it finish.
CONFIG = """
import copy
from muster.configs.cartpole_ppo import config
import pole

config = copy.deepcopy(config)
config.env = dict(factory=pole.make)
"""
POLE = """
import os, pathlib, time
import gymnasium

class Paced(gymnasium.Wrapper):
    def step(self, action):
        if os.path.exists(SLOW):
            time.sleep(0.01)
        return self.env.step(action)

SLOW = pathlib.Path(__file__).with_name("slow.txt").read_text()

def make():
    return Paced(gymnasium.make("CartPole-v1"))
"""
BROKEN = """
def make():
    raise FileNotFoundError("no simulator here")

config = dict(env=dict(factory=make), policy=dict(type="ppo"), system=dict(collectors=1))
"""


def write_project(folder, slow):
    """A config with its own code and data beside it."""
    folder.mkdir()
    (folder / "pole.py").write_text(POLE)
    (folder / "slow.txt").write_text(str(slow))
    (folder / "paced.py").write_text(CONFIG)
    slow.touch()
    return folder / "paced.py"


def wait_for(folder, condition, what):
    """Reads the status that the coordinator writes down every few seconds: the test is not on its network."""
    return wait_until(lambda: (status := read_json(folder / "status.json")) and condition(status) and status, 300, what)


def hosts_of(status):
    """Of the workers that are ready, by name."""
    return {worker["name"]: worker["host"] for worker in status["workers"] if worker["transport"]}


def pid_of(status, name):
    return next((worker["pid"] for worker in status["workers"] if worker["name"] == name), None)


def checkpointed_version(folder):
    with closing(Journal(folder / "journal.sqlite")) as journal:
        return journal.read()[1].checkpoints[0].version


class Machine:
    def __init__(self, name, root):
        self.name, self.address, self._root = name, ADDRESSES[name], root
        self.env = {"PYTHONPATH": str(ROOT), "no_proxy": "*"}
        self._started = []
        namespaces = ["--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        self._holder = psutil.Popen(
            ["unshare", *namespaces, "bash", "-c", "echo; read"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert self._holder.stdout.readline() == b"\n"
        (self.init,) = self._holder.children()
        self.run("hostname", name)
        self.run("ip", "link", "set", "lo", "up")
        for file in NAME_FILES:
            self.run("mount", "--bind", root / file, f"/etc/{file}")

    def prefix(self, cwd="/"):
        return ["nsenter", f"--target={self.init.pid}", "--net", "--uts", "--pid", "--mount", "env", "-C", str(cwd)]

    def run(self, *command, cwd="/"):
        done = subprocess.run(
            [*self.prefix(cwd), *map(str, command)], env=os.environ | self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, name, *command, until=""):
        """In the background. Waits for it to say `until`."""
        with (log := self._root / f"{self.name}-{name}.log").open("wb") as file:
            arguments = [*self.prefix(), *map(str, command)]
            options = dict(env=os.environ | self.env, stdout=file, stderr=file, start_new_session=True)
            self._started.append(subprocess.Popen(arguments, **options))
        wait_until(lambda: until in log.read_text() or self._started[-1].poll() is not None, 180, name)
        assert until in log.read_text(), log.read_text()

    def muster(self, *arguments, cwd):
        log = self._root / f"{self.name}-muster-{len(self._started)}.log"
        command = Command(arguments, "/", log, self.env, self.prefix(cwd))
        self._started.append(command.process)
        return command

    def kill(self, pid):
        """By its number on this machine."""
        self.run("sh", "-c", f"kill -KILL {pid:d}")

    def command_lines(self):
        return self.run("ps", "-eww", "-o", "args")

    def packets_for_elsewhere(self):
        """How often something here tried an address that is not on the wire."""
        names, values = Path(f"/proc/{self.init.pid}/net/snmp").read_text().splitlines()[:2]
        return int(dict(zip(names.split(), values.split(), strict=True))["OutNoRoutes"])

    def power_off(self):
        if is_running(self.init):
            self.init.kill()
        for process in [*self._started, self._holder]:
            process.wait(60)


@contextmanager
def two_machines():
    """With a folder that both see. Its path is short, since sockets go there."""
    assert sys.platform == "linux" and os.geteuid() == 0, "these tests need root on Linux"
    with tempfile.TemporaryDirectory(prefix="muster-") as name, ExitStack() as stack:
        (root := Path(name)).chmod(0o755)
        for file, text in NAME_FILES.items():
            (root / file).write_text(text)
        machines = []
        for host in ADDRESSES:
            machines.append(Machine(host, root))
            stack.callback(machines[-1].power_off)
        ends = [f"name cable netns {machine.init.pid}" for machine in machines]
        subprocess.run(f"ip link add {ends[0]} type veth peer {ends[1]}".split(), check=True)
        for machine in machines:
            # A cable goes when either of its ends does, so the address is on a bridge.
            machine.run("ip", "link", "add", "wire", "type", "bridge")
            machine.run("ip", "link", "set", "cable", "master", "wire", "up")
            machine.run("ip", "address", "add", f"{machine.address}/24", "dev", "wire")
            machine.run("ip", "link", "set", "wire", "up")
        yield *machines, root
