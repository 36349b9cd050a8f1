"""The pin thread, which stands between any workers and the loop."""

from __future__ import annotations

import threading
from multiprocessing.process import BaseProcess

import torch

from .._torch_private import name_thread
from ..device.pinning import pinned
from ..errors import add_note, recurs
from ..state.position import Start, Task
from .delivery import Delivery
from .interface import Activity, Mailbox, Workers

_WAIT_SECONDS = 1.0


def pin(delivery: Delivery) -> None:
    try:
        delivery.batch = pinned(delivery.batch)
    except Exception as error:
        if not recurs(lambda: pinned(delivery.batch)):
            raise
        add_note(error, "Raised while pinning a batch.")
        delivery.fail(error)


class Pinned(Workers):
    """A pool whose batches are pinned in a thread before the loop gets them."""

    def __init__(self, workers: Workers, device: torch.device) -> None:
        self._workers, self._mailbox = workers, Mailbox()
        self._is_closed = False
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._work, args=(device,), daemon=True)
        torch.get_num_threads()  # Or this thread would settle on the number that the other sets.
        self._thread.start()

    def _work(self, device: torch.device) -> None:
        try:
            torch.set_num_threads(1)
            name_thread("pt_data_pin")
            torch.accelerator.set_device_index(device.index)
            while not self._is_closed:
                self._workers.wait(_WAIT_SECONDS)
                self._pin_all(self._workers.collect())
        except BaseException as error:
            self._failure = error
            self._mailbox.wake()

    def _pin_all(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            try:
                pin(delivery)
            except Exception as error:  # No signal handler runs in this thread.
                delivery.fail(error)
            self._mailbox.put(delivery)

    def begin(self, starts: list[Start]) -> None:
        self._workers.begin(starts)

    def submit(self, worker: int, task: Task) -> None:
        self._workers.submit(worker, task)

    def wait(self, seconds: float) -> None:
        if self._failure is None:
            self._mailbox.wait(seconds)

    def collect(self) -> list[Delivery]:
        if self._failure is not None:
            raise RuntimeError("the pin memory thread exited unexpectedly.") from self._failure
        return self._mailbox.take_all()

    def activity(self, worker: int) -> Activity:
        return self._workers.activity(worker)

    def processes(self) -> list[BaseProcess]:
        return self._workers.processes()

    def close(self) -> None:
        self._is_closed = True
        self._workers.wake()
        if self._thread is not threading.current_thread():
            self._thread.join()
        self._workers.close()
