"""Keeps a command mode from sending a value that a built-in algorithm would log and never use."""

from typing import Any

from muster.core.protocol.messages import Command
from muster.core.system.errors import ConfigError
from muster.core.system.packages import is_built_in
from muster.policy.contract import LearnMode

FIXED = {
    "policy": "gamma max_lag reward_scale",
    "policy.collect": "steps warmup_steps initial_std population",
    "policy.learn": "batch_size epochs updates_per_step max_grad_norm max_grad_value weight_decay gae_lambda target_kl "
    "critic_warmup_batches trace_lambda rho_clip trace_clip n_step burn_in target_rate target_every_updates critics "
    "initial_temperature actor_every_updates elite_share held_out_share initial_updates expectile "
    "advantage_weight anchor_updates bins gap_weight magnet_weight magnet_rate",
    "policy.learn.replay": "size recency priority_exponent demonstration_share",
}
"""The numbers that built-in modes take from their settings alone, by section."""


def check_command(mode: LearnMode[Any], command: Command, *, also_reads: tuple[str, ...] = ()) -> None:
    """Refuse another value for a `FIXED` number, unless this mode `also_reads` it from the command."""
    if not is_built_in(type(mode)):  # a user's subclass may read any key
        return
    for place, names in FIXED.items():
        for name in (command.keys() & names.split()) - set(also_reads):
            value = mode.settings
            for key in (*place.split(".")[1:], name):
                value = getattr(value, key, command[name])
            if isinstance(value, int | float | None) and value != command[name]:
                raise ConfigError(
                    f"{place}.{name} is {value} for the whole run, but the command mode sends {name}={command[name]}. "
                    "Set it in the config, or read it in a learn mode of your own."
                )
