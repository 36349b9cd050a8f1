"""Matrix products, einsum and linear algebra. Only "strict" wants contracted names to match."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..base import operand_names
from ..names import (
    Name,
    Names,
    agreed,
    all_wrapped,
    removed,
    require_contracted,
    sole,
    unified,
    without_repeats,
)
from .pointwise import broadcast
from .table import rule


def _product(left: Names, right: Names) -> Names:
    require_contracted(left[-1], right[-2:][0])
    columns = right[-1:] if len(right) > 1 else ()
    return unified(left[:-2], right[:-2]) + left[-2:-1] + columns


def _operands(args: tuple[Any, ...], kwargs: dict[str, Any], order: str) -> list[Names]:
    values = [*args, *[kwargs[key] for key in order.split() if key in kwargs]]
    return [operand_names(value) for value in values if isinstance(value, Tensor)]


@rule("matmul mm bmm mv dot vdot __matmul__ linalg.matmul")
def matmul(*args: Any, **kwargs: Any) -> Names:
    return _product(*_operands(args, kwargs, "input other mat2 vec tensor"))


@rule("__rmatmul__")
def reflected_matmul(input: Any, other: Any) -> Names:
    return matmul(other, input)


@rule("addmm addmv baddbmm")
def add_product(*args: Any, **kwargs: Any) -> Names:
    bias, left, right = _operands(args, kwargs, "input mat mat1 batch1 vec mat2 batch2")
    return unified(bias, without_repeats(_product(left, right)))


@rule("addbmm")
def add_summed_product(input: Any, batch1: Any, batch2: Any, **_: Any) -> Names:
    return unified(operand_names(input), without_repeats(matmul(batch1, batch2)[1:]))


@rule("outer ger")
def outer(input: Any, vec2: Any, **_: Any) -> Names:
    return operand_names(input) + operand_names(vec2)


@rule("addr")
def add_outer(input: Any, vec1: Any, vec2: Any, **_: Any) -> Names:
    return unified(operand_names(input), without_repeats(outer(vec1, vec2)))


@rule("inner")
def inner(input: Any, other: Any, **_: Any) -> Names:
    left, right = operand_names(input), operand_names(other)
    if not (left and right):
        return left + right
    require_contracted(left[-1], right[-1])
    return left[:-1] + right[:-1]


@rule("torch.tensordot")
def tensordot(input: Any, b: Any, axes: Any = 2, **keywords: Any) -> Names:
    left, right = operand_names(input), operand_names(b)
    axes = keywords.get("dims", axes)
    if isinstance(axes, Tensor):  # A plan cannot depend on a tensor's values.
        raise TypeError("no rule for dimensions in a tensor")
    if isinstance(axes, int):
        axes = (list(range(len(left) - axes, len(left))), list(range(axes)))
    ours, theirs = all_wrapped(axes[0], len(left)), all_wrapped(axes[1], len(right))
    for i, j in zip(ours, theirs, strict=True):
        require_contracted(left[i], right[j])
    return removed(left, ours) + removed(right, theirs)


@rule("torch.cdist")
def cdist(input: Any, other: Any, *_: Any, **__: Any) -> Names:
    left, right = operand_names(input), operand_names(other)
    return unified(left[:-2], right[:-2]) + (left[-2], right[-2])


@rule("cross linalg.cross")
def cross(input: Any, other: Any, dim: Any = None, **_: Any) -> Names:
    return broadcast(input, other)


@rule("linalg.multi_dot")
def multi_dot(tensors: Any, **_: Any) -> Names:
    names = operand_names(tensors[0])
    for tensor in tensors[1:]:
        names = _product(names, operand_names(tensor))
    return names


@rule("torch.einsum")
def einsum(equation: str, *operands: Any) -> Names:
    if isinstance(operands[0], (tuple, list)):
        operands = tuple(operands[0])
    sides = equation.replace(" ", "").replace("...", ".").split("->")
    candidates: dict[str, list[Name]] = {}
    batch: Names = ()
    for term, operand in zip(sides[0].split(","), operands, strict=True):
        names = operand_names(operand)
        if "." in term:
            start = term.index(".")
            end = start + len(names) - (len(term) - 1)
            batch = agreed(batch, names[start:end])
            names = names[:start] + names[end:]
        for letter, name in zip(term.replace(".", ""), names, strict=True):
            candidates[letter] = candidates.get(letter, []) + [name]
    if len(sides) == 2:
        output = list(sides[1])
    else:
        output = ["."] + sorted([key for key, seen in candidates.items() if len(seen) == 1])
    for letter, seen in candidates.items():
        for first in seen if letter not in output else []:
            for second in seen:
                require_contracted(first, second)
    result: Names = ()
    for letter in output:
        result += batch if letter == "." else sole(candidates[letter])
    return result


@rule("""
    cholesky cholesky_inverse det geqrf inverse logdet matrix_exp pinverse qr slogdet
    svd orgqr lu linalg.cholesky linalg.cholesky_ex linalg.cond linalg.det linalg.eig linalg.eigh
    linalg.eigvals linalg.eigvalsh linalg.householder_product linalg.inv linalg.inv_ex
    linalg.ldl_factor linalg.ldl_factor_ex linalg.lu linalg.lu_factor linalg.lu_factor_ex
    linalg.matrix_exp linalg.matrix_rank linalg.pinv linalg.qr linalg.slogdet
    linalg.matrix_sqrth linalg.polar linalg.svd linalg.svdvals torch.lu_unpack ormqr
""")
def per_matrix(input: Any, *_: Any, **__: Any) -> tuple[Any, ...]:
    return operand_names(input)[:-2] + (...,)


@rule("""
    cholesky_solve lu_solve triangular_solve linalg.solve linalg.solve_ex linalg.solve_triangular
""")
def solve(input: Any, other: Any, *_: Any, **__: Any) -> tuple[Any, ...] | None:
    left, right = operand_names(input), operand_names(other)
    return agreed(left[:-2], right[:-2]) + (...,) if len(left) == len(right) else None


@rule("matrix_power linalg.matrix_power")
def matrix_power(input: Any, n: int, **_: Any) -> Names:
    """The inverse maps the other way."""
    names = operand_names(input)
    return names if n >= 0 else names[:-2] + names[-2:][::-1]


@rule("linalg.vander")
def vander(input: Any, **_: Any) -> Names:
    return operand_names(input) + (None,)
