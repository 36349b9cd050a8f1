"""Raises at each call and return inside `next()` in turn, where Python runs signal handlers."""

import gc
import itertools
import sys

import torch

from namedloader import NamedTensor, named


def strike(batches, error, place):
    """Takes one batch with a strike at its `place`th event. Says whether there were as many."""
    events, top = itertools.count(), sys._getframe()

    def handler(frame, event, arg):
        # Once next() returns, the batch is the caller's to lose. A finalizer cannot raise.
        is_outside = frame is top or (event == "return" and frame.f_back is top)
        if not (is_outside or _is_finalizing(frame)) and next(events) == place:
            raise error

    gc.disable()  # Its callbacks would swallow the strike, and so end the sweep early.
    sys.setprofile(handler)
    try:
        return [next(batches)], False
    except error:
        return [], True
    finally:
        sys.setprofile(None)
        gc.enable()
        top = None  # The cycle would keep the iterator alive.


def _is_finalizing(frame):
    while frame is not None and frame.f_code.co_name not in ("__del__", "_remove", "remove"):
        frame = frame.f_back
    return frame is not None


def interrupted_epochs(loader, error, *, step=1, starts_again=False):
    """The batches of one epoch for each place at which its second `next()` can be struck."""
    for place in itertools.count(0, step):
        batches = iter(loader)
        first = next(batches)
        second, was_struck = strike(batches, error, place)
        yield list(loader) if starts_again else [first, *second, *batches]
        assert type(named(torch.ones(1), "a")[:]) is NamedTensor  # No guard was left on.
        if not was_struck:
            assert place > 20
            return
