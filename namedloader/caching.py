"""Bounds a cache whose values need more than the key to compute, which rules out `lru_cache`."""

from __future__ import annotations

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

_CAPACITY = 64


def remember(cache: dict[K, V], key: K, value: V) -> V:
    """Store and return `value`, dropping the oldest entries of a full cache.

    The cache is a plain dict, since lookups are on the hot path and a subclass's are slower.
    """
    cache[key] = value
    for oldest in list(cache)[:-_CAPACITY]:
        cache.pop(oldest, None)  # Another thread may have dropped it.
    return value
