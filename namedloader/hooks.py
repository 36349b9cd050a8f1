"""The points at which an integration may step in, with no line from the user.

Lightning and Accelerate call the loader directly. So `integrations` installs its own `Hooks` when
it is imported, and the loader calls the installed ones without knowing any framework.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .plan.loader_plan import Plan
from .run.history import History


class Hooks(NamedTuple):
    """Each `Any` is a NamedDataLoader, whose module imports this one."""

    # Returns the loader from which a framework is building the given one, if it is.
    original_of: Callable[[Any], Any] = lambda loader: None
    # Is called when a framework may be copying the loader's arguments into a stock loader.
    before_rebuild: Callable[[Any], None] = lambda loader: None
    # Is called before the loader makes an iterator.
    before_iter: Callable[[Any, Plan, History], None] = lambda loader, plan, history: None
    # Returns the state that the caller of `state_dict()` means.
    state_for_caller: Callable[[Any], dict[str, Any]] = lambda loader: loader._state_at("now")


installed = Hooks()
