"""Whatever strikes inside `next()`, no batch is lost, repeated or changed."""

import multiprocessing
import os
import signal
import time

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.data import IterableDataset

from interrupts import interrupted_epochs
from namedloader import NamedDataLoader, Pad
from support import Calls, filled, ids

pytestmark = pytest.mark.filterwarnings("ignore:to find its place")
needs_fork = pytest.mark.skipif(
    "fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork"
)


class Counting(IterableDataset):
    def __iter__(self):
        return map(filled, range(5))


def values(batches):
    return [
        array.min() if array.min() == array.max() else None for array in map(np.asarray, batches)
    ]


@pytest.mark.long
@pytest.mark.parametrize(
    ("dataset", "options", "step"),
    [
        (Calls(filled, 5), {}, 1),
        (Calls(filled, 5), {"num_workers": 1, "persistent_workers": True}, 1),
        (Calls(filled, 5), {"num_workers": 2, "worker_method": "thread"}, 1),
        (Counting(), {}, 1),
        (Counting(), {"num_workers": 1, "persistent_workers": True}, 7),
    ],
)
def test_going_on_after_ctrl_c(dataset, options, step):
    kept = []
    for batches in interrupted_epochs(
        NamedDataLoader(dataset, **options), KeyboardInterrupt, step=step
    ):
        assert values(batches) == [0, 1, 2, 3, 4]
        kept = [*kept[-1:], batches]
        assert all(values(earlier) == [0, 1, 2, 3, 4] for earlier in kept)


def test_a_shuffled_epoch_stays_whole():
    loader = NamedDataLoader(range(12), 2, shuffle=True)
    for batches in interrupted_epochs(loader, KeyboardInterrupt):
        assert sorted(torch.cat(batches).tolist()) == list(range(12))


@pytest.mark.long
def test_a_new_epoch_after_ctrl_c():
    loader = NamedDataLoader(Calls(filled, 8), num_workers=1, persistent_workers=True)
    for batches in interrupted_epochs(loader, KeyboardInterrupt, starts_again=True):
        assert values(batches) == list(range(8))


@pytest.mark.long
def test_a_handlers_timeout_is_the_users_own():
    loader = NamedDataLoader(Calls(filled, 5), num_workers=1, persistent_workers=True)
    for batches in interrupted_epochs(loader, TimeoutError):
        assert values(batches) == [0, 1, 2, 3, 4]


@pytest.mark.skipif(not hasattr(signal, "SIGALRM"), reason="this system has no alarm")
@pytest.mark.timeout(60, method="thread")
def test_a_real_signal_during_the_wait_keeps_the_worker():
    def deadline(signum, frame):
        raise TimeoutError("my own")

    go = multiprocessing.Event()
    batches = iter(NamedDataLoader(Calls(lambda i: (go.wait(60), i)[1], 2), num_workers=1))
    (worker,), before = batches._workers, signal.signal(signal.SIGALRM, deadline)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(TimeoutError, match="my own"):
            next(batches)
    finally:
        signal.signal(signal.SIGALRM, before)
    go.set()
    assert (next(batches).item(), batches._workers) == (0, [worker])


@needs_fork
def test_a_persistent_loader_in_a_forked_child():
    options = {"persistent_workers": True, "multiprocessing_context": "fork"}
    loader, expected = NamedDataLoader(range(4), 2, num_workers=1, **options), [[0, 1], [2, 3]]
    assert ids(loader) == expected

    def train():
        assert ids(loader) == expected

    child = multiprocessing.get_context("fork").Process(target=train)
    child.start()
    child.join(60)
    assert (child.exitcode, ids(loader)) == (0, expected)


def padded(workers):
    samples = [(torch.ones(2), [1, 2], 0.5), (torch.ones(1), [3], 1.5)]
    options = {"names": (("t",), ("t",)), "pad": Pad("t", mask="mask")}
    return iter(NamedDataLoader(samples, 2, num_workers=workers, **options))


def test_under_a_transform(workers):
    batches = padded(workers)
    gradient = torch.func.grad(lambda w: sum((field * w).sum() for field in next(batches)))
    assert gradient(torch.ones(())) == 3 + 6 + 2 + 3


def test_under_fake_tensor_mode():
    batches = padded(1)
    with FakeTensorMode(allow_non_fake_inputs=True):
        batch = next(batches)
    assert batch[1].tolist() == [[1, 2], [3, 0]]


def test_a_loop_inside_a_compiled_function(workers):
    def epoch(loader):
        return sum([batch["x"].sum() for batch in loader])

    torch.compiler.reset()
    loader = NamedDataLoader([{"x": torch.ones(20_000)}] * 4, 2, num_workers=workers)
    assert torch.compile(epoch, backend="eager")(loader) == 80_000


def test_a_worker_is_not_ended_by_ctrl_c():
    batches = iter(NamedDataLoader(range(6), num_workers=1))
    first = next(batches)
    (worker,) = batches._workers
    if hasattr(signal, "SIGKILL"):  # Elsewhere, sending it is not possible.
        os.kill(worker.pid, signal.SIGINT)
        time.sleep(0.05)
    assert ids([first, *batches]) == [[i] for i in range(6)]


def test_a_samplers_own_error_is_raised_once():
    class Faulty:
        def __iter__(self):
            yield from range(2)
            raise KeyError("mine")

    batches = iter(NamedDataLoader(range(9), None, sampler=Faulty()))
    assert [next(batches), next(batches)] == [0, 1]
    with pytest.raises(KeyError, match="mine"):
        next(batches)
    assert list(batches) == []
