"""Takes any picklable value apart into a pickle and its tensors' bytes.

The bytes are copied before `pack` returns, so a dataset may refill its buffers. Large segments lie
in blocks of their own. The rest, followed by the pickle, is the body.
"""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
from enum import Enum, auto

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from .._torch_private import (
    PROCESS_REDUCERS,
    has_own_dispatch,
    pickled_state,
    set_pickled_state,
    subclasses_disabled,
)
from ..limits import LARGE_BYTES
from ..tensor.arrays import ADDRESS_SPACE, Array, holds_numbers
from ..tensor.base import is_dense
from ..tensor.containers import is_tensor
from ..tensor.named_tensor import NamedTensor
from ..tensor.parts import PLAIN_TYPES, TensorMetadata, metadata_of, plain_data
from ..tensor.pickling import (
    PortableTensor,
    Reduction,
    detached_data,
    is_lazy,
    reduce_tensor,
)
from . import unpacking
from .arguments import is_shared_on_purpose
from .layout import LocatedSegments, laid_out
from .messages import IN_BODY, Packet
from .pool import Pool
from .segments import Piece, form_of

_INLINE_BYTES = 1 << 12


class _Family(Enum):
    OURS = auto()  # Torch's and our own types.
    SUBCLASS = auto()  # Another library's, which leaves pickling to torch.
    PICKLES_ITSELF = auto()


@functools.lru_cache(maxsize=256)
def _family(cls: type[Tensor]) -> _Family:
    if cls in PLAIN_TYPES or cls.__reduce_ex__ is NamedTensor.__reduce_ex__:
        return _Family.OURS
    has_reducer = cls in PROCESS_REDUCERS or cls in copyreg.dispatch_table
    if has_reducer or cls.__reduce_ex__ is not Tensor.__reduce_ex__ or has_own_dispatch(cls):
        return _Family.PICKLES_ITSELF
    return _Family.SUBCLASS


class _Packer(pickle.Pickler):
    pieces: list[Piece]
    # Whether memory and descriptors may go as handles, which can be unpickled only once.
    shares = True

    def reducer_override(self, value: object) -> Reduction:
        reduction: Reduction | None = None
        if is_tensor(value):
            with subclasses_disabled():
                reduction = self._reduce_tensor(value)
        elif type(value) is UntypedStorage:  # From the reducer of a sparse tensor or a subclass.
            if value.device.type == "cpu" and not (self.shares and is_shared_on_purpose(value)):
                reduction = unpacking.storage, (self._add_bytes(value, value.data_ptr()),)
        elif type(value) is np.ndarray and _is_bulk(value):
            number = self._add_bytes(value, value.ctypes.data)
            reduction = unpacking.array, (number, value.dtype, value.shape)
        if reduction is None and self.shares and (reducer := PROCESS_REDUCERS.get(type(value))):
            reduction = reducer(value)
        return reduction or NotImplemented

    def _add_bytes(self, owner: UntypedStorage | Array, address: int) -> int:
        nbytes = owner.nbytes() if isinstance(owner, UntypedStorage) else owner.nbytes
        form = form_of(Tensor, None, False, torch.uint8, (nbytes,), (1,))
        self.pieces.append(Piece(id(owner), address, len(self.pieces), form, owner))
        return len(self.pieces) - 1

    def _reduce_tensor(self, tensor: Tensor) -> Reduction | None:
        """None leaves it to torch, or to the tensor's own class."""
        requires_grad, family = tensor.requires_grad, _family(type(tensor))
        if requires_grad and not tensor.is_leaf:
            raise RuntimeError(
                "a non-leaf tensor that requires grad cannot leave its process, since autograd "
                "cannot follow it. Call detach() on it."
            )
        if family is _Family.PICKLES_ITSELF:
            return None
        metadata = metadata_of(tensor)
        if metadata.cls is PortableTensor:  # That subclass is for stock loaders alone.
            metadata = metadata._replace(cls=Tensor)
        is_plain_memory = tensor.is_cpu and is_dense(tensor) and not tensor.is_quantized
        storage = tensor.untyped_storage() if is_plain_memory else None
        if storage is None or (self.shares and is_shared_on_purpose(storage)):
            return _reduce_whole(tensor, metadata) if family is _Family.OURS else None

        data = (
            tensor if metadata.names is None or metadata.cls is NamedTensor else plain_data(tensor)
        )
        dtype, start = data.dtype, data.data_ptr()
        if is_lazy(data) or start % dtype.itemsize:
            data = detached_data(data).clone()
            storage, start = data.untyped_storage(), data.data_ptr()
        form = form_of(*metadata[:2], requires_grad, dtype, data.shape, Tensor.stride(data))
        call = unpacking.tensor, (len(self.pieces),)
        self.pieces.append(Piece(id(storage), start, len(self.pieces), form, data))
        # As state, attributes may refer back to the tensor.
        if family is _Family.SUBCLASS:
            return *call, pickled_state(tensor) or None, None, None, set_pickled_state
        if metadata.attributes:
            return *call, metadata.attributes, None, None, unpacking.set_attributes
        return call


def _is_bulk(array: Array) -> bool:
    return array.nbytes >= LARGE_BYTES and array.flags.c_contiguous and holds_numbers(array)


def _reduce_whole(tensor: Tensor, metadata: TensorMetadata) -> Reduction | None:
    """For a tensor whose bytes we do not send ourselves."""
    if metadata != TensorMetadata(type(tensor)) or is_lazy(tensor):
        return reduce_tensor(tensor, metadata)
    # Torch's multiprocessing reducer loses the scale of a quantized tensor.
    return tuple(tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)) if tensor.is_quantized else None


def taken_apart(value: object) -> tuple[bytes, LocatedSegments | None]:
    """A pickle that can be read any number of times, and the memory of its tensors."""
    file = io.BytesIO()
    packer = _Packer(file)
    packer.pieces, packer.shares = [], False
    packer.dump(value)
    if not packer.pieces:
        return file.getvalue(), None
    with subclasses_disabled():
        return file.getvalue(), laid_out(packer.pieces)


def pack(value: object, pool: Pool | None) -> Packet:
    """With no pool, the packet holds everything."""
    file = io.BytesIO()
    packer = _Packer(file)
    packer.pieces = []
    packer.dump(value)
    parts: list[memoryview] = []
    blocks, layout = [], b""
    if packer.pieces:
        with subclasses_disabled():
            laid = laid_out(packer.pieces)
        layout = laid.layout.pickled
        for address, nbytes in zip(laid.addresses, laid.layout.sizes, strict=True):
            block = pool.block_with(address, nbytes) if pool and nbytes >= LARGE_BYTES else None
            blocks.append(IN_BODY if block is None else block.id)
            if block is None:
                parts.append(ADDRESS_SPACE[address : address + nbytes])
    pickle_start = sum(map(len, parts))
    parts.append(file.getbuffer())
    end = pickle_start + len(parts[-1])
    if pool is None or end <= _INLINE_BYTES:
        return Packet(b"".join(parts), pickle_start, end, layout, blocks)
    body = pool.take(end)
    target = body.mapping.address
    for part in parts:
        ADDRESS_SPACE[target : (target := target + len(part))] = part
    return Packet(body.id, pickle_start, end, layout, blocks)
