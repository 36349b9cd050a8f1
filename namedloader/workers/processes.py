"""Workers that are processes, as the main process sees them."""

from __future__ import annotations

import contextlib
import gc
import os
import re
import selectors
import socket
import time
from multiprocessing.process import BaseProcess

from ..errors import add_note, recurs
from ..sources.status import PLACE, STARTING, TASK
from ..state.position import Start, Task
from ..tensor.containers import ATOMS
from ..transport.arguments import Arguments
from ..transport.channel import new_selector
from ..transport.link import Link
from ..transport.loans import Ledger
from ..transport.packing import pack
from .delivery import Delivery
from .diagnosis import Death
from .file_offsets import record_file_offsets
from .interface import STOP_SECONDS, Activity, Recipe, Staffing, Workers
from .process_main import STACK_SIGNAL, Identity, work
from .thread_limits import blas_libraries

_EXIT_SECONDS = 2.0
_STACK_SECONDS = 1.0
_LIVENESS_SECONDS = 1.0
# While batches come this close together, going to sleep and being woken costs more than the wait.
_SHORT_WAIT_SECONDS = 0.0006 if hasattr(os, "sched_yield") else 0


class _Worker:
    """One process, and the connections to it."""

    process: BaseProcess | None = None

    def __init__(self, number: int, ledger: Ledger) -> None:
        self.number = number
        self.link = Link(ledger)
        self.stacks, self._far_stacks = socket.socketpair()
        self.is_gone = False

    def start(
        self, recipe: Recipe, staffing: Staffing, base_seed: int, pipe_seed: int | None
    ) -> None:
        identity = Identity(self.number, staffing.count, base_seed, pipe_seed)
        link, arguments = self.link, Arguments(recipe, staffing.context)
        process = staffing.context.Process(
            target=work,
            args=(identity, link.far_end, link.source, self._far_stacks, arguments),
            daemon=True,
        )
        link.send_status((0, STARTING))
        record_file_offsets()
        was_collecting = gc.isenabled()
        try:
            # A forked worker must not collect our garbage before it has frozen it. The destructor
            # of a process group, for example, joins threads that the worker does not have.
            gc.disable()
            process.start()
        except Exception as error:
            # The path begins with the part of the recipe that holds the user's argument.
            if path := re.sub(r"^(source|batching)\.", "", arguments.unpicklable):
                add_note(
                    error,
                    f"{path} cannot be pickled, which it must be for workers that "
                    "are not forked. Create or open it on first use, in the worker, or pass "
                    "worker_method='thread'.",
                )
            raise
        finally:
            if was_collecting:
                gc.enable()
        self.process = process
        link.far_end.close()
        self._far_stacks.close()
        if arguments.pickled is not None:
            link.channel.post(arguments.pickled)

    def activity(self, stack: str = "") -> Activity:
        assert self.process is not None
        label = f"worker {self.number} (pid {self.process.pid})"
        status = self.link.status()
        return Activity(label, status[TASK], status[PLACE], stack)

    def stack(self) -> str:
        """Python's fault handler writes it, even if the worker is stuck outside Python."""
        text = b""
        if STACK_SIGNAL is not None and self.process and self.process.pid and not self.is_gone:
            os.kill(self.process.pid, STACK_SIGNAL)
            with new_selector() as selector:
                selector.register(self.stacks, selectors.EVENT_READ)
                while selector.select(_STACK_SECONDS / (10 if text else 1)):
                    if not (more := self.stacks.recv(1 << 16)):
                        break
                    text += more
        return text.decode(errors="replace")

    def stop(self, seconds: float) -> None:
        process = self.process
        if process is not None:
            process.join(seconds)
            for end in (process.terminate, process.kill):
                if process.is_alive():
                    end()
                    process.join(_EXIT_SECONDS)

    def release(self) -> None:
        self.link.close()
        self.stacks.close()
        self._far_stacks.close()


class Processes(Workers):
    """Worker processes, each with its own copy of the dataset and its own socket."""

    def __init__(
        self,
        recipe: Recipe,
        staffing: Staffing,
        in_flight: int,
        base_seed: int,
        pipe_seed: int | None,
    ) -> None:
        self._pins = staffing.pins_for is not None
        self._workers: list[_Worker] = []
        self._selector = new_selector()
        self._readable: list[_Worker] = []
        self._is_closing = self._was_wait_short = False
        blas_libraries()  # Forked workers then need not search for them.
        ledger = Ledger(in_flight)
        try:
            for number in range(staffing.count):
                self._workers.append(worker := _Worker(number, ledger))
                worker.start(recipe, staffing, base_seed, pipe_seed)
                self._selector.register(worker.link.channel.socket, selectors.EVENT_READ, worker)
        except BaseException:
            self.close()
            raise

    def begin(self, starts: list[Start]) -> None:
        for worker, start in zip(self._workers, starts, strict=True):
            worker.link.post(pack(start, None))

    def submit(self, worker: int, task: Task) -> None:
        content: object = task[:]  # Without its class, like the message around it.
        indices = task.indices
        try:
            if not ATOMS.issuperset(map(type, indices if type(indices) is list else [indices])):
                content = pack(content, None)
        except Exception as error:
            if not recurs(lambda: pack(task[:], None)):
                raise
            add_note(error, "The sampler's indices must be picklable to reach a worker.")
            # The worker sends it back, so that it is raised in its turn.
            content = pack(Delivery(0, task.number, worker, "failure", error=error), None)
        self._workers[worker].link.post(content)

    def wait(self, seconds: float) -> None:
        self._readable = [worker for worker in self._workers if worker.link.waiting]
        if self._readable:
            seconds = 0  # The others are still polled: the batch that is due may be theirs.
        ready, short_end = [], time.perf_counter() + _SHORT_WAIT_SECONDS
        # Not in the pin thread, which would take the interpreter lock from the training loop.
        if self._was_wait_short and seconds and not self._pins:
            while not (ready := self._selector.select(0)) and time.perf_counter() < short_end:
                os.sched_yield()
        ready = ready or self._selector.select(min(seconds, _LIVENESS_SECONDS))
        self._was_wait_short = time.perf_counter() < short_end
        self._readable += [key.data for key, _ in ready if not key.data.link.waiting]
        if not ready and seconds:
            # A dead worker's socket stays open in any process that it started. On Windows it also
            # does in this one, if the worker died before multiprocessing had handed it over.
            alive = [worker for worker in self._workers if not worker.is_gone]
            for worker in alive:
                if worker.process is not None and not worker.process.is_alive():
                    worker.link.channel.hang_up()
                    self._readable.append(worker)  # Windows need not report our own shutdown.

    def collect(self) -> list[Delivery]:
        """At most one from each worker. A batch that is unpacked before its time holds on to its
        blocks, and so would any process that is forked in the meantime."""
        deliveries = []
        while self._readable:
            worker = self._readable.pop()
            link = worker.link
            began = time.perf_counter()
            has_read = bool(link.waiting) or link.read()
            if link.waiting:
                header, batch, error = link.receive(self._pins)
                delivery = Delivery.from_header(header)
                delivery.batch = batch
                if error is not None:
                    add_note(error, "Raised in the main process, receiving a batch.")
                    delivery.fail(error)
                delivery.send_seconds += time.perf_counter() - began
                deliveries.append(delivery)
            if link.channel.ended and not (has_read or self._is_closing):
                deliveries.append(self._death_of(worker))
        return deliveries

    def _death_of(self, worker: _Worker) -> Delivery:
        assert worker.process is not None
        self._selector.unregister(worker.link.channel.socket)
        worker.is_gone = True
        worker.stop(_EXIT_SECONDS)  # It may have left its loop while one of its threads lingers.
        death = Death(worker.process.pid, worker.process.exitcode, worker.activity())
        return Delivery(0, death.activity.task, worker.number, "death", error=death)

    def activity(self, worker: int) -> Activity:
        return self._workers[worker].activity(self._workers[worker].stack())

    def processes(self) -> list[BaseProcess]:
        return [worker.process for worker in self._workers if worker.process is not None]

    def wake(self) -> None:
        self._is_closing = True
        for worker in self._workers:
            worker.link.channel.hang_up()

    def close(self) -> None:
        self.wake()
        deadline = time.monotonic() + STOP_SECONDS
        # Each step is tried even if the one before it is interrupted.
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(self._selector.close)
            for worker in self._workers:
                afterwards.callback(worker.release)
            for worker in self._workers:
                worker.stop(max(deadline - time.monotonic(), 0))
