"""Saying more about an exception that is not ours, and keeping one cheaply."""

from __future__ import annotations

import itertools
import sys
import traceback
from collections.abc import Callable

# The last sentence of every error about a state that cannot be resumed.
START_AFRESH = (
    "To start the epoch afresh instead, make the loader again, and call "
    "loader.set_epoch(state['epoch']) in the place of load_state_dict(state)."
)


class DatasetFault(ValueError):
    """No sample of such a dataset can be trusted, so this error is never skipped."""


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


def recurs(step: Callable[[], object]) -> bool:
    """Whether a step that has raised does so again. If not, the exception was not the step's own:
    a signal handler may raise anywhere, and the user must then get both it and the batch."""
    try:
        step()
    except Exception:
        return True
    return False


def release_frames(error: BaseException) -> None:
    """Keep a traceback as text only, since its frames hold every sample of the batch."""
    if error.__traceback__ is not None:
        add_note(error, "".join(traceback.format_tb(error.__traceback__)).rstrip())
    waiting, seen = [error], set()
    while waiting:
        if id(each := waiting.pop()) not in seen:
            seen.add(id(each))
            each.__traceback__ = None
            linked = (each.__cause__, each.__context__, *vars(each).values(), *each.args)
            groups = [part for part in linked if isinstance(part, (list, tuple))]
            parts = [*linked, *itertools.chain.from_iterable(groups)]
            waiting += [part for part in parts if isinstance(part, BaseException)]
