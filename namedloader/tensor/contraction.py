"""Products that are written with names alone."""

from __future__ import annotations

import string

import torch
from torch import Tensor

from .._torch_private import subclasses_disabled
from .base import as_named
from .carriers import own_names
from .named_tensor import NamedTensor
from .names import NamingError, unified, visible
from .parts import plain_data


def contract(a: Tensor, b: Tensor, *dims: str) -> NamedTensor:
    """Return the product of `a` and `b`, summed over `dims`.

    Their other dimensions are matched by name, in whatever order they come. The result has `a`'s
    remaining names, and then those that only `b` has. An unnamed dimension matches no other.
    """
    own_a, own_b = own_names(a), own_names(b)
    left, right = visible(own_a), visible(own_b)
    for dim in dims:
        if not isinstance(dim, str) or dim not in left or dim not in right:
            raise NamingError(
                f"cannot contract {dim!r} of {left} with {right}: both must have that name. "
                "Use rename() to give it to the dimensions that should meet."
            )
    letters = string.ascii_letters
    ours = list(letters[: len(left)])
    theirs, kept = [], [(ours[i], own_a[i]) for i, name in enumerate(left) if name not in dims]
    for j, name in enumerate(right):
        if name is None or name not in left:
            theirs.append(letters[len(left) + j])
            kept.append((theirs[-1], own_b[j]))
            continue
        i = left.index(name)
        theirs.append(ours[i])
        kept = [(k, unified((n,), (own_b[j],))[0] if k == ours[i] else n) for k, n in kept]
        sizes = a.shape[i], b.shape[j]
        if sizes[0] != sizes[1] and (name in dims or 1 not in sizes):
            raise NamingError(
                f"cannot contract {left} with {right}: {name!r} has size {sizes[0]} in one and "
                f"{sizes[1]} in the other. If they are different dimensions, rename() one."
            )
    equation = f"{''.join(ours)},{''.join(theirs)}->{''.join([letter for letter, _ in kept])}"
    product = torch.einsum(equation, plain_data(a), plain_data(b))
    cls = a._own_class() if isinstance(a, NamedTensor) else NamedTensor
    with subclasses_disabled():
        return as_named(cls, product, tuple([name for _, name in kept]))
