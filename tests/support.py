"""Datasets and assertions that several test modules share. Spawned workers import it too."""

import contextlib
import copy
import dataclasses
import multiprocessing
import os
import socket
import subprocess
import sys
import textwrap
import traceback
import warnings
from collections import deque
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset

from namedloader import NamedDataLoader, NamedTensor, named, named_collate, names_of, unnamed

ROOT = Path(__file__).parent.parent
HAS_NATIVE = hasattr(torch.Tensor, "refine_names")
needs_native = pytest.mark.skipif(not HAS_NATIVE, reason="this torch has no native names")
CARRIERS = ["named", pytest.param("native", marks=needs_native)]
START_METHODS = multiprocessing.get_all_start_methods()
# Elements of float32 in a field that is large enough to be lent, not copied.
LARGE = 40_000


def with_names(carrier, data, *names):
    return named(data, *names) if carrier == "named" else data.refine_names(*names)


def assert_named(tensor, carrier, *names):
    assert isinstance(tensor, NamedTensor) == (carrier == "named")
    assert names_of(tensor) == names


class Pictures(Dataset):
    """Holds its named tensors, so that spawn must pickle them."""

    def __init__(self, carrier="named", length=8):
        self.data = torch.arange(length * 2.0 * LARGE).view(length, 2, LARGE)
        self.images = [with_names(carrier, row.clone(), "channel", "pixel") for row in self.data]
        for i, image in enumerate(self.images):
            image.source = f"scan{i}"

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return {"image": self.images[index], "label": index}


class NamesLate(Pictures):
    """For a stock loader, which cannot pickle a dataset's native names or attributes."""

    def __init__(self, carrier):
        self.carrier, self.data = carrier, Pictures().data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        image = with_names(self.carrier, self.data[index], "channel", "pixel")
        image.source = f"scan{index}"
        return {"image": image, "label": index}


def loader_for(cls, carrier, method, **options):
    """Pictures in batches of four, from two workers unless the start method is None."""
    if method is not None:
        options |= {"num_workers": 2, "multiprocessing_context": method}
    if cls is NamedDataLoader:
        return cls(Pictures(carrier), 4, **options)
    dataset = NamesLate(carrier) if carrier == "native" else Pictures(carrier)
    return cls(dataset, 4, collate_fn=named_collate, **options)


def assert_pictures(batches, carrier, batch_size=4):
    batches, data = list(batches), Pictures(length=8).data
    assert len(batches) == 8 // batch_size
    for i, batch in enumerate(batches):
        rows = range(i * batch_size, (i + 1) * batch_size)
        assert_named(batch["image"], carrier, "batch", "channel", "pixel")
        assert torch.equal(unnamed(batch["image"]).cpu(), data[rows.start : rows.stop])
        assert batch["image"].source == [f"scan{row}" for row in rows]
        assert type(batch["label"]) is torch.Tensor
        assert batch["label"].tolist() == list(rows)


class Calls(Dataset):
    """Sample `i` is `function(i)`."""

    def __init__(self, function, length):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def filled(index):
    return named(torch.full((LARGE,), float(index)), "pixel")


def first_batch(loader):
    """Stops the workers at once. Left in an exception's cycle, stock's take seconds to end."""
    iterator = iter(loader)
    try:
        return next(iterator)
    finally:
        if loader.num_workers:
            iterator._shutdown_workers()


def ids(batches):
    return [batch.tolist() for batch in batches]


def said(error):
    """All that the user is shown of an exception."""
    return "".join(traceback.format_exception(error))


@contextlib.contextmanager
def warned():
    """The texts of the UserWarnings within the block, once it has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.filterwarnings("ignore", "This DataLoader will create|Named tensors and all")
        yield texts
    texts += [str(each.message) for each in caught if each.category is UserWarning]


def identity(value):
    return value


def assert_same(ours, theirs, strides=True):
    """The same containers, types, dtypes and values."""
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert names_of(ours) == names_of(theirs)
        ours, theirs = unnamed(ours), unnamed(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert bits(ours) == bits(theirs)
        if strides and ours.numel():
            assert _telling_strides(ours) == _telling_strides(theirs)
    elif isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(ours, Mapping):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()), strides)
    elif isinstance(ours, (tuple, list, deque)):
        for a, b in zip(ours, theirs, strict=True):
            assert_same(a, b, strides)
    elif dataclasses.is_dataclass(ours):
        assert_same(vars(ours), vars(theirs), strides)
    else:
        assert ours == theirs


def bits(tensor):
    data = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    flat = torch.empty(data.numel(), dtype=data.dtype)
    flat.view(data.shape).copy_(data)
    return flat.view(torch.uint8).numpy().tobytes() if data.numel() else b""


def _telling_strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def environment(**extra):
    paths = [str(ROOT), str(ROOT / "tests")]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **loopback, **extra}


def write_script(folder, source):
    path = folder / "script.py"
    path.write_text(textwrap.dedent(source))
    return path


def run_python(*args, cwd=None, prefix=(), **variables):
    """The output of a fresh interpreter, which must succeed."""
    result = subprocess.run(
        [*prefix, sys.executable, *map(str, args)],
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result.stdout


def assert_trains_alike(model, forward, inputs):
    """Named inputs give the outputs, gradients and plain state of unnamed ones."""
    outcomes = []
    for given in (unnamed(inputs), inputs):
        clone = copy.deepcopy(model)
        torch.manual_seed(0)
        output = forward(clone, given)
        (output * torch.rand(output.shape)).sum().backward()
        grads = [weight.grad for weight in clone.parameters() if weight.grad is not None]
        optimizer = torch.optim.SGD(clone.parameters(), 0.1, momentum=0.9)
        optimizer.step()
        state = [
            *clone.state_dict().values(),
            *(s["momentum_buffer"] for s in optimizer.state.values()),
        ]
        assert {type(tensor) for tensor in grads + state} == {torch.Tensor}
        outcomes.append([unnamed(output), grads, state])
    torch.testing.assert_close(*outcomes)
    return output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(count=2, preloaded=None):
    """Interpreter arguments that start ranks on loopback. Given modules, the launcher imports them
    once and forks the ranks, which saves seconds."""
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    options = ["--nproc-per-node", count, *meeting]
    if preloaded is None:
        return ["-m", "torch.distributed.run", *options]
    launcher = f"import torch.distributed.run, {preloaded}; torch.distributed.run.main()"
    return ["-c", launcher, *options, "--start-method", "fork", "--run-path"]
