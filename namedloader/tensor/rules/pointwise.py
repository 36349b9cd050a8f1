"""Elementwise operations, and broadcasting."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..base import operand_names
from ..names import Names, dispute_broadcast, firm, occurrences, shown, unified, widened
from ..sizes import is_one
from .table import rule, same

rule("""
    abs absolute acos acosh angle arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan atanh
    bitwise_not ceil cos cosh deg2rad digamma erf erfc erfinv exp exp2 expm1 fix floor frac frexp i0
    isfinite isinf isnan isneginf isposinf isreal lgamma log log10 log1p log2 logical_not logit
    mvlgamma nan_to_num neg negative positive rad2deg reciprocal relu round rsqrt sgn sigmoid sign
    signbit sin sinc sinh sqrt square tan tanh trunc tril triu hardshrink
    Tensor.polygamma Tensor.__abs__ Tensor.__neg__ Tensor.__pos__ Tensor.__invert__
    bernoulli poisson cauchy exponential geometric log_normal random uniform Tensor.normal
    fill fill_diagonal zero apply
    special.airy_ai special.bessel_j0 special.bessel_j1 special.bessel_y0 special.bessel_y1
    special.digamma special.entr special.erf special.erfc special.erfcx special.erfinv special.exp2
    special.expit special.expm1 special.gammaln special.i0 special.i0e special.i1 special.i1e
    special.log1p special.log_ndtr special.logit special.modified_bessel_i0
    special.modified_bessel_i1 special.modified_bessel_k0 special.modified_bessel_k1
    special.multigammaln special.ndtr special.ndtri special.psi special.round
    special.scaled_modified_bessel_k0 special.scaled_modified_bessel_k1 special.sinc
    special.spherical_bessel_j0 torch.bucketize
""")(same)


@rule("""
    add sub subtract rsub mul multiply div divide true_divide floor_divide remainder fmod pow
    float_power atan2 arctan2 copysign hypot heaviside nextafter ldexp logaddexp logaddexp2 xlogy
    gcd lcm igamma igammac maximum minimum fmax fmin addcdiv addcmul lerp
    clamp clip clamp_max clamp_min masked_fill copy complex polar torch.normal torch.polygamma
    eq ne not_equal lt less le less_equal gt greater ge greater_equal isclose
    logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor
    bitwise_left_shift bitwise_right_shift Tensor.where expand_as torch.broadcast_tensors
    __add__ __radd__ __iadd__ __sub__ __rsub__ __isub__ __mul__ __rmul__ __imul__
    __truediv__ __rtruediv__ __itruediv__ __div__ __rdiv__ __idiv__
    __floordiv__ __rfloordiv__ __ifloordiv__ __mod__ __rmod__ __imod__ __pow__ __rpow__ __ipow__
    __and__ __rand__ __iand__ __or__ __ror__ __ior__ __xor__ __rxor__ __ixor__
    __lshift__ __rlshift__ __ilshift__ __rshift__ __rrshift__ __irshift__
    __eq__ __ne__ __lt__ __le__ __gt__ __ge__
    special.chebyshev_polynomial_t special.chebyshev_polynomial_u special.chebyshev_polynomial_v
    special.chebyshev_polynomial_w special.shifted_chebyshev_polynomial_t
    special.shifted_chebyshev_polynomial_u special.shifted_chebyshev_polynomial_v
    special.shifted_chebyshev_polynomial_w special.hermite_polynomial_h
    special.hermite_polynomial_he special.laguerre_polynomial_l special.legendre_polynomial_p
    special.gammainc special.gammaincc special.polygamma special.xlog1py special.xlogy special.zeta
    masked.logaddexp
""")
def broadcast(*args: Any, out: Any = None, **kwargs: Any) -> Names:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    names: Names = ()
    disputed: list[int] = []  # Counted from the right. There are some only if checking is off.
    for tensor in tensors:
        previous, own = names, unstretched(tensor, tensors)
        names = unified(previous, own)
        shared = min(len(previous), len(own))  # Torch 2.8 compiles no zip of unequal lengths.
        pairs = zip(firm(previous)[::-1][:shared], firm(own)[::-1][:shared], strict=True)
        disputed += [i for i, (a, b) in enumerate(pairs) if a and b and a != b]
        if (names != own and names != previous) or len(previous) != len(own):
            for name in firm(own):
                is_repeated = name is not None and occurrences(names, name) > 1
                if name is not None and is_repeated and not _is_outer(name, tensors):
                    dispute_broadcast(previous, own, f"{name!r} is at different positions")
    return tuple([None if len(names) - 1 - i in disputed else n for i, n in enumerate(names)])


def unstretched(tensor: Tensor, tensors: list[Tensor]) -> Names:
    """Its names, less any weak name of a dimension that broadcasting stretches."""
    names = operand_names(tensor)
    if firm(names) == names or any(other.is_nested for other in tensors):
        return names
    kept = []
    for i, name in enumerate(names):
        at = i - len(names)
        sizes = [other.shape[at] for other in tensors if other.ndim >= -at]
        is_stretched = is_one(tensor.shape[at]) and not all(is_one(size) for size in sizes)
        kept.append(None if is_stretched and name != shown(name) else name)
    return tuple(kept)


def _is_outer(name: str, tensors: list[Tensor]) -> bool:
    """Whether `name` meets itself on purpose, as in `x[:, None] * x[None, :]`."""
    holders = [tensor for tensor in tensors if name in operand_names(tensor)]
    places = [operand_names(tensor).index(name) for tensor in holders]
    return all(tensor.ndim == holders[0].ndim for tensor in holders) and any(
        tensor.shape[place] == 1
        for tensor, own in zip(holders, places, strict=True)
        for place in places
        if place != own
    )


@rule("torch.where")
def where(*args: Any, **kwargs: Any) -> Names | None:
    # With a condition alone, where() returns indices.
    return broadcast(*args, **kwargs) if len(args) + len(kwargs) > 1 else None


@rule("torch.isin")
def membership(elements: Any, *_: Any, **__: Any) -> Names:
    return operand_names(elements)


@rule("torch.searchsorted")
def searchsorted(sorted_sequence: Any, input: Any, **_: Any) -> Names:
    names = operand_names(input)
    rows = operand_names(sorted_sequence)[:-1]
    return unified(widened(rows + (None,), len(names)), names) if rows else names
