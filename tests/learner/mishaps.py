"""PPO in which set ranks meet set faults in the middle of a lesson, once each."""

import dataclasses
import os
import signal
from pathlib import Path

import psutil
from torch import distributed

from muster.policy.algorithms import ppo


def fail():
    raise ValueError("a made-up fault")


FAULTS = {  # by rank and update
    (1, 5): lambda: os.kill(os.getpid(), signal.SIGKILL),
    (1, 9): fail,
    (0, 13): lambda: os.kill(os.getpid(), signal.SIGSTOP),
}


class Learn(ppo.Learn):
    def learn(self, batch, command):
        hosts = {found.laddr.ip for found in psutil.net_connections() if found.pid == os.getpid()}
        group = {"ranks": distributed.get_world_size(), "is_on_loopback": hosts == {"127.0.0.1"}}
        return super().learn(batch, command) | group

    def update(self, *arguments, **columns):
        moment = distributed.get_rank(), self.optimizer.steps
        if moment in FAULTS and not (mark := Path(f"fault at {moment}")).exists():
            mark.touch()
            FAULTS[moment]()
        return super().update(*arguments, **columns)


UNLUCKY = dataclasses.replace(ppo.PPO, learn=Learn)
