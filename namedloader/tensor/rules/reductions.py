"""Reductions, and operations that run along a dimension and keep it."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..base import operand_names
from ..names import Names, all_wrapped, blank, removed, yielding
from .pointwise import broadcast
from .table import rule, same, same_along


def reduced(names: Names, dim: Any, keepdim: bool) -> Names:
    is_all = dim is None or (isinstance(dim, (tuple, list)) and not dim)
    places = list(range(len(names))) if is_all else all_wrapped(dim, len(names))
    if keepdim:
        return tuple([yielding(name) if i in places else name for i, name in enumerate(names)])
    return removed(names, places)


@rule("""
    sum nansum mean nanmean prod amax amin aminmax argmax argmin median nanmedian logsumexp
    count_nonzero hash_tensor special.logsumexp
    masked.amax masked.amin masked.argmax masked.argmin masked.logsumexp masked.mean masked.prod
    masked.sum
""")
def reduction(input: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> Names:
    return reduced(operand_names(input), dim, keepdim)


@rule("all any")
def truth(input: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> Names:
    # Unlike the other reductions, these read an empty list as no dimension at all.
    names = operand_names(input)
    return names if dim in ((), []) else reduced(names, dim, keepdim)


@rule("max min")
def extremum(input: Any, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Names:
    if isinstance(dim, Tensor) or "other" in kwargs:
        return broadcast(input, dim, **kwargs)
    return reduced(operand_names(input), dim, keepdim)


@rule("std var std_mean var_mean masked.std masked.var")
def spread(
    input: Any, dim: Any = None, unbiased: Any = None, keepdim: bool = False, **_: Any
) -> Names:
    return reduced(operand_names(input), None if isinstance(dim, bool) else dim, keepdim)


@rule("mode masked.median")
def last_by_default(input: Any, dim: Any = -1, keepdim: bool = False, **_: Any) -> Names:
    return reduced(operand_names(input), dim, keepdim)


@rule("kthvalue")
def kthvalue(input: Any, k: Any, dim: Any = -1, keepdim: bool = False, **_: Any) -> Names:
    return reduced(operand_names(input), dim, keepdim)


@rule("norm linalg.norm linalg.vector_norm masked.norm")
def norm(
    input: Any, p: Any = None, dim: Any = None, keepdim: bool = False, *_: Any, **__: Any
) -> Names:
    return reduced(operand_names(input), dim, keepdim)


@rule("linalg.matrix_norm")
def matrix_norm(
    input: Any, ord: Any = None, dim: Any = (-2, -1), keepdim: bool = False, **_: Any
) -> Names:
    return reduced(operand_names(input), dim, keepdim)


@rule("quantile nanquantile")
def quantile(input: Any, q: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> Names:
    return operand_names(q) + reduced(operand_names(input), dim, keepdim)


@rule("torch.trapezoid torch.trapz")
def integral(y: Any, x: Any = None, *, dim: Any = -1, **_: Any) -> Names | None:
    names = operand_names(y)
    return reduced(names, dim, False) if len(operand_names(x)) <= len(names) else None


@rule("torch.cumulative_trapezoid torch.gradient")
def along_keyword(input: Any, *_: Any, dim: Any = None, **__: Any) -> Names:
    return operand_names(input)


@rule("linalg.vecdot")
def vecdot(input: Any, y: Any, *, dim: Any = -1, **_: Any) -> Names:
    return reduced(broadcast(input, y), dim, False)


@rule("sum_to_size")
def sum_to_size(input: Any, *size: Any) -> Names:
    names = operand_names(input)
    ndim = len(size[0]) if isinstance(size[0], (tuple, list)) else len(size)
    return names[len(names) - ndim :]


rule("""
    cumsum cumprod cummax cummin logcumsumexp softmax log_softmax sort argsort
    special.softmax special.log_softmax F.softmax F.softmin F.log_softmax
    masked.cumsum masked.cumprod masked.softmax masked.softmin masked.log_softmax
""")(same_along)
rule("msort")(same)


@rule("topk diff renorm F.normalize masked.normalize")
def along_second(input: Any, amount: Any = None, dim: Any = None, *_: Any, **__: Any) -> Names:
    return operand_names(input)


@rule("multinomial")
def multinomial(input: Any, *_: Any, **__: Any) -> Names:
    return operand_names(input)[:-1] + (None,)


@rule("unique")
def unique(
    input: Any,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: Any = None,
) -> list[Names] | None:
    return unique_consecutive(input, return_inverse, return_counts, dim)


@rule("unique_consecutive")
def unique_consecutive(
    input: Any, return_inverse: bool = False, return_counts: bool = False, dim: Any = None
) -> list[Names] | None:
    names = operand_names(input)
    if dim is None:
        return [blank(1), names if return_inverse else blank(1), blank(1)]
    return [names, blank(1), blank(1)]
