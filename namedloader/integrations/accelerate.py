"""Puts the loaders that Accelerate makes on our pipeline."""

from __future__ import annotations

import copy
import inspect
import itertools
import numbers
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    default_collate,
    default_convert,
)

from .._torch_private import index_sampler
from ..foreign.inspection import length_of
from ..foreign.wrappers import layers_of
from ..loader import NamedDataLoader
from ..notices import warn
from .accelerator_state import drop_waiting_state, include_in_checkpoints
from .adapter import adapted
from .gathering import gather_exactly
from .rebuilds import REAPPLIED, lost_in_rebuild

_ORDER = ("self", "dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
_COPIED = [name for name in inspect.signature(DataLoader.__init__).parameters if name not in _ORDER]
_TORCHDATA = "torchdata.stateful_dataloader.stateful_dataloader"


def upgrade(loader: DataLoader[Any], **options: Any) -> Any:
    """Return a loader that gives the same batches as `loader`, through our pipeline.

    One that Accelerate has prepared is changed in place and returned; upgrade it again after
    ``skip_first_batches``. One that cannot be upgraded is returned as it is, with a warning.

    :param options: further arguments for :class:`NamedDataLoader`, such as ``max_skipped=``.
        Accelerate's ``skip_first_batches`` drops that, ``seed=``, ``worker_method=`` and
        ``device=``.
    """
    if not is_prepared(loader):
        if not isinstance(loader, DataLoader):
            raise TypeError(f"upgrade() takes a DataLoader, not a {type(loader).__name__}.")
        return _upgraded(loader, options)
    base = vars(loader).get("base_dataloader")
    if not isinstance(base, DataLoader):
        _warn_of("this version of Accelerate keeps its loader in a place that we do not know")
        return loader
    if options.get("ranks") is not None:
        raise ValueError(
            "Accelerate has divided this loader, and ranks= would divide it again. Give ranks= to "
            "a NamedDataLoader, and that to namedloader.integrations.prepare(accelerator, loader)."
        )
    upgraded = _upgraded(base, options)
    if upgraded is not base:
        _require_divisible(loader, base, upgraded)
        adapted(loader, upgraded)
    return loader


def _require_divisible(prepared: Any, base: DataLoader[Any], ours: NamedDataLoader[Any]) -> None:
    """Accelerate divides by position, so it needs the number and the size of the batches fixed."""
    dividers = [vars(prepared).get("state"), base.dataset, *layers_of(index_sampler(base))]
    if all(getattr(each, "num_processes", 1) == 1 for each in dividers):
        return
    plan = ours._loader_plan()
    if plan.batching.max_skipped and getattr(dividers[0], "num_processes", 1) > 1:
        raise ValueError(
            "Accelerate cuts each step into equal parts, so it would leave out good samples after "
            "a skipped one. Set dispatch_batches=False, or divide the data with ranks=."
        )
    loses_length = (
        plan.source.is_indexed and length_of(ours) is None and length_of(base) is not None
    )
    is_ordered_by_us = not (plan.source.follows_sampler or plan.source.divides_itself)
    if loses_length or is_ordered_by_us or plan.batching.packing is not None:
        raise ValueError(
            "Accelerate cannot divide these batches: it would lose rows, or give the ranks "
            "different numbers of steps. Give the dataset, the options and ranks='auto' to a "
            "NamedDataLoader, and that to namedloader.integrations.prepare(accelerator, loader)."
        )


def prepare(accelerator: Any, loader: NamedDataLoader[Any]) -> Any:
    """Prepare a loader for Accelerate with all its options, and let ``ranks=`` divide the data.

    ``accelerator.gather_for_metrics`` then takes batches of any size, and leaves out filler.
    ``accelerator.save_state`` and ``load_state`` resume the loader.
    """
    if not issubclass(type(loader), NamedDataLoader):
        raise TypeError(
            f"prepare() takes a NamedDataLoader that is not yet prepared, not a "
            f"{type(loader).__name__}. Pass a model or an optimizer to accelerator.prepare()."
        )
    for setting in ("dispatch_batches", "split_batches"):
        if getattr(accelerator, setting):
            raise ValueError(
                f"{setting}=True divides each batch, and ranks= takes the place of that. Set "
                f"{setting}=False in the DataLoaderConfiguration, or in accelerator_config."
            )
    # Accelerate wraps, divides and registers an empty loader, and ours then takes its place.
    prepared = type(accelerator).prepare_data_loader(accelerator, DataLoader(()))  # type: ignore[arg-type]
    try:
        _require_same_division(prepared, loader)
    except ValueError:
        accelerator._dataloaders.pop()
        raise
    vars(prepared)["_is_accelerate_prepared"] = True
    gather_exactly(accelerator)
    include_in_checkpoints(accelerator, prepared)
    return adapted(prepared, loader)


def _require_same_division(prepared: Any, loader: NamedDataLoader[Any]) -> None:
    if "base_dataloader" not in vars(prepared):
        raise ValueError(
            f"Accelerate has made a {type(prepared).__name__}, whose loader we cannot replace. "
            "Iterate the NamedDataLoader itself, with device=."
        )
    count, plan = getattr(prepared.batch_sampler, "num_processes", 1), loader._loader_plan()
    if count > 1 and not plan.ordering.divides:
        raise ValueError(
            f"each of the {count} ranks would read all the data. Pass ranks='auto' to the loader, "
            "or ranks=(0, 1) if each rank has data of its own."
        )
    if plan.ordering.ranks_option == "auto" and count != plan.ordering.ranks.world_size:
        raise ValueError(
            f"ranks='auto' would divide the data among {plan.ordering.ranks.world_size} ranks, but "
            f"Accelerate has {count} that are data-parallel. Give ranks= their group or mesh."
        )


def skip_first_batches(loader: DataLoader[Any], num_batches: int = 0) -> Any:
    """Accelerate's function of this name, but the result is upgraded, and keeps every option."""
    from accelerate import data_loader

    if not isinstance(num_batches, numbers.Integral) or num_batches < 0:
        raise ValueError(f"num_batches is a number of batches, 0 or more, not {num_batches!r}.")
    base = vars(loader).get("base_dataloader", loader)
    drop_waiting_state(base)
    if not (refuses_rebuild(base, *REAPPLIED) or "_last_looped" in vars(loader)):
        return upgrade_like(loader, data_loader.skip_first_batches(loader, num_batches))
    wrapper: Any = loader if is_prepared(loader) else data_loader.DataLoaderShard(())
    # The wrapper poses as what it wraps, so copy.copy() would not make one.
    rest = object.__new__(type(wrapper))
    vars(rest).update(vars(wrapper))
    # The copy shares the loader's count of epochs, but not its persistent workers.
    shorter = copy.copy(base)
    vars(shorter)["persistent_workers"] = False
    plan, is_shard = base._loader_plan(), isinstance(rest, data_loader.DataLoaderShard)
    if not plan.source.follows_sampler or length_of(base) is None or not is_shard:
        rest.skip_batches += num_batches  # These are read, and dropped.
    else:
        whole, step = (
            plan.ordering.sampler,
            plan.ordering.ranks.world_size if plan.ordering.divides else 1,
        )
        first = min(plan.ordering.first_task + num_batches * step, len(whole))
        key = "sampler" if base.batch_sampler is None else "batch_sampler"
        vars(shorter)[key] = data_loader.SkipBatchSampler(whole, first)
        shorter._change_loader_options(whole_order=(whole, first))
    return adapted(rest, shorter)


def batches_after(prepared: Any, count: int, per_step: int) -> Iterator[object]:
    """Read and drop batches through as many epochs as it takes, and give the rest of the last.
    From then on, the loader's `set_epoch` counts from that epoch.

    :param per_step: an epoch's short last step counts as this many batches, like any other.
    """
    for epoch in itertools.count():
        vars(prepared)["_epochs_skipped"], read = epoch, 0
        prepared.set_epoch(0)
        for read, batch in enumerate(prepared, 1):
            if read > count:
                yield batch
        if read > count or not read:
            return
        count -= read + -read % per_step


def is_prepared(loader: object) -> bool:
    # Accelerate's wrappers pose as what they wrap, so isinstance() would not tell.
    return any(cls.__module__.startswith("accelerate.") for cls in type(loader).__mro__)


def refuses_rebuild(loader: object, *reapplied: str) -> bool:
    """Whether it is a loader of ours with options that Accelerate would lose."""
    return isinstance(loader, NamedDataLoader) and bool(lost_in_rebuild(loader, *reapplied))


def upgrade_like(original: object, rebuilt: DataLoader[Any]) -> Any:
    """Upgrade the stock loader that skipping has made, with the options of the original."""
    before, after = (getattr(each, "base_dataloader", each) for each in (original, rebuilt))
    is_lost = isinstance(before, NamedDataLoader) and not isinstance(after, NamedDataLoader)
    return upgrade(rebuilt, **{n: getattr(before, n) for n in REAPPLIED if is_lost})


def _warn_of(reason: str) -> None:
    warn(f"{reason}, so the stock loader is used as it is.")


def _upgraded(loader: DataLoader[Any], options: dict[str, Any]) -> Any:
    if isinstance(loader, NamedDataLoader):
        if options:
            raise ValueError("the loader is a NamedDataLoader already. Pass the options to that.")
        return loader
    known = (DataLoader, getattr(sys.modules.get(_TORCHDATA), "StatefulDataLoader", DataLoader))
    for method in ("__iter__", "_get_iterator", "__len__"):
        if not any(getattr(type(loader), method) is getattr(cls, method) for cls in known):
            _warn_of(f"{type(loader).__name__} has a {method} of its own")
            return loader
    arguments = {name: getattr(loader, name) for name in _COPIED}
    is_batched = loader.batch_sampler is not None
    if loader.collate_fn is (default_collate if is_batched else default_convert):
        arguments["collate_fn"] = None
    if isinstance(loader.dataset, IterableDataset):
        arguments |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    elif not is_batched or (loader.batch_size and type(loader.batch_sampler) is BatchSampler):
        # Accelerate may have put another sampler inside the batch sampler.
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        arguments |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        arguments["sampler"] = sampler
    else:
        arguments["batch_sampler"] = loader.batch_sampler
    upgraded = NamedDataLoader(loader.dataset, **arguments | options)
    if options.get("seed") is not None:
        upgraded._change_loader_options(whole_order=_unskipped(index_sampler(upgraded)))
    return upgraded


def _unskipped(sampler: Any) -> tuple[Any, int] | None:
    """The sampler behind those of `skip_first_batches`, and how many batches they leave out."""
    skipping = getattr(sys.modules.get("accelerate.data_loader"), "SkipBatchSampler", None)
    if type(sampler) is not skipping:
        return None
    count = 0
    while type(sampler) is skipping:
        sampler, count = sampler.batch_sampler, count + sampler.skip_batches
    return sampler, count
