"""A keyed permutation of `range(length)` that needs no memory and starts anywhere.

It is a Feistel network over the next power of two. A value that lands beyond the length goes
through again, which is called cycle walking. The same seed must give the same order in every
release, so no constant here may change.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from .generators import derived

Words = NDArray[np.uint64]

_ROUNDS = 8
# Halves of one or two bits mix too slowly.
_FEWEST_BITS = 6
# Any large odd numbers serve. These are the fractional bits of the roots of 3 and 5.
_MULTIPLIERS = np.uint64(0xBB67AE8584CAA73B), np.uint64(0x3C6EF372FE94F82B)


class Feistel:
    """Maps positions in an epoch to indices."""

    def __init__(self, length: int, seed: int) -> None:
        bits = max((length - 1).bit_length(), _FEWEST_BITS)
        self._length, self._widths = length, (bits // 2, bits - bits // 2)
        self._keys = [np.uint64(derived(seed, number)) for number in range(_ROUNDS)]

    def at(self, positions: Words, passes: Words | None = None) -> Words:
        """:param passes: for each position, which of many permutations to use. The default is 0."""
        tweaks = np.zeros_like(positions) if passes is None else passes * _MULTIPLIERS[1]
        values = self._encrypted(positions, tweaks)
        beyond = np.flatnonzero(values >= self._length)
        while len(beyond):
            values[beyond] = again = self._encrypted(values[beyond], tweaks[beyond])
            beyond = beyond[again >= self._length]
        return values

    def _encrypted(self, values: Words, tweaks: Words) -> Words:
        high_bits, low_bits = self._widths
        high, low = values >> np.uint64(low_bits), values & np.uint64((1 << low_bits) - 1)
        for key in self._keys:
            mixed = (low + key + tweaks) * _MULTIPLIERS[0]
            mixed ^= mixed >> np.uint64(32)
            mixed *= _MULTIPLIERS[1]
            high ^= mixed >> np.uint64(64 - high_bits)  # A product's top bits are the best mixed.
            high, low, high_bits, low_bits = low, high, low_bits, high_bits
        joined: Words = (high << np.uint64(low_bits)) | low
        return joined


def scrambled(values: Words, seed: int) -> Words:
    """Return a sort key for each value, so that sorting shuffles. No two values share a key."""
    keys: Words = values + np.uint64(seed)
    for multiplier in _MULTIPLIERS:
        keys ^= keys >> np.uint64(31)
        keys *= multiplier
    keys ^= keys >> np.uint64(29)
    return keys
