"""Looking at a user's object, in a dataset or in a batch, is never what fails."""

import copyreg
import threading
import types
import weakref

import numpy as np
import pytest
import torch

from namedloader import NamedDataLoader, describe, dumps, loads, named, uncollate, unnamed
from namedloader.device.pinning import pinned
from support import START_METHODS, Calls, identity, said

# Both pickle the dataset in the same way, and a forkserver starts sooner.
PICKLING = "forkserver" if "forkserver" in START_METHODS else "spawn"


class Touchy:
    def __getattribute__(self, name):
        raise RuntimeError(name)

    def __repr__(self):
        raise RuntimeError("repr")


class TouchyButPicklable(Touchy):
    pass


copyreg.pickle(TouchyButPicklable, lambda _: (TouchyButPicklable, ()))


class Settings(dict):
    __getattr__ = dict.__getitem__


@pytest.fixture
def archive(tmp_path):
    np.savez(tmp_path / "a.npz", rows=np.eye(2))
    with np.load(tmp_path / "a.npz") as opened:
        yield opened


@pytest.fixture(params=["archive", "bag", "dead proxy", "touchy", "settings", "holder", "key"])
def odd(request, archive):
    dead = weakref.proxy(Calls(identity, 1))
    kinds = {"archive": archive, "bag": archive.f, "dead proxy": dead, "touchy": Touchy()}
    kinds |= {"settings": Settings(a=1), "holder": types.SimpleNamespace(a=dead)}
    return [kinds.get(request.param, {Touchy(): 1})]


@pytest.mark.parametrize("options", [{"collate_fn": identity}, {"as_list": {"odd": True}}])
def test_a_batch_on_its_way_to_a_device(odd, options):
    samples = [{"x": torch.ones(1), "odd": odd[0]}]
    (batch,) = NamedDataLoader(samples, device="meta", **options)
    sample = batch if "as_list" in options else batch[0]
    assert (sample["x"].is_meta, len(sample)) == (True, 2)


def test_pinning_unnaming_and_describing(odd):
    assert len(pinned(odd)) == 1
    batch = {"x": named(torch.ones(1), "a"), "odd": odd}
    assert type(unnamed(batch)["x"]) is torch.Tensor
    assert "(a=1)" in describe(batch)


def test_uncollating(odd):
    samples = uncollate({"x": torch.arange(2), "odd": odd * 2})
    assert [sample["x"].item() for sample in samples] == [0, 1]
    assert samples[1]["odd"] is odd[0]


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_the_search_for_what_cannot_be_pickled_keeps_pickles_error(odd):
    class Holder(Calls):
        def __getstate__(self):
            return {"lock": threading.Lock()}

    dataset = Holder(identity, 1)
    dataset.odd, dataset.lock = odd, threading.Lock()
    with pytest.raises(TypeError, match=r"cannot pickle '_thread\.lock'") as caught:
        iter(NamedDataLoader(dataset, num_workers=1, multiprocessing_context=PICKLING))
    assert "cannot be pickled, which it must be" in said(caught.value)


def test_one_that_can_be_pickled_reaches_a_worker_and_comes_back():
    options = {"num_workers": 1, "multiprocessing_context": PICKLING, "collate_fn": identity}
    (batch,) = NamedDataLoader([TouchyButPicklable()], **options)
    assert type(loads(dumps(batch))[0]) is TouchyButPicklable


def test_one_that_cannot_be_sent_is_its_batchs_error(forks):
    dataset = Calls(lambda i: {"odd": i or Touchy()}, 2)
    batches = iter(NamedDataLoader(dataset, None, num_workers=1, collate_fn=identity))
    with pytest.raises(RuntimeError) as caught:
        next(batches)
    assert "batch['odd'], of type Touchy" in said(caught.value)
    assert list(batches) == [{"odd": 1}]
