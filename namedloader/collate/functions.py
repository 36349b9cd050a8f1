"""The collate functions that users and loaders call."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import get_worker_info

from .. import _torch_private
from ..tensor.containers import Kind
from ..tensor.names import validated
from . import structure
from .column import Column
from .convert import convert
from .job import Allocator, CollateError, Job, Warn
from .layout import Layout
from .options import Concat, Pad, as_concats, as_pads, require_compatible
from .specs import Specs

OPTIONS = {"batch_dim": "batch", "names": None, "pad": None, "concat": None, "check": None}
PadOption = str | tuple[str, ...] | Pad | Sequence[Pad] | None
ConcatOption = str | Concat | Sequence[str | Concat] | None


def _warn_here(key: str, message: str) -> None:
    warnings.warn(message, stacklevel=2)


class NamedCollate:
    """:func:`named_collate` with options. It is picklable, and works in any loader.

    :param batch_dim: the name of the new dimension.
    :param names: mirrors the sample, with a tuple of names at each array. Plain data gets those
        names, and named data is delivered in that order. Listing `batch_dim` places it.
    :param pad: a name, a tuple of names, a :class:`Pad` or a list of them.
    :param concat: a name, a :class:`Concat` or a list of them.
    :param check: mirrors the sample, with a :class:`Check` at each array.
    """

    def __init__(
        self,
        *,
        batch_dim: str | None = "batch",
        names: Any = None,
        pad: PadOption = None,
        concat: ConcatOption = None,
        check: Any = None,
    ) -> None:
        validated([batch_dim], 1)
        pads, concats = as_pads(pad), as_concats(concat)
        require_compatible(batch_dim, pads, concats)
        self._options = dict(zip(OPTIONS, (batch_dim, names, pad, concat, check), strict=True))
        self._batch_dim = batch_dim
        self._layout = Layout(pads, concats) if pads or concats else None
        self._specs = Specs(names, check, tuple(each.value for each in pads))

    def __repr__(self) -> str:
        given = [f"{k}={v!r}" for k, v in self._options.items() if v != OPTIONS[k]]
        return f"{type(self).__name__}({', '.join(given)})"

    def __call__(self, samples: Any) -> Any:
        in_worker = get_worker_info() is not None
        # A stock worker sends shared memory as it is. Our own workers switch that entry.
        shares = _torch_private.collate_functions.get(Tensor) is _torch_private.collate_tensors
        allocate = _torch_private.shared_empty if in_worker and shares else None
        return self._run(samples, Job(self._batch_dim, _warn_here, in_worker, True, allocate))

    def _sample_indices(self, samples: Any, indices: Any) -> Any:
        # __getitems__ may return another number of samples than it was asked for.
        try:
            return list(indices) if len(indices) == len(samples) else None
        except TypeError:
            return None

    def _run(self, samples: Any, job: Job) -> Any:
        if isinstance(samples, (list, tuple)) and not samples:
            raise IndexError("cannot collate an empty batch. Pass at least one sample.")
        if self._layout is None:
            specs = self._specs
            given = specs.names is not None or specs.check is not None
            return structure.collate(samples, (), specs if given else None, job, None)
        columns: list[Column] = []
        tree = structure.collate(samples, (), self._specs, job, columns)
        extras = self._layout.arrange(columns, job)
        return structure.completed(_with_extras(tree, extras) if extras else tree)


class NamedConvert(NamedCollate):
    """Stands in for NamedCollate when the loader does no batching."""

    def _sample_indices(self, samples: Any, indices: Any) -> Any:
        return None if indices is None else [indices]

    def _run(self, samples: Any, job: Job) -> Any:
        return convert(samples, (), self._specs, job)


def _with_extras(tree: Any, extras: dict[str, Tensor]) -> structure.Branch:
    if type(tree) is not structure.Branch:
        tree = structure.Branch([], Kind.SEQUENCE, {0: tree})
    for name, extra in extras.items():
        key = len(tree.fields) if tree.kind is Kind.SEQUENCE else name
        if tree.fields.get(key) is not None:
            raise CollateError(
                f"cannot add the field {name!r}: the samples already hold data there. "
                "Choose another name for it."
            )
        if tree.kind in (Kind.NAMEDTUPLE, Kind.DATACLASS) and key not in tree.fields:
            raise CollateError(
                f"cannot add the field {name!r} to a {type(tree.template).__name__}. "
                "Declare that field, and leave it None in the samples."
            )
        tree.fields[key] = extra
    return tree  # type: ignore[no-any-return]


DEFAULT = NamedCollate()


def named_collate(samples: Any) -> Any:
    """Collate as torch's ``default_collate`` does, keeping names and adding ``"batch"``."""
    return DEFAULT(samples)


def collator_behind(collate_fn: Any) -> NamedCollate | None:
    """Our own collator if that is all `collate_fn` is, so that the loader can drive it."""
    if collate_fn is named_collate:
        return DEFAULT
    is_ours = isinstance(collate_fn, NamedCollate)
    return collate_fn if is_ours and type(collate_fn).__call__ is NamedCollate.__call__ else None


def chosen_collate_fn(collate_fn: Any, options: dict[str, Any], batched: bool) -> Any:
    """A loader's `collate_fn`, from the one it was given and its collation options."""
    given = [key for key, value in options.items() if value != OPTIONS[key]]
    if collate_fn is None or (collate_fn is named_collate and given and batched):
        if batched:
            return NamedCollate(**options) if given else named_collate
        if "pad" in given or "concat" in given:
            raise ValueError("pad= and concat= need batches, but batch_size is None.")
        return NamedConvert(**options)
    # Lightning rebuilds a loader from its attributes, passing the options and their result.
    if given and not (isinstance(collate_fn, NamedCollate) and collate_fn._options == options):
        raise ValueError(
            f"{given[0]}= cannot be combined with a custom collate_fn. "
            f"Call NamedCollate({given[0]}=...) inside your function instead."
        )
    return collate_fn


def collate_for_loader(
    collator: NamedCollate, samples: Any, indices: Any, allocate: Allocator | None, warn: Warn
) -> Any:
    """Collate for our own loader, which knows the indices. Only a worker has an allocator."""
    job = Job(collator._batch_dim, warn, allocate is not None, False, allocate)
    job.indices = collator._sample_indices(samples, indices)
    return collator._run(samples, job)
