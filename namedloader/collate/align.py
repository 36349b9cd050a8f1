"""Brings arrays of any kind to tensors with the same names in the same order, or says why not."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch_private import subclasses_disabled
from ..tensor.arrays import from_array, holds_numbers, is_data_array
from ..tensor.carriers import named
from ..tensor.containers import Path
from ..tensor.named_tensor import NamedTensor
from ..tensor.names import Names, NamingError, blank, firm, removed, shown, validated, visible
from ..tensor.parts import (
    TensorMetadata,
    is_foreign,
    is_tv_tensor,
    loses_metadata_if_named,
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
from .numbers import array_of_list
from .specs import Specs

Order = tuple[int, ...]


def is_array(value: object) -> bool:
    return isinstance(value, (Tensor, np.ndarray)) or is_data_array(value)


class Alignment:
    """:ivar is_as_given: whether no sample had to be turned or reshaped."""

    def __init__(
        self, values: Sequence[object], path: Path, specs: Specs, context: CollateContext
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

        carriers = [metadata.cls for metadata in found if metadata.names is not None]
        wanted, batch_at = self._wanted()
        names = None
        if wanted is not None or carriers:
            self._require_namable()
            names = self._aligned(wanted)
        cls = Tensor if names is None else carriers[0] if carriers else NamedTensor
        ndim = len(self._shapes[0] if names is None else names)
        self.column = Column(
            Naming.of(path, specs, TensorMetadata(cls, names), ndim, batch_at), context, tensors
        )
        self.column.is_foreign = names is None and any(map(is_foreign, tensors))
        self.column.is_class_mask = is_tv_tensor(values[self._model], "Mask")
        held = [metadata.attributes or {} for metadata in found]
        keys = dict.fromkeys(key for attributes in held for key in attributes)
        self.column.attributes = {key: [each.get(key) for each in held] for key in keys}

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
            if kind is not NamingError:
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
        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            field = describe_field(self._path)
            self._context.warn(
                f"mask of {field}",
                f"{field} is a masked array. A tensor has no mask, so the values under it become "
                "data. Return array.filled(value), and the mask as another field.",
            )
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
        if specs.names is None:  # `...` passes over what it does not fit.
            if _order(firm(self._own[self._model]), names) is None:
                return None, None
            if (foreign := next(filter(loses_metadata_if_named, self._tensors), None)) is not None:
                field = describe_field(self._path)
                self._context.warn(
                    f"unnamed {field}",
                    f"{field} is left unnamed by the '...' in names=, since a "
                    f"{type(foreign).__name__} would lose its own metadata. So pad= and concat= "
                    "pass it over. Convert it with .as_subclass(torch.Tensor) to have it named, "
                    "or give the field None in names=.",
                )
                return None, None
        return names, batch_at

    def _require_namable(self) -> None:
        for i, tensor in enumerate(self._tensors):
            if loses_metadata_if_named(tensor):
                text = (
                    f"{self._context.sample(i)} is a {type(tensor).__name__}, whose own metadata "
                    "would be lost if it were named. Leave the field unnamed, convert it with "
                    f".as_subclass(torch.Tensor), or pass {as_list_hint(self._path)}."
                )
                raise self._context.error(self._path, text, i)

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
            if order is None:  # Names that give way may yet say which dimension is which.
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
        self._warn_of_transpositions(orders, names)
        self._turn(orders, shapeless, visible(names))
        return names

    def _turn(self, orders: dict[int, Order], shapeless: set[int], names: Names) -> None:
        tensors = self._tensors
        with subclasses_disabled():
            for i, tensor in enumerate(tensors):
                if not isinstance(tensor, NamedTensor):
                    data = plain_data(tensor)
                    tensors[i] = data.as_subclass(Tensor) if is_foreign(data) else data
                if i in orders and orders[i] != tuple(range(len(names))):
                    tensors[i], self.is_as_given = Tensor.permute(tensors[i], orders[i]), False
            sizes = tensors[next(iter(orders))].shape if orders else [0] * len(names)
            empty = [0 if n in self._specs.free else s for n, s in zip(names, sizes, strict=True)]
            for i in shapeless:
                tensors[i], self.is_as_given = Tensor.reshape(tensors[i], empty), False

    def _warn_of_transpositions(self, orders: dict[int, Order], names: Names) -> None:
        """A plain mask that was transposed with its image is not turned back with it."""
        examples = {order: i for i, order in orders.items()}
        for (order, i), (other, _) in itertools.permutations(examples.items(), 2):
            for a, b in itertools.combinations(range(len(names)), 2):
                is_swapped = (order[a] < order[b]) != (other[a] < other[b])
                if is_swapped and self._shapes[i][order[a]] == self._shapes[i][order[b]] > 1:
                    field = describe_field(self._path)
                    return self._context.warn(
                        f"transposed {field}",
                        f"{field}: only some samples have {shown(names[a])!r} and "
                        f"{shown(names[b])!r} swapped, and they are swapped back. If that was an "
                        "augmentation, it is undone here but not in unnamed fields. Call rename() "
                        "after transposing, to put the names back in their places.",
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
