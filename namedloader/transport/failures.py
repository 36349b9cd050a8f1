"""Exceptions on their way from a worker to the loop, and batches that cannot be sent."""

from __future__ import annotations

import contextlib
import pickle
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from ..errors import add_note, show_instead
from ..tensor.containers import format_path, leaves, map_leaves, optional_attribute
from ..tensor.parts import is_foreign, metadata_of, transformed
from .packing import pack


class SentFailure(NamedTuple):
    """An exception in parts that are pickled one by one, so that most of it always arrives."""

    whole: bytes | None
    classes: list[bytes]  # Its own, then its bases.
    args: bytes | None
    fields: dict[str, bytes]
    message: str
    report: str  # Where it was raised, and the traceback.

    @classmethod
    def of(cls, error: BaseException, where: str) -> SentFailure:
        bases = [base for base in type(error).__mro__ if issubclass(base, BaseException)]
        fields = {key: data for key, value in _fields(error) if (data := _pickled(value))}
        text = "".join(traceback.format_exception(error))
        if sys.version_info < (3, 11):
            text += "".join(f"{n}\n" for n in getattr(error, "__notes__", []) if n not in text)
        report = f"Caught {type(error).__name__} {where}.\nOriginal {text}"
        classes = [data for data in map(_pickled, bases) if data]
        message = "".join(traceback.format_exception_only(error)).strip()
        return cls(_pickled(error), classes, _pickled(error.args), fields, message, report)

    def rebuilt(self) -> BaseException:
        """Of the same class, or else of the nearest base that both processes have."""
        error = next(self._candidates())
        if not show_instead(error, self.report):
            add_note(error, self.report)
        return error

    def _candidates(self) -> Iterator[BaseException]:
        args: tuple[object, ...] = (self.message,)
        with contextlib.suppress(Exception):
            args = pickle.loads(self.args or b"")
        # A pickle calls __init__ with `args`, which many classes do not expect. __new__ does not.
        for pickled in [self.whole, *self.classes]:
            try:
                found = pickle.loads(pickled or b"")
                is_class = isinstance(found, type)
                error: BaseException = found.__new__(found, *args) if is_class else found
                error.args = args
                vars(error).pop("__notes__", None)  # The report has them.
                for key, value in self.fields.items():
                    with contextlib.suppress(Exception):
                        setattr(error, key, pickle.loads(value))
                str(error)
            except Exception:
                continue
            yield error


def _pickled(value: object) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def _fields(error: BaseException) -> Iterator[tuple[str, object]]:
    """Its attributes, with those that a class such as OSError keeps outside `__dict__`."""
    slots = [
        key
        for base in type(error).__mro__
        for key, member in vars(base).items()
        # AttributeError's `obj` may be the whole dataset.
        if isinstance(member, types.MemberDescriptorType) and key != "obj"
    ]
    yield from (
        (key, value) for key in slots if (value := optional_attribute(error, key)) is not None
    )
    yield from ((key, value) for key, value in vars(error).items() if key != "__notes__")


def _can_be_sent(value: object) -> bool:
    try:
        pack(value, None)
    except Exception:
        return False
    return True


def note_unsendable_field(error: Exception, batch: object) -> None:
    """Name the first field that cannot be pickled, if there is one."""
    with contextlib.suppress(Exception):  # The batch may hold a cycle, or a mapping that raises.
        for path, value in leaves(batch):
            if not _can_be_sent(value):
                text = f"{format_path('batch', path)}, of type {type(value).__name__}, cannot be "
                fix = "Return detached tensors and objects that pickle."
                return add_note(error, f"{text}sent from a worker. {fix}")


def without_unsendable_attributes(batch: object, warn: Callable[[str, str], None]) -> object:
    """Stock drops every attribute of a tensor, so one that cannot be pickled is no error."""

    def cleaned(value: object) -> object:
        if not isinstance(value, Tensor) or is_foreign(value):
            return value
        attributes = metadata_of(value).of_a_result().attributes or {}
        bad = [key for key, item in attributes.items() if not _can_be_sent(item)]
        if not bad or not value.is_leaf:
            return value
        view = transformed(value, Tensor.detach).requires_grad_(value.requires_grad)
        for key in bad:
            del vars(view)[key]
            text = "cannot be pickled, so it stays in the worker. Remove it, or make it picklable."
            warn(f"attribute {key}", f"the tensor attribute {key!r} {text}")
        return view

    return map_leaves(cleaned, batch)
