"""Copies, casts, and tensors made after the pattern of another."""

from __future__ import annotations

from typing import Any

from ..base import HasNames, operand_names
from ..names import Names
from .table import PLAIN, rule, same

rule("""
    clone contiguous detach alias_copy Tensor.data requires_grad_ share_memory_ pin_memory
    cpu Tensor.cuda Tensor.xpu Tensor.mtia Tensor.type
    bfloat16 bool byte char double float half int long short cfloat cdouble chalf
    to_dense to_sparse to_sparse_coo to_sparse_csr to_sparse_csc coalesce
    dequantize int_repr torch.quantize_per_tensor torch.quantize_per_channel
    empty_like zeros_like ones_like full_like rand_like randn_like randint_like
""")(same)


@rule("to type_as")
def cast(input: Any, *_: Any, **__: Any) -> Names | str:
    # In `buffer.to(batch)` the named tensor only lends its dtype and device.
    return operand_names(input) if isinstance(input, HasNames) else PLAIN


@rule("new_empty new_zeros new_ones new_full new_empty_strided")
def new(*_: Any, **__: Any) -> None:
    """A size says nothing about meaning. Assigning named data to the result names it."""
    return None


@rule("new_tensor")
def new_tensor(input: Any, data: Any, **_: Any) -> Names | None:
    return operand_names(data) or None
