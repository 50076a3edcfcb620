"""Decides when a learner's modules are in training mode, which matters to dropout and batch normalization.

A pass with gradients trains. A pass without computes what a collector would. A frozen module never trains.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from muster.core.system.packages import is_built_in

_ALIKE_IN_BOTH_MODES = (nn.Linear, nn.Conv2d, nn.ReLU, nn.Tanh, nn.Flatten, nn.Sequential, nn.ModuleList)


def prepare_for_learning(component: nn.Module) -> bool:
    """Put the component in training mode. Return whether gradients are known to change what a pass computes."""
    frozen = [module for module in component.modules() if _is_frozen(module)]
    with modes_kept([module for module in component.modules() if not module.training]):
        component.train()  # which a module may override
    for module in frozen:
        module.eval()
    affected = [
        module
        for module in component.modules()
        if not isinstance(module, torch.jit.ScriptModule)
        and any(each.training and _may_read_mode(each) for each in (module, *module.children()))
    ]
    for module in affected:
        module.forward = partial(_forward, module, module.forward)  # a hook would miss direct calls of `forward`
    return any(module.training and _names_mode(type(module)) and _may_read_mode(module) for module in affected)


@contextmanager
def modes_kept(modules: list[nn.Module]) -> Iterator[None]:
    """Restore each module's training or eval mode after the block."""
    modes = [module.training for module in modules]
    try:
        yield
    finally:
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode


def _forward(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled() or not module.training:
        return forward(*args, **kwargs)
    with modes_kept(list(module.modules())):
        module.eval()
        return forward(*args, **kwargs)


def _is_frozen(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def _names_mode(kind: type) -> bool:
    methods = [inspect.unwrap(each) for base in kind.__mro__ if base is not nn.Module for each in vars(base).values()]
    return any("training" in method.__code__.co_names for method in methods if inspect.isfunction(method))


def _may_read_mode(module: nn.Module) -> bool:
    if type(module) in (nn.LSTM, nn.GRU):
        return bool(module.dropout)
    return type(module) not in _ALIKE_IN_BOTH_MODES and not is_built_in(type(module))
