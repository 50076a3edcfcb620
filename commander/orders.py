"""Decides all that steers a batch. The ledger keeps the result, so a task that is handed out again gets the same."""

from muster.commander.ledger import OpenBatch, Orders
from muster.commander.plan import Plan
from muster.core.protocol.pacing import Counters


def decide(batch: OpenBatch, plan: Plan) -> Orders:
    steps = batch.size if plan.pacing.unit.has_steps else 0
    return Orders(command=plan.command(Counters(env_steps=batch.env_steps, version=batch.number - 1, steps=steps)))


def zero_rates(orders: Orders, plan: Plan) -> list[str]:
    """The learning rates that are 0. One that only a part of the policy has may be 0 on purpose, from the start."""
    zeros = [name for name, rate in orders.command.items() if not rate and name.endswith("learning_rate")]
    first = plan.command(Counters(env_steps=0, version=0)) if zeros else {}
    return [name for name in zeros if name == "learning_rate" or first.get(name)]
