"""A failure in a worker reaches the loop as an exception."""

import json
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch

from namedloader import Check, NamedDataLoader
from support import Calls, filled, identity, said

pytestmark = pytest.mark.usefixtures("source")


def loader_of(function, length=3, **options):
    options = {"num_workers": 1, "collate_fn": identity, **options}
    return NamedDataLoader(Calls(function, length), None, **options)


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (threading.Lock, TypeError, "cannot pickle"),
        (lambda: lambda: 0, Exception, "local object"),
        (lambda: torch.ones(2, requires_grad=True) * 2, RuntimeError, r"detach\(\)"),
    ],
)
def test_a_batch_that_cannot_be_sent(make, kind, message):
    batches = iter(loader_of(lambda i: {"good": filled(i), "odd": make() if i == 1 else 0}))
    assert next(batches)["good"][0] == 0
    with pytest.raises(kind, match=rf"(?s){message}.*batch\['odd'\].*asked for 1"):
        next(batches)
    assert next(batches)["good"][0] == 2


def test_an_exception_whose_class_cannot_be_pickled():
    class Local(ValueError):
        pass

    def read_scan(index):
        raise Local("corrupt scan")

    with pytest.raises(ValueError, match=r"(?s)in read_scan.*Local: corrupt scan"):
        list(loader_of(read_scan))


def test_an_exception_whose_class_only_the_worker_has():
    def fail(index):
        globals()["Late"] = type("Late", (OSError,), {"__module__": __name__})
        raise globals()["Late"]("gone")

    with pytest.raises(OSError, match="Late: gone"):
        list(loader_of(fail))


class Fragile:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_batch_that_cannot_be_unpickled():
    batches = iter(loader_of(lambda i: (filled(i), Fragile() if i == 0 else 0)))
    with pytest.raises(ValueError, match="not a number"):
        next(batches)
    assert [image[0].item() for image, _ in batches] == [1, 2]


def test_a_dataset_that_cannot_be_unpickled():
    loader = loader_of(Fragile(), multiprocessing_context="forkserver")
    with pytest.raises(ValueError, match=r"(?s)unpickling the dataset.*not a number"):
        list(loader)


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_a_dataset_that_cannot_be_pickled():
    with pytest.raises(TypeError, match="cannot pickle"):
        iter(loader_of(threading.Lock(), multiprocessing_context="spawn"))


def test_an_index_that_cannot_be_pickled():
    with pytest.raises(TypeError, match="cannot pickle"):
        list(loader_of(identity, sampler=[0, threading.Lock()]))


def test_a_failing_worker_init_fn():
    with pytest.raises(ZeroDivisionError):
        list(loader_of(identity, worker_init_fn=lambda worker: 1 / worker))


def test_a_worker_that_exits():
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(loader_of(lambda _: sys.exit(0)))


def test_a_worker_that_a_thread_keeps_from_exiting():
    def leave(index):
        threading.Thread(target=threading.Event().wait, daemon=False).start()
        sys.exit(0)

    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(loader_of(leave))


def test_a_killed_worker_leaves_held_batches_intact():
    batches = iter(loader_of(lambda i: (filled(i), os.getpid()), 1000, num_workers=2))
    held = [next(batches) for _ in range(4)]
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        os.kill(held[0][1], signal.SIGKILL)
        list(batches)
    del batches
    assert [image.unique().item() for image, _ in held] == [0, 1, 2, 3]


def test_a_worker_killed_while_it_fills_a_block():
    def die(tensor):
        os.kill(os.getpid(), signal.SIGKILL)

    # The first field is in its block by the time that the second is checked.
    loader = NamedDataLoader([(filled(0), 1)], num_workers=1, check=(None, Check(test=die)))
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(loader)


class Fussy(Exception):
    def __init__(self, path, *, code):
        super().__init__(f"{path} failed with {code}")
        self.path, self.code, self.lock = path, code, threading.Lock()


@pytest.mark.parametrize(
    ("make", "fields"),
    [
        (lambda: subprocess.CalledProcessError(3, ["ffmpeg"], b"out"), "returncode cmd output"),
        (lambda: FileNotFoundError(2, "No such file", "a.png"), "errno strerror filename args"),
        (lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), "object start reason"),
        (lambda: json.JSONDecodeError("bad", "{", 1), "msg doc pos args"),
        (lambda: KeyError("label"), "args"),
        (lambda: Fussy("a.png", code=7), "path code args"),
    ],
)
def test_an_exception_keeps_its_type_and_fields(make, fields):
    def read_scan(index):
        raise make()

    with pytest.raises(Exception) as caught:
        list(loader_of(read_scan))
    error, expected = caught.value, make()
    assert type(error) is type(expected)
    for field in fields.split():
        assert getattr(error, field) == getattr(expected, field)
    assert "in read_scan" in said(error)


class Signalling:
    """Sends a real signal to the process that unpickles it, the first time only."""

    is_armed = False

    def __reduce__(self):
        return _signal_once, ()


def _signal_once():
    if Signalling.is_armed:
        Signalling.is_armed = False
        signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize("kind", [TimeoutError, ValueError])
def test_a_handlers_exception_while_unpickling_costs_no_batch(kind, monkeypatch):
    def handler(*_):
        raise kind("my own")

    monkeypatch.setattr(Signalling, "is_armed", True)
    batches = iter(loader_of(lambda i: (filled(i), Signalling())))
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(kind, match="my own"):
            next(batches)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert [image[0].item() for image, _ in batches] == [0, 1, 2]


def test_a_shared_tensor_is_claimed_once_if_its_batch_cannot_be_unpickled(capfd):
    def sample(i):
        return torch.tensor(i).share_memory_(), Fragile() if i == 0 else 0

    batches = iter(loader_of(sample))
    with pytest.raises(ValueError, match="not a number"):
        next(batches)
    assert [number.item() for number, _ in batches] == [1, 2]
    assert capfd.readouterr().err == ""
