"""The program of an env's own process. It starts fresh, and does not import torch."""

import faulthandler
import gc
import os
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from muster.collector.envs.adapters import build_adapter
from muster.collector.envs.generators import seed_generators
from muster.collector.envs.gym_adapter import Crash
from muster.collector.managers import wire
from muster.collector.managers.manager import Reply
from muster.core.system.logs import redirect_output
from muster.core.system.processes import abandon, exit_with_parent, own_mark


def main(log: Path, parent_pid: int) -> None:
    gc.enable()
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # the env and its children must not touch either pipe
    redirect_output(log)
    faulthandler.enable(all_threads=False)
    mark = own_mark()  # the environment variable by which this process's descendants are found, to be killed
    exit_with_parent(parent_pid, mark)

    env: Any = None
    while (call := wire.receive(calls)) is not None:
        reply: Reply
        try:
            name, argument = pickle.loads(call)
            if name == "start":
                sys.path[:], code, packed_factory, slot, build_seed = argument
                code.import_for_good()
                seed_generators(build_seed)
                env = build_adapter(pickle.loads(packed_factory)(), slot, build_seed)
                reply = env.start()
            elif name == "reset":
                if argument[0] is not None:
                    seed_generators(argument[0])
                reply = env.reset(*argument)
            else:
                reply = env.step(argument)
        except BaseException as error:  # after sys.exit, a thread of the env's would keep this process alive
            reply = Crash.of(error)
        with suppress(OSError):
            wire.send(replies, wire.encode(reply))
    try:
        if env is not None:
            env.close()
    finally:
        abandon(0, mark)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
