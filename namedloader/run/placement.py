"""Brings a batch that is due to its device."""

from __future__ import annotations

import torch

from ..device.transfer import Mover
from ..errors import recurs
from ..workers.delivery import Delivery
from ..workers.interface import Staffing
from ..workers.pin_thread import pin
from .in_flight import Slot, TasksInFlight
from .supervisor import Supervisor


class Placement:
    """Pins a batch unless the pin thread has, copies it, and starts the copy of the next."""

    def __init__(self, staffing: Staffing, supervisor: Supervisor) -> None:
        self._pins_for, self._supervisor = staffing.pins_for, supervisor
        self._mover = None if staffing.target is None else Mover(staffing.target)

    def before_reading(self) -> None:
        if self._mover is not None and not self._supervisor.has_workers:
            self._mover.synchronize()  # The dataset may refill a buffer that it pinned itself.

    def place(self, slot: Slot, delivery: Delivery, in_flight: TasksInFlight) -> None:
        mover, pins_for = self._mover, self._pins_for
        if pins_for is not None and (slot.task.is_filler or not self._supervisor.has_workers):
            with torch.accelerator.device_index(pins_for.index):
                pin(delivery)
        if mover is None or delivery.error is not None:
            return
        try:
            slot.transfer = slot.transfer or mover.start(delivery.batch)
            delivery.batch = mover.finish(slot.transfer)
        except Exception as error:
            if not recurs(lambda: mover.finish(slot.transfer or mover.start(delivery.batch))):
                raise
            delivery.fail(error)
        if mover.stream is not None and self._supervisor.has_workers:
            self._look_ahead(mover, slot, in_flight)

    def _look_ahead(self, mover: Mover, present: Slot, in_flight: TasksInFlight) -> None:
        """Start the copy of the next batch if that is here. Waiting would hold this one back."""
        self._supervisor.collect(0)
        slot = in_flight.due(after=present)
        others = [other for other in in_flight.open.values() if other is not present]
        if slot and (delivery := slot.delivery) and not any(other.transfer for other in others):
            try:
                slot.transfer = mover.start(delivery.batch)
            except Exception:  # The batch's own error is raised in its turn.
                if not recurs(lambda: mover.start(delivery.batch)):
                    raise
