"""Decides a batch's orders: its command, controls, opponents and prices. The ledger keeps them for repeated tasks."""

from collections.abc import Collection
from copy import deepcopy

from muster.commander.constraints import prices
from muster.commander.league import draw_opponents
from muster.commander.ledger import Ledger, OpenBatch, Orders
from muster.commander.plan import Plan
from muster.core.config.controls import Controls, Progress, check_controls
from muster.core.protocol.pacing import Counters
from muster.core.system.errors import ConfigError, MusterError, explain


def decide(batch: OpenBatch, ledger: Ledger, plan: Plan) -> Orders:
    steps = batch.size if plan.pacing.steps else 0
    command = plan.command(Counters(batch.env_steps, batch.number - 1, steps, batch.updates, ledger.prior_steps))
    if batch.played_under is not None:
        return batch.played_under.model_copy(update={"command": command})
    batch.controls_before, ledger.controls = ledger.controls, _controls(batch, ledger, plan)
    opponents = draw_opponents(batch, ledger, plan)
    return Orders(command=command, controls=ledger.controls, opponents=opponents, prices=prices(ledger))


def reconsider(ledger: Ledger, changes: Collection[str]) -> None:
    """Clear the open batches' orders on a resume, to be decided again, as they may be what ended the run."""
    for batch in reversed(ledger.batches):
        if batch.missing and batch.controls_before is not None:
            ledger.controls = batch.controls_before
        if batch.missing:  # it has steps to collect, so it gets new controls and opponents
            batch.played_under = None
        elif batch.orders is not None:  # it is full, and keeps those that it was played under
            batch.played_under = batch.orders
        batch.orders = None
    if any(key.startswith("env.controls") for key in changes):
        ledger.controls = {}


def _controls(batch: OpenBatch, ledger: Ledger, plan: Plan) -> Controls:
    """Call `env.controls`. A control that the function leaves out keeps its value, as it does on an env."""
    if plan.curriculum is None:
        return {}
    current, rows = deepcopy((ledger.controls, ledger.latest_rows))
    try:
        given = plan.curriculum(Progress(batch.env_steps, current, rows.get("learn"), rows.get("eval")))
    except Exception as error:
        raise MusterError(f"env.controls failed at env step {batch.env_steps:,}: {explain(error)}") from None
    try:
        return ledger.controls | check_controls(given)
    except ValueError as error:
        raise ConfigError(f"env.controls: what the function returns: {error}") from None


def zero_rates(orders: Orders, plan: Plan) -> list[str]:
    """Return the names of the learning rates that are 0. One part's rate may be 0 from the start, to freeze it."""
    zeros = [name for name, rate in orders.command.items() if not rate and name.endswith("learning_rate")]
    first = plan.command(Counters(env_steps=0, version=0)) if zeros else {}
    return [name for name in zeros if name == "learning_rate" or first.get(name)]
