"""Samplers and datasets that wrap others: reaching the inner ones, and copying the whole nest."""

from __future__ import annotations

import copy
from collections import deque
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils import data

from .inspection import attributes_of, has_method, layers_of

T = TypeVar("T")

_DATASET_WRAPPERS = (data.Subset, data.ConcatDataset, data.ChainDataset, data.StackDataset)


def _wrapped_datasets(dataset: object) -> list[object]:
    held = (
        attributes_of(dataset) if issubclass(type(dataset), _DATASET_WRAPPERS) else {"datasets": ()}
    )
    parts = held.get("datasets", [held.get("dataset")])
    parts = list(parts.values()) if isinstance(parts, dict) else parts
    # A ChainDataset may hold a generator of datasets, which looking would use up.
    return list(parts) if isinstance(parts, (list, tuple)) else []


def set_epoch_of(source: object, epoch: int) -> None:
    """Call `set_epoch` on a sampler or dataset, or else on those that it wraps."""
    if has_method(source, "set_epoch"):
        source.set_epoch(epoch)  # type: ignore[attr-defined]
    else:
        for part in _wrapped_datasets(source) or layers_of(source)[1:2]:
            set_epoch_of(part, epoch)


def detached_dataset(dataset: T) -> T:
    """One whose epoch can be set apart from the original's. Its data is not copied."""
    parts = _wrapped_datasets(dataset)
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
