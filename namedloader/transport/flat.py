"""A short way for the batch that is just many small tensors, where describing them is the cost.

It accepts only a batch that `packing` would deliver the same: separate, contiguous tensors, with
no more to them than names.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_private import subclasses_disabled
from ..tensor import native
from ..tensor.arrays import address_space
from ..tensor.base import NAMES_ATTRIBUTE
from ..tensor.dispatch import adopt
from ..tensor.named_tensor import NamedTensor
from .pool import OWN_BLOCK_BYTES
from .segments import DTYPE_CODES, DTYPES

_CPU = torch.device("cpu")
_stride = Tensor.stride
_traits = operator.attrgetter("is_cpu", "layout", "is_nested", "is_quantized", "requires_grad")
_USUAL = (True, torch.strided, False, False, False)

# An offset in the body, the address to copy from, and a size in bytes.
Copy = tuple[int, int, int]


class Flat(NamedTuple):
    # The container's type and keys, each tensor's form, and each one's names.
    table: tuple[type, list[str] | None, list[Any], list[Any]]
    copies: list[Copy]
    nbytes: int


@functools.lru_cache(maxsize=1024)
def _form(
    cls: type, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[bool, int, tuple[int, ...], int] | None:
    """Whether it is a NamedTensor, its dtype code, sizes and bytes. None if it does not qualify."""
    count = 1
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if stride != count:
            return None
        count *= size
    nbytes = count * dtype.itemsize
    if not 0 < nbytes < OWN_BLOCK_BYTES:
        return None
    return cls is NamedTensor, DTYPE_CODES[dtype], tuple(shape), nbytes


def described(batch: Any) -> Flat | None:
    """None unless the batch qualifies."""
    container = type(batch)
    if container is dict and set(map(type, batch)) == {str}:
        keys, tensors = list(batch), batch.values()
    elif container is list or container is tuple:
        keys, tensors = None, batch
    else:
        return None
    forms, all_names, copies, offset = [], [], [], 0
    with subclasses_disabled():
        for tensor in tensors:
            cls = type(tensor)
            if (cls is not NamedTensor and cls is not Tensor) or _traits(tensor) != _USUAL:
                return None
            form = _form(cls, tensor.dtype, tensor.shape, _stride(tensor))
            if form is None or tensor.is_conj() or tensor.is_neg():
                return None
            attributes = tensor.__dict__
            if cls is NamedTensor:
                names = attributes.get(NAMES_ATTRIBUTE)
                if names is None or len(attributes) > 1:
                    return None
            elif attributes:
                return None
            else:
                names = native.names(tensor) if native.has_names(tensor) else None
            if tensor.untyped_storage().is_shared():
                return None
            forms.append(form)
            all_names.append(names)
            copies.append((offset, tensor.data_ptr(), form[3]))
            offset += form[3]
    return None if _overlap(copies) else Flat((container, keys, forms, all_names), copies, offset)


def _overlap(copies: list[Copy]) -> bool:
    end = 0
    for _, address, nbytes in sorted(copies, key=operator.itemgetter(1)):
        if address < end:
            return True
        end = address + nbytes
    return False


def rebuilt(table: Any, address: int) -> Any:
    """The batch, copied from the bytes at `address`."""
    container, keys, forms, all_names = table
    memory, tensors = address_space(), []
    for (is_named, code, shape, nbytes), names in zip(forms, all_names, strict=True):
        # By keyword, the sizes are parsed a third faster.
        tensor = torch.empty(size=shape, dtype=DTYPES[code], device=_CPU)
        target = tensor.data_ptr()
        memory[target : target + nbytes] = memory[address : address + nbytes]
        address += nbytes
        if is_named:
            tensor = adopt(NamedTensor, tensor, names)
        elif names is not None:
            native.attach(tensor, names)
        tensors.append(tensor)
    return container(tensors) if keys is None else dict(zip(keys, tensors, strict=True))
