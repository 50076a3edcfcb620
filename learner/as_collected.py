"""Adapts stored episodes to a collect mode, by adding the records and memories that it would have stored."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from muster.core.data.archive import Array
from muster.core.data.fragment import Fragment
from muster.core.protocol.messages import Command
from muster.policy.contract import ActMode, Decision
from muster.policy.tensors import on_device, to_arrays


@torch.no_grad()
def as_collected(episodes: Fragment, collect: ActMode[Any], command: Command) -> Fragment:
    """Return whole episodes in the form of this collect mode's fragments. Their records are zeros.

    For a recurrent model they are cut into sequences, each with the memory that the present weights reach before it.
    """

    def act(rows: Array, memory: torch.Tensor) -> Decision:
        stored = {name: on_device(part[rows], memory.device) for name, part in episodes.observation.items()}
        return collect.act(collect.state.inputs(stored, memory), command)

    memory = torch.zeros(len(episodes.length), collect.memory_size, device=collect.state.device)
    first_rows = episodes.first_rows
    example = act(first_rows[:1], memory[:1].clone())
    action, records = to_arrays(example.action), to_arrays(dict(example.record))
    steps = replace(
        episodes,
        action=episodes.action.reshape(episodes.steps, *action.shape[1:]).astype(action.dtype),
        record={name: np.zeros((episodes.steps, *row.shape[1:]), row.dtype) for name, row in records.items()},
        memory=np.zeros(memory.shape, np.float32),
    )
    if (longest := collect.settings.sequence_length) is None:
        return steps

    steps = steps.cut(longest)
    first_pieces = np.flatnonzero(steps.first_step == 0)
    for time in range(1, int(steps.first_step.max()) + 1):
        going_on = np.flatnonzero(episodes.length > time)
        if (after := act(first_rows[going_on] + time - 1, memory[going_on]).memory) is not None:
            memory[going_on] = after
        if time % longest == 0:
            steps.memory[first_pieces[going_on] + time // longest] = to_arrays(memory[going_on])
    return steps
