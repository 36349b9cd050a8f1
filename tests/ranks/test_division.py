"""`ranks=(rank, count)` in one process: the ranks' steps are the batches of one."""

import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from namedloader import Budget, NamedDataLoader
from support import Calls, ids, warned

LENGTH = 23


def noisy(index):
    return {"x": torch.tensor([index, torch.rand(()), random.random(), np.random.rand()])}


class InChunks:
    def __len__(self):
        return 6

    def __iter__(self):
        for start in range(0, LENGTH, 4):
            yield np.random.permutation(range(start, min(start + 4, LENGTH))).tolist()


class OwnGenerator(data.Sampler):
    def __init__(self):
        self.rng = random.Random(1)

    def __len__(self):
        return LENGTH

    def __iter__(self):
        return iter(self.rng.sample(range(LENGTH), LENGTH))


ORDERS = {
    "shuffled": lambda: {"batch_size": 3, "shuffle": True},
    "in order": lambda: {"batch_size": 3},
    "weighted": lambda: {"batch_size": 3, "sampler": data.WeightedRandomSampler(range(1, 24), 23)},
    "own generator": lambda: {"batch_size": 3, "sampler": OwnGenerator()},
    "batch sampler": lambda: {"batch_sampler": InChunks()},
    "budget": lambda: {"shuffle": True, "budget": Budget("t", 40, sizes=range(LENGTH))},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "dropping": lambda: {"batch_size": 3, "shuffle": True, "drop_last": True},
}


def job(order, count, **options):
    options = {"seed": 5, "index": "id", "uneven": "pad"} | options
    return [
        NamedDataLoader(Calls(noisy, LENGTH), ranks=(rank, count), **ORDERS[order]() | options)
        for rank in range(count)
    ]


def steps_of(loaders):
    """Each step's batches, without filler."""
    for step in itertools.zip_longest(*map(iter, loaders)):
        real = [batch for batch in step if batch is not None and batch["id"].min() >= 0]
        assert all(torch.equal(batch["id"], batch["x"][..., 0].long()) for batch in real)
        yield [batch["x"].tolist() for batch in real]


def epoch_of(loaders):
    return [batch for step in steps_of(loaders) for batch in step]


@pytest.mark.parametrize("uneven", ["pad", "drop", "keep"])
@pytest.mark.parametrize("order", ORDERS)
def test_the_same_batches_on_any_number_of_ranks(order, uneven):
    alone = job(order, 1)
    expected = [epoch_of(alone), epoch_of(alone)]
    assert expected[0] != expected[1]
    for count in (2, 5, 30):
        loaders, total = job(order, count, uneven=uneven), len(expected[0])
        kept = total - total % count if uneven == "drop" else total
        assert [epoch_of(loaders), epoch_of(loaders)] == [epoch[:kept] for epoch in expected]
        lengths = [len(loader) for loader in loaders]
        assert lengths == [sum(1 for _ in loader) for loader in loaders]
        assert max(lengths) - min(lengths) <= (uneven == "keep")


def test_workers_change_nothing():
    expected = epoch_of(job("shuffled", 1))
    assert epoch_of(job("shuffled", 3, num_workers=2, in_order=False)) == expected


def test_the_seed_is_0_unless_given():
    assert epoch_of(job("weighted", 2, seed=None)) == epoch_of(job("weighted", 1, seed=0))


THREADS = {"seed": None, "num_workers": 2, "worker_method": "thread"}


@pytest.mark.parametrize("order", ["shuffled", "weighted", "budget"])
def test_threads_have_the_order_of_seed_0(order):
    def indices(batches):
        return [[row[0] for row in batch] for batch in batches]

    alone = job(order, 1, seed=0)
    expected = [indices(epoch_of(alone)) for _ in range(3)]
    # The ranks share this process's generators, so each takes its epoch in turn.
    threads = job(order, 2, persistent_workers=True, uneven="keep", **THREADS)
    for epoch in expected[:2]:
        assert [indices(epoch_of([rank])) for rank in threads] == [epoch[::2], epoch[1::2]]
    steps = steps_of(threads[:1])
    first, state = indices(next(steps)), threads[0].state_dict()
    list(steps)  # Threads that were still reading would draw while the next loader does.
    (processes,) = job(order, 1, seed=None)
    processes.load_state_dict(state)
    assert (first, indices(epoch_of([processes]))) == (expected[2][:1], expected[2][2:])


def test_threads_refuse_a_sampler_that_may_share_their_generators():
    with pytest.raises(ValueError, match=r"not InChunks.*Use processes"):
        epoch_of(job("batch sampler", 2, **THREADS))


@settings(max_examples=40)
@given(
    order=st.sampled_from(list(ORDERS)),
    stops=st.lists(
        st.tuples(
            st.integers(1, 4), st.sampled_from([0] * 9 + [1]), st.integers(1, 5), st.integers(0, 5)
        ),
        min_size=1,
        max_size=4,
    ),
    changes_size=st.booleans(),
    saver=st.integers(0, 3),
)
@pytest.mark.filterwarnings("ignore:the loaded state is from the last batch")
def test_resuming_on_other_hardware(order, stops, changes_size, saver):
    changes_size &= order in ("shuffled", "in order", "weighted", "own generator")
    alone = job(order, 1)
    expected = epoch_of(alone) + epoch_of(alone)
    found, state, epoch = [], None, 0
    for count, workers, size, steps in [*stops, (2, 0, 2, 99), (3, 0, 4, 99)]:
        if epoch == 2:
            break
        loaders = job(
            order, count, num_workers=workers, **{"batch_size": size} if changes_size else {}
        )
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        taken = list(itertools.islice(steps_of(loaders), steps))
        found += [batch for step in taken for batch in step]
        state, epoch = loaders[saver % count].state_dict(), epoch + (len(taken) < steps)
    if changes_size:
        found, expected = ([row[0] for batch in b for row in batch] for b in (found, expected))
    assert found == expected


@pytest.mark.parametrize("length", [0, 1, 2, 7])
def test_fewer_samples_than_a_step(length):
    loaders = [
        NamedDataLoader(range(length), 2, ranks=(r, 5), uneven="pad", index="id") for r in range(5)
    ]
    batches = [[index.tolist() for _, index in loader] for loader in loaders]
    real = [batch for rank in batches for batch in rank if batch[0] >= 0]
    assert {len(rank) for rank in batches} == {min(length, 1)}
    assert real == ids(data.DataLoader(range(length), 2))


@pytest.mark.filterwarnings("ignore:sample .* is skipped")
def test_a_batch_that_loses_every_sample(workers):
    dataset = Calls(lambda i: None if i < 2 else i, 6)

    def rank(number, **options):
        options = (
            {"uneven": "pad"} | options | {"index": "id", "max_skipped": 2, "num_workers": workers}
        )
        return NamedDataLoader(dataset, 2, ranks=(number, 2), **options)

    first, second = rank(0), rank(1)
    assert [ids(batch) for batch in first] == [[[2, 2], [-1, -1]], [[4, 5], [4, 5]]]
    assert [ids(batch) for batch in second] == [[[2, 3], [2, 3]], [[4, 5], [-1, -1]]]
    assert (len(first.stats().skipped), len(second.stats().skipped)) == (2, 0)
    assert len(list(rank(0, uneven="keep"))) == 1
    with pytest.raises(RuntimeError, match=r"out of step.*default uneven="):
        list(rank(0, uneven="drop"))


def test_filler_of_bad_samples_is_not_counted_against_its_rank():
    loader = NamedDataLoader([1, 2, None], ranks=(1, 2), index="id", max_skipped=1)
    with warned() as texts:
        assert [ids(batch) for batch in loader] == [[[2], [1]], [[1], [-1]]]
    assert texts == []


@pytest.mark.filterwarnings("ignore:sample .* is skipped")
def test_no_sample_is_good_enough_for_filler():
    with pytest.raises(RuntimeError, match=r"mend the samples \[0, 1\], since no other sample"):
        list(NamedDataLoader([None] * 4, 2, ranks=(0, 2), max_skipped=4))


def test_a_loader_used_before_the_ranks_are_known(workers, monkeypatch):
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    loader = NamedDataLoader(range(8), 2, ranks="auto", **options)
    assert len(ids(loader)) == 4
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    assert (len(loader), ids(loader)) == (2, [[2, 3], [6, 7]])


def test_a_state_from_another_order():
    plain = NamedDataLoader(range(8), 2, shuffle=True, seed=0)
    divided = NamedDataLoader(range(8), 2, shuffle=True, seed=0, ranks="auto")
    next(iter(plain))
    with pytest.raises(ValueError, match=r"its (order|use of ranks=) is"):
        divided.load_state_dict(plain.state_dict())
    list(plain)
    divided.load_state_dict(plain.state_dict())
    assert sorted(torch.cat(list(divided)).tolist()) == list(range(8))
    assert divided.state_dict()["epoch"] == 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ranks": "all"}, ValueError, "ranks= takes 'auto'"),
        ({"ranks": True}, TypeError, "ranks= takes 'auto'"),
        ({"ranks": (2, 2)}, ValueError, "0 <= rank < count"),
        ({"ranks": (0, 10**12)}, ValueError, "0 <= rank < count"),
        ({"ranks": "auto", "uneven": "repeat"}, ValueError, "'split', 'pad', 'drop' or 'keep'"),
        ({"uneven": "drop"}, ValueError, "ranks='auto'"),
        ({"index": True}, TypeError, "index='id'"),
        (
            {"ranks": "auto", "sampler": data.DistributedSampler(range(8), 2, 0)},
            ValueError,
            "Drop the sampler.*use_distributed_sampler=False",
        ),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        NamedDataLoader(range(8), **options)


def test_a_subclass_may_have_its_own_index_and_set_epoch():
    class Own(NamedDataLoader):
        def __init__(self):
            self.ranks = "mine"
            super().__init__(range(4), 2)
            self.index = 0

        def set_epoch(self, epoch):
            self.index = epoch

    with warned() as texts:
        loader = Own()
        loader.set_epoch(3)
        assert (ids(loader), loader.index, loader.ranks) == ([[0, 1], [2, 3]], 3, "mine")
    assert texts == []


@pytest.mark.parametrize("uneven", ["pad", "split"])
@pytest.mark.parametrize("order", [name for name in ORDERS if name != "own generator"])
def test_batch_at(order, uneven):
    loader, unbroken = (job(order, 3, uneven=uneven)[2] for _ in range(2))
    expected = [[batch["x"].tolist() for batch in unbroken] for _ in range(2)]
    found = []
    for step, batch in enumerate(loader):
        assert loader.batch_at(step, epoch=1)["x"].tolist() == expected[1][step]
        found.append(batch["x"].tolist())
    assert found == expected[0]
    with pytest.raises(IndexError, match="no step"):
        loader.batch_at(len(found))


def test_batch_at_without_ranks_leaves_the_epoch_alone():
    class Told(Calls):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return index + 10 * self.epoch + torch.rand(())

    dataset = data.Subset(Told(None, 8), range(8))
    loader = NamedDataLoader(dataset, 2, sampler=data.DistributedSampler(dataset, 2, 1), seed=1)
    remade = [loader.batch_at(step, 3).tolist() for step in range(2)]
    assert (loader.sampler.epoch, dataset.dataset.epoch) == (0, 0)
    loader.set_epoch(3)
    assert remade == ids(loader)


def test_what_batch_at_cannot_make():
    with pytest.raises(ValueError, match="needs seed="):
        NamedDataLoader(range(4)).batch_at(0)
    with pytest.raises(ValueError, match="map-style"):
        NamedDataLoader(data.ChainDataset([]), seed=0).batch_at(0)
    loader = job("own generator", 1)[0]
    with pytest.raises(ValueError, match="generator or a state of its own"):
        loader.batch_at(0)
    assert epoch_of([loader]) == epoch_of(job("own generator", 1))
