"""Plays made-up episodes with a policy and with its models, to find out whether they act alike.

Tracing silently freezes whatever is not a tensor operation, and float32 silently drops digits. Only a trial shows that.
"""

from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import onnxruntime

from muster.core.data.archive import Array, Arrays
from muster.core.data.spaces import MASK, Space
from muster.policy.export.row_loop import for_any_batch
from muster.policy.export.traceable import TraceablePolicy
from muster.policy.networks.encoders import example_of
from muster.policy.runtime.about import ports_of
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.driver import Driver
from muster.policy.runtime.snapshot import Snapshot

_ROWS, _STEPS = 10, 40
ACTIONS = _ROWS * _STEPS
FAR = 1.7e9
"""How large a reading of unknown size is taken to be: a timestamp in seconds."""

Played = list[list[Array]]
"""For each step and each part of the action, [rows, ...]."""


class Trial:
    def __init__(self, graph: TraceablePolicy, *, goes_far: bool) -> None:
        """Set the episodes up. With `goes_far`, half of them take small steps around a value that may be large."""
        self._graph, self._spaces, self._goes_far = graph, graph.spaces, goes_far
        self._seen = {name: graph.seen_in_training(name).numpy() for name in graph.spaces.stored}

    def play_policy(self, snapshot: Snapshot, policy: ConfiguredPolicy) -> Played:
        actor, envs = Driver(policy, "eval", snapshot.spaces, _ROWS), np.arange(_ROWS)
        actor.load(snapshot)
        routes = [route for route, _ in self._spaces.action.parts] or [()]
        stand_ins = {name: example_of(space, _ROWS) for name, space in snapshot.spaces.stored.items()}
        played = []
        for raw, is_first in self._steps():
            raw = stand_ins | raw  # for the parts that only critics see
            for first in (True, False):
                if len(chosen := envs[is_first == first]):
                    actor.observe(chosen, {name: part[chosen] for name, part in raw.items()}, first=first)
            acted: list[Any] = actor.act(envs, {}).env_action
            played.append([np.array([reduce(getitem, route, each) for each in acted]) for route in routes])
        return played

    def play_model(self, model: Any) -> Played:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        data = for_any_batch(model).SerializeToString()
        session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        graph, ports = self._graph, ports_of(model.graph.input)
        given = {port.name: np.zeros((_ROWS, *map(int, port.shape[1:])), port.dtype) for port in ports}
        played = []
        for raw, is_first in self._steps():
            for name, part in raw.items():
                given[graph.part_names[name]][:] = part
            for name in graph.state_names:
                given[name][is_first] = 0
            outputs = dict(zip(graph.output_names, session.run(None, given), strict=True))
            given |= {name: outputs[f"next_{name}"] for name in graph.state_names}
            played.append([outputs[name] for name in graph.likeliest])
        return played

    def count_differences(self, found: Played, expected: Played, tolerance: float) -> int:
        """Count the actions that differ: in a Box by more than `tolerance` times its scale, and otherwise at all."""
        is_close = np.ones(ACTIONS, bool)
        for index, space in enumerate(self._graph.likeliest.values()):
            ours, theirs = (np.concatenate([step[index] for step in each], dtype=float) for each in (found, expected))
            low, high = space.bounds
            scale = np.where(np.isfinite(high - low), (high - low) / 2, np.fmax(1, np.abs(theirs)))
            allowed = tolerance * scale if space.kind == "box" else 0
            is_alike = (np.abs(ours - theirs) <= allowed) | (np.isnan(ours) & np.isnan(theirs))
            is_close &= is_alike.reshape(ACTIONS, -1).all(1)
        return int((~is_close).sum())

    def _steps(self) -> Iterator[tuple[Arrays, Array]]:
        """Yield each step's raw parts, and which rows start an episode. Every call yields the same."""
        rng, parts = np.random.default_rng(0), self._spaces.stored
        regions = {name: self._region(space, self._seen[name], rng) for name, space in parts.items()}
        for step in range(_STEPS):
            raw = {}
            for name, space in parts.items():
                values = rng.uniform(*regions[name])
                raw[name] = np.asarray(values if np.dtype(space.dtype).kind == "f" else values.round(), space.dtype)
            if MASK in raw:
                raw[MASK][~self._spaces.has_legal_action(raw[MASK])] = True
            yield raw, step % (4 + 3 * np.arange(_ROWS)) == 0  # each row's episodes have a length of their own

    def _region(self, space: Space, seen: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return the lowest and highest values [rows, ...] to draw: where training was, or else close to zero."""
        (low, high), (mean, deviation), shape = space.bounds, seen, (_ROWS, *space.shape)
        is_known = (mean >= low) & (mean <= high)
        centre = np.full(shape, np.where(is_known, mean, np.clip(0, low, high)))
        reach = np.full(shape, np.where(is_known, 2 * deviation, np.where(np.isfinite(high - low), 255.0, 2.0)))
        if self._goes_far and space.kind == "box" and space.dtype in ("float64", "int32", "int64"):
            start = np.where(np.isfinite(low), low, np.minimum(high, 0))
            end = np.where(np.isfinite(high), high, np.maximum(low, FAR))
            start = np.where(is_known, np.maximum(low, centre - reach), start)
            end = np.where(is_known, np.minimum(high, centre + reach), end)
            close = np.geomspace(10, 0.001, _ROWS // 2).reshape(-1, *[1] * len(space.shape))
            centre[::2] = rng.uniform(start, end)[::2]
            reach[::2] = np.where(is_known, np.minimum(reach[::2], close), close)
        return np.maximum(low, centre - reach), np.minimum(high, centre + reach)
