"""Seeds a generator of any library in place, and puts it back."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable

import numpy as np
import torch

from .._torch_private import Unintercepted
from .accessors import Generator


def reseed(generator: Generator, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        state = generator.get_state(legacy=False)
        fresh = getattr(np.random, state["bit_generator"])(seed).state
        generator.set_state(fresh | {"has_gauss": 0, "gauss": 0.0})


def restorer(generator: Generator) -> Callable[[], object]:
    """Return a function that gives the generator its present state again."""
    if isinstance(generator, torch.Generator):
        with Unintercepted():
            return functools.partial(generator.set_state, generator.get_state())
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return functools.partial(setattr, bits, "state", bits.state)
    return functools.partial(generator.set_state, generator.get_state(legacy=False))
