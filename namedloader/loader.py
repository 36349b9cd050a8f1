"""NamedDataLoader: the class and its arguments."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing.context import BaseContext
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch.utils.data import Dataset

from ._torch_private import HookedLoader, index_sampler, never_traced
from .collate.budget import Budget
from .collate.collator import DEFAULTS, CollateFunction, chosen_collate_fn
from .collate.options import ConcatOption, PadOption
from .collate.pack import Pack
from .collate.transformed import BatchTransform, joined, transform_of
from .data.corpus import corpus_of
from .device import targets
from .integrations import callers
from .integrations.options import chosen
from .order.base import Order
from .order.budget import allow_skipping, batch_by_size
from .order.kinds import order_for
from .order.share import require_undivided
from .ranks import RanksOption, Uneven, validated_ranks
from .read.recipe import require_fit_for_threads, validated_concurrent_reads
from .resume.position import SourcePosition
from .run.checkpoint import Moment, load_state, saved_state
from .run.history import History
from .run.iterator import LoaderIterator
from .run.remake import remade_batch
from .run.stats import Stats
from .run.tuning import Tuner, first_count, require_tunable
from .settings import RunOptions, Settings, WorkerMethod
from .wrappers import set_epoch_of

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_FIXED = ("batch_dim", "names", "pad", "concat", "check")
_READ_ONCE = ("as_list", *RunOptions._fields)


class Indexable(Protocol[T_co]):
    """A list, a tensor or a Hugging Face dataset serves as well as a Dataset does."""

    def __getitem__(self, index: Any, /) -> T_co: ...


class NamedDataLoader(HookedLoader[T]):
    """A ``DataLoader`` that is faster, keeps names, resumes, and says what is wrong.

    It takes every argument of ``DataLoader``, the options of :class:`NamedCollate`, and:

    :param num_workers: may also be ``"auto"``, with `seed`: the loader measures, and chooses.
    :param device: where batches arrive, pinned and copied ahead on a side stream. ``"auto"`` is
        the accelerator that the program has chosen, else that of ``LOCAL_RANK``, else the CPU.
    :param budget: a :class:`Budget`, in place of `batch_size`.
    :param seed: makes shuffling and each batch's random numbers depend on nothing but this, the
        epoch, the batch's number and the rank.
    :param max_skipped: how many samples of an epoch may raise, be ``None`` or fail a
        :class:`Check`. They are left out of their batch.
    :param worker_method: ``"process"``, or ``"thread"`` for a map-style dataset.
    :param ranks: divides each epoch among the ranks of a distributed run. ``"auto"`` is the default
        process group; or give a group, a one-dimensional ``DeviceMesh``, or ``(rank, count)``.
    :param uneven: if the batches do not divide evenly: ``"pad"`` with filler, ``"drop"`` the last
        step, or ``"keep"`` it on the ranks that have a batch.
    :param index: the key of an extra field with each row's dataset index, and -1 for filler.
    :param batch_transform: is called with each batch where it was collated, after the checks and
        under the batch's seed. The loop gets its result.
    :param concurrent_reads: how many calls of ``__getitem__`` each worker, or the main process,
        keeps going: in threads, or on an event loop for an ``async def``.
    :param pack: a :class:`Pack`, which joins the samples into rows of one length.
    """

    __module__ = "namedloader"

    def __init__(
        self,
        dataset: Dataset[T] | Indexable[T],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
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
        ranks: RanksOption = None,
        uneven: Uneven = "pad",
        index: str | None = None,
        batch_transform: BatchTransform | None = None,
        concurrent_reads: int | None = None,
        pack: Pack | None = None,
    ) -> None:
        collation = dict(
            zip(DEFAULTS, (batch_dim, names, pad, concat, check, as_list), strict=True)
        )
        given = RunOptions(seed, max_skipped, worker_method, budget, ranks, uneven, index)
        given = given._replace(batch_transform=transform_of(collate_fn, batch_transform))
        given = given._replace(concurrent_reads=concurrent_reads, pack=pack)
        if (original := callers.original_of(self)) is not None:
            # Lightning passes only the options that `__init__` names, never `shuffle` or "auto".
            given = given._replace(**chosen(original._run_options()) | chosen(given))
            num_workers = "auto" if original._is_tuned() else num_workers
            shuffle = shuffle or "_shuffles_stream" in vars(original)
            if given.pack is not None and batch_sampler is not None:  # It is about to predict.
                batch_size, sampler = original.batch_size, vars(batch_sampler)["sampler"]
                batch_sampler = None
        options, budget = _validated(given, dataset), given.budget
        shuffles_stream = bool(shuffle) and corpus_of(dataset) is not None
        batched = batch_size is not None or batch_sampler is not None or budget is not None
        super().__init__(
            dataset,  # type: ignore[arg-type]
            batch_size=batch_size,
            shuffle=None if shuffles_stream else shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,  # type: ignore[arg-type]
            num_workers=first_count(num_workers),
            collate_fn=joined(
                chosen_collate_fn(collate_fn, collation, batched), options.batch_transform
            ),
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
        if shuffles_stream:
            self._shuffles_stream = True
        if budget is not None:
            batch_by_size(self, budget, batch_sampler, options.ranks is not None)
        if options.max_skipped:
            allow_skipping(self.batch_sampler)
        if options.ranks is not None:
            require_undivided(index_sampler(self))
        # Lightning rebuilds a loader from the attributes that are named after its arguments.
        self.batch_dim, self.names, self.check = batch_dim, names, check
        self.pad, self.concat, self.device = pad, concat, device
        for name, value in {"as_list": as_list, **given._asdict()}.items():
            if not hasattr(type(self), name):  # A subclass may have its own use for the name.
                vars(self).setdefault(name, value)
        self.__options, self.__run = options, History()
        if isinstance(num_workers, str):
            self.num_workers = "auto"  # type: ignore[assignment]
        if options.pack is not None:
            Settings.of(self, options)  # It refuses what cannot be packed.

    def __setattr__(self, name: str, value: object) -> None:
        is_ready = "_NamedDataLoader__run" in vars(self)
        if is_ready and name in _FIXED and value is not getattr(self, name):
            raise ValueError(
                f"{name} cannot be set after {type(self).__name__} is initialized. "
                "Make a new loader, or set collate_fn to a NamedCollate."
            )
        if is_ready and name == "num_workers":
            value = self.__set_tuning(value)
        is_option = is_ready and name in _READ_ONCE and not self.__is_subclass_own(name)
        if is_option and not _is_same(value, vars(self).get(name)):
            text = f"{name} cannot be set after {type(self).__name__} is initialized."
            if name in ("seed", "max_skipped"):
                raise ValueError(f"{text} Make a new loader.")
            warnings.warn(f"{text} The loader goes on as it was made.", stacklevel=2)
        super().__setattr__(name, value)

    def __is_subclass_own(self, name: str) -> bool:
        """A subclass's constructor may keep its own data under an option that it did not pass."""
        has_constructor = type(self).__init__ is not NamedDataLoader.__init__
        return has_constructor and name not in chosen(self.__options)

    def __set_tuning(self, num_workers: Any) -> int:
        count, is_auto = first_count(num_workers), isinstance(num_workers, str)
        if is_auto:
            require_tunable(self._run_settings())
        self.__run.tuner = Tuner(count) if is_auto else None
        return count

    def _is_tuned(self) -> bool:
        return self.__run.tuner is not None

    @never_traced
    def __iter__(self) -> Any:
        iterator: object = super().__iter__()
        return iterator.for_loop() if isinstance(iterator, LoaderIterator) else iterator

    def __len__(self) -> int:
        return self.__order().length(super().__len__)

    def __order(self) -> Order:
        history = self.__run
        return order_for(Settings.of(self, self.__options), history.saved_rng, history.warn_once)

    @HookedLoader.multiprocessing_context.getter  # type: ignore[attr-defined, untyped-decorator]
    def multiprocessing_context(self) -> object:
        # Accelerate calls no method when it rebuilds a loader, but it does read this property.
        callers.before_rebuild(self)
        return super().multiprocessing_context

    def _run_options(self) -> RunOptions:
        return self.__options

    def _run_settings(self) -> Settings:
        return Settings.of(self, self.__options)

    def _was_filler(self, batches_ago: int) -> bool:
        progress = self.__run.current()
        return progress is not None and progress.fillers[batches_ago]

    @property
    def target_device(self) -> torch.device | None:
        """The device that ``device=`` means in this process, now."""
        return targets.resolved(self.device)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was handed over, as plain data."""
        return self._state_at(callers.saving_moment())

    def _state_at(self, moment: Moment) -> dict[str, Any]:
        return saved_state(Settings.of(self, self.__options), self.__run, moment)

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next ``iter()`` go on from a position. One that does not fit is a ValueError.

        It also takes a list with the state of each rank.
        """
        load_state(state_dict, Settings.of(self, self.__options), self.__run)

    def set_epoch(self, epoch: int) -> None:
        """Make the next ``iter()`` this epoch, and tell a sampler or dataset with the method."""
        epoch = _count("set_epoch", "epoch", epoch)
        for source in (index_sampler(self), self.dataset):
            set_epoch_of(source, epoch)
        self.__run.request_epoch(epoch, self.__order().sampler_epochs(SourcePosition()))

    def batch_at(self, step: int, epoch: int = 0) -> Any:
        """Make this rank's batch of that step again, without disturbing a loop. Needs ``seed=``."""
        settings = Settings.of(self, self.__options)
        settings.choose_devices(self, self.target_device)
        return remade_batch(
            settings, _count("batch_at", "step", step), _count("batch_at", "epoch", epoch)
        )

    def stats(self) -> Stats:
        """Return where the time of the present or last epoch went, and what was skipped."""
        progress = self.__run.current()
        return Stats() if progress is None else progress.stats.copy()

    def _start(self) -> Iterator[object]:
        self.check_worker_number_rationality()
        if self.timeout and not self.num_workers:
            raise AssertionError("timeout= needs workers to wait for. Set num_workers, or drop it.")
        if self.num_workers and self.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be greater than 0.")
        settings = Settings.of(self, self.__options)
        settings.choose_devices(self, self.target_device)
        callers.before_iter(self, settings, self.__run)
        return LoaderIterator(self, settings, self.__run)


def _is_same(new: object, old: object) -> bool:
    return new is old or (
        isinstance(new, (int, str)) and isinstance(old, (int, str)) and new == old
    )


def _count(method: str, name: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{method}() takes an integer for the {name}, not {value!r}.")
    if not 0 <= int(value) < 2**39:
        raise ValueError(f"{method}() takes the number of the {name}, from 0 on, not {value}.")
    return int(value)


def _validated(options: RunOptions, dataset: object) -> RunOptions:
    seed, max_skipped, method, budget, ranks, uneven, index, *_ = options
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
    if method == "thread":
        require_fit_for_threads(dataset)
    if options.pack is not None and not isinstance(options.pack, Pack):
        raise TypeError(f"pack= takes a Pack, as in Pack('time', 4096), not {options.pack!r}.")
    if options.pack is not None and (method == "thread" or options.concurrent_reads):
        raise ValueError(
            "pack= cannot be combined with worker_method='thread' or concurrent_reads=. Use "
            "worker processes."
        )
    if uneven not in ("pad", "drop", "keep"):
        raise ValueError(f"uneven= is 'pad', 'drop' or 'keep', not {uneven!r}.")
    if uneven != "pad" and ranks is None:
        raise ValueError("uneven= is about the division that ranks= makes. Pass ranks='auto' too.")
    if index is not None and not isinstance(index, str):
        raise TypeError(f"index= takes the key of a new field, as in index='id', not {index!r}.")
    return options._replace(
        seed=None if seed is None else int(seed),
        max_skipped=int(max_skipped),
        ranks=validated_ranks(ranks),
        concurrent_reads=validated_concurrent_reads(options.concurrent_reads, dataset),
    )
