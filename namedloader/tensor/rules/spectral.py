"""Fourier transforms and complex views. A transformed dimension keeps its name."""

from __future__ import annotations

from typing import Any

from ..base import operand_names
from ..names import Names
from .table import rule, same, same_along


@rule("""
    fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft
    fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2 fft.hfft2 fft.ihfft2
    fft.fftn fft.ifftn fft.rfftn fft.irfftn fft.hfftn fft.ihfftn
""")
def transform(input: Any, size: Any = None, dim: Any = None, *_: Any, **__: Any) -> Names:
    return operand_names(input)


rule("fft.fftshift fft.ifftshift")(same_along)
rule("real imag conj conj_physical resolve_conj resolve_neg")(same)


@rule("torch.view_as_real")
def view_as_real(input: Any, **_: Any) -> Names:
    return operand_names(input) + (None,)


@rule("torch.view_as_complex")
def view_as_complex(input: Any, **_: Any) -> Names:
    return operand_names(input)[:-1]


@rule("stft")
def stft(input: Any, *_: Any, **__: Any) -> tuple[Any, ...]:
    return operand_names(input)[:-1] + (...,)


@rule("istft")
def istft(input: Any, *_: Any, **__: Any) -> Names:
    return operand_names(input)[:-2] + (None,)
