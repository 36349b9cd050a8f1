"""The requests that wait for a worker, which a reader may look at before their turn."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator

from ..sources.host import Abandoned
from ..state.position import Start, Task
from .delivery import Delivery

# A Delivery stands in the place of a task that could not be sent.
Request = Start | Task | Delivery


class Inbox:
    """Gives a worker its requests in order.

    :param take: gives the next request. It is told whether to wait for one, or else to give None.
    """

    def __init__(self, take: Callable[[bool], Request | None]) -> None:
        self._take = take
        self._seen: deque[Request] = deque()

    def next(self) -> Request | None:
        return self._seen.popleft() if self._seen else self._take(True)

    def coming(self) -> Iterator[Task]:
        """The tasks of this epoch that have arrived since the last call."""
        seen = self._seen
        while not (seen and isinstance(seen[-1], Start)):
            if (request := self._take(False)) is None:
                return
            seen.append(request)
            if isinstance(request, Task):
                yield request
        if isinstance(start := seen[-1], Start) and start.abandons_earlier:
            raise Abandoned
