"""Brings arrays of any kind to tensors with the same names in the same order, or says why not."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch_private import subclasses_disabled
from ..tensor.arrays import from_array, holds_numbers, is_data_array, unmasked
from ..tensor.carriers import named, own_names
from ..tensor.containers import Path, leaves
from ..tensor.named_tensor import NamedTensor
from ..tensor.names import Names, NamingError, blank, firm, removed, shown, validated, visible
from ..tensor.parts import (
    TensorMetadata,
    can_be_named,
    is_foreign,
    is_tv_tensor,
    library_class,
    metadata_of,
    plain_data,
)
from .column import Column, Naming
from .context import (
    CollateContext,
    CollateError,
    as_list_hint,
    describe_field,
    mixed_types,
    problem,
)
from .library_types import is_meta_tensor, keep_type
from .numbers import array_of_list
from .specs import Specs

Order = tuple[int, ...]


def is_array(value: object) -> bool:
    return isinstance(value, (Tensor, np.ndarray)) or is_data_array(value)


class Alignment:
    """:ivar is_as_given: whether no sample had to be turned or reshaped."""

    def __init__(
        self,
        values: Sequence[object],
        path: Path,
        specs: Specs,
        context: CollateContext,
        is_batched: bool = True,
    ) -> None:
        self._path, self._specs, self._context = path, specs, context
        tensors = self._tensors = self._as_tensors(values)
        found = [metadata_of(tensor).of_a_result() for tensor in tensors]
        with subclasses_disabled():
            self._shapes = [tensor.shape if not tensor.is_nested else () for tensor in tensors]
        self._own = [o.names or blank(len(s)) for o, s in zip(found, self._shapes, strict=True)]
        # Under pad= or concat=, an empty sample such as `torch.tensor([])` decides no rank.
        filled = [i for i, shape in enumerate(self._shapes) if 0 not in shape]
        widest = max(range(len(tensors)), key=lambda i: len(self._shapes[i]))
        self._model = 0 if not specs.free else filled[0] if filled else widest
        self.is_as_given = True
        self._shapeless: Collection[int] = ()

        carriers = [_carrier(metadata) for metadata in found if metadata.names is not None]
        wanted, batch_at = self._wanted()
        names, libraries = None, list(map(library_class, tensors))
        library = libraries[0] if len(set(libraries)) == 1 and can_be_named(tensors[0]) else None
        held = [metadata.attributes or {} for metadata in found]
        if wanted is not None or carriers:
            self._require_namable(libraries)
            names = self._aligned(wanted)
        elif library is not None and (is_tv_tensor(tensors[0]) or is_meta_tensor(tensors[0])):
            # Their own stacking does nothing to the data, so it can go straight to shared memory.
            tensors[:] = [tensor.as_subclass(Tensor) for tensor in tensors]
        cls = Tensor if names is None else carriers[0] if carriers else NamedTensor
        ndim = len(self._shapes[0] if names is None else names)
        naming = Naming.of(path, specs, TensorMetadata(cls, names), ndim, batch_at)
        column = self.column = Column(naming, context, tensors)
        column.is_foreign, column.library = any(map(is_foreign, tensors)), library
        column.shapeless = self._shapeless
        column.is_class_mask = is_tv_tensor(values[self._model], "Mask")
        keys = dict.fromkeys(key for attributes in held for key in attributes)
        column.attributes = {key: [each.get(key) for each in held] for key in keys}
        if library is not None and not column.is_foreign and is_batched:
            keep_type(column, library, held, ndim)
            if column.has_own_metadata and (batch_at or not self.is_as_given):
                raise column.error(
                    f"names= would move the dimensions of a {library.__name__}, which its metadata "
                    "describes where they are. Reorder them with that library's transforms, and "
                    "leave the batch dimension first."
                )

    # ---- to tensors ----

    def _as_tensors(self, values: Sequence[object]) -> list[Tensor]:
        tensors = [self._as_tensor(values, i) for i in range(len(values))]
        # An empty list has no dtype of its own.
        typed = [t for t, value in zip(tensors, values, strict=True) if not _is_empty_list(value)]
        return [
            torch.empty(0, dtype=typed[0].dtype) if typed and _is_empty_list(value) else tensor
            for tensor, value in zip(tensors, values, strict=True)
        ]

    def _as_tensor(self, values: Sequence[Any], position: int) -> Tensor:
        value, context = values[position], self._context
        if isinstance(value, Tensor):
            return value
        is_named = self._specs.names is not None or self._specs.other_names is not None
        try:
            if is_array(value):
                return self._from_array(value, position)
            if is_named and isinstance(value, (list, tuple)):
                return torch.from_numpy(array_of_list(value))
        except (NamingError, TypeError, ValueError) as error:
            kinds = (NamingError, TypeError)
            kind: type[Exception] = next((k for k in kinds if isinstance(error, k)), CollateError)
            text = f"in {context.sample(position)}, {error}"
            if kind is not NamingError and not isinstance(value, np.ma.MaskedArray):
                text += f" Return numbers, or pass {as_list_hint(self._path)}."
            raise context.error(self._path, text, position, kind) from None
        try:
            if value is not None and isinstance(values[0], np.ndarray):
                return torch.as_tensor(value)  # Stock does so after a first array.
        except (TypeError, ValueError, RuntimeError):
            pass
        raise mixed_types(self._path, context, values, position, TypeError)

    def _from_array(self, value: Any, position: int) -> Tensor:
        if not holds_numbers(value):
            raise TypeError(f"it is an array of {value.dtype}, which no tensor can hold.")
        if not isinstance(value, np.ndarray):
            # Torch warns about a read-only array, which a batch that is a copy need not fear.
            return named(value if value.values.flags.writeable else value.copy())
        value = unmasked(value)
        return from_array(value if value.flags.writeable else np.array(value))

    # ---- names ----

    def _wanted(self) -> tuple[Names | None, int | None]:
        """What names= gives for a sample, and where it places the batch dimension."""
        specs = self._specs
        spec = specs.other_names if specs.names is None else specs.names
        if spec is None:
            return None, None
        if not isinstance(spec, (str, tuple, list)):
            text = f"it is an array, so names= needs a tuple of names, not {spec!r}."
            raise problem(self._path, text)
        listed = (spec,) if isinstance(spec, str) else tuple(spec)
        known = visible(self._own[self._model]) + tuple(specs.free)
        try:
            names = validated(listed, len(listed), known if specs.names is not None else listed)
        except (NamingError, TypeError) as error:
            raise problem(self._path, f"in names=, {error}") from None
        batch_at = None
        if specs.batch_dim is not None and specs.batch_dim in names:
            batch_at = names.index(specs.batch_dim)
            names = removed(names, [batch_at])
        if specs.names is None and _order(firm(self._own[self._model]), names) is None:
            return None, None  # `...` passes over what it does not fit.
        return names, batch_at

    def _require_namable(self, libraries: list[type[Tensor] | None]) -> None:
        context, tensors = self._context, self._tensors
        for i, tensor in enumerate(tensors):
            if not can_be_named(tensor):
                text = (
                    f"{context.sample(i)} is a {type(tensor).__name__}, which only wraps other "
                    "tensors and cannot be named. Give the field None in names=."
                )
                raise context.error(self._path, text, i)
            if libraries[i] is not libraries[0]:
                raise mixed_types(self._path, context, tensors, i, CollateError)

    def _aligned(self, wanted: Names | None) -> Names:
        """Turn each tensor to the order of the names, and return those."""
        own, shapes, free = self._own, self._shapes, self._specs.free
        ndim = len(own[self._model] if wanted is None else wanted)
        is_ragged = not free.isdisjoint(wanted or visible(own[self._model]))
        shapeless = {i for i, s in enumerate(shapes) if is_ragged and len(s) != ndim and 0 in s}
        kept = [i for i in range(len(own)) if i not in shapeless]
        names = firm(own[kept[0]]) if wanted is None else wanted
        orders: dict[int, Order] = {}
        for i in kept:
            order = _order(firm(own[i]), names)
            if order is None:  # Weak names may yet say which dimension is which.
                order = _order(visible(own[i]), wanted or visible(own[kept[0]]))
            if order is None:
                raise self._mismatch(i, kept[0], wanted)
            orders[i] = order
            names = _completed(names, [firm(own[i])[at] for at in order])
        batch_dim = self._specs.batch_dim
        if batch_dim is not None and batch_dim in names:
            raise self._context.error(
                self._path,
                f"{self._context.sample(0)} has names {names}, which include the batch "
                "dimension's. Rename that dimension, or choose another batch_dim=.",
                0,
            )
        for place in range(ndim):
            offers = {own[i][order[place]] for i, order in orders.items()} - {None}
            if len(offers) == 1 and shown(*offers) not in (None, batch_dim, *visible(names)):
                names = _completed(names, [*blank(place), *offers, *blank(ndim - place - 1)])
        self._require_unambiguous(orders, names)
        self._turn(orders, shapeless, visible(names))
        return names

    def _turn(self, orders: dict[int, Order], shapeless: set[int], names: Names) -> None:
        tensors = self._tensors
        with subclasses_disabled():
            for i, tensor in enumerate(tensors):
                if not isinstance(tensor, NamedTensor) or tensor._library is not None:
                    data = plain_data(tensor)
                    tensors[i] = data.as_subclass(Tensor) if is_foreign(data) else data
                if i in orders and orders[i] != tuple(range(len(names))):
                    tensors[i], self.is_as_given = Tensor.permute(tensors[i], orders[i]), False
            sizes = tensors[next(iter(orders))].shape if orders else [0] * len(names)
            empty = [0 if n in self._specs.free else s for n, s in zip(names, sizes, strict=True)]
            self._shapeless = shapeless
            for i in shapeless:
                tensors[i], self.is_as_given = Tensor.reshape(tensors[i], empty), False

    def _require_unambiguous(self, orders: dict[int, Order], names: Names) -> None:
        """A plain mask that was transposed with its image would not be turned back with it."""
        context = self._context
        for i, order in orders.items():
            pairs = itertools.combinations(range(len(names)), 2)
            swapped = [(a, b) for a, b in pairs if order[a] > order[b]]
            for path, other in leaves(context.whole_sample(i)) if swapped else ():
                if path == self._path or not isinstance(other, (Tensor, np.ndarray)):
                    continue
                if isinstance(other, Tensor) and any(firm(own_names(other))):
                    continue
                for a, b in swapped:
                    first, second = self._shapes[i][order[b]], self._shapes[i][order[a]]
                    if min(first, second) > 1 and _has_in_order(other.shape, first, second):
                        raise context.error(
                            self._path,
                            f"{context.sample(i)} has {shown(names[b])!r} before "
                            f"{shown(names[a])!r}, and they would be swapped. Its "
                            f"{describe_field(path)} has the same sizes but no names, so it would "
                            "stay as it is. Name that field with named() too. If the transposition "
                            "is an augmentation, call rename() after it, to put the names back in "
                            "their places.",
                            i,
                        )

    def _mismatch(self, position: int, first: int, wanted: Names | None) -> Exception:
        sample, own = self._context.sample(position), visible(self._own[position])
        if wanted is None or _order(firm(self._own[position]), wanted) is not None:
            text = (
                f"{sample} has names {own}, but {self._context.sample(first)} has "
                f"{visible(self._own[first])}. Give every sample the same names; their order may "
                "differ."
            )
        elif len(own) != len(wanted):
            text = (
                f"names= gives {len(wanted)} names {wanted}, but {sample} has {len(own)} "
                f"dimensions, of sizes {tuple(self._shapes[position])}. Give one name for each."
            )
        else:
            text = (
                f"{sample} has names {own}, but names= gives {wanted}. It can name unnamed "
                "dimensions or reorder named ones; to change a name, use rename() in the dataset."
            )
        return self._context.error(self._path, text, position)


def _carrier(metadata: TensorMetadata) -> type[Tensor]:
    """Return the class that carries a sample's names, apart from any other library's."""
    if not issubclass(metadata.cls, NamedTensor):
        return Tensor
    return NamedTensor if metadata.cls._library else metadata.cls


def _has_in_order(shape: Sequence[int], first: int, second: int) -> bool:
    return first in shape and second in shape[shape.index(first) + 1 :]


def _is_empty_list(value: object) -> bool:
    return isinstance(value, (list, tuple)) and not value


def _order(own: Names, names: Names) -> Order | None:
    """For each of `names`, the dimension of a sample that has `own`. None matches any name."""
    if len(own) != len(names):
        return None
    shared = {i: own.index(name) for i, name in enumerate(names) if name and name in own}
    places = [i for i in range(len(names)) if i not in shared]
    sources = [i for i in range(len(own)) if i not in shared.values()]
    # If the rest must move, only a single one can be placed for certain.
    is_certain = len(places) == 1 or all(i == at for i, at in shared.items())
    pairs = dict(zip(places, sources, strict=True))
    if (places and not is_certain) or any(names[i] and own[at] for i, at in pairs.items()):
        return None
    return tuple((shared | pairs)[i] for i in range(len(names)))


def _completed(names: Names, others: Sequence[str | None]) -> Names:
    return tuple(name or other for name, other in zip(names, others, strict=True))
