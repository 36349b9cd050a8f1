"""NamedDataLoader: its arguments, and the choice of iterator."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset

from ._torch_private import HookedLoader
from .collate.functions import OPTIONS, ConcatOption, PadOption, chosen_collate_fn
from .device import targets
from .iterators import LocalIterator, WorkerIterator

T = TypeVar("T")


class NamedDataLoader(HookedLoader[T]):
    """A ``DataLoader`` that keeps names, and gets batches out of workers faster.

    It takes every argument of the installed torch's ``DataLoader``, the options of
    :class:`NamedCollate`, and:

    :param device: where batches arrive, pinned and copied ahead on a side stream. ``"auto"`` is
        the accelerator of ``LOCAL_RANK``, else the current one, else the CPU.
    """

    __module__ = "namedloader"

    def __init__(
        self,
        dataset: Dataset[T],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        batch_dim: str | None = "batch",
        names: Any = None,
        pad: PadOption = None,
        concat: ConcatOption = None,
        check: Any = None,
        device: targets.DeviceOption = None,
        **kwargs: Any,
    ) -> None:
        options = dict(zip(OPTIONS, (batch_dim, names, pad, concat, check), strict=True))
        batched = batch_size is not None or batch_sampler is not None
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=chosen_collate_fn(collate_fn, options, batched),
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            **kwargs,
        )
        # Lightning rebuilds a loader from the attributes that are named after its arguments.
        self.batch_dim, self.names, self.check = batch_dim, names, check
        self.pad, self.concat, self.device = pad, concat, device
        self._warn_once = _WarnOnce()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in OPTIONS and "_warn_once" in vars(self) and value is not getattr(self, name):
            raise ValueError(
                f"{name} cannot be set after {type(self).__name__} is initialized. "
                "Make a new loader, or set collate_fn to a NamedCollate."
            )
        super().__setattr__(name, value)

    @property
    def target_device(self) -> torch.device | None:
        """The device that ``device=`` means in this process, now."""
        return targets.resolved(self.device)

    def _start(self) -> Any:
        if self.num_workers == 0:
            return LocalIterator(self, self._warn_once)
        self.check_worker_number_rationality()
        return WorkerIterator(self, self._warn_once)


class _WarnOnce:
    def __init__(self) -> None:
        self._shown: set[str] = set()

    def __call__(self, key: str, text: str) -> None:
        if key not in self._shown:
            self._shown.add(key)
            warnings.warn(text, stacklevel=2)
