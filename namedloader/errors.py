"""Saying more about an exception that is not ours, and telling where one came from."""

from __future__ import annotations

import inspect
import sys
import traceback
import types


def add_note(error: BaseException, text: str) -> None:
    """`error.add_note(text)`. Python 3.10 shows no notes, so there the message gains it too."""
    vars(error).setdefault("__notes__", []).append(text)
    if sys.version_info < (3, 11) and not show_instead(error, f"{error}\n{text}"):
        remark = Note(text)
        remark.__cause__, error.__cause__ = error.__cause__, remark


class Note(Exception):
    """Says more about the exception that follows it."""


class _Message(str):
    """Equal to an exception's own message, and shown as a longer one."""

    shown: str

    def __str__(self) -> str:
        return self.shown

    __repr__ = __str__  # KeyError shows this one.


def show_instead(error: BaseException, text: str) -> bool:
    """Make `str(error)` be `text`, if the class allows it, while `args` stay equal."""
    original = error.args
    if len(original) != 1 or not isinstance(original[0], str):
        return False
    message = _Message(str.__str__(original[0]))
    message.shown = text
    error.args = (message,)
    if text not in str(error):
        error.args = original
    return error.args[0] is message


def is_interruption(error: BaseException) -> bool:
    """Whether it came from outside the code that it struck, as from Ctrl-C or a signal handler."""
    if not isinstance(error, Exception):
        return True
    # A handler gives itself away by being passed the frame that it interrupts.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(type(value) is types.FrameType for each in frames[1:] for value in _arguments(each))


def _arguments(frame: types.FrameType) -> list[object]:
    names, rest, _, values = inspect.getargvalues(frame)
    extra = values.get(rest or "")
    return [*map(values.get, names), *(extra if isinstance(extra, tuple) else ())]
