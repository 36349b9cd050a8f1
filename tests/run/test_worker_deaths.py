"""A loop that goes on after a worker's death loses nothing, and no record is tried for ever."""

import functools
import os

import pytest
from torch.utils import data

from namedloader import NamedDataLoader, Shards
from support import Calls

pytestmark = pytest.mark.filterwarnings("ignore:to find its place")


def fatal(mark, number):
    """Number 21 kills its worker: once if there is a mark to leave, and otherwise every time."""
    if number == 21 and not (mark and mark.exists()):
        if mark:
            mark.touch()
        os._exit(1)
    return number


class Stream(data.IterableDataset):
    def __init__(self, sample):
        self.sample = sample

    def __iter__(self):
        return map(self.sample, range(data.get_worker_info().id, 40, 2))


def read(sample, name):
    return map(sample, range(int(name), int(name) + 5))


SOURCES = {
    "rows": lambda sample: Calls(sample, 40),
    "stream": Stream,
    "shards": lambda sample: Shards(
        [f"{n:02}" for n in range(0, 40, 5)], functools.partial(read, sample)
    ),
}


def survived(loader):
    batches, seen, errors = iter(loader), [], []
    while len(errors) < 20:
        try:
            seen += [batch.tolist() for batch in [next(batches)]]
        except RuntimeError as error:
            errors.append(str(error))
        except StopIteration:
            return seen, errors
    pytest.fail("the epoch does not end")


@pytest.mark.parametrize("source", SOURCES)
def test_one_death_loses_nothing(source, tmp_path):
    sample = functools.partial(fatal, tmp_path / "died")
    batches, errors = survived(NamedDataLoader(SOURCES[source](sample), 5, num_workers=2))
    assert ["new workers make that batch again" in error for error in errors] == [True]
    assert batches == survived(NamedDataLoader(SOURCES[source](sample), 5, num_workers=2))[0]
    assert sorted(number for batch in batches for number in batch) == list(range(40))


@pytest.mark.parametrize(
    ("source", "words", "lost"),
    [
        ("rows", "that sample", [21]),
        ("stream", "stream or lane", range(21, 40, 2)),
        ("shards", "stream or lane", range(20, 25)),
    ],
)
def test_a_record_that_always_kills_is_tried_twice(source, words, lost):
    dataset = SOURCES[source](functools.partial(fatal, None))
    batches, errors = survived(NamedDataLoader(dataset, 5, num_workers=2))
    assert (len(errors), f"{words} is left out" in errors[1]) == (2, True)
    assert sorted(n for batch in batches for n in batch) == [n for n in range(40) if n not in lost]


def test_a_rank_that_loses_its_only_sample_of_a_step_stays_in_step():
    loader = NamedDataLoader(
        Calls(functools.partial(fatal, None), 24), ranks=(1, 2), index="id", num_workers=1
    )
    batches, indices = iter(loader), []
    for _ in range(14):
        try:
            indices += next(batches)[1].tolist()
        except RuntimeError:
            continue
    assert indices == [*range(1, 21, 2), -1, 23]
