"""More of stock's behaviour, with stock as the oracle, and threads beside processes."""

import ast
import gc
import graphlib
import inspect
import multiprocessing
import re
import threading
from itertools import islice

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

from namedloader import NamedDataLoader, integrations
from support import ROOT, Calls, assert_same, identity, ids, warned


def both(run):
    results = []
    for cls in (NamedDataLoader, DataLoader):
        torch.manual_seed(0)
        results.append(run(cls))
    assert_same(*results)
    return results[0]


def test_every_argument_of_stock_is_one_that_we_handle():
    handled = """
        dataset batch_size shuffle sampler batch_sampler num_workers collate_fn pin_memory drop_last
        timeout worker_init_fn multiprocessing_context generator prefetch_factor persistent_workers
        pin_memory_device in_order
    """
    stock, ours = (inspect.signature(cls).parameters for cls in (DataLoader, NamedDataLoader))
    assert list(stock) == handled.split()
    assert [ours[name].default for name in stock] == [p.default for p in stock.values()]


class Rewinding:
    """Its own iterator, which each `iter()` starts again."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        self.rest = iter(self.items)
        return self

    def __next__(self):
        return next(self.rest)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_sampler": Rewinding([[0, 1], [2, 3]])},
        {"sampler": Rewinding(range(4)), "batch_size": 2, "drop_last": True},
    ],
)
def test_a_sampler_that_is_its_own_iterator(options, workers):
    found = both(lambda cls: list(islice(cls(range(4), num_workers=workers, **options), 3)))
    assert torch.cat(found).tolist() == [0, 1, 2, 3]


def identity_of_worker(_):
    info = get_worker_info()
    return info.id, info.num_workers, info.seed, torch.initial_seed(), torch.get_num_threads()


def test_what_a_worker_knows_of_itself():
    found = both(lambda cls: list(cls(Calls(identity_of_worker, 3), None, num_workers=2)))
    assert [(row[0], row[4]) for row in found] == [(0, 1), (1, 1), (0, 1)]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_shuffled_and_sharded_data_pipe(workers, persistent):
    def run(cls):
        pipe = IterableWrapper(range(12)).shuffle().sharding_filter()
        loader = cls(pipe, 2, shuffle=True, num_workers=workers, persistent_workers=persistent)
        return [*loader, torch.rand(1), *loader]

    assert sorted(torch.cat(both(run)[:6]).tolist()) == list(range(12))


class Eager:
    def __iter__(self):
        return iter(torch.randperm(5).tolist())


def test_a_sampler_that_draws_in_iter(workers):
    both(
        lambda cls: [list(cls(range(5), None, sampler=Eager(), num_workers=workers)), torch.rand(1)]
    )


class Understated(IterableDataset):
    def __len__(self):
        return 2

    def __iter__(self):
        return iter(range(4))


def test_a_stream_that_is_longer_than_it_said():
    def run(cls):
        loader = cls(Understated(), None)
        with warned() as texts:
            len(loader), [batch for batch in loader]  # noqa: C416
        return [text.startswith("Length of IterableDataset") for text in texts[:1]]

    assert both(run) == [True]


def test_the_profilers_label(workers):
    def run(cls):
        batches = iter(cls(range(2), num_workers=workers))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            next(batches)
        return [event.name for event in profile.events() if "DataLoader" in event.name]

    assert len(both(run)) == 1


def test_going_on_after_a_samplers_error():
    def indices():
        yield from range(6)
        raise LookupError("no more")

    batches, seen = iter(NamedDataLoader(range(9), sampler=indices(), num_workers=1)), []
    with pytest.raises(LookupError, match="no more"):
        seen.extend(batches)
    assert ids([*seen, *batches]) == [[i] for i in range(6)]


def test_dropping_the_iterator_stops_persistent_workers():
    gc.collect()
    before = set(multiprocessing.active_children())
    loader = NamedDataLoader(range(4), num_workers=2, persistent_workers=True)
    list(loader)
    assert len(set(multiprocessing.active_children()) - before) == 2
    loader._iterator = None
    assert set(multiprocessing.active_children()) <= before
    assert len(list(loader)) == 4


@pytest.mark.parametrize("persistent", [False, True])
def test_threads_give_the_order_of_processes(persistent):
    def run(cls):
        extra = {"worker_method": "thread"} if cls is NamedDataLoader else {}
        loader = cls(range(20), 3, True, num_workers=2, persistent_workers=persistent, **extra)
        return [next(iter(loader)), *loader, torch.rand(1)]

    before = set(threading.enumerate())
    both(run)
    assert [t for t in set(threading.enumerate()) - before if "namedloader" in t.name] == []


def test_threads_copy_nothing():
    samples, started = [object(), threading.Lock()], []
    options = {"num_workers": 2, "worker_method": "thread", "worker_init_fn": started.append}
    assert list(NamedDataLoader(samples, None, collate_fn=identity, **options)) == samples
    assert sorted(started) == [0, 1]


def test_a_thread_that_exits_is_an_error():
    def leave(_):
        raise SystemExit(3)

    with pytest.raises(SystemExit):
        list(NamedDataLoader(Calls(leave, 2), num_workers=1, worker_method="thread"))


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ([], {"worker_method": "thread", "seed": 0}, "seed= cannot be combined"),
        (Understated(), {"worker_method": "thread"}, "map-style"),
        ([], {"worker_method": "fibre"}, "'process' or 'thread'"),
        ([], {"max_skipped": -1}, "0 or more"),
        ([], {"seed": 0.5}, "integer"),
    ],
)
def test_bad_options(dataset, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        NamedDataLoader(dataset, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3, "shuffle": True, "drop_last": True, "num_workers": 2},
        {"batch_size": None},
        {"batch_sampler": [[1], [3, 2]], "collate_fn": sum},
        {"sampler": data.BatchSampler(range(8), 4, False), "batch_size": None},
    ],
)
def test_an_upgraded_loader_gives_the_same(options):
    def run(cls):
        loader = DataLoader(torch.arange(8), **options)
        if cls is NamedDataLoader:
            loader = integrations.upgrade(loader)
        assert type(loader) is cls
        return [len(loader), *loader]

    both(run)


def test_a_loader_with_its_own_ways_is_left_alone():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    loader = Doubling(range(2))
    with pytest.warns(UserWarning, match="__iter__ of its own"):
        assert integrations.upgrade(loader) is loader


SOURCES = sorted((ROOT / "namedloader").rglob("*.py"))


def test_private_uses_of_torch_are_in_one_file():
    ours = "|".join(set(vars(NamedDataLoader)) - set(dir(DataLoader([]))))
    private = re.compile(
        rf"\b(?:torch|Tensor|loader)(?:\.\w+)*\.(?!(?:{ours})\b)_[a-zA-Z]|from torch\S* import _"
    )
    assert [path.name for path in SOURCES if private.search(path.read_text())] == [
        "_torch_private.py"
    ]


def test_no_import_cycle():
    def imports(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                for target in (base, *(base / alias.name for alias in node.names)):
                    yield from {target.with_suffix(".py")} & set(SOURCES)

    order = graphlib.TopologicalSorter({path: set(imports(path)) for path in SOURCES})
    assert len(list(order.static_order())) == len(SOURCES)
