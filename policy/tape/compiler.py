"""Gives a recording to torch's compiler, which joins its small operations into a few loops of C++."""

import logging
import operator
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import combinations
from typing import Any

import torch
import torch._inductor
from torch import Tensor, fx
from torch.utils._pytree import tree_map_only

from muster.policy.tape.calls import Call, address_of, tensors_in
from muster.policy.tape.kernels import NotTapeable, multiply_in_onednn, suits_onednn
from muster.policy.tape.numpy_kernels import Step
from muster.policy.tape.recorder import Recording

log = logging.getLogger(__name__)

_OPTIONS = {
    "cpp_wrapper": True,  # one file to compile, and no Python between the loops
    "fallback_random": True,  # the random numbers of plain torch, which each task seeds
    "cpp.dynamic_threads": True,  # a learner's number of threads follows the idle cores
    "pattern_matcher": False,  # which would join each product and its bias again
    "size_asserts": False,  # every tensor is the one that was recorded
    "compile_threads": 1,  # no pool of processes, which would outlive a killed learner
}

_library = torch.library.Library("muster", "DEF")
_library.define("product(Tensor x, Tensor y, Tensor? bias) -> Tensor")
_library.impl("product", multiply_in_onednn, "CPU")
_library.impl("product", lambda x, y, bias: x.new_empty(x.shape[0], y.shape[1]), "Meta")


class CompiledTape(Recording):
    """A recording in which the operations between two `untaped` calls are one compiled step.

    torch keeps what it has compiled in a folder on the machine, where a later learner finds it.
    """

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        super().__init__(function, args, kwargs, for_compiler=True)
        log.info("Compiling an update, or finding it in torch's cache.")
        self._steps = list(self._compile())
        log.info("The update is compiled.")

    def _compile(self) -> Iterator[Step]:
        views = _views_of(self.calls)
        graph, waiting = _Graph(views), []
        for place, call in enumerate([*self.calls, None]):
            if call is not None and call.is_operation:
                graph.add(call)
                continue
            waiting += [] if call is None else [call]
            if call is None or not call.can_wait:
                read_later = [(each.args, each.kwargs) for each in (*waiting, *self.calls[place:])]
                yield from graph.compile(kept=self.result_addresses | set(map(address_of, tensors_in(read_later))))
                yield from map(self._untaped_step, waiting)
                graph, waiting = _Graph(views), []


class _Graph:
    """Consecutive operations as a graph. Its inputs are the tensors that outlast it, which it changes in place."""

    def __init__(self, views: dict[Hashable, Call]) -> None:
        self._graph, self._views = fx.Graph(), views
        self._nodes: dict[Hashable, fx.Node] = {}
        self._inputs: list[Tensor] = []
        self._made: list[Tensor] = []
        self._changed: set[int] = set()

    def add(self, call: Call) -> None:
        """Add an operation. A view is left for its first use, which may be in a later graph."""
        if call.function._schema.is_mutable:
            self._changed |= set(map(address_of, tensors_in((call.args[0], call.result))))
            self._made += call.new_tensors
            self._emit(call)
        elif not _is_view(call):
            self._made += tensors_in(call.result)
            self._emit(call)

    def compile(self, kept: set[int]) -> Iterator[Step]:
        """Yield the step, if there is anything to do. It writes the results at the `kept` addresses to memory."""
        if not (self._made or self._changed):
            return
        self._check_inputs()
        for tensor in self._made:
            if tensor.numel() and address_of(tensor) in kept:
                self._graph.call_function(torch.ops.aten.copy_.default, (self._input(tensor), self._node(tensor)))
        self._graph.output(())
        examples: list[Any] = [each.new_empty_strided(each.shape, each.stride()) for each in self._inputs]
        module = fx.GraphModule(torch.nn.Module(), self._graph)
        with torch.no_grad():
            compiled = torch._inductor.standalone_compile(
                module, examples, dynamic_shapes="from_example_inputs", options={"config_patches": _OPTIONS}
            )
        yield partial(compiled, *self._inputs)

    def _emit(self, call: Call) -> None:
        function, (args, kwargs) = call.function, tree_map_only(Tensor, self._node, (call.args, call.kwargs))
        if not kwargs and suits_onednn(function, call.args):
            function, args = torch.ops.muster.product.default, (*args[-2:], args[0] if len(args) == 3 else None)
        elif not kwargs and function is torch.ops.aten.addmm.default and call.result.dtype == torch.float32:
            # The bias is then added in the activation's loop, and not copied into the product's buffer beforehand.
            product = self._graph.call_function(torch.ops.aten.mm.default, tuple(args[1:]))
            function, args = torch.ops.aten.add.Tensor, (product, args[0])
        node = self._graph.call_function(function, tuple(args), kwargs)
        if isinstance(call.result, Tensor):
            self._nodes[_key(call.result)] = node
            return
        for place, tensor in enumerate(call.result or ()):
            if tensor is not None:
                self._nodes[_key(tensor)] = self._graph.call_function(operator.getitem, (node, place))

    def _node(self, tensor: Tensor) -> fx.Node:
        if (key := _key(tensor)) not in self._nodes:
            if key in self._views:
                self._emit(self._views[key])
            else:
                self._nodes[key] = self._input(tensor)
        return self._nodes[key]

    def _input(self, tensor: Tensor) -> fx.Node:
        self._inputs.insert(0, tensor)
        with self._graph.inserting_before():
            return self._graph.placeholder(f"input_{len(self._inputs)}")

    def _check_inputs(self) -> None:
        """Refuse inputs that overlap and change. The compiler takes each for a tensor of its own."""
        spans = [_span(tensor) for tensor in self._inputs if tensor.numel() and address_of(tensor) in self._changed]
        if any(first.start < second.stop and second.start < first.stop for first, second in combinations(spans, 2)):
            raise NotTapeable("it changes a tensor that overlaps with another")


def _views_of(calls: list[Call]) -> dict[Hashable, Call]:
    """Return the call that first made each view."""
    views: dict[Hashable, Call] = {}
    seen: set[Hashable] = set()
    for call in calls:
        seen |= set(map(_key, tensors_in((call.args, call.kwargs))))
        results = set(map(_key, tensors_in(call.result)))
        if call.is_operation and _is_view(call):
            views |= dict.fromkeys(results - seen, call)
        seen |= results
    return views


def _is_view(call: Call) -> bool:
    return bool(call.function.is_view) or call.function is torch.ops.aten._unsafe_view.default


def _key(tensor: Tensor) -> Hashable:
    """Return what identifies a tensor in a recording, which keeps every one alive."""
    return address_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _span(tensor: Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())
