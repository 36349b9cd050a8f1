"""Pack(sizes=) plans the epoch."""

import itertools
import json
import os
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from namedloader import CollateError, Mix, NamedDataLoader, Pack
from support import Calls

pytestmark = pytest.mark.filterwarnings("ignore:sample .* is skipped")


def tokens_of(index, size):
    return {"ids": torch.arange(size) + 1000 * index}


def loader_of(sizes, rows=2, length=8, split=True, dataset=None, **options):
    dataset = dataset or [tokens_of(*each) for each in enumerate(sizes)]
    pack = Pack("time", length, split=split, mask="mask", positions="at", sizes=sizes)
    options = {"shuffle": True, "seed": 0, "index": "id", "names": {"ids": ("time",)}} | options
    return NamedDataLoader(dataset, rows, pack=pack, **options)


def rows_in(batches):
    return [
        [token for token, is_real in zip(row, mask, strict=True) if is_real]
        for batch in batches
        for row, mask in zip(batch["ids"].tolist(), batch["mask"].tolist(), strict=True)
    ]


def tokens_in(batches):
    return sorted(itertools.chain.from_iterable(rows_in(batches)))


def all_tokens(sizes, without=()):
    return [
        1000 * i + at for i, size in enumerate(sizes) for at in range(size * (i not in without))
    ]


@settings(max_examples=60, deadline=None)
@given(st.data(), st.booleans(), st.booleans(), st.integers(1, 4), st.integers(1, 3))
def test_each_element_comes_once_on_any_ranks(data, split, shuffle, rows, count):
    sizes = data.draw(st.lists(st.integers(0, 30 if split else 8), min_size=1, max_size=25))
    loaders = [
        loader_of(sizes, rows, 8, split, shuffle=shuffle, ranks=(r, count)) for r in range(count)
    ]
    shares = [list(loader) for loader in loaders]
    assert {len(each) for each in [*shares, *loaders]} == {len(loaders[0])}
    real = [batch for share in shares for batch in share if (batch["id"] >= 0).all()]
    assert tokens_in(real) == all_tokens(sizes)
    if sum(sizes):
        assert {index for batch in real for index in batch["id"].tolist()} == set(range(len(sizes)))
    if rows > 1 and len(rows_in(real)) >= 2 * count * rows:
        assert len(real) == sum(map(len, shares))
    for step, batch in enumerate(shares[-1]):
        assert rows_in([loaders[-1].batch_at(step)]) == rows_in([batch])


def test_in_sequence_the_rows_are_those_of_the_samples_end_to_end():
    batches = list(loader_of([3, 14, 2], shuffle=False))
    assert rows_in(batches) == [all_tokens([3, 14, 2])[at : at + 8] for at in (0, 8, 16)]
    assert batches[0]["at"].tolist() == [[0, 1, 2, 0, 1, 2, 3, 4], list(range(8))]
    assert [batch["id"].tolist() for batch in batches] == [[0, 1], [1, 2]]


@pytest.mark.parametrize("low, high", [(1, 500), (300, 500), (100, 101), (20, 1000)])
def test_whole_samples_fill_the_rows(low, high):
    sizes = np.random.default_rng(0).integers(low, high, 3000)
    loader = loader_of(sizes, 1, 4096, False, dataset=range(3000))
    assert sizes.sum() / (len(loader) * 4096) >= 0.97


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("seed", [0, None])
def test_each_epoch_has_other_rows_and_the_same_length(split, seed):
    sizes = [1 + index % 7 for index in range(80)]
    loader = loader_of(sizes, split=split, seed=seed)
    first, second = list(loader), list(loader)
    assert len(first) == len(second) == len(loader)
    assert tokens_in(first) == tokens_in(second) == all_tokens(sizes)
    assert sorted(rows_in(first)) != sorted(rows_in(second))


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("options", [{"num_workers": 2}, {"concurrent_reads": 3}])
def test_a_resume_on_other_ranks_and_rows_repeats_nothing(split, options):
    sizes = [1 + index * 5 % 8 for index in range(90)]
    before = [loader_of(sizes, 3, split=split, ranks=(rank, 3)) for rank in range(3)]
    seen = [batch for loader in before for batch in itertools.islice(loader, 2)]
    state = json.loads(json.dumps(before[1].state_dict()))
    for rank in range(2):
        later = loader_of(sizes, 4, split=split, ranks=(rank, 2), **options)
        later.load_state_dict(state)
        seen += later
    assert tokens_in(seen) == all_tokens(sizes)
    with pytest.raises(ValueError, match="Pack's sizes="):
        loader_of(sizes[::-1], 3, split=split, ranks=(0, 3)).load_state_dict(state)


@pytest.mark.parametrize("split", [True, False])
def test_a_sample_that_differs_from_its_size_is_bad(split):
    sizes = [4, 6, 40 if split else 8, 5, 7, 3]
    dataset = [tokens_of(index, size - (index == 2)) for index, size in enumerate(sizes)]
    with pytest.raises(
        CollateError, match=r"sample 2 has size \d+ along 'time', but Pack's sizes="
    ):
        list(loader_of(sizes, split=split, dataset=dataset))
    for ranks in (None, (0, 1)):
        loader = loader_of(sizes, split=split, dataset=dataset, max_skipped=1, ranks=ranks)
        batches = [batch for batch in loader if (batch["id"] >= 0).all()]
        assert tokens_in(batches) == all_tokens(sizes, without=[2])
        assert [index for index, _ in loader.stats().skipped] == [2]


def test_a_whole_sample_beyond_a_row_is_refused_or_skipped():
    with pytest.raises(CollateError, match="sample 1 has size 9"):
        loader_of([3, 9, 4], split=False)
    loader = loader_of([3, 9, 4], split=False, max_skipped=1)
    assert tokens_in(loader) == all_tokens([3, 9, 4], without=[1])


def test_a_sample_that_kills_its_worker_costs_its_row():
    dataset = Calls(lambda index: os._exit(1) if index == 5 else tokens_of(index, 4), 8)
    batches, seen = iter(loader_of([4] * 8, dataset=dataset, shuffle=False, num_workers=1)), []
    for sequel in ("again", "that row is left out"):
        with pytest.raises(RuntimeError, match=rf"(?s)indices \[4, 5\].*{sequel}"):
            seen.extend(batches)
    assert tokens_in([*seen, *batches]) == all_tokens([4] * 8, without=[4, 5])


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ([1, 2], {"dataset": range(3)}, "each of the 3 samples, but has 2"),
        ([1.5], {"dataset": range(1)}, "one integer for each sample"),
        ([1, -2], {"dataset": range(2)}, "gives -2 for sample 1"),
        ([1, 2], {"shuffle": None, "sampler": [1, 1]}, "takes no sampler"),
        ([1, 2], {"dataset": Mix({"a": (range(2), 1)})}, "Mix or stream"),
    ],
)
def test_bad_sizes(sizes, options, message):
    with pytest.raises(ValueError, match=message):
        loader_of(sizes, **options)


def test_a_pickle_holds_the_sizes_and_not_the_plan():
    pack = (loader := loader_of([3, 4, 5])).pack
    len(loader)
    assert b"row_layout" not in pickle.dumps(pack)
    assert Counter(pickle.loads(pickle.dumps(pack)).sizes.tolist()) == Counter([3, 4, 5])
