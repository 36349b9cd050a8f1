"""A budget along several dimensions."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from namedloader import Budget, CollateError, NamedDataLoader, Pad, named
from support import Calls

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:to find its place", "ignore:sample .* is skipped"
)

USUAL = [(480, 640), (640, 480), (427, 640), (640, 427), (375, 500), (500, 333), (612, 612)]


def photographs(count):
    """The usual sizes, of which a third are cropped."""
    rng = np.random.default_rng(0)
    crops = np.where(rng.random((count, 1)) < 1 / 3, rng.uniform(0.6, 1, (count, 2)), 1)
    return (rng.choice(USUAL, count) * crops).astype(int)


SIZES = photographs(400) // 16
ALL, TOTAL = list(range(len(SIZES))), 8 * 30 * 40


def picture(index):
    return {"image": np.ones((3, *SIZES[index]), np.uint8), "id": index}


PICTURES = Calls(picture, len(SIZES))


class Stream(data.IterableDataset):
    def __iter__(self):
        return map(picture, ALL)


def by_area(dataset=PICTURES, total=TOTAL, sizes=SIZES, jitter=0, dims=("h", "w"), **options):
    is_stream = isinstance(dataset, Stream)
    budget = Budget(dims, total, sizes=None if is_stream else sizes, jitter=jitter)
    options = {"names": {"image": ("c", "h", "w")}, "pad": ("h", "w"), **options}
    return NamedDataLoader(dataset, shuffle=not is_stream, budget=budget, **options)


def groups(batches):
    return [batch["id"].tolist() for batch in batches]


def flat(epoch):
    return sorted(itertools.chain(*epoch))


def costs(epoch, sizes):
    return np.array([len(batch) * sizes[batch].max(axis=0).prod() for batch in epoch])


@pytest.mark.parametrize("multiple_of", [None, (8, 4)], ids=str)
@pytest.mark.parametrize("dataset", [PICTURES, Stream()], ids=type)
def test_the_padded_area_stays_within_the_total(dataset, multiple_of):
    batches = list(by_area(dataset, pad=Pad("h", "w", multiple_of=multiple_of)))
    assert flat(groups(batches)) == ALL
    areas = [batch["image"].numel() // 3 for batch in batches]
    assert 0.75 * TOTAL < np.mean(areas) < max(areas) <= TOTAL


@pytest.mark.parametrize("jitter", [0, 0.1])
def test_photographs_get_little_padding(jitter):
    sizes = photographs(1000)
    loader = by_area(range(1000), 16 * 480 * 640, sizes, jitter)
    first, second = list(loader.batch_sampler), list(loader.batch_sampler)
    assert len(first) == len(second) == len(loader)
    assert flat(first) == flat(second) == list(range(1000))
    assert 1 - sizes.prod(axis=1).sum() / costs(second, sizes).sum() < 0.1
    repeated = {*map(frozenset, first)} & {*map(frozenset, second)}
    assert len(repeated) < (0.05 if jitter else 0.5) * len(first)


def test_portrait_and_landscape_of_one_area_are_kept_apart():
    sizes = [(30, 40), (40, 30)] * 16
    epoch = list(by_area(range(32), sizes=sizes).batch_sampler)
    assert [(len(batch), len({i % 2 for i in batch})) for batch in epoch] == [(8, 1)] * 4


@settings(max_examples=60)
@given(
    rows=st.lists(st.tuples(*[st.integers(0, 9)] * 3), max_size=40),
    unit=st.sampled_from([1, 0.5]),
    most=st.sampled_from([None, 1, 4]),
    jitter=st.sampled_from([0, 1]),
)
def test_any_sizes(rows, unit, most, jitter):
    sizes, total = np.array(rows, int) * unit, 1000 * unit**3
    budget = Budget(["d", "h", "w"], total, sizes=sizes, max_samples=most, jitter=jitter)
    loader = NamedDataLoader(range(len(rows)), shuffle=bool(rows), budget=budget)
    length, epoch = len(loader), list(loader.batch_sampler)
    assert len(epoch) == length
    assert flat(epoch) == list(range(len(rows)))
    assert all(0 < len(batch) <= (most or 40) for batch in epoch)
    assert (costs(epoch, sizes) <= total).all()


def test_a_stream_is_measured_by_name():
    class Turned(Stream):
        def __iter__(self):
            for index in range(16):
                image = named(torch.ones(3, 30, 40), "c", "h", "w")
                yield {"image": image.align_to("w", "h", "c") if index % 2 else image}

    assert [tuple(batch["image"].shape) for batch in by_area(Turned())] == [(8, 3, 30, 40)] * 2


def test_ranks_divide_the_same_batches():
    whole = groups(by_area(ranks=(0, 1)))
    for rank in range(2):
        assert groups(by_area(ranks=(rank, 2), uneven="keep")) == whole[rank::2]


@pytest.mark.parametrize("dataset", [PICTURES, Stream()], ids=type)
def test_resuming(dataset):
    loader, later = (by_area(dataset, jitter=0.1, seed=0) for _ in range(2))
    batches = iter(loader)
    head = groups(itertools.islice(batches, 9))
    state = loader.state_dict()
    later.load_state_dict(state)
    rest = groups(batches)
    assert groups(later) == rest
    assert flat(head + rest) == ALL
    with pytest.raises(ValueError, match="its budget is"):
        by_area(dataset, sizes=SIZES[:, 0], jitter=0.1, dims="h", seed=0).load_state_dict(state)


@pytest.mark.parametrize("dataset", [PICTURES, Stream()], ids=type)
def test_a_sample_beyond_the_budget(dataset):
    with pytest.raises(CollateError, match=r"size 3\d by 3\d along 'h' by 'w', beyond the budget"):
        list(by_area(dataset, 1200))
    kept = flat(groups(by_area(dataset, 1200, max_skipped=99)))
    assert kept == np.flatnonzero(SIZES.prod(axis=1) <= 1200).tolist()


def test_sizes_given_as_width_and_height_are_refused():
    with pytest.raises(RuntimeError, match=r"along 'h' by 'w', but Budget's sizes= says \d+ by"):
        list(by_area(sizes=SIZES[:, ::-1]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: by_area(sizes=SIZES.prod(axis=1)), "a row of 2 numbers for each of the 400"),
        (lambda: by_area(range(2), sizes=[(1, 2), (3,)]), "a row of 2 numbers for each of the 2"),
        (lambda: by_area(range(1), sizes=[(1, -2)]), "1 by -2 for sample 0"),
        (lambda: list(by_area(range(1), sizes=[(2**32, 2**32)])), "beyond the budget"),
        (lambda: by_area(pad="w", concat="h"), "one of those is in concat="),
        (lambda: list(by_area(Stream(), dims=("h", "x"))), "measures 'x', but sample 0"),
        (lambda: Budget(("h", "h"), 9), "'h'"),
        (lambda: Budget((), 9), "a name first"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        make()
