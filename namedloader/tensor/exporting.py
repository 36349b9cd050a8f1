"""Gives `torch.export`'s fake tensors the names of the example inputs they were made from.

Export runs `forward` on fake tensors, which it makes without our class. So while it runs, a hook
on modules puts the names back.
"""

from __future__ import annotations

import weakref

import torch
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.utils.hooks import RemovableHandle

from .._torch_private import fake_of
from .base import HasNames, adopt

_hooks: list[RemovableHandle] = []
_examples: weakref.WeakValueDictionary[int, HasNames] = weakref.WeakValueDictionary()


def watch(tensor: HasNames) -> None:
    """Remember a named example input, so that its fake gets its names before `forward` runs."""
    _examples[id(tensor)] = tensor
    if not _hooks:
        _hooks.append(torch.nn.modules.module.register_module_forward_pre_hook(_name_fakes))


def _name_fakes(module: torch.nn.Module, args: object) -> None:
    if is_dynamo_compiling():
        return
    if not is_exporting():
        _examples.clear()
        while _hooks:
            _hooks.pop().remove()
    for real in list(_examples.values()):
        fake = fake_of(real)
        if fake is not None and not isinstance(fake, HasNames):
            adopt(type(real), fake, real._names)
