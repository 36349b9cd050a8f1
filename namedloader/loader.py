"""NamedDataLoader: the class and its arguments."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing.context import BaseContext
from typing import Any, Literal, Protocol, SupportsIndex, TypeVar

import torch
from torch.utils.data import Dataset

from . import hooks
from ._torch_private import index_sampler, never_traced
from .collate.budget import Budget
from .collate.collator import DEFAULTS, CollateFunction, chosen_collate_fn
from .collate.options import ConcatOption, PadOption
from .collate.pack import Pack
from .collate.transformed import BatchTransform, joined, transform_of
from .device import targets
from .foreign.inspection import length_of
from .foreign.wrappers import set_epoch_of
from .plan.build import build_plan, install_budget, shuffles_as_corpus, with_devices
from .plan.loader_options import KEYWORDS, Options, WorkerMethod, validated
from .plan.loader_plan import Plan
from .plan.refusals import require_divided, require_safe_threads, require_startable
from .ranks import RanksOption, Uneven
from .run.checkpoint import SaveReason, load_state, saved_state
from .run.history import History
from .run.iterator import LoaderIterator, Planned
from .run.remake import remade_batch
from .run.stats import Stats
from .run.tuning import Tuner, first_count
from .schedule.ordering import Estimate, Schedule
from .sources.locations import Location, location_of
from .state.position import Position, SourcePosition

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_FIXED = ("batch_dim", "names", "pad", "concat", "check")
_READ_ONCE = ("as_list", *KEYWORDS)


class Indexable(Protocol[T_co]):
    """A list, a tensor or a Hugging Face dataset serves as well as a Dataset does."""

    def __getitem__(self, index: Any, /) -> T_co: ...


class NamedDataLoader(Planned[T]):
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
    :param worker_method: ``"process"``, or ``"thread"`` for any dataset but your own stream.
    :param ranks: divides each epoch among the ranks of a distributed run. ``"auto"`` is the default
        process group; or give a group, a one-dimensional ``DeviceMesh``, or ``(rank, count)``.
    :param uneven: what to do if the batches do not divide among the ranks: ``"split"`` the last two
        steps' samples evenly, ``"pad"`` with filler, ``"drop"`` the last step, or ``"keep"`` it on
        the ranks that have a batch.
    :param index: the key of an extra field with each row's dataset index, and -1 for filler.
    :param batch_transform: is called with each batch where it was collated, after the checks and
        under the batch's seed. The loop gets its result.
    :param concurrent_reads: how many calls of ``__getitem__`` each worker, or the main process,
        keeps going: in threads, or on an event loop for an ``async def``.
    :param pack: a :class:`Pack`, which joins the samples into rows of one length.
    :param lanes: how many lanes read a corpus, on all ranks together. The batches are then the same
        on any number of ranks that divides it.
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
        uneven: Uneven = "split",
        index: str | None = None,
        batch_transform: BatchTransform | None = None,
        concurrent_reads: int | None = None,
        pack: Pack | None = None,
        lanes: int | None = None,
    ) -> None:
        collation = dict(
            zip(DEFAULTS, (batch_dim, names, pad, concat, check, as_list), strict=True)
        )
        transform = transform_of(collate_fn, batch_transform)
        given = Options(
            *(seed, max_skipped, worker_method, budget, ranks, uneven, index, transform),
            *(concurrent_reads, pack, lanes),
            *(shuffles_as_corpus(dataset, shuffle), num_workers == "auto"),
        )
        if (original := hooks.installed.original_of(self)) is not None:
            # Lightning passes only the options that `__init__` names, never `shuffle` or "auto".
            given = given._replace(**original._loader_options.chosen() | given.chosen())
            if given.pack is not None and batch_sampler is not None:  # It is about to predict.
                batch_size, sampler = original.batch_size, vars(batch_sampler)["sampler"]
                batch_sampler = None
        options, budget = validated(given), given.budget
        batched = batch_size is not None or batch_sampler is not None or budget is not None
        super().__init__(
            dataset,  # type: ignore[arg-type]
            batch_size=batch_size,
            shuffle=None if options.shuffles_corpus else shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,  # type: ignore[arg-type]
            num_workers=first_count("auto" if options.tunes_workers else num_workers),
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
        install_budget(self, options, batch_sampler)
        # Lightning rebuilds a loader from the attributes that are named after its arguments.
        self.batch_dim, self.names, self.check = batch_dim, names, check
        self.pad, self.concat, self.device = pad, concat, device
        for name, value in {"as_list": as_list, **dict(zip(KEYWORDS, given, strict=False))}.items():
            if not hasattr(type(self), name):  # A subclass may have its own use for the name.
                vars(self).setdefault(name, value)
        self.__options, self.__history = options, History()
        self.__history.tuner = Tuner(self.num_workers) if options.tunes_workers else None
        build_plan(self, options)  # Arguments that cannot work are refused now, not in the loop.

    def __setattr__(self, name: str, value: object) -> None:
        is_ready = "_NamedDataLoader__history" in vars(self)
        if is_ready and name in _FIXED and value is not getattr(self, name):
            raise ValueError(
                f"{name} cannot be set after {type(self).__name__} is initialized. "
                "Make a new loader, or set collate_fn to a NamedCollate."
            )
        if is_ready and name == "num_workers":
            value = self.__set_tuning(value)
        is_option = is_ready and name in _READ_ONCE and not self.__is_subclass_own(name)
        if is_option and not _is_same(value, vars(self).get(name)):
            raise ValueError(
                f"{name} cannot be set after {type(self).__name__} is initialized. Make a new "
                "loader."
            )
        super().__setattr__(name, value)

    def __is_subclass_own(self, name: str) -> bool:
        """A subclass's constructor may keep its own data under an option that it did not pass."""
        has_constructor = type(self).__init__ is not NamedDataLoader.__init__
        return has_constructor and name not in self.__options.chosen()

    def __set_tuning(self, num_workers: Any) -> int:
        count = first_count(num_workers)
        options = self.__options._replace(tunes_workers=num_workers == "auto")
        if options.tunes_workers:
            build_plan(self, options)
        self.__options = options
        self.__history.tuner = Tuner(count) if options.tunes_workers else None
        return count

    @never_traced
    def __iter__(self) -> Any:
        self.__history.forgive_peek(self.persistent_workers and self.num_workers > 0)
        iterator: object = super().__iter__()
        return iterator.for_loop() if isinstance(iterator, LoaderIterator) else iterator

    def __len__(self) -> int:
        return self.__schedule().length(super().__len__)

    def __schedule(self) -> Schedule:
        return self._loader_plan().schedule(self.__history.saved_rng, self.__history.refuse)

    @Planned.multiprocessing_context.getter  # type: ignore[attr-defined, untyped-decorator]
    def multiprocessing_context(self) -> object:
        # Accelerate calls no method when it rebuilds a loader, but it does read this property.
        hooks.installed.before_rebuild(self)
        return super().multiprocessing_context

    @property
    def _loader_options(self) -> Options:
        return self.__options

    def _change_loader_options(self, **changes: Any) -> None:
        self.__options = self.__options._replace(**changes)

    def _loader_plan(self) -> Plan:
        return build_plan(self, self.__options)

    def _was_filler(self, batches_ago: int) -> bool:
        progress = self.__history.current()
        return progress is not None and progress.fillers[batches_ago]

    @property
    def target_device(self) -> torch.device | None:
        """The device that ``device=`` means in this process, now."""
        return targets.resolved(self.device)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was handed over, as plain data."""
        return hooks.installed.state_for_caller(self)

    def _state_at(self, reason: SaveReason) -> dict[str, Any]:
        return saved_state(self._loader_plan(), self.__history, reason)

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next ``iter()`` go on from a position. One that does not fit is a ValueError.

        It also takes a list with the state of each rank.
        """
        load_state(state_dict, self._loader_plan(), self.__history)

    def set_epoch(self, epoch: int) -> None:
        """Make the next ``iter()`` this epoch, and tell a sampler or dataset with the method."""
        epoch = _count("set_epoch", "epoch", epoch)
        for source in (index_sampler(self), self.dataset):
            set_epoch_of(source, epoch)
        self.__history.request_epoch(epoch, self.__schedule().sampler_epochs(SourcePosition()))

    def batch_at(self, step: int, epoch: int = 0) -> Any:
        """Make this rank's batch of that step again, without disturbing a loop. Needs ``seed=``."""
        step, epoch = _count("batch_at", "step", step), _count("batch_at", "epoch", epoch)
        return remade_batch(self._loader_plan_with_devices(), step, epoch)

    def locate(self, index: SupportsIndex) -> Location:
        """Return the ``source``, ``file`` and ``record`` that a value of ``index=`` stands for."""
        if (number := operator.index(index)) < 0:
            raise IndexError(f"the index {number} has no location. An index of -1 marks filler.")
        return location_of(self.dataset, number)

    def stats(self) -> Stats:
        """Return where the time of the present or last epoch went, and what was skipped."""
        if (progress := self.__history.current()) is None:
            return Stats()
        stats, position = progress.stats.copy(), progress.position
        stats.has_ended = position.phase == "after"
        stats.estimate = functools.cache(functools.partial(self.__estimate, position))
        return stats

    def __estimate(self, position: Position) -> Estimate:
        plan, history = self._loader_plan().for_lanes(position.lanes is not None), self.__history
        return plan.schedule(history.saved_rng, history.refuse).estimate(position, length_of(self))

    def _loader_position(self) -> Position:
        return Position() if (progress := self.__history.current()) is None else progress.position

    def _loader_plan_with_devices(self) -> Plan:
        return with_devices(build_plan(self, self.__options), self, self.target_device)

    def _start(self) -> Iterator[object]:
        require_startable(self)
        plan = self._loader_plan_with_devices()
        require_divided(plan)
        require_safe_threads(plan)
        self.check_worker_number_rationality()
        hooks.installed.before_iter(self, plan, self.__history)
        return LoaderIterator(self, plan, self.__history)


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
