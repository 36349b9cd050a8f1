import collections
import dataclasses
import threading
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from namedloader import NamedDataLoader, NamedTensor, named, unnamed
from support import (
    CARRIERS,
    START_METHODS,
    Calls,
    Pictures,
    assert_pictures,
    filled,
    identity,
    loader_for,
)

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Scan:
    image: torch.Tensor


class Foreign(torch.Tensor):
    pass


class Volume(NamedTensor):
    pass


class PinsItself:
    def __init__(self, samples):
        self.data = torch.stack(samples)

    def pin_memory(self):
        self.data = self.data.pin_memory()
        self.device = torch.accelerator.current_device_index()
        self.thread = threading.current_thread()
        return self


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("method", [None, *START_METHODS])
@pytest.mark.parametrize("cls", [NamedDataLoader, DataLoader])
def test_pinned_batches_keep_names_and_attributes(accelerator, cls, carrier, method):
    batches = list(loader_for(cls, carrier, method, pin_memory=True))
    assert_pictures(batches, carrier)
    assert all(field.is_pinned() for batch in batches for field in unnamed(batch).values())


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("method", [None, "fork"])
@pytest.mark.parametrize("cls", [NamedDataLoader, DataLoader])
def test_the_current_device_and_the_pin_thread_do_it(fake, cls, carrier, method):
    with torch.accelerator.device_index(1):
        list(loader_for(cls, carrier, method, pin_memory=True))
    pins = fake.take_log("pin")
    assert [entry.device for entry in pins] == [1] * 4
    assert {entry.thread == "pt_data_pin" for entry in pins} == {method is not None}


def test_pin_memory_device_is_honoured(fake, workers):
    options = {"pin_memory": True, "pin_memory_device": "fake:1", "num_workers": workers}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*pin_memory_device")
        list(NamedDataLoader(Pictures(), 4, **options))
    assert {entry.device for entry in fake.take_log()} == {1}
    assert torch.accelerator.current_device_index() == 0


def test_a_batch_may_pin_itself(accelerator, workers):
    options = {"pin_memory": True, "pin_memory_device": str(accelerator), "num_workers": workers}
    (batch,) = NamedDataLoader(Calls(filled, 2), 2, collate_fn=PinsItself, **options)
    assert (batch.data.is_pinned(), batch.data.names) == (True, (None, "pixel"))
    assert batch.device == accelerator.index
    assert (batch.thread is threading.main_thread()) == (workers == 0)


def test_containers_types_and_odd_tensors(accelerator, workers):
    def sample(_):
        ones = torch.ones(2)
        typed = Pair(ones.as_subclass(Foreign), ones.as_subclass(Volume).rename("x"))
        return Scan(ones), typed, named(ones.expand(3, 2), "y", "x"), torch.ones(0), "text"

    options = {"pin_memory": True, "num_workers": workers, "collate_fn": identity}
    ((scan, typed, expanded, empty, text),) = NamedDataLoader(Calls(sample, 1), None, **options)
    assert all(tensor.is_pinned() for tensor in (scan.image, *typed, expanded))
    assert (type(typed.left), type(typed.right), typed.right.names) == (Foreign, Volume, ("x",))
    assert (expanded.names, expanded.tolist()) == (("y", "x"), [[1, 1]] * 3)
    assert (empty.shape, text) == ((0,), "text")


def test_a_dataclass_may_refer_to_itself(accelerator):
    scan = Scan(None)
    scan.image = [torch.ones(1), scan]
    (batch,) = NamedDataLoader([scan], None, pin_memory=True)
    assert batch.image[0].is_pinned()


def test_kept_pinned_batches_do_not_change(accelerator):
    batches = list(NamedDataLoader(Calls(filled, 40), num_workers=2, pin_memory=True))
    assert [batch.unique().item() for batch in batches] == list(range(40))


def test_errors_pass_through_the_pin_thread(accelerator):
    dataset = Calls(lambda i: threading.Lock() if i else filled(i), 2)
    batches = iter(NamedDataLoader(dataset, None, num_workers=1, pin_memory=True))
    assert next(batches).is_pinned()
    with pytest.raises(TypeError, match="cannot pickle"):
        next(batches)


@pytest.mark.parametrize("count", [0, 1])
def test_a_named_tensor_of_another_library_stays_what_it_is(accelerator, count, forks):
    samples = [named(torch.ones(3).as_subclass(Foreign), "x")] * 2
    (batch,) = NamedDataLoader(samples, 2, num_workers=count, pin_memory=True)
    assert (isinstance(batch, Foreign), batch.names) == (True, ("batch", "x"))
    assert batch.is_pinned()
