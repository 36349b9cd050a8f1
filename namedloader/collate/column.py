"""One array field across the samples of a batch, with the same names in the same order."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..tensor.arrays import Array
from ..tensor.base import HasNames
from ..tensor.containers import Path
from ..tensor.names import Names, inserted, visible
from ..tensor.parts import TensorMetadata, with_metadata
from ..tensor.pickling import portable
from ..tensor.subclasses import named_class
from .context import CollateContext, describe_field
from .orders import Order
from .specs import Specs


class Naming(NamedTuple):
    """What the options and the samples' names decide about a field. It holds for later batches."""

    path: Path
    specs: Specs
    names: Names  # A sample's, as the user sees them.
    sample: TensorMetadata
    batch: TensorMetadata
    batch_at: int | None  # Set if names= places the batch dimension.
    is_ragged: bool  # Whether it has a dimension that is padded or joined.
    is_in_own_order: bool  # Whether the samples, and not names=, decide the order of its names.

    @classmethod
    def of(
        cls, path: Path, specs: Specs, sample: TensorMetadata, ndim: int, batch_at: int | None
    ) -> Naming:
        batch, names = sample, (None,) * ndim
        if sample.names is not None:
            batch = sample._replace(names=inserted(sample.names, batch_at or 0, specs.batch_dim))
        shown = names if sample.names is None else visible(sample.names)
        is_in_own_order = specs.names is None and sum(map(bool, shown)) > 1
        is_ragged = not specs.free.isdisjoint(shown)
        return cls(path, specs, shown, sample, batch, batch_at, is_ragged, is_in_own_order)


def require_earlier_order(naming: Naming, context: CollateContext) -> None:
    orders, path, names = context.orders, naming.path, naming.names
    if orders is not None and orders.noted.get(path) != names:
        field, given = describe_field(path), tuple(filter(None, names))
        advice = f"Choose one order with the loader's names=, such as {names} for this field."
        subject, described = f"{field} with {sorted(given)}", f"has the dimensions {names}"
        order = Order(subject, str(given), described, advice, field, context.sample(0))
        if (conflict := orders.conflict(order)) is not None:
            raise context.error(path, conflict, 0)
        orders.noted[path] = names


class Rows(NamedTuple):
    """Samples joined along their first dimension."""

    array: Array
    lengths: list[int]


class Column:
    """Its samples are given in one of three forms, whichever came cheapest.

    Unless it `is_foreign`, work on them with subclasses disabled: they may be NamedTensors.
    """

    # Set only where they differ, since a column is made for each field of each batch.
    _tensors: Sequence[Tensor] | None = None
    stacked: Tensor | None = None  # Plain, and held by nobody else.
    rows: Rows | None = None
    attributes: dict[str, object] | None = None  # Each a list, with an entry for each sample.
    is_foreign = False  # Its samples are stacked by another library's `__torch_function__`.
    library: type[Tensor] | None = None  # The batch gets this type, which all its samples had.
    has_own_metadata = False  # Its type has an entry for each sample along the first dimension.
    canvas: object = None  # The size of the images in which its boxes or points lie.
    is_class_mask = False  # Its samples were torchvision's Masks.
    shapeless: Collection[int] = ()  # Where a sample such as `[]` has taken the others' sizes.
    result: Tensor

    def __init__(
        self, naming: Naming, context: CollateContext, tensors: Sequence[Tensor] | None = None
    ) -> None:
        self.naming, self.context, self._tensors = naming, context, tensors

    @property
    def tensors(self) -> Sequence[Tensor]:
        if self._tensors is None:
            if self.rows is not None:
                self._tensors = torch.from_numpy(self.rows.array).split(self.rows.lengths)
            else:
                assert self.stacked is not None
                self._tensors = self.stacked.unbind()
        return self._tensors

    def replace(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self.stacked, self.rows = tensors, None, None

    def error(self, text: str, position: int | None = None) -> Exception:
        return self.context.error(self.naming.path, text, position)

    def finish(self, batch: Tensor, metadata: TensorMetadata) -> Tensor:
        if self.attributes:
            metadata = metadata._replace(attributes=self.attributes)
        if (library := self.library) is not None:
            cls = named_class(library) if issubclass(metadata.cls, HasNames) else library
            return with_metadata(batch, metadata._replace(cls=cls))
        return finished(batch, metadata, self.context)


def finished(batch: Tensor, metadata: TensorMetadata, context: CollateContext) -> Tensor:
    cls, names, attributes = metadata
    if names is None and not attributes:
        return batch
    batch = with_metadata(batch, metadata)
    # A stock loader would refuse native names, and drop the attributes of a plain tensor.
    return portable(batch) if cls is Tensor is type(batch) and context.is_for_stock else batch
