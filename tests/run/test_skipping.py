import sys
import weakref

import pytest
import torch
from torch.utils.data import IterableDataset, Subset

from namedloader import Check, CollateError, NamedDataLoader
from support import Calls, ids, said, warned


def sample(index):
    if index == 1:
        raise OSError("corrupt")
    return {2: None, 6: -1}.get(index, index)


class Together(Calls):
    def __getitems__(self, indices):
        return [self.function(index) for index in indices]


@pytest.fixture(params=[(0, "process"), (2, "process"), (2, "thread")], ids=str)
def options(request):
    return dict(zip(("num_workers", "worker_method"), request.param, strict=True))


@pytest.mark.parametrize(
    "dataset", [Calls(sample, 8), Together(sample, 8), Subset(Together(sample, 9), range(8))]
)
def test_bad_samples_are_left_out_and_reported(dataset, options):
    loader = NamedDataLoader(dataset, 4, check=Check(low=0), max_skipped=3, **options)
    for _ in range(2):  # The allowance is for each epoch.
        with warned() as texts:
            assert ids(loader) == [[0, 3], [4, 5, 7]]
        assert [text.split(" is skipped")[0] for text in texts] == [
            f"sample {i}" for i in (1, 2, 6)
        ]
        found = [(index, type(error)) for index, error in loader.stats().skipped]
        assert found == [(1, OSError), (2, CollateError), (6, CollateError)]


@pytest.mark.filterwarnings("ignore:sample .* is skipped")
def test_one_too_many_raises_its_own_error(options):
    loader = NamedDataLoader(Calls(sample, 8), sampler=[2, 0, 1], max_skipped=1, **options)
    with pytest.raises(OSError, match="corrupt") as error:
        list(loader)
    assert "index 1." in said(error.value)
    assert "max_skipped=1" in said(error.value)


@pytest.mark.filterwarnings("ignore:sample .* is skipped")
def test_a_batch_with_nothing_left(options, monkeypatch):
    loader = NamedDataLoader(
        Calls(sample, 4), batch_sampler=[[1, 2], [3]], max_skipped=2, **options
    )
    assert (ids(loader), loader.stats().batches) == ([[3]], 1)
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match=r"out of step.*\[1, 2\]"):
        list(loader)


@pytest.mark.filterwarnings("ignore:sample .* is skipped")
def test_the_count_survives_a_resume():
    loader, later = (NamedDataLoader(Calls(sample, 4), 2, max_skipped=1) for _ in range(2))
    next(iter(loader))
    later.load_state_dict(loader.state_dict())
    with pytest.raises(CollateError, match="sample 2 is None"):
        list(later)


def test_samples_that_only_disagree_are_not_skipped():
    with pytest.raises(CollateError, match="size 2 in sample 1"):
        list(NamedDataLoader([torch.ones(1), torch.ones(2)], 2, max_skipped=9))


class Stream(IterableDataset):
    def __init__(self, is_generator):
        self.is_generator = is_generator

    def __iter__(self):
        return (sample(i) for i in range(5)) if self.is_generator else map(sample, range(5))


@pytest.mark.filterwarnings("ignore:sample .* is skipped")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_skips_only_what_it_can_go_on_from(workers):
    assert ids(NamedDataLoader(Stream(False), 4, num_workers=workers, max_skipped=2)) == [
        [0, 3],
        [4],
    ]
    with pytest.raises(OSError, match="corrupt"):
        list(NamedDataLoader(Stream(True), 4, num_workers=workers, max_skipped=2))


@pytest.mark.filterwarnings("ignore:sample .* is skipped")
def test_a_skipped_sample_does_not_keep_its_batch():
    made = []

    def make(index):
        held = torch.ones(9)
        made.append(weakref.ref(held))
        try:
            return held[1 // (index % 4) * 0 :]
        except ZeroDivisionError as error:
            raise OSError("corrupt") from error

    loader = NamedDataLoader(Calls(make, 40), 4, max_skipped=99)
    assert len(list(loader)) == len(loader.stats().skipped) == 10
    assert not any(ref() is not None for ref in made)
    assert "in make" in said(loader.stats().skipped[0].exception)


@pytest.mark.filterwarnings("ignore:sample .* is skipped")
@pytest.mark.parametrize("as_list", [None, True])
def test_failed_checks_are_found_in_one_pass(as_list):
    tested = []
    check = Check(test=lambda x: tested.append(x) or x % 2 == 0)
    options = {"check": check, "as_list": as_list, "max_skipped": 99}
    (batch,) = NamedDataLoader(Calls(torch.tensor, 100), 100, **options)
    assert list(map(int, batch)) == list(range(0, 100, 2))
    assert len(tested) == 150


@pytest.mark.filterwarnings("ignore:sample .* is skipped")
def test_an_error_is_no_interrupt_for_passing_a_frame():
    def through(frame, index):
        return sample(index)

    dataset = Together(lambda index: through(sys._getframe(), index), 2)
    assert ids(NamedDataLoader(dataset, 2, max_skipped=1)) == [[0]]


class Numbers(IterableDataset):
    def __iter__(self):
        return iter([0, None, 2, 3, 4, 5, 6])


@pytest.mark.filterwarnings("ignore:sample .* is skipped")
@pytest.mark.parametrize("dataset", [[0, None, 2, 3, 4, 5, 6], Numbers()], ids=type)
def test_filler_keeps_a_batch_full_under_drop_last(dataset):
    options = {
        "drop_last": True,
        "max_skipped": 3,
        "index": "id",
        "check": Check(test=lambda n: n not in (3, 4)),
    }
    batches = [ids(batch) for batch in NamedDataLoader(dataset, 3, **options)]
    assert batches == [[[0, 2, 0], [0, 2, -1]], [[5, 5, 5], [5, -1, -1]]]
