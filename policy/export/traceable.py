"""A stored policy as one pure function of tensors, which is the form that an exporter can trace.

It does for a batch what `Driver` does for eval mode, with all that is remembered passed in and out.
"""

import torch
from torch import Tensor, nn

from muster.core.data.spaces import Space
from muster.core.system.packages import is_built_in
from muster.policy.contract import Decision
from muster.policy.networks.encoders import example_of
from muster.policy.networks.layers import Torso
from muster.policy.observations.pipeline import for_actor
from muster.policy.runtime.about import action_parts, input_names
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.driver import shares_memory
from muster.policy.runtime.snapshot import Snapshot
from muster.policy.state import SharedState
from muster.policy.tensors import Inputs, Tensors

_STARTED, _MEMORY = "state.started", "state.memory"
_FIRST_MARK = 1000


class TraceablePolicy(nn.Module):
    """Observation parts, the mask and the state in; the action and the next state out. Zeros start an episode."""

    def __init__(self, snapshot: Snapshot, policy: ConfiguredPolicy, *, samples: bool = False) -> None:
        """Build the graph. With `samples`, collect mode gives the action, and eval mode's is an extra, last output."""
        super().__init__()
        self.spaces = spaces = for_actor(snapshot.spaces, policy.settings.critic_only)
        self._mode, self._pipeline = policy.build("eval", snapshot.spaces, reads_all=samples)
        self._pipeline.drop_critic_only()
        self._mode.state.load(snapshot.state)
        if is_built_in(policy.declaration.eval) and (not samples or is_built_in(policy.declaration.collect)):
            _skip_critics_memory(self._mode.state)  # a user's mode may choose its action by a critic
        self._sampler = (
            policy.declaration.collect(policy.settings, self._mode.spaces, self._mode.state) if samples else None
        )
        self._command = policy.sampling_command(snapshot.env_steps, snapshot.version)
        spans = [span for _, _, span in spaces.action.spans] or [slice(None)]
        self._actions = {
            name: (_EnvActions(part), span)
            for (name, part), span in zip(action_parts(spaces).items(), spans, strict=True)
        }
        self.part_names = input_names(spaces)
        with torch.no_grad():
            _, memories = self._pipeline(self._example_parts(1), None)
        self._histories = {f"state.preprocess.{index}": memory for index, memory in enumerate(memories)}
        self._state = {name: memory for name, memory in self._histories.items() if memory.numel()}
        if self._state:
            self._state[_STARTED] = torch.zeros(1, dtype=torch.bool)
        size = self._mode.memory_size
        if self._sampler is not None:  # its memory comes after eval mode's, unless it begins with a copy of that
            start = 0 if shares_memory(self._mode, self._sampler, self._command) else size
            size = start + self._sampler.memory_size
            self._sampler_span = slice(start, size)
        if size:
            self._state[_MEMORY] = torch.zeros(1, size)
        self.state_names = list(self._state)
        self.input_names = [*self.part_names.values(), *self._state]
        self.output_names = [*self._actions, *(f"next_{name}" for name in self._state)]
        self.likeliest = {f"likeliest_{name}" if samples else name: part for name, part in action_parts(spaces).items()}
        """The outputs that hold eval mode's action, with their spaces."""
        if samples:
            self.output_names += self.likeliest

    def example(self, rows: int) -> list[Tensor]:
        state = [row.new_zeros(rows, *row.shape[1:]) for row in self._state.values()]
        return [*self._example_parts(rows).values(), *state]

    @torch.no_grad()
    def seen_in_training(self, name: str) -> Tensor:
        """Return [2, *shape]: the mean and the deviation of each entry of a raw part, or NaN where they are unknown.

        The normalizer knows them for the entries that reach it unchanged. Marked entries show which those are.
        """
        raw, normalizer = self._example_parts(1), self._mode.state.observation_normalizer
        seen = torch.full((2, raw[name].numel()), torch.nan, dtype=torch.float64)
        if self._pipeline.treatment(name)[1] and raw[name].itemsize >= 4:  # a narrower type has too few marks
            raw[name] = (_FIRST_MARK + torch.arange(raw[name].numel())).reshape_as(raw[name]).to(raw[name].dtype)
            entry = self._pipeline(raw, None)[0][name].flatten().double() - _FIRST_MARK
            is_mark = (entry >= 0) & (entry < raw[name].numel()) & (entry == entry.round())
            own = normalizer.parts[list(self._pipeline.applied[-1]).index(name)]
            statistics = torch.stack([own.mean, own.variance.sqrt().fmin(own.scale)])
            seen[:, entry[is_mark].long()] = statistics.reshape(2, -1)[:, is_mark]
        return seen.reshape(2, *raw[name].shape[1:])

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        """Take tensors in the order of `input_names`, and return them in the order of `output_names`."""
        given, rows = dict(zip(self.input_names, tensors, strict=True)), tensors[0].shape[0]
        stored, after = self._preprocess({part: given[name] for part, name in self.part_names.items()}, given, rows)
        memory = given[_MEMORY] if _MEMORY in given else torch.zeros(rows, 0)
        inputs = self._mode.state.inputs(stored, memory[:, : self._mode.memory_size])
        decision = self._mode.act(inputs, {})
        actions, likeliest = self._for_env(decision.action, rows), []
        after[_MEMORY] = _memory_after(decision, inputs)
        if self._sampler is not None:
            inputs = inputs._replace(memory=memory[:, self._sampler_span])
            decision = self._sampler.act(inputs, self._command)
            actions, likeliest = self._for_env(decision.action, rows), actions
            own = _memory_after(decision, inputs)
            after[_MEMORY] = torch.cat([after[_MEMORY], own], 1) if self._sampler_span.start else own
        return actions + [after[name].clone() for name in self._state] + likeliest

    def _for_env(self, action: Tensor, rows: int) -> list[Tensor]:
        return [to_env(action.reshape(rows, -1)[:, span]) for to_env, span in self._actions.values()]

    def _preprocess(self, raw: Tensors, state: Tensors, rows: int) -> tuple[Tensors, Tensors]:
        """Preprocess each row both as an episode's first step and as a later one, and keep the case that applies."""
        parts, memories = self._pipeline(raw, None)
        after = dict(zip(self._histories, memories, strict=True))
        if _STARTED in state:
            before = [
                state[name] if name in state else row.new_zeros(rows, *row.shape[1:])
                for name, row in self._histories.items()
            ]
            later_parts, later_memories = self._pipeline(raw, before)
            later = dict(zip(self._histories, later_memories, strict=True))
            parts = {name: _choose(state[_STARTED], later_parts[name], part) for name, part in parts.items()}
            after = {name: _choose(state[_STARTED], later[name], after[name]) for name in after if name in state}
            after[_STARTED] = torch.ones_like(state[_STARTED])
        spaces = self._pipeline.spaces.stored
        return {name: part.to(getattr(torch, spaces[name].dtype)) for name, part in parts.items()}, after

    def _example_parts(self, rows: int) -> Tensors:
        return {name: torch.from_numpy(example_of(space, rows)) for name, space in self.spaces.stored.items()}


def _skip_critics_memory(state: SharedState) -> None:
    """Take the critics' recurrent layers out, since no action depends on them. Their part of the memory stays zero."""
    for path, torso in state.members().items():
        if path.endswith(("['critics'].torso", ".critic_torso")) and isinstance(torso, Torso) and torso.core:
            torso.add_module("core", _IdleCore(torso.core.cells.hidden_size))


class _IdleCore(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def forward(self, features: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        return features.new_zeros(features.shape[0], self._size), memory


def _memory_after(decision: Decision, inputs: Inputs) -> Tensor:
    return (inputs.memory if decision.memory is None else decision.memory).float()


def _choose(is_started: Tensor, later: Tensor, first: Tensor) -> Tensor:
    if later is first:
        return first
    wide = torch.int32 if first.dtype in (torch.bool, torch.int8, torch.int16) else first.dtype  # onnxruntime's Where
    return torch.where(is_started.reshape(-1, *[1] * (first.ndim - 1)), later.to(wide), first.to(wide)).to(first.dtype)


class _EnvActions:
    """Turns the policy's actions into the env's: offset if discrete, scaled and clipped if a Box."""

    def __init__(self, space: Space) -> None:
        self._space, self._dtype = space, getattr(torch, space.dtype)
        self._low, self._high = map(torch.tensor, space.bounds)
        self._centre, self._radius = map(torch.tensor, space.centre_and_radius)

    def __call__(self, action: Tensor) -> Tensor:
        action = action.reshape(action.shape[0], *self._space.shape)
        if self._space.kind != "box":
            return (action.long() + self._low.long()).to(self._dtype)
        action = torch.minimum(torch.maximum(self._centre + self._radius * action.double(), self._low), self._high)
        return (action if self._dtype.is_floating_point else action.round()).to(self._dtype)
