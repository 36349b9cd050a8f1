"""Torch's own DataLoader is the oracle for order, random streams and behaviour."""

import inspect
import pickle
import random
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from joblib.externals import loky
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

from namedloader import NamedCollate, NamedDataLoader, named, named_collate
from support import START_METHODS, Calls, assert_same, filled, identity


def noisy(index):
    return index, torch.rand(2), random.random(), np.random.rand()


class Shards(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        info = get_worker_info()
        worker = info.id if info else 0
        return map(noisy, range(worker * 100, worker * 100 + self.length // (worker + 1)))


class Batched(Calls):
    def __getitems__(self, indices):
        return [self.function(-index) for index in indices]


def reseed(worker):
    np.random.seed(worker)


@st.composite
def setups(draw):
    length, workers = draw(st.integers(1, 9)), draw(st.integers(0, 2))
    dataset = draw(st.sampled_from([Calls(noisy, length), Batched(noisy, length), Shards(length)]))
    options = {"num_workers": workers, "batch_size": draw(st.sampled_from([None, 1, 2, 4]))}
    if options["batch_size"]:
        options["drop_last"] = draw(st.booleans())
    if not isinstance(dataset, Shards):
        choice = draw(
            st.sampled_from([{}, {"shuffle": True}, {"sampler": [0, 0, length - 1]}, None])
        )
        options = options | choice if choice is not None else {"batch_sampler": [[0], [0, 0]]}
    if options.get("num_workers"):
        options["persistent_workers"] = draw(st.booleans())
        options["prefetch_factor"] = draw(st.sampled_from([None, 1, 3]))
        options["worker_init_fn"] = draw(st.sampled_from([None, reseed]))
    return dataset, options


@given(setups(), st.booleans(), st.sampled_from([None, 1]), st.sampled_from([None, "cpu"]))
@settings(max_examples=70)
def test_same_order_and_random_streams(setup, has_generator, first_epoch_length, device):
    dataset, options = setup

    def history(cls, **extra):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(1)
        generator = torch.Generator().manual_seed(2) if has_generator else None
        loader, seen = cls(dataset, generator=generator, **options, **extra), []
        for limit in (first_epoch_length, None):
            for count, batch in enumerate(loader, 1):
                seen += [batch, torch.rand(1)]
                if count == limit:
                    break
        return seen

    assert_same(history(NamedDataLoader, device=device), history(DataLoader))


def test_it_takes_every_argument_of_the_installed_torch():
    stock = list(inspect.signature(DataLoader).parameters.values())
    positional = [p for p in stock if p.kind is p.POSITIONAL_OR_KEYWORD]
    ours = list(inspect.signature(NamedDataLoader).parameters.values())[: len(positional)]
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in positional]
    loader = NamedDataLoader([1, 2], **{p.name: p.default for p in stock[1:]})
    assert isinstance(loader, DataLoader)
    assert (len(loader), len(iter(loader))) == (2, 2)
    with pytest.raises(TypeError, match="batchsize"):
        NamedDataLoader([1], batchsize=2)


def test_several_iterators_at_once(workers):
    loader = NamedDataLoader(Calls(filled, 12), 2, num_workers=workers)
    ahead = iter(loader)
    next(ahead)
    pairs = [(a[0, 0].item(), b[0, 0].item()) for a, b in zip(loader, ahead, strict=False)]
    assert pairs == [(i, i + 2) for i in range(0, 10, 2)]


def test_out_of_order_delivery():
    go = torch.multiprocessing.Event()
    dataset = Calls(lambda i: (i or go.wait(60), filled(i))[1], 4)
    seen = []
    for batch in NamedDataLoader(dataset, num_workers=2, in_order=False):
        seen.append(batch[0, 0].item())
        go.set()
    assert (seen[0], sorted(seen)) == (1, [0, 1, 2, 3])


def test_timeout():
    with pytest.raises(RuntimeError, match="timed out"):
        next(iter(NamedDataLoader(Calls(lambda _: time.sleep(1), 1), num_workers=1, timeout=0.1)))


def test_a_finished_stream_is_no_timeout():
    assert len(list(NamedDataLoader(Shards(40), None, num_workers=2, timeout=60))) == 60


class Introspective(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return get_worker_info().dataset is self, self.worker


def tell_dataset(worker):
    get_worker_info().dataset.worker = worker


@pytest.mark.parametrize("method", START_METHODS)
def test_workers_see_the_users_own_dataset(method):
    options = {"worker_init_fn": tell_dataset, "multiprocessing_context": method}
    assert list(NamedDataLoader(Introspective(), None, num_workers=2, **options)) == [
        [True, 0],
        [True, 1],
    ]


@pytest.mark.parametrize(
    "indices",
    [list(torch.arange(3)), [torch.arange(2), torch.arange(3)], [("a", 1), slice(2)], [None, "k"]],
)
def test_indices_may_be_anything(indices):
    loader = NamedDataLoader(
        Calls(identity, 0), None, sampler=indices, num_workers=1, collate_fn=identity
    )
    assert_same(list(loader), indices)


def test_tasks_larger_than_a_socket_buffer():
    indices = [list(range(i, i + 300_000)) for i in range(5)]
    loader = NamedDataLoader(
        Calls(identity, 0), None, sampler=indices, num_workers=1, collate_fn=identity
    )
    assert list(loader) == indices


def test_a_context_with_a_pickler_of_its_own():
    options = {"num_workers": 1, "multiprocessing_context": loky.backend.get_context("loky")}
    (batch,) = NamedDataLoader(Calls(lambda i: named(torch.ones(1), "x"), 1), **options)
    assert batch.names == ("batch", "x")


def test_data_pipes_are_sharded():
    pipe = IterableWrapper(range(6)).sharding_filter()
    assert list(NamedDataLoader(pipe, None, num_workers=2)) == list(range(6))


def test_a_loader_inside_a_dataset():
    def inner(index):
        return next(iter(NamedDataLoader(Calls(filled, 2), 2))) + index

    batches = list(NamedDataLoader(Calls(inner, 3), None, num_workers=1))
    assert [batch[:, 0].tolist() for batch in batches] == [[0, 1], [1, 2], [2, 3]]


def test_the_loop_goes_on_after_a_bad_sample(workers):
    batches = iter(NamedDataLoader(Calls(lambda i: 6 // (i - 1), 3), num_workers=workers))
    assert next(batches).item() == -6
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert [batch.item() for batch in batches] == [6]


def test_options_are_public_attributes_that_rebuild_the_loader():
    options = {"batch_dim": "n", "names": ("t",), "pad": "t", "concat": None, "check": None}
    loader = NamedDataLoader([torch.ones(1), torch.ones(2)], 2, device="cpu", **options)
    assert {key: vars(loader)[key] for key in [*options, "device"]} == options | {"device": "cpu"}
    collate_fn = pickle.loads(pickle.dumps(loader.collate_fn))
    again = NamedDataLoader(loader.dataset, 2, collate_fn=collate_fn, **options)
    assert next(iter(again)).names == collate_fn(loader.dataset).names == ("n", "t")
    with pytest.raises(ValueError, match="pad cannot be set"):
        loader.pad = None


def test_the_collate_function_can_be_replaced(workers):
    loader = NamedDataLoader([named(torch.ones(1), "x")], num_workers=workers)
    assert loader.collate_fn is named_collate
    loader.collate_fn = NamedCollate(batch_dim="n")
    assert next(iter(loader)).names == ("n", "x")
