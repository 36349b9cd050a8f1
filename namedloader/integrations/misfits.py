"""Loads a state that a framework has saved by itself, for a loader that may have changed since."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..notices import warn
from ..ranks import Ranks
from ..state.fingerprint import Fingerprint
from ..state.stored import resumption_of


def load_unless_replaced(load: Callable[[Any], None], given: Any, advice: str) -> None:
    """Between two epochs a program may go on with another loader, which then starts afresh.
    Anywhere else that would repeat or lose samples, so a state that does not fit is an error.

    :param advice: how this framework resumes without the loader's state.
    """
    try:
        load(given)
    except ValueError as error:
        if not all(map(_is_between_epochs, given if isinstance(given, Sequence) else [given])):
            raise ValueError(f"{error} {advice}") from error
        warn(f"the loader starts afresh, since {error}")


def _is_between_epochs(state: Mapping[str, Any]) -> bool:
    for key in [key for key, entry in state.get("positions", {}).items() if entry] or [""]:
        # An empty fingerprint fits every state.
        position = resumption_of(state, Fingerprint({}, {}, key), Ranks(0, 1)).position
        # A stream with a state of its own goes on from where the last epoch left it.
        left = [reader.earlier for reader in position.readers if reader.earlier]
        if position.phase == "during" or any(each.state and not each.has_ended for each in left):
            return False
    return True
