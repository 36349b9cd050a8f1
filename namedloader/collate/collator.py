"""The collate functions that users and loaders call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.utils.data import get_worker_info

from .. import _torch_private
from ..tensor.containers import Kind
from ..tensor.names import validated
from .column import Column
from .context import CollateContext, Destination
from .convert import Conversion
from .extra_fields import add_field
from .layout import Layout
from .options import ConcatOption, PadOption, as_concats, as_pads, require_compatible
from .plan import Branch, Field, completed
from .specs import Specs
from .transformed import collation_of

DEFAULTS = {
    "batch_dim": "batch",
    "names": None,
    "pad": None,
    "concat": None,
    "check": None,
    "as_list": None,
}
CollateFunction = Callable[[Any], Any]
_PLANNED = ("_specs", "layout", "_plan", "_registry")


class NamedCollate:
    """:func:`named_collate` with options. It is picklable, and works in any loader.

    :param batch_dim: the name of the new dimension.
    :param names: mirrors the sample, with a tuple of names at each array or list of numbers. Plain
        data gets those names, and named data is delivered in that order. Listing `batch_dim`
        places it. The key ``...`` stands for every other field with that many dimensions.
    :param pad: a name, a tuple of names, a :class:`Pad` or a list of them.
    :param concat: a name, a :class:`Concat` or a list of them.
    :param check: mirrors the sample, with a :class:`Check` at each array.
    :param as_list: the fields that arrive as a list with one entry for each sample: a key or a
        position, a list of them, or a mirror of the sample with ``True``.
    """

    __module__ = "namedloader"

    def __init__(
        self,
        *,
        batch_dim: str | None = "batch",
        names: object = None,
        pad: PadOption = None,
        concat: ConcatOption = None,
        check: object = None,
        as_list: object = None,
    ) -> None:
        given = (batch_dim, names, pad, concat, check, as_list)
        self._configure(dict(zip(DEFAULTS, given, strict=True)))

    def _configure(self, options: dict[str, Any]) -> None:
        batch_dim = options["batch_dim"]
        validated([batch_dim], 1)
        pads, concats = as_pads(options["pad"]), as_concats(options["concat"])
        require_compatible(batch_dim, pads, concats)
        self._options = options
        self.layout = Layout(pads, concats) if pads or concats else None
        self._specs = Specs(
            names=options["names"],
            check=options["check"],
            fills=tuple(pad.value for pad in pads),
            as_list=options["as_list"],
            batch_dim=batch_dim,
            free=frozenset([*(dim for pad in pads for dim in pad.dims), *(c.dim for c in concats)]),
        )
        self._plan = Field((), self._specs)
        self._registry = dict(_torch_private.collate_functions)

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key not in _PLANNED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1.0 also stored what it had derived from the options.
        vars(self).update(
            {k: v for k, v in state.items() if k not in ("_layout", "_batch_dim", "_warned")}
        )
        self._configure(DEFAULTS | state["_options"])

    def __repr__(self) -> str:
        given = [f"{key}={self._options[key]!r}" for key in options_given(self._options)]
        return f"{type(self).__name__}({', '.join(given)})"

    def __call__(self, samples: Any) -> Any:
        if _torch_private.in_stock_worker():
            # Allocate in shared memory, so that torch need not copy again.
            context = CollateContext(Destination.STOCK_WORKER, _torch_private.shared_empty)
        else:
            in_ours = get_worker_info() is not None
            context = CollateContext(Destination.OUR_WORKER if in_ours else Destination.CALLER)
        return collate_for_loader(self, samples, context)

    def _collate(self, samples: Sequence[object], context: CollateContext) -> object:
        if isinstance(samples, (list, tuple)) and not samples:
            raise IndexError("cannot collate an empty batch. Pass at least one sample.")
        if self._registry != _torch_private.collate_functions:  # Which every choice depends on.
            self._plan = Field((), self._specs)
            self._registry = dict(_torch_private.collate_functions)
        if self.layout is None:
            return self._plan.collate(samples, context, None)
        columns: list[Column] = []
        tree = self._plan.collate(samples, context, columns)
        extras = self.layout.arrange(columns, context)
        return completed(with_extras(tree, extras) if extras else tree)


class NamedConvert(NamedCollate):
    """Stands in for NamedCollate when the loader does no batching."""

    def _collate(self, samples: object, context: CollateContext) -> object:
        context.samples = [samples]
        return Conversion(context, keeps_types=False).of(
            samples, (), self._specs._replace(batch_dim=None)
        )


def with_extras(tree: object, extras: Mapping[str, object]) -> Branch:
    branch = tree if type(tree) is Branch else Branch([], Kind.SEQUENCE, {0: tree})
    for name, extra in extras.items():
        option = "it, or name the samples' own field so that it is padded too"
        add_field(branch.fields, branch.kind, branch.template, name, extra, option)
    return branch


_PLAIN = NamedCollate()


def named_collate(samples: Any) -> Any:
    """Collate as torch's ``default_collate`` does, keeping names and adding ``"batch"``."""
    return _PLAIN(samples)


named_collate.__module__ = "namedloader"


def collator_behind(collate_fn: object) -> NamedCollate | None:
    """Our own collator if that is all `collate_fn` is, so that the loader can drive it."""
    collate_fn = collation_of(collate_fn)
    if collate_fn is named_collate:
        return _PLAIN
    if isinstance(collate_fn, NamedCollate) and type(collate_fn).__call__ is NamedCollate.__call__:
        return collate_fn
    return None


def misfits(
    collator: NamedCollate, samples: Sequence[object], indices: Sequence[object]
) -> dict[int, Exception]:
    """Find the samples that lack the structure which `check=` describes, by trying each alone."""
    found = {}
    is_checked = specs_of(collator).check is not None and len(samples) == len(indices)
    for at, sample in enumerate(samples if is_checked else ()):
        try:
            collator._collate(
                [sample], CollateContext(Destination.OUR_LOADER, indices=[indices[at]])
            )
        except Exception as error:
            found[at] = error
    return found


def collate_for_loader(collator: NamedCollate, samples: Any, context: CollateContext) -> object:
    context.has_real_memory = not _torch_private.is_intercepted()
    context.samples, context.extents = samples, None
    try:
        return collator._collate(samples, context)
    finally:
        context.samples = context.labels = None


def specs_of(collator: NamedCollate) -> Specs:
    return collator._specs


def options_given(options: Mapping[str, object]) -> list[str]:
    return [key for key, value in options.items() if value != DEFAULTS[key]]


def chosen_collate_fn(
    collate_fn: CollateFunction | None, options: dict[str, Any], batched: bool
) -> CollateFunction:
    """A loader's `collate_fn`, from the one it was given and its collation options."""
    given, collate_fn = options_given(options), collation_of(collate_fn)
    if collate_fn is None or (collate_fn is named_collate and given and batched):
        if batched:
            return NamedCollate(**options) if given else named_collate
        if {"pad", "concat", "as_list"}.intersection(given):
            raise ValueError("pad=, concat= and as_list= need batches, but batch_size is None.")
        return NamedConvert(**options)
    # Lightning rebuilds a loader from its attributes, passing the options and their result.
    if given and not (isinstance(collate_fn, NamedCollate) and collate_fn._options == options):
        raise ValueError(
            f"{given[0]}= cannot be combined with a custom collate_fn. "
            f"Call NamedCollate({given[0]}=...) inside your function instead."
        )
    return collate_fn
