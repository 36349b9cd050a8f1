"""Reaches the datasets and samplers that a wrapper holds.

`members_of` is the only code that knows which datasets are wrappers, and `layers_of` which samplers
are. Everything that must pass through a wrapper is built on these two.
"""

from __future__ import annotations

import copy
import inspect
import operator
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils import data

from ..errors import START_AFRESH
from ..tensor.containers import attributes_of
from .inspection import Found, Stateful, has_method, is_stateful

T = TypeVar("T")

_JOINERS = (data.ConcatDataset, data.ChainDataset, data.StackDataset)


class Wrapper:
    """The base of our own datasets that hold other datasets."""

    _passes_epoch_on = True

    def _members(self) -> list[Found]:
        raise NotImplementedError

    def _with_members(self, members: Sequence[Any]) -> Wrapper:
        """Return a copy that holds these datasets. Only a wrapper that passes epochs on needs
        it."""
        raise NotImplementedError


def members_of(dataset: object) -> list[Found]:
    """Return the datasets that a wrapper holds, each with the step that leads to it."""
    cls = type(dataset)
    if issubclass(cls, Wrapper):
        return cls._members(dataset)  # type: ignore[arg-type]
    if issubclass(cls, data.Subset):
        return [(".dataset", attributes_of(dataset).get("dataset"))]
    members = attributes_of(dataset).get("datasets") if issubclass(cls, _JOINERS) else None
    # A ChainDataset may hold a generator of datasets, which looking would use up.
    if not isinstance(members, (dict, list, tuple)):
        return []
    items = members.items() if isinstance(members, dict) else enumerate(members)
    return [(f".datasets[{key!r}]", member) for key, member in items]


def with_members(path: str, dataset: object, most: int | None = None) -> Iterator[Found]:
    """Yield a dataset and every dataset within it.

    :param most: how many members of one type are enough to know the others by.
    """
    yield path, dataset
    counts = Counter[type]()
    for step, member in members_of(dataset):
        counts[type(member)] += 1
        if most is None or counts[type(member)] <= most:
            yield from with_members(path + step, member, most)


def layers_of(sampler: object) -> list[object]:
    """Return the sampler, the sampler that it wraps, and so on."""
    layers = [sampler]
    while True:
        held = attributes_of(layers[-1])
        inner = [held.get(key) for key in ("_batch_sampler", "batch_sampler", "sampler")]
        inner = [each for each in inner if each is not None]
        if not inner or any(inner[0] is layer for layer in layers):
            return layers
        layers.append(inner[0])


def behind_recorder(sampler: object) -> object:
    """To predict, Lightning wraps the batch sampler in one that only records the indices."""
    return attributes_of(sampler).get("_batch_sampler", sampler)


def behind_subsets(dataset: object) -> tuple[list[data.Subset[object]], Any]:
    """Return the plain Subsets around a dataset, outermost first, and that dataset."""
    subsets: list[data.Subset[object]] = []
    while type(dataset) is data.Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    return subsets, dataset


def inner_indices(subsets: list[data.Subset[object]], indices: Sequence[Any]) -> list[Any] | None:
    """Translate indices through the subsets. Return None if a subset refuses one of them."""
    try:
        for subset in subsets:
            picked = operator.itemgetter(*indices)(subset.indices)
            indices = list(picked) if len(indices) > 1 else [picked]
    except (LookupError, TypeError):
        return None
    return list(indices)


def is_async(dataset: object) -> bool:
    """Whether the dataset, or one within it, is read by an `async def`."""
    classes = {type(each) for _, each in with_members("", dataset)}
    methods = (getattr(c, name, None) for c in classes for name in ("__getitem__", "__getitems__"))
    return any(map(inspect.iscoroutinefunction, methods))


class _MemberStates:
    """Gives a wrapper the `state_dict` and `load_state_dict` of the datasets within it."""

    def __init__(self, holders: dict[str, Stateful]) -> None:
        self._holders = holders

    def state_dict(self) -> dict[str, object]:
        return {step: holder.state_dict() for step, holder in self._holders.items()}

    def load_state_dict(self, state: Any) -> None:
        if not isinstance(state, Mapping) or state.keys() != self._holders.keys():
            raise ValueError(
                "the loader's state holds the own states of other datasets than this loader has. "
                f"Build the loader as it was. {START_AFRESH}"
            )
        for step, holder in self._holders.items():
            holder.load_state_dict(state[step])


def state_holder(dataset: object) -> Stateful | None:
    """Return the object that saves and loads a dataset's own state, if it has any."""
    if is_stateful(dataset):
        return dataset
    found = {step: state_holder(member) for step, member in members_of(dataset)}
    holders = {step: holder for step, holder in found.items() if holder is not None}
    return _MemberStates(holders) if holders else None


def _hearers_of_epoch(source: object) -> list[object]:
    is_open = getattr(type(source), "_passes_epoch_on", True)
    return [member for _, member in members_of(source) if is_open]


def set_epoch_of(source: object, epoch: int) -> None:
    """Call `set_epoch` on a sampler or dataset, or else on those that it wraps."""
    if has_method(source, "set_epoch"):
        source.set_epoch(epoch)  # type: ignore[attr-defined]
    else:
        for part in _hearers_of_epoch(source) or layers_of(source)[1:2]:
            set_epoch_of(part, epoch)


def detached_dataset(dataset: T) -> T:
    """Return a copy whose epoch can be set apart from the original's. The data is not copied."""
    parts = _hearers_of_epoch(dataset)
    if isinstance(dataset, Wrapper) and parts:
        return dataset._with_members(list(map(detached_dataset, parts)))  # type: ignore[return-value]
    if has_method(dataset, "set_epoch") or not parts:
        return copy.copy(dataset) if has_method(dataset, "set_epoch") else dataset
    clone, copies = copy.copy(dataset), list(map(detached_dataset, parts))
    held = vars(clone)
    if "datasets" not in held:
        (held["dataset"],) = copies
    else:
        is_keyed = isinstance(held["datasets"], dict)
        held["datasets"] = dict(zip(held["datasets"], copies, strict=True)) if is_keyed else copies
    return clone


def detached_sampler(sampler: T) -> T:
    """A copy with containers of its own, since a sampler may shuffle or empty those in place."""
    clone, inner = copy.copy(sampler), [*layers_of(sampler), sampler][1]
    for key, value in attributes_of(clone).items():
        if type(value) in (list, dict, set, deque, np.ndarray):
            vars(clone)[key] = _with_own_lists(value)
        elif type(value) is torch.Tensor:
            vars(clone)[key] = value.clone()
        elif value is not sampler and (value is inner or issubclass(type(value), data.Sampler)):
            vars(clone)[key] = detached_sampler(value)
    return clone


def _with_own_lists(container: T) -> T:
    """Buckets are lists within a list or a dict, and are shuffled in place as well."""
    clone: Any = copy.copy(container)
    if type(clone) in (list, dict):
        for key, part in list(clone.items() if type(clone) is dict else enumerate(clone)):
            if type(part) in (list, np.ndarray):
                clone[key] = copy.copy(part)
    return clone  # type: ignore[no-any-return]
