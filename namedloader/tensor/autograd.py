"""Entry to the backward pass.

The engine runs hooks and checkpoint recomputation under the caller's settings, so it must not be
entered with subclasses disabled: a recomputed block would lose its names halfway through. Named
tensors are replaced by their edges in the graph instead, which torch does not hand back to us.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._torch_private import subclasses_disabled
from .base import HasNames, alias
from .dispatch import converted


def _plain(value: Any) -> Any:
    with subclasses_disabled(), torch.enable_grad():
        return converted(value, lambda t: alias(t) if isinstance(t, HasNames) else t)


def _edges(value: Any) -> Any:
    def edge(tensor: Tensor) -> Any:
        is_named = isinstance(tensor, HasNames) and tensor.requires_grad
        return torch.autograd.graph.get_gradient_edge(tensor) if is_named else _plain(tensor)

    with subclasses_disabled():
        return converted(value, edge)


def _retaining(tensor: Tensor) -> Tensor:
    """What `backward(inputs=)` does with a tensor, but not with an edge."""
    if isinstance(tensor, HasNames) and not tensor.is_leaf:
        tensor.retain_grad()
    return tensor


def backward(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
    **options: Any,
) -> None:
    grad_tensors = _plain(options.pop("gradient", grad_tensors))  # The method's word for it.
    inputs = _edges(converted(inputs, _retaining))
    torch.autograd.backward(
        _plain(tensors), grad_tensors, retain_graph, create_graph, inputs=inputs, **options
    )


def grad(outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    # An alias would lose the graph that torch.func.vjp made. Batched gradients refuse an edge.
    outputs = _plain(outputs) if options.get("is_grads_batched") else _edges(outputs)
    fills_zeros = options.pop("materialize_grads", False)  # This too refuses an edge.
    grads = _plain(torch.autograd.grad(outputs, _edges(inputs), _plain(grad_outputs), **options))
    if not fills_zeros:
        return grads
    with subclasses_disabled():
        return tuple(
            torch.zeros_like(tensor, requires_grad=options["create_graph"]) if g is None else g
            for g, tensor in zip(grads, inputs, strict=True)
        )
