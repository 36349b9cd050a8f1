"""Takes any picklable value apart into a pickle and its tensors' bytes, and builds it again.

The bytes are copied before `pack` returns, so a dataset may refill its buffers. Large segments lie
in blocks of their own. The rest, followed by the pickle and a list of the segments, is the body.
"""

from __future__ import annotations

import copyreg
import ctypes
import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from .._torch_private import (
    has_own_dispatch,
    pickled_state,
    set_pickled_state,
    subclasses_disabled,
)
from ..tensor import native
from ..tensor.arrays import address_space, holds_numbers
from ..tensor.base import NAMES_ATTRIBUTE
from ..tensor.carriers import NATIVE, PLAIN_TYPES
from ..tensor.named_tensor import NamedTensor
from ..tensor.pickling import detached_data, dressed, reduce_tensor, traits_of
from . import flat
from .arguments import is_shared_on_purpose
from .pool import OWN_BLOCK_BYTES, Pool
from .segments import DTYPES, Piece, View, piece_of, segments_of

_INLINE_BYTES = 1 << 12
_CPU = torch.device("cpu")

# The body or the id of its block, then the offsets of the pickle, the list and the end.
# A flat batch has no pickle, and its table in place of the list.
Packet = tuple[bytearray | int, int, int, int]
# Takes (block, bytes) for each large segment, and gives an address, or a lent buffer, for each.
Borrow = Callable[[list[tuple[int, int]]], list[Any]]


# ForkingPickler would copy this table for every batch.
_PROCESS_REDUCERS: dict[type, Any] = vars(ForkingPickler)["_extra_reducers"]


class _Packer(pickle.Pickler):
    pieces: list[Piece]

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if isinstance(value, Tensor):
            reduction = self._reduce_tensor(value)
            if reduction is not NotImplemented:
                return reduction
        elif cls is UntypedStorage:  # From the reducer of a sparse tensor or a subclass.
            if value.device.type == "cpu" and not is_shared_on_purpose(value):
                return _storage, (self._add_bytes(value, value.data_ptr(), value.nbytes()),)
        elif cls is np.ndarray and _is_bulk(value):
            number = self._add_bytes(value, value.ctypes.data, value.nbytes)
            return _array, (number, value.dtype, value.shape)
        reducer = _PROCESS_REDUCERS.get(cls)
        return NotImplemented if reducer is None else reducer(value)

    def _add_bytes(self, owner: Any, address: int, nbytes: int) -> int:
        number = len(self.pieces)
        self.pieces.append(
            Piece(id(owner), address, address + nbytes, number, torch.uint8, (nbytes,), None, owner)
        )
        return number

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        cls = type(tensor)
        is_ours = cls in PLAIN_TYPES or cls.__reduce_ex__ is NamedTensor.__reduce_ex__
        with subclasses_disabled():
            if not tensor.is_leaf:
                raise RuntimeError(
                    "a non-leaf tensor that requires grad cannot leave its process, since autograd "
                    "cannot follow it. Call detach() on it."
                )
            if not is_ours and _pickles_itself(cls):
                return NotImplemented
            if not _is_ordinary(tensor):
                return _reduce_by_torch(tensor) if is_ours else NotImplemented
            number, requires_grad = len(self.pieces), tensor.requires_grad
            names = native.names(tensor) if native.has_names(tensor) else None
            data = tensor if names is None else native.stripped(tensor)
            if data.is_conj() or data.is_neg():
                data = detached_data(data)
            self.pieces.append(piece_of(data, number))
        state: Any = vars(tensor)
        if cls is Tensor and not state:
            return _tensor, (number, "tensor", names and NATIVE, names, requires_grad)
        if cls is NamedTensor and len(state) == 1 and NAMES_ATTRIBUTE in state:
            return _tensor, (number, "tensor", "named", state[NAMES_ATTRIBUTE], requires_grad)
        if is_ours:
            label, carrier, names, _, state = traits_of(tensor)
            args = (number, _without_portable(label), carrier, names, requires_grad)
            # As state, attributes may refer back to the tensor.
            return _tensor, args, state, None, None, _set_attributes
        traits = (number, cls, names, requires_grad)
        return _subclass, traits, pickled_state(tensor) or None, None, None, set_pickled_state


def _pickles_itself(cls: type[Tensor]) -> bool:
    return (
        cls in _PROCESS_REDUCERS
        or cls in copyreg.dispatch_table
        or cls.__reduce_ex__ is not Tensor.__reduce_ex__
        or has_own_dispatch(cls)
    )


def _is_bulk(array: Any) -> bool:
    return bool(
        array.nbytes >= OWN_BLOCK_BYTES and array.flags.c_contiguous and holds_numbers(array)
    )


def _is_ordinary(tensor: Tensor) -> bool:
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and not is_shared_on_purpose(tensor.untyped_storage())
    )


def _without_portable(label: str) -> str:
    """That subclass is for stock loaders. Ours delivers exact tensors."""
    return "tensor" if label == "portable" else label


def _reduce_by_torch(tensor: Tensor) -> Any:
    label, carrier, names, requires_grad, attributes = traits_of(tensor)
    is_lazy = tensor.layout is torch.strided and (tensor.is_conj() or tensor.is_neg())
    if carrier is not None or attributes or is_lazy or label == "portable":
        traits = (_without_portable(label), carrier, names, requires_grad, attributes)
        return reduce_tensor(tensor, traits)
    # Torch's multiprocessing reducer loses the scale of a quantized tensor.
    return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL) if tensor.is_quantized else NotImplemented


# A pickle calls these with a piece's number, in place of which `_Unpacker` passes its data.


def _tensor(data: Tensor, label: str, carrier: Any, names: Any, requires_grad: bool) -> Tensor:
    return dressed(data, label, carrier, names, requires_grad, None)


def _storage(data: Tensor) -> UntypedStorage:
    storage = data.untyped_storage()
    # A segment is longer than its storage if that was not aligned.
    return storage if storage.nbytes() == data.nbytes else data.clone().untyped_storage()


def _array(data: Tensor, dtype: Any, shape: tuple[int, ...]) -> Any:
    return data.numpy().view(dtype).reshape(shape)


def _subclass(data: Tensor, cls: type[Tensor], names: Any, requires_grad: bool) -> Tensor:
    with subclasses_disabled():
        tensor = data.as_subclass(cls).requires_grad_(requires_grad)
        if names is not None:
            native.attach(tensor, names)
    return tensor


_BUILDERS: dict[str, Any] = {f.__name__: f for f in (_tensor, _storage, _array, _subclass)}


def _set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _address_of(buffer: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def pack(value: Any, pool: Pool | None) -> Packet:
    """With no pool, the packet holds everything."""
    if (simple := flat.described(value)) is not None:
        table = pickle.dumps(simple.table, 5)
        return _packet(simple.copies, simple.nbytes, table, 0, pool)
    file = io.BytesIO()
    packer = _Packer(file)
    packer.pieces = []
    packer.dump(value)
    pickle_bytes = file.tell()
    small, large, copies, offset = [], [], [], 0
    with subclasses_disabled():
        segments = segments_of(packer.pieces)
    for address, nbytes, views in segments:
        block = pool.block_with(address, nbytes) if pool and nbytes >= OWN_BLOCK_BYTES else None
        if block is None:
            small.append((offset, nbytes, views))
            copies.append((offset, address, nbytes))
            offset += nbytes
        else:
            large.append((block.id, nbytes, views))
    pickle.dump((small, large), file)
    return _packet(copies, offset, file.getvalue(), pickle_bytes, pool)


def _packet(
    copies: list[flat.Copy], offset: int, pickles: bytes, pickle_bytes: int, pool: Pool | None
) -> Packet:
    end = offset + len(pickles)
    body: bytearray | int
    if pool is None or end <= _INLINE_BYTES:
        body = bytearray(end)
        base = _address_of(body)
    else:
        block = pool.take(end)
        body, base = block.id, block.mapping.address
    memory = address_space()
    for target, address, nbytes in copies:
        memory[base + target : base + target + nbytes] = memory[address : address + nbytes]
    memory[base + offset : base + end] = pickles
    return body, offset, offset + pickle_bytes, end


class _Unpacker(pickle.Unpickler):
    tensors: dict[int, Tensor]

    def find_class(self, module: str, name: str) -> Any:
        if module != __name__ or name not in _BUILDERS:
            return super().find_class(module, name)
        build, tensors = _BUILDERS[name], self.tensors
        return lambda number, *args: build(tensors[number], *args)


def unpack(body: Any, start: int, middle: int, end: int, *, borrow: Borrow | None = None) -> Any:
    """Nothing in the result refers to `body`, a writable buffer."""
    memory, base = memoryview(body), _address_of(body)
    if start == middle:
        return flat.rebuilt(pickle.loads(memory[middle:end]), base)
    small, large = pickle.loads(memory[middle:end])
    unpacker = _Unpacker(io.BytesIO(memory[start:middle]))
    tensors = unpacker.tensors = {}
    for offset, nbytes, views in small:
        _copy_out(base + offset, nbytes, views, tensors)
    if large:
        assert borrow is not None
        places = borrow([(block, nbytes) for block, nbytes, _ in large])
        for place, (_, nbytes, views) in zip(places, large, strict=True):
            (_copy_out if isinstance(place, int) else _lay_over)(place, nbytes, views, tensors)
    return unpacker.load()


def _copy_out(address: int, nbytes: int, views: list[View], tensors: dict[int, Tensor]) -> None:
    number, code, _, shape, strides = views[0]
    if len(views) == 1 and strides is None:
        data = tensors[number] = torch.empty(size=shape, dtype=DTYPES[code], device=_CPU)
    else:
        data = torch.empty(nbytes, dtype=torch.uint8, device=_CPU)
        _add_views(data.untyped_storage(), views, tensors)
    ctypes.memmove(data.data_ptr(), address, nbytes)


def _lay_over(window: Any, nbytes: int, views: list[View], tensors: dict[int, Tensor]) -> None:
    number, code, _, shape, strides = views[0]
    if len(views) == 1 and strides is None:
        dtype = DTYPES[code]
        data = torch.frombuffer(window, dtype=dtype, count=nbytes // dtype.itemsize)
        storage = data.untyped_storage()
        tensors[number] = data.resize_(shape)
    else:
        storage = torch.frombuffer(window, dtype=torch.uint8, count=nbytes).untyped_storage()
        _add_views(storage, views, tensors)
    # share_memory_() drops the buffer while an array from numpy() may still point into it.
    vars(storage)["_loan"] = window


def _add_views(storage: UntypedStorage, views: list[View], tensors: dict[int, Tensor]) -> None:
    for number, code, offset, shape, strides in views:
        empty = torch.empty(0, dtype=DTYPES[code], device=_CPU)
        tensors[number] = empty.set_(storage, offset, shape, strides or ())
