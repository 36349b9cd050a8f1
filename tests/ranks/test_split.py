"""The default `uneven="split"`: each sample comes once, and all ranks take equal steps.

This file is also the script that real ranks run.
"""

import itertools
import json
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import gathered, launch, run_scenarios
from torch import distributed
from torch.utils import data

from interrupts import interrupted_epochs
from namedloader import Budget, NamedDataLoader
from support import ids

pytestmark = pytest.mark.filterwarnings("ignore:the loaded state is from the last batch")
ORDERS = ["shuffled", "in order", "sampler", "budget"]


class Shuffler:
    """It has no length, so the loader finds the epoch's end only by looking ahead."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(random.sample(range(self.length), self.length))


def sizes_of(length):
    return [1 + index * 5 % 3 for index in range(length)]


def loader_of(order, length, size, ranks, **options):
    options |= {
        "shuffled": {"batch_size": size, "shuffle": True},
        "in order": {"batch_size": size},
        "sampler": {"batch_size": size, "sampler": Shuffler(length)},
        "budget": {"shuffle": True, "budget": Budget("t", 3 * size, sizes=sizes_of(length))},
    }[order]
    return NamedDataLoader(range(length), ranks=ranks, index="id", **options)


def job(order, length, size, count, **options):
    return [loader_of(order, length, size, (rank, count), **options) for rank in range(count)]


def indices(batches):
    return [index.tolist() for _, index in batches]


def assert_is_split(shares, order, length, size):
    steps, count = list(zip(*shares, strict=True)), len(shares)
    batches = [batch for step in steps for batch in step]
    real = [batch for batch in batches if batch[0] >= 0]
    assert sorted(itertools.chain(*real)) == list(range(length))
    whole = indices(loader_of(order, length, size, (0, 1)))
    assert len(steps) == -(-len(whole) // count)
    assert real[: count * max(len(steps) - 2, 0)] == whole[: count * max(len(steps) - 2, 0)]
    if len(real) < len(batches):  # There is filler only if the last steps have too few samples.
        assert {len(batch) for batch in real[count * max(len(steps) - 2, 0) :]} == {1}
    if order == "budget":
        sizes = sizes_of(length)
        assert all(len(batch) * max(sizes[i] for i in batch) <= 3 * size for batch in real)
    elif len(whole) % count:
        last = [len(batch) for batch in real[count * max(len(steps) - 2, 0) :]]
        assert max(last) <= min(size, min(last) + 1)
        assert len(steps) == 1 or min(last) >= size // 2


CASES = {
    "order": st.sampled_from(ORDERS),
    "length": st.integers(1, 70),
    "size": st.integers(1, 8),
}


@settings(max_examples=150)
@given(count=st.integers(1, 7), **CASES)
def test_simulated_ranks(order, length, size, count):
    loaders = job(order, length, size, count)
    shares = list(map(indices, loaders))
    assert_is_split(shares, order, length, size)
    assert order == "sampler" or list(map(len, loaders)) == list(map(len, shares))


@pytest.mark.long
@settings(max_examples=150)
@given(
    stops=st.lists(st.tuples(st.integers(1, 6), st.integers(1, 8)), min_size=2, max_size=4), **CASES
)
def test_a_resume_on_other_ranks_within_the_last_steps(order, length, size, stops):
    seen, state = [], None
    for number, (count, new_size) in enumerate(stops):
        size = size if order == "budget" else new_size
        loaders, unbroken = (job(order, length, size, count) for _ in range(2))
        for loader in [*loaders, *unbroken] if state else ():
            loader.load_state_dict(state)
        expected = list(map(indices, unbroken))
        steps = len(expected[0]) - (number < len(stops) - 1)
        shares = [indices(itertools.islice(loader, max(steps, 0))) for loader in loaders]
        assert len(set(map(len, expected))) == 1
        seen += [index for share in shares for batch in share for index in batch if index >= 0]
        states = [json.loads(json.dumps(loader.state_dict())) for loader in loaders]
        state = states[-1]
        for again, share in zip(job(order, length, size, count), expected, strict=True):
            again.load_state_dict(states)
            assert indices(again) == share[max(steps, 0) :]
    assert sorted(seen) == list(range(length))


def test_the_last_two_steps_share_their_samples():
    shares = [ids(NamedDataLoader(range(13), 3, ranks=(rank, 2))) for rank in range(2)]
    assert shares == [[[0, 1, 2], [6, 7], [10, 11]], [[3, 4, 5], [8, 9], [12]]]


@pytest.mark.parametrize("order", ORDERS)
def test_workers_and_later_epochs_change_nothing(order):
    plain, with_workers = (loader_of(order, 23, 3, (1, 3), num_workers=n) for n in (0, 2))
    epochs = [indices(plain), indices(plain)]
    assert [indices(with_workers), indices(with_workers)] == epochs


def test_a_state_from_a_loop_that_was_left_in_the_last_steps_begins_the_next_epoch_whole():
    first, later = (loader_of("shuffled", 13, 3, (0, 2)) for _ in range(2))
    list(itertools.islice(first, 2))
    later.load_state_dict(first.state_dict())
    first.set_epoch(1)
    with pytest.warns(UserWarning, match="leaves out the last 1 batches"):
        later.set_epoch(1)
        assert indices(later) == indices(first)


def test_drop_last_gives_full_batches_and_no_filler():
    shares = [ids(NamedDataLoader(range(11), 2, drop_last=True, ranks=(r, 2))) for r in range(2)]
    assert shares == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]


def test_a_users_own_batches_stay_whole():
    options = {"batch_sampler": [[0, 1], [2, 3], [4, 5]], "index": "id"}
    shares = [indices(NamedDataLoader(range(6), ranks=(r, 2), **options)) for r in range(2)]
    assert shares == [[[0, 1], [4, 5]], [[2, 3], [-1, -1]]]


@pytest.mark.parametrize("sampler", [None, data.SubsetRandomSampler(range(13))], ids=type)
def test_ctrl_c_within_the_last_steps(sampler):
    loader = NamedDataLoader(range(13), 3, sampler=sampler, ranks=(0, 2))
    for epoch, batches in enumerate(interrupted_epochs(loader, KeyboardInterrupt, step=3)):
        assert ids(batches) == [loader.batch_at(step, epoch).tolist() for step in range(3)]


def real_ranks_share_each_sample_once():
    draw, total = random.Random(0), torch.zeros(())
    for _ in range(40):
        order, length, size = draw.choice(ORDERS), draw.randint(1, 60), draw.randint(1, 8)
        share = []
        for _, index in loader_of(order, length, size, "auto"):
            distributed.all_reduce(total)  # A rank with a step too many would wait here.
            share.append(index.tolist())
        assert_is_split(gathered(share), order, length, size)


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_real_ranks(count):
    launch(__file__, count)


if __name__ == "__main__":
    run_scenarios([real_ranks_share_each_sample_once])
