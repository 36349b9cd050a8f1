"""Checks that a stored position means the same to the loader that loads it.

A fingerprint's keys and values are stored, so they never change. The words that an error uses for
each key are kept apart from the keys, and may be reworded freely.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..errors import START_AFRESH

_LABELS = {
    "kind": "kind of dataset",
    "length": "dataset length",
    "batch_size": "batch size",
    "replicas": "number of replicas",
    "is_divided": "use of ranks=",
    "stream_workers": "number of workers, each of which reads its own stream,",
    "stream_ranks": "number of ranks, each of which reads its own stream,",
    "stateful_ranks": "number of ranks, each of which has its own state of the dataset,",
    "sort_window": "budget's window",
    "shuffle_windows": "shuffle window",
    "source_names": "list of sources",
    "source_lengths": "length",
    "source_files": "list of files",
    "shard_files": "digest of the files",
    "is_mix": "use of a Mix",
    "packing": "Pack's dimension and split=",
    "by": "Mix's by=",
    "is_in_lanes": "use of Shards, by=, budget= or pack=",
    "pack_sizes": "checksum of Pack's sizes=",
    "record_files": "digest of the files",
}


class AnyOf(list[str]):
    """A value of a fingerprint that fits if any one of its items does."""


class Overlapping(dict[str, object]):
    """A value of a fingerprint for each source of a Mix, to which sources may come and go."""


class Fingerprint(NamedTuple):
    """The arguments on which a position depends. A dict among them has an item for each source.

    :param always: these must be the same for any position.
    :param within_epoch: these may change between two epochs.
    :param key: the key under which the position is stored. It says whose the position is.
    """

    always: dict[str, object]
    within_epoch: dict[str, object]
    key: str
    needs_all_ranks: bool = False  # Whether a resume needs the position of every rank.

    def require_fit(self, stored: Mapping[str, object], is_within_epoch: bool) -> None:
        """A key that an earlier release did not store is taken to fit."""
        for key, value in (self.always | (self.within_epoch if is_within_epoch else {})).items():
            _require_same(_LABELS.get(key, key), stored.get(key, value), value)


def _require_same(label: str, stored: object, value: object) -> None:
    if isinstance(stored, dict) and isinstance(value, dict):
        is_open = isinstance(value, Overlapping)
        for name in [n for n in value if n in stored] if is_open else stored | value:
            _require_same(
                f"{label} of {name!r}" if name else label, stored.get(name), value.get(name)
            )
        return
    overlaps = isinstance(value, AnyOf) and isinstance(stored, list) and set(value) & set(stored)
    if stored != value and not overlaps:
        raise ValueError(
            f"the state does not fit this loader: its {label} is {stored!r}, but here it is "
            f"{value!r}. Build the loader as it was. {START_AFRESH}"
        )
