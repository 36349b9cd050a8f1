"""The state that a sampler or dataset keeps itself, with `state_dict` and `load_state_dict`."""

from __future__ import annotations

import pickle
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..errors import START_AFRESH
from ..foreign.inspection import is_stateful
from ..rng.accessors import GLOBALS
from ..transport.failures import SentFailure

# A state that is slow to take is asked for less often, so that it costs a twentieth at most.
_COST_FACTOR = 20
# What `state_dict` raises if it needs something that iterating has yet to make.
_NOT_READY = (AttributeError, TypeError)


class HeldSamples(NamedTuple):
    """Where a stream's batcher stands, relative to a state of the stream.

    A batcher may hold samples for later batches. The stream's state is therefore one from before
    the oldest held sample, and a resume reads on from there.
    """

    # How many samples the stream had given when its state was taken, and after each later batch.
    counts: Sequence[int]
    ordinals: Sequence[int] = ()  # Of the held samples.
    progress: Sequence[int] = ()


class OwnState(NamedTuple):
    """The states of a source and of its iterator, by those two keys."""

    pickled: bytes
    taken: int  # How many batches of the epoch it covers. -1 if iter() had not been called.
    held: HeldSamples | None = None  # Only a stream has this.

    def load_into(self, key: str, holder: object) -> set[str]:
        """Return the names of the global generators that this has set."""
        states, before = pickle.loads(self.pickled), GLOBALS.peek(GLOBALS)
        if key in states:
            if not is_stateful(holder):
                raise ValueError(
                    f"the loader's state holds one for its {type(holder).__name__}, which has no "
                    f"load_state_dict(). Build the loader as it was. {START_AFRESH}"
                )
            holder.load_state_dict(states[key])
        return set(GLOBALS.changed_since(before))

    def equals(self, other: object) -> bool:
        is_state = isinstance(other, OwnState)
        return is_state and _same(pickle.loads(self.pickled), pickle.loads(other.pickled))  # type: ignore[attr-defined]


class StateFailure(NamedTuple):
    """Why there is no state. It must not stop the loop, so it waits for `loader.state_dict()`."""

    error: SentFailure
    has_raised: bool  # Otherwise the state could not be pickled.


def own_state(taken: int, **holders: object) -> OwnState | StateFailure | None:
    """None if no holder has a state, or has none yet."""
    stateful = {id(holder): holder for holder in holders.values() if is_stateful(holder)}
    states = None
    try:
        by_id = {key: holder.state_dict() for key, holder in stateful.items()}
        states = {key: by_id[id(it)] for key, it in holders.items() if id(it) in by_id}
        return OwnState(pickle.dumps(states), taken) if states else None
    except Exception as error:
        if taken <= 0 and states is None and isinstance(error, _NOT_READY):
            return None
        return StateFailure(SentFailure.of(error, "while taking a state"), states is None)


class StateSchedule:
    """Takes a state after each batch if that is cheap, and otherwise now and then."""

    def __init__(self, cheap_seconds: float) -> None:
        self._cheap_seconds, self._next_time = cheap_seconds, 0.0

    def state_if_due(self, taken: int, **holders: object) -> OwnState | StateFailure | None:
        began = time.perf_counter()
        if began < self._next_time:
            return None
        state = own_state(taken, **holders)
        cost = time.perf_counter() - began
        if cost > self._cheap_seconds:
            self._next_time = began + _COST_FACTOR * cost
        return state


def _same(a: object, b: object) -> bool:
    """Pickles cannot be compared, since that of a tensor holds its address."""
    if type(a) is not type(b):
        return False
    if isinstance(a, dict) and isinstance(b, dict):
        return list(a) == list(b) and _same(list(a.values()), list(b.values()))
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, (torch.Tensor, np.ndarray)) and isinstance(b, (torch.Tensor, np.ndarray)):
        return a.shape == b.shape and a.tolist() == b.tolist()
    return pickle.dumps(a) == pickle.dumps(b)
