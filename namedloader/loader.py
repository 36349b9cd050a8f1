"""NamedDataLoader: the class and its arguments."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing.context import BaseContext
from typing import Any, Protocol, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset

from ._torch_private import HookedLoader
from .collate.budget import Budget, Sizing
from .collate.collator import DEFAULTS, CollateFunction, chosen_collate_fn, collator_behind
from .collate.options import ConcatOption, PadOption
from .device import targets
from .order.budget import BudgetBatches
from .order.sampler import layers_of
from .resume import stored as state
from .resume.position import Run
from .run.iterator import Batches
from .run.stats import Stats
from .settings import RunOptions, Settings, WorkerMethod

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_FIXED = ("batch_dim", "names", "pad", "concat", "check")


class Indexable(Protocol[T_co]):
    """A list, a tensor or a Hugging Face dataset serves as well as a Dataset does."""

    def __getitem__(self, index: Any, /) -> T_co: ...


class NamedDataLoader(HookedLoader[T]):
    """A ``DataLoader`` that is faster, keeps names, resumes, and says what is wrong.

    It takes every argument of ``DataLoader``, the options of :class:`NamedCollate`, and:

    :param device: where batches arrive, pinned and copied ahead on a side stream. ``"auto"`` is
        the accelerator that the program has chosen, else that of ``LOCAL_RANK``, else the CPU.
    :param budget: a :class:`Budget`, in place of `batch_size`.
    :param seed: makes shuffling and each batch's random numbers depend on nothing but this, the
        epoch, the batch's number and the rank.
    :param max_skipped: how many samples of an epoch may raise, be ``None`` or fail a
        :class:`Check`. They are left out of their batch.
    :param worker_method: ``"process"``, or ``"thread"`` for a map-style dataset.
    """

    __module__ = "namedloader"

    def __init__(
        self,
        dataset: Dataset[T] | Indexable[T],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: CollateFunction | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: str | BaseContext | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        batch_dim: str | None = "batch",
        names: object = None,
        pad: PadOption = None,
        concat: ConcatOption = None,
        check: object = None,
        as_list: object = None,
        device: targets.DeviceOption = None,
        budget: Budget | None = None,
        seed: int | None = None,
        max_skipped: int = 0,
        worker_method: WorkerMethod = "process",
    ) -> None:
        collation = dict(
            zip(DEFAULTS, (batch_dim, names, pad, concat, check, as_list), strict=True)
        )
        given = RunOptions(seed, max_skipped, worker_method, budget)
        options = _validated(given, dataset)
        batched = batch_size is not None or batch_sampler is not None or budget is not None
        super().__init__(
            dataset,  # type: ignore[arg-type]
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,  # type: ignore[arg-type]
            num_workers=num_workers,
            collate_fn=chosen_collate_fn(collate_fn, collation, batched),
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if budget is not None:
            self._batch_by_size(budget, batch_sampler)
        # Lightning rebuilds a loader from the attributes that are named after its arguments.
        self.batch_dim, self.names, self.check = batch_dim, names, check
        self.pad, self.concat, self.device = pad, concat, device
        for name, value in {"as_list": as_list, **given._asdict()}.items():
            if not hasattr(type(self), name):  # A subclass may have its own use for the name.
                vars(self).setdefault(name, value)
        self.__options, self.__run = options, Run()

    def _batch_by_size(self, budget: Budget, batch_sampler: object) -> None:
        ours = [layer for layer in layers_of(batch_sampler) if isinstance(layer, BudgetBatches)]
        if (
            self.batch_size not in (1, None)
            or self.drop_last
            or (batch_sampler is not None and not ours)
        ):
            raise ValueError("budget= takes the place of batch_size, batch_sampler and drop_last.")
        if isinstance(self.dataset, IterableDataset):
            if budget.sizes is not None:
                raise ValueError("a stream is measured as it is read. Drop Budget's sizes=.")
            vars(self).update(batch_size=None, batch_sampler=None)
            return
        if not ours:
            ours = [BudgetBatches(self.sampler)]
            vars(self).update(batch_size=None, batch_sampler=ours[0])
        ours[0].bind(budget, Sizing(budget, collator_behind(self.collate_fn)), self.dataset)

    def __setattr__(self, name: str, value: object) -> None:
        is_ready = "_NamedDataLoader__run" in vars(self)
        if name in _FIXED and is_ready and value is not getattr(self, name):
            raise ValueError(
                f"{name} cannot be set after {type(self).__name__} is initialized. "
                "Make a new loader, or set collate_fn to a NamedCollate."
            )
        super().__setattr__(name, value)

    def __len__(self) -> int:
        if self.__options.budget is not None and isinstance(self.dataset, IterableDataset):
            raise TypeError("a stream that is batched by budget= has no length.")
        return super().__len__()

    @property
    def target_device(self) -> torch.device | None:
        """The device that ``device=`` means in this process, now."""
        return targets.resolved(self.device)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was handed over, as plain data."""
        return state.state_of(self.__run, Settings.of(self, self.__options))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next ``iter()`` go on from a position. One that does not fit is a ValueError."""
        self.__run.resumption = state.resumption_of(state_dict, Settings.of(self, self.__options))

    def stats(self) -> Stats:
        """Return where the time of the present or last epoch went, and what was skipped."""
        progress = self.__run.progress
        return Stats() if progress is None else progress.stats.copy()

    def _start(self) -> Iterator[object]:
        self.check_worker_number_rationality()
        if self.timeout and not self.num_workers:
            raise AssertionError("timeout= needs workers to wait for. Set num_workers, or drop it.")
        if self.num_workers and self.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be greater than 0.")
        settings = Settings.of(self, self.__options)
        settings.choose_devices(self, self.target_device)
        state.resume_for_lightning(self, self.__run, settings)
        return Batches(self, settings, self.__run)


def _validated(options: RunOptions, dataset: object) -> RunOptions:
    seed, max_skipped, method, budget = options
    if seed is not None and not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed= takes an integer, not {seed!r}.")
    if not isinstance(max_skipped, numbers.Integral) or max_skipped < 0:
        raise ValueError(f"max_skipped= takes a number of samples, 0 or more, not {max_skipped!r}.")
    if budget is not None and not isinstance(budget, Budget):
        raise TypeError(f"budget= takes a Budget, as in Budget('time', 4096), not {budget!r}.")
    if method not in ("process", "thread"):
        raise ValueError(f"worker_method= is 'process' or 'thread', not {method!r}.")
    if method == "thread" and seed is not None:
        raise ValueError(
            "seed= cannot be combined with worker_method='thread', since threads share the global "
            "generators. Use processes."
        )
    if method == "thread" and isinstance(dataset, IterableDataset):
        raise ValueError(
            "worker_method='thread' needs a map-style dataset, since threads would share one "
            "stream. Use processes."
        )
    return RunOptions(None if seed is None else int(seed), int(max_skipped), method, budget)
