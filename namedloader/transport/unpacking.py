"""Builds a value again from its packet. Nothing in the result refers to the packet's body."""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from .._torch_private import Unintercepted
from ..tensor.arrays import ADDRESS_SPACE, Array, tensor_over
from ..tensor.parts import Attributes, with_metadata
from .layout import LayoutReader
from .memory import Window
from .messages import IN_BODY
from .segments import Form, Segment

# Takes the used bytes of a batch's blocks, by id. Gives for each a lent buffer, or bytes to copy.
Borrow = Callable[[dict[int, int]], list[Window | memoryview]]

# A pickle calls these with a piece's number, in place of which `_Unpacker` passes its data.


def tensor(data: Tensor) -> Tensor:
    return data


def storage(data: Tensor) -> UntypedStorage:
    # A segment is longer than its storage if that was not aligned.
    is_exact = data.untyped_storage().nbytes() == data.nbytes
    return (data if is_exact else data.clone()).untyped_storage()


def array(data: Tensor, dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> Array:
    with Unintercepted():
        return data.numpy().view(dtype).reshape(shape)


def set_attributes(target: Tensor, attributes: Attributes) -> None:
    vars(target).update(attributes)


_BUILDERS: dict[str, Callable[..., object]] = {"storage": storage, "array": array}


class _Unpacker(pickle.Unpickler):
    tensors: dict[int, Tensor]

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name == "tensor":
            return self.tensors.__getitem__
        if module == __name__ and name in _BUILDERS:
            return functools.partial(_built, _BUILDERS[name], self.tensors)
        return super().find_class(module, name)


def _built(
    build: Callable[..., object], tensors: dict[int, Tensor], number: int, *args: object
) -> object:
    return build(tensors[number], *args)


def unpack(
    body: bytes | memoryview | int,
    pickle_start: int,
    end: int,
    layout: bytes,
    blocks: Sequence[int],
    *,
    read_layout: LayoutReader = pickle.loads,
    borrow: Borrow | None = None,
    pins: bool = False,
) -> object:
    """Takes the fields of a packet, whose body must be bytes by now. With `pins`, what has to be
    copied anyway goes straight to pinned memory."""
    assert not isinstance(body, int)
    memory = memoryview(body)
    if not layout:
        return pickle.loads(memory[pickle_start:end])
    segments = read_layout(layout)
    own = {b: s.nbytes for b, s in zip(blocks, segments, strict=True) if b != IN_BODY}
    places = iter(borrow(own) if borrow and own else ())
    unpacker = _Unpacker(io.BytesIO(memory[pickle_start:end]))
    tensors = unpacker.tensors = {}
    offset = 0
    with Unintercepted():
        for segment, block in zip(segments, blocks, strict=True):
            if block == IN_BODY:
                _build(segment, memory[offset : (offset := offset + segment.nbytes)], pins, tensors)
            else:
                _build(segment, next(places), pins, tensors)
    return unpacker.load()


def _build(
    segment: Segment, place: Window | memoryview, pins: bool, tensors: dict[int, Tensor]
) -> None:
    nbytes, views = segment
    number, form, _ = views[0]
    is_whole = len(views) == 1 and form.strides is None
    if is_whole and pins and isinstance(place, memoryview):
        data = torch.empty(size=form.shape, dtype=form.dtype, device="cpu", pin_memory=True)
        ADDRESS_SPACE[data.data_ptr() : data.data_ptr() + nbytes] = place
        tensors[number] = _finished(data, form)
        return
    buffer = bytearray(place) if isinstance(place, memoryview) else place
    if is_whole:
        tensors[number] = _finished(_over(buffer, form.dtype, form.shape, nbytes), form)
        return
    whole = _over(buffer, torch.uint8, (nbytes,), nbytes).untyped_storage()
    for number, form, offset in views:
        data = torch.empty(0, dtype=form.dtype, device="cpu")
        tensors[number] = _finished(data.set_(whole, offset, form.shape, form.strides or ()), form)


def _over(
    buffer: Window | bytearray, dtype: torch.dtype, shape: tuple[int, ...], nbytes: int
) -> Tensor:
    if not nbytes:
        return torch.empty(shape, dtype=dtype, device="cpu")
    data = tensor_over(buffer, dtype, shape)
    # Sharing a tensor, as a multiprocessing queue does, moves its storage and drops the buffer. An
    # array from numpy() still points there, so the storage's Python object must hold on to it.
    data.untyped_storage().buffer = buffer  # type: ignore[attr-defined]
    return data


def _finished(data: Tensor, form: Form) -> Tensor:
    return with_metadata(data.requires_grad_() if form.requires_grad else data, form.metadata)
