"""Skipping the other ranks' batches in bulk gives what running the whole sampler gives."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import IterableDataset, WeightedRandomSampler

from interrupts import interrupted_epochs
from namedloader import Budget, NamedDataLoader
from support import ids

SIZES = np.random.default_rng(0).integers(1, 20, 40)


def weighted(ranks, count, size, is_seeded=False, **options):
    generator = torch.Generator().manual_seed(1) if is_seeded else None
    sampler = WeightedRandomSampler(SIZES.tolist(), count, count % 2 == 0, generator)
    return NamedDataLoader(range(40), size, sampler=sampler, ranks=ranks, **options)


def budgeted(ranks, count, size, is_seeded=False, drop_last=False, **options):
    budget = Budget("t", 20 * size, sizes=SIZES[:count], jitter=0.1 * is_seeded)
    return NamedDataLoader(range(count), shuffle=True, budget=budget, ranks=ranks, **options)


def one_by_one():
    return mock.patch("namedloader.plan.build.is_listed", return_value=False)


@given(
    st.sampled_from([weighted, budgeted]),
    st.sampled_from([(0, 1), (1, 2), (0, 3), (4, 5)]),
    st.tuples(st.integers(1, 40), st.integers(1, 5), st.booleans()),
    st.sampled_from([{}, {"uneven": "pad"}, {"uneven": "keep"}, {"drop_last": True}]),
    st.integers(0, 6),
    st.integers(1, 5),
)
def test_batches_and_states_are_those_of_the_whole_sampler(
    make, ranks, shape, options, steps, size
):
    def begun():
        loader = make(ranks, *shape, **options)
        return [ids(loader), ids(itertools.islice(loader, steps))], loader.state_dict()

    def resumed(state):
        count, old_size, is_seeded = shape
        loader = make((1, 3), count, size if make is weighted else old_size, is_seeded, **options)
        loader.load_state_dict(state)
        return ids(loader), ids(loader)

    batches, state = begun()
    with one_by_one():
        expected, their_state = begun()
        rest = resumed(their_state)
        assert (batches, resumed(state)) == (expected, rest)
    assert resumed(state) == resumed(their_state) == rest


@pytest.mark.parametrize("make", [weighted, budgeted])
def test_batch_at_and_ctrl_c(make):
    expected = ids(make((1, 2), 30, 3))
    assert [make((1, 2), 30, 3).batch_at(n).tolist() for n in range(len(expected))] == expected
    loader = make((1, 2), 30, 3)
    loader.set_epoch(0)
    for batches in interrupted_epochs(loader, KeyboardInterrupt, step=29):
        assert ids(batches) == expected
        loader.set_epoch(0)


def lengths_by_step(balance, ranks=4):
    sizes = np.random.default_rng(0).lognormal(5, 0.7, 2001).astype(int).clip(1, 900)
    budget = Budget("t", 2000, sizes=sizes, balance=balance)
    shares = [
        ids(NamedDataLoader(range(2001), shuffle=True, budget=budget, ranks=(rank, ranks)))
        for rank in range(ranks)
    ]
    assert sorted(index for share in shares for batch in share for index in batch) == [*range(2001)]
    return np.array([[sizes[batch].max() for batch in share] for share in shares]).T


def test_balance_gives_the_ranks_of_a_step_samples_of_like_size():
    plain, balanced = lengths_by_step(1), lengths_by_step(4)
    assert (
        balanced.mean() / balanced.max(axis=1).mean()
        > 0.95
        > 0.7
        > (plain.mean() / plain.max(axis=1).mean())
    )
    assert 0.3 < (np.diff(balanced[:, 0]) > 0).mean() < 0.7  # The steps are still shuffled.


def test_balance_is_refused_where_it_cannot_work():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(())

    with pytest.raises(ValueError, match="balance= needs the sizes"):
        NamedDataLoader(Stream(), budget=Budget("t", 9, balance=2))
    with pytest.raises(ValueError, match="balance is a positive integer"):
        Budget("t", 9, balance=0)
