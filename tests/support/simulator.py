"""Stands in for ML-Agents: a player in a child process, a socket to it, a lock, and the old Gym API."""

import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from gymnasium import spaces

EPISODE_STEPS = 5

default_registry = {}

PLAYER = """
import socket, sys, time
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as link:
    t = 0
    while order := link.recv(1):
        t = 0 if order == b"r" else t + 1
        link.sendall(bytes([t]))
time.sleep(600)  # like a game, it stays when its peer goes
"""


class UnityEnvironment:
    def __init__(self, file_name, worker_id, base_port, seed, no_graphics, log_folder):
        port = base_port + worker_id
        self.log = Path(log_folder, f"Player-{worker_id}.log")
        self.lock = threading.Lock()
        self.server = socket.create_server(("127.0.0.1", port))
        self.player = subprocess.Popen([sys.executable, "-S", "-c", PLAYER, str(port)], start_new_session=True)
        self.link, _ = self.server.accept()
        self.note = {"worker_id": worker_id, "port": port, "seed": seed, "pid": os.getpid(), "player": self.player.pid}
        with self.log.open("x") as file:
            json.dump(self.note, file)

    def ask(self, order):
        with self.lock:
            self.link.sendall(order)
            return self.link.recv(1)[0]

    def close(self):
        self.player.kill()
        self.player.wait()
        self.link.close()
        self.server.close()
        self.log.with_suffix(".closed").touch()


class UnityToGymWrapper:
    """With `allow_multiple_obs`, the real one also gives a list for a Tuple space. Episodes only time out."""

    observation_space = spaces.Tuple([spaces.Box(-np.inf, np.inf, (1,))])
    action_space = spaces.Discrete(2)

    def __init__(self, unity_env, uint8_visual, allow_multiple_obs):
        self.unity = unity_env

    def reset(self):
        return [np.array([self.unity.ask(b"r")], np.float32)]

    def step(self, action):
        t = self.unity.ask(b"s")
        done = t == EPISODE_STEPS
        step = SimpleNamespace(interrupted=np.array([True])) if done else SimpleNamespace()
        return [np.array([t], np.float32)], np.float32(action), done, {"step": step}

    def close(self):
        self.unity.close()
