"""Made-up plans, workers and results for the commander, which touches nothing real."""

from muster.commander.leases import WorkerState
from muster.commander.plan import Plan
from muster.core.config.settings import Settings
from muster.core.data.spaces import Space, Spaces
from muster.core.protocol.messages import Checkpoint, Collected, Learned, Played, Saved, Seat
from muster.core.protocol.pacing import Pacing

SPACES = Spaces(observation={}, routes={}, action=Space.box((1,)))


def plan_for(steps=40, max_lag=1, eval_every_steps=100, **sections):
    settings = Settings(env=dict(id="Any-v0"), policy={}, **sections)
    return Plan(settings, Pacing(steps, max_lag), lambda counters: {}, 2, eval_every_steps, lease_seconds=10)


def worker_state(name):
    seat = Seat(rank=int(name[-1]), life=0, first_slot=0, envs=2, eval_envs=1) if name != "learner" else None
    return WorkerState(name, "collector" if seat else "learner", seat)


def answers(task, rng):
    """The results that a worker would send for a task, in order."""
    snapshot = f"snapshots/{task.id}-v.safetensors"
    if task.kind == "steps":
        first = rng.randint(0, task.steps)
        return [
            Collected(task=task.id, part=part, done=bool(part), fragment=name if steps else None, steps=steps)
            for part, steps in enumerate([first, task.steps - first])
            for name in [f"fragments/{task.id}-{part}.safetensors"]
        ]
    if task.kind == "evaluation":
        return [Played(task=task.id, returns=[-abs(task.version - 5)], lengths=[1])]
    version = task.version if task.kind == "save" else task.lesson.version
    checkpoint = Checkpoint(version=version, files=[f"checkpoints/{task.id}-v.safetensors"])
    if task.kind == "save":
        return [Saved(task=task.id, checkpoint=checkpoint)]
    return [Learned(task=task.id, snapshot=snapshot, updates=3, checkpoint=checkpoint if task.checkpoint else None)]
