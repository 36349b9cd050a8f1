"""Entry to the backward pass.

The engine runs hooks and checkpoint recomputation under the caller's settings, so it must not be
entered with subclasses disabled: a recomputed block would lose its names halfway through.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._torch_private import subclasses_disabled
from .base import HasNames
from .dispatch import alias


def _plain(value: Any) -> Any:
    if isinstance(value, HasNames):
        with subclasses_disabled(), torch.enable_grad():
            return alias(value)
    if isinstance(value, (tuple, list)):
        return tuple([_plain(item) for item in value])
    return value


def tensor_backward(
    tensor: Tensor,
    gradient: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    torch.autograd.backward(
        _plain(tensor), _plain(gradient), retain_graph, create_graph, inputs=inputs
    )


def grad(outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    outputs, grad_outputs = _plain(outputs), _plain(grad_outputs)
    named_inputs = [tensor for tensor in inputs if isinstance(tensor, HasNames)]
    if named_inputs and (
        options.get("materialize_grads") or not all(t.requires_grad for t in named_inputs)
    ):
        with subclasses_disabled():  # These cases need the inputs themselves, not their edges.
            return _plain(torch.autograd.grad(outputs, inputs, grad_outputs, **options))
    with subclasses_disabled():
        edges: Any = [
            torch.autograd.graph.get_gradient_edge(t) if isinstance(t, HasNames) else t
            for t in inputs
        ]
    return _plain(torch.autograd.grad(outputs, edges, grad_outputs, **options))
