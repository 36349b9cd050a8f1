"""Seeds the global generators for one batch, and puts them back afterwards.

Python and NumPy hand out a Mersenne Twister's 624 words as objects, one by one, and that takes
several times as long as a small batch. So their states are copied here as memory.
"""

from __future__ import annotations

import functools
import struct
from typing import Any

import numpy as np
import torch

from .._torch_private import (
    PYTHON_GENERATOR,
    PYTHON_TWISTER,
    TORCH_TWISTER_HEAD,
    Unintercepted,
    seed_python_twister,
)
from ..tensor.arrays import ADDRESS_SPACE

# The state of NumPy's MT19937 in C: its words, and the position among them.
_NUMPY_TWISTER = struct.Struct("624Ii")
_numpy: Any = np.random  # Its stubs lack the functions for the global bit generator.
_python_memory = ADDRESS_SPACE[PYTHON_TWISTER]
_torch_head, _python_head = ADDRESS_SPACE[TORCH_TWISTER_HEAD], _python_memory[:12]
_python_position, _python_words = _python_memory[:4], _python_memory[4 : _NUMPY_TWISTER.size]


def seed_globals(seed: int) -> None:
    # The three are the same algorithm, and would repeat each other if they had one seed.
    torch.default_generator.manual_seed(seed)
    bits = _numpy.get_bit_generator()
    if (memory := _memory_of(bits)) is None:
        np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 1])
    else:  # Python makes the same words from the same three numbers, in half the time.
        seed_python_twister(seed + (1 << 64))
        memory[:-4], memory[-4:] = _python_words, _python_position
    _numpy.set_bit_generator(bits)  # It drops a normal number that is waiting.
    seed_python_twister(seed)
    PYTHON_GENERATOR.gauss_next = None


@functools.lru_cache(maxsize=1)
def _memory_of(bits: np.random.BitGenerator) -> memoryview | None:
    if type(bits) is not np.random.MT19937:
        return None
    start = bits.ctypes.state_address
    return ADDRESS_SPACE[start : start + _NUMPY_TWISTER.size]


class Seeded:
    """Seeds the global generators for a while, and then leaves them as they were."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def __enter__(self) -> None:
        with Unintercepted():
            self._torch = torch.default_generator.get_state()
        self._python = _python_memory.tobytes(), PYTHON_GENERATOR.gauss_next
        self._bits = _numpy.get_bit_generator()
        memory = self._memory = _memory_of(self._bits)
        self._numpy: Any = _numpy.get_state(legacy=False) if memory is None else memory.tobytes()
        try:
            if memory is not None:
                # Normal numbers are made in pairs. One that needs no new bits has been waiting.
                normal = np.random.standard_normal()
                if memory.tobytes() == self._numpy:
                    *key, position = _NUMPY_TWISTER.unpack(self._numpy)
                    self._numpy, self._memory = ("MT19937", key, position, 1, normal), None
            seed_globals(self._seed)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        _python_memory[:], PYTHON_GENERATOR.gauss_next = self._python
        torch.default_generator.set_state(self._torch)
        _numpy.set_bit_generator(self._bits)
        if self._memory is None:
            _numpy.set_state(self._numpy)
        else:
            self._memory[:] = self._numpy


def global_marks() -> object:
    """Return a value that is quick to take, and that any draw from a global generator changes."""
    bits = _numpy.get_bit_generator()
    memory = _memory_of(bits)
    of_numpy = str(bits.state) if memory is None else (memory[:8].tobytes(), memory[-4:].tobytes())
    return _torch_head.tobytes(), _python_head.tobytes(), of_numpy


class SampleSeeds:
    """Lets each sample of a batch begin with freshly seeded generators, so that it can be made
    again by itself. Seeding is slow, so a seed serves until a sample has drawn from it."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._marks: object = None

    def next(self, is_used_up: bool = False) -> int:
        """Return the seed that the generators now have.

        :param is_used_up: whether the last seed has also served other generators.
        """
        if is_used_up or global_marks() != self._marks:
            self._seed += 1
            seed_globals(self._seed)
            self._marks = global_marks()
        return self._seed
