"""Jitter, `max_samples`, floats, stale sizes, and samples beyond the budget."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from torch.utils import data

from namedloader import Budget, CollateError, NamedCollate, NamedDataLoader, Pad, named
from namedloader.batching import budget_sampler as planning
from support import Calls

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:to find its place", "ignore:sample .* is skipped"
)

SIZES = np.random.default_rng(0).lognormal(6, 0.7, 1200).astype(int).clip(1, 4000)
ALL, TOTAL = list(range(len(SIZES))), 8192


def text(index):
    return {"ids": np.ones(SIZES[index], np.int8), "id": index}


TEXTS = Calls(text, len(SIZES))


class Stream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return map(text, ALL[info.id :: info.num_workers] if info else ALL)


def by_size(dataset=TEXTS, total=TOTAL, sizes=SIZES, jitter=0, max_samples=None, **options):
    is_stream = isinstance(dataset, Stream)
    sizes = None if is_stream else sizes
    budget = Budget("time", total, sizes=sizes, jitter=jitter, max_samples=max_samples)
    if not is_stream and "sampler" not in options:
        options.setdefault("shuffle", True)
    if "collate_fn" not in options:
        options = {"names": {"ids": ("time",)}, "pad": "time", **options}
    return NamedDataLoader(dataset, budget=budget, **options)


def groups(batches):
    return [batch["id"].tolist() for batch in batches]


def flat(epoch):
    return sorted(itertools.chain(*epoch))


def repeated(first, second):
    return len({*map(frozenset, first)} & {*map(frozenset, second)}) / len(second)


def costs(epoch):
    return [len(batch) * SIZES[batch].max() for batch in epoch]


@pytest.mark.parametrize("dataset", [TEXTS, Stream()], ids=type)
def test_jitter_gives_new_batches_for_little_padding(dataset):
    torch.manual_seed(0)
    plain, jittered = by_size(dataset), by_size(dataset, jitter=0.15)
    assert repeated(groups(plain), groups(plain)) > 0.4
    first, second = groups(jittered), groups(jittered)
    assert repeated(first, second) < 0.05
    assert flat(first) == flat(second) == ALL
    assert max(costs(first + second)) <= TOTAL
    assert 1 - SIZES.sum() / sum(costs(second)) < 0.1


@pytest.mark.parametrize("dataset", [TEXTS, Stream()], ids=type)
def test_jitter_does_not_sort_what_is_joined(dataset):
    loader = by_size(dataset, jitter=0.1, pad=None, concat="time")
    first, second = groups(loader), groups(loader)
    assert flat(first) == ALL
    assert repeated(first, second) < 0.05
    sums = [SIZES[batch].sum() for batch in first]
    assert 0.85 * TOTAL < np.mean(sums) < max(sums) <= TOTAL
    assert np.median([SIZES[batch].max() / SIZES[batch].min() for batch in first]) > 5


@pytest.mark.parametrize("draws", [32, 1])  # With one, some epochs fall back on a fixed draw.
@pytest.mark.parametrize("options", [{}, {"pad": None, "concat": "time"}, {"max_samples": 9}])
def test_every_epoch_has_the_length(options, draws, monkeypatch):
    monkeypatch.setattr(planning, "_MOST_DRAWS", draws)
    loader = by_size(jitter=0.3, **options)
    length = len(by_size(jitter=0.3, **options))
    for _ in range(30):
        epoch = list(loader.batch_sampler)
        assert len(epoch) == length == len(loader)
        assert flat(epoch) == ALL
        assert all(epoch)
        assert (
            max([SIZES[b].sum() for b in epoch] if "concat" in options else costs(epoch)) <= TOTAL
        )


def test_without_shuffling_jitter_does_nothing():
    plain, jittered = (by_size(jitter=each, shuffle=False).batch_sampler for each in (0, 0.1))
    assert list(plain) == list(jittered)


def test_jitter_is_the_same_for_any_number_of_ranks():
    whole = groups(by_size(jitter=0.1, ranks=(0, 1)))
    for rank in range(3):
        loader = by_size(jitter=0.1, ranks=(rank, 3), uneven="keep")
        assert groups(loader) == whole[rank::3]
        assert len(loader) == len(whole[rank::3])


def test_jitter_with_a_distributed_sampler():
    loaders = [by_size(jitter=0.1, sampler=data.DistributedSampler(TEXTS, 3, r)) for r in range(3)]
    epochs = []
    for epoch in range(2):
        for loader in loaders:
            loader.set_epoch(epoch)
        shares = [list(loader.batch_sampler) for loader in loaders]
        assert len({*map(len, shares), *map(len, loaders)}) == 1
        epochs.append(list(itertools.chain(*shares)))
        assert flat(epochs[-1]) == ALL
    assert repeated(*epochs) < 0.05


@pytest.mark.parametrize("options", [{}, {"seed": 1, "num_workers": 2}], ids=str)
@pytest.mark.parametrize("dataset", [TEXTS, Stream()], ids=type)
def test_resuming_a_later_epoch_with_jitter_and_skips(dataset, options):
    loader, later = (by_size(dataset, 3000, jitter=0.1, max_skipped=9, **options) for _ in range(2))
    groups(loader)
    batches = iter(loader)
    head = groups(itertools.islice(batches, 20))
    later.load_state_dict(loader.state_dict())
    rest = groups(batches)
    assert groups(later) == rest
    assert flat(head + rest) == np.flatnonzero(SIZES <= 3000).tolist() != ALL


@pytest.mark.parametrize("option", [{"jitter": 0.1}, {"max_samples": 8}], ids=str)
@pytest.mark.parametrize("dataset", [TEXTS, Stream()], ids=type)
def test_a_state_needs_the_same_options(dataset, option):
    for saved, loaded in itertools.permutations([{}, option]):
        with pytest.raises(ValueError, match=f"its budget is .*{next(iter(option))}"):
            by_size(dataset, **loaded).load_state_dict(by_size(dataset, **saved).state_dict())


def test_a_pickled_loader_keeps_the_options():
    loader = by_size(jitter=0.1, max_samples=20, seed=0)
    assert groups(pickle.loads(pickle.dumps(loader))) == groups(loader)


@pytest.mark.parametrize("options", [{}, {"jitter": 0.1}, {"pad": None, "concat": "time"}], ids=str)
@pytest.mark.parametrize("dataset", [TEXTS, Stream()], ids=type)
def test_max_samples(dataset, options):
    epoch = groups(by_size(dataset, max_samples=12, **options))
    assert flat(epoch) == ALL
    assert max(map(len, epoch)) == 12


@pytest.mark.parametrize("jitter", [0, 0.1])
def test_seconds_are_neither_rounded_up_nor_taken_for_stale(jitter):
    pad = Pad("time", multiple_of=64)
    epoch = groups(by_size(total=TOTAL / 100, sizes=SIZES / 100, jitter=jitter, pad=pad))
    assert flat(epoch) == ALL
    assert 0.85 * TOTAL < np.mean(costs(epoch)) < max(costs(epoch)) <= TOTAL


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("options", [{}, {"concat": "t"}], ids=str)
def test_floats_that_just_fit(options, dtype):
    def counts(total, size):
        budget = Budget("t", total, sizes=torch.full((6,), size, dtype=dtype))
        return list(map(len, NamedDataLoader(range(6), budget=budget, **options).batch_sampler))

    assert counts(0.3, 0.1) == [3, 3]
    assert counts(0.1, 0.1) == [1] * 6
    assert counts(0.2999, 0.1) == [2, 2, 2]
    assert counts(0.3, 0) == [6]


@pytest.mark.parametrize("dataset", [TEXTS, Stream()], ids=type)
def test_a_float_total_of_elements(dataset):
    assert groups(by_size(dataset, TOTAL + 0.9, seed=0)) == groups(by_size(dataset, seed=0))


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"pad": None, "concat": "time"}, {"pad": Pad("time", multiple_of=8)}],
    ids=str,
)
def test_a_sample_larger_than_its_size_is_a_bad_sample(options):
    stale = SIZES.copy()
    stale[77] //= 2
    wanted = f"sample 77 has size {SIZES[77]} along 'time', but Budget's sizes= says {stale[77]}"
    with pytest.raises(CollateError, match=wanted):
        groups(by_size(sizes=stale, **options))
    with pytest.warns(UserWarning, match="sample 77 is skipped"):
        found = groups(by_size(sizes=stale, max_skipped=1, **options))
    assert flat(found) == [index for index in ALL if index != 77]


def test_what_is_not_stale():
    def padded_further(samples):
        ids = [{**each, "ids": named(torch.from_numpy(each["ids"]), "time")} for each in samples]
        return NamedCollate(pad=Pad("time", multiple_of=512))(ids)

    assert flat(groups(by_size(sizes=SIZES + 5))) == ALL
    assert flat(groups(by_size(pad=Pad("time", to=64, truncate=True)))) == ALL
    assert flat(groups(by_size(collate_fn=padded_further))) == ALL


BEYOND = np.flatnonzero(SIZES > 2500).tolist()


@pytest.mark.parametrize("dataset", [TEXTS, Stream()], ids=type)
def test_samples_beyond_the_budget_are_skipped(dataset, workers):
    loader = by_size(dataset, 2500, max_skipped=len(BEYOND), num_workers=workers)
    with pytest.warns(UserWarning, match="is skipped.*beyond the budget") as caught:
        epoch = groups(loader)
    assert flat([*epoch, BEYOND]) == ALL
    assert len(caught) == len(loader.stats().skipped) == len(BEYOND) > 2
    if dataset is TEXTS:
        assert len(epoch) == len(loader)
        assert sorted(index for index, _ in loader.stats().skipped) == BEYOND
    with pytest.warns(UserWarning), pytest.raises(CollateError, match="beyond the budget"):
        groups(by_size(dataset, 2500, max_skipped=len(BEYOND) - 1))


def test_skipping_reads_nothing_and_keeps_ranks_in_step():
    guarded = Calls(lambda i: pytest.fail("read") if i in BEYOND else text(i), len(SIZES))
    samplers = [data.DistributedSampler(guarded, 2, rank) for rank in range(2)]
    loaders = [by_size(guarded, 2500, max_skipped=99, sampler=each) for each in samplers]
    shares = list(map(groups, loaders))
    assert len({*map(len, shares), *map(len, loaders)}) == 1
    assert flat([*shares[0], *shares[1], BEYOND]) == ALL
    assert sum(len(loader.stats().skipped) for loader in loaders) == len(BEYOND)


def test_a_loader_around_the_batch_sampler_follows_its_own_max_skipped():
    def around(inner, **options):
        options |= {"batch_sampler": inner.batch_sampler, "collate_fn": inner.collate_fn}
        return NamedDataLoader(TEXTS, **options)

    assert flat([*groups(around(by_size(total=2500), max_skipped=99)), BEYOND]) == ALL
    with pytest.raises(CollateError, match="beyond the budget"):
        groups(around(by_size(total=2500, max_skipped=99)))
