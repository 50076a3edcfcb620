"""The speed of several agents against their bare envs, and of a league against plain self-play.

python -m benchmarks.agents [spread] [league]

Run it on an idle machine. The two sides of a ratio take turns, three times, with evaluation off.
"""

import sys
import tempfile
import time
from statistics import median

from muster.entry import train

REPEATS = 3


def trained(factory: object, env_steps: int, **sections: object) -> float:
    """Env steps per second of PPO at its defaults."""
    config = dict(env=dict(factory=factory), policy=dict(type="ppo", eval=dict(every_steps=None)), **sections)
    with tempfile.TemporaryDirectory() as folder:
        return train(config | dict(stop=dict(env_steps=env_steps)), dir=folder, quiet=True)["steps_per_second"]


def spread() -> tuple[float, float]:
    from mpe2.simple_spread_v4 import parallel_env

    env, steps = parallel_env(), 10_000
    env.reset(seed=0)
    started = time.perf_counter()
    for _ in range(steps):
        if not env.agents:
            env.reset()
        env.step({agent: env.action_space(agent).sample() for agent in env.agents})
    bare = steps / (time.perf_counter() - started)
    return trained(parallel_env, 20_480), bare


def league() -> tuple[float, float]:
    from pettingzoo.classic.tictactoe.tictactoe import env

    return trained(env, 40_960, league=dict(add_every_steps=4096)), trained(env, 40_960)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("spread", "league"):
        pairs = [{"spread": spread, "league": league}[name]() for _ in range(REPEATS)]
        rates = ", ".join(f"{ours:,.0f} against {base:,.0f}" for ours, base in pairs)
        print(f"{name}: {median(ours / base for ours, base in pairs):.0%}. Env steps per second: {rates}.", flush=True)
