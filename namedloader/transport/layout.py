"""Where a batch's tensors lie in a message. Batches that are alike share one layout, which each
side works out once and then finds in a cache."""

from __future__ import annotations

import functools
import operator
import pickle
from collections.abc import Callable
from typing import NamedTuple

from .segments import Form, Piece, Segment, grouped, segment_of

LayoutReader = Callable[[bytes], tuple[Segment, ...]]

_MOST_LAYOUTS = 256

_storage = operator.attrgetter("storage")
_start = operator.attrgetter("start")
_form = operator.attrgetter("form")


class MessageLayout(NamedTuple):
    """The segments of a message, and the tensors in each."""

    sizes: tuple[int, ...]  # Of the segments, in bytes.
    pickled: bytes  # The segments. The receiver's cache has these bytes for its key.


class LocatedSegments(NamedTuple):
    """A layout, with the memory from which the sender copies its segments."""

    layout: MessageLayout
    addresses: list[int]  # Where each segment is now.
    owners: object  # What keeps that memory alive.


def laid_out(pieces: list[Piece]) -> LocatedSegments:
    if len(set(map(_storage, pieces))) == len(pieces):
        layout = _layout_of_separate(tuple(map(_form, pieces)))
        if layout is not None:
            return LocatedSegments(layout, list(map(_start, pieces)), pieces)
    return _arranged(pieces)


def _arranged(pieces: list[Piece]) -> LocatedSegments:
    groups = grouped(pieces)
    addresses, segments = zip(*map(segment_of, groups), strict=True)
    return LocatedSegments(_layout_of(segments), list(addresses), groups)


@functools.lru_cache(maxsize=_MOST_LAYOUTS)
def _layout_of_separate(forms: tuple[Form, ...]) -> MessageLayout | None:
    """The layout of tensors that share no storage. None if their gaps need a look at the data."""
    if any(form.strides is not None for form in forms):
        return None
    return _arranged([Piece(i, 0, i, form, None) for i, form in enumerate(forms)]).layout


@functools.lru_cache(maxsize=_MOST_LAYOUTS)
def _layout_of(segments: tuple[Segment, ...]) -> MessageLayout:
    return MessageLayout(tuple(segment.nbytes for segment in segments), pickle.dumps(segments, 5))


def new_layout_reader() -> LayoutReader:
    """The receiver's cache. Each worker needs its own, since a layout names classes, and a notebook
    may have redefined them by the time that the next worker starts."""
    return functools.lru_cache(maxsize=_MOST_LAYOUTS)(pickle.loads)
