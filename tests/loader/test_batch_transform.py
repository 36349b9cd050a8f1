import os

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from namedloader import Budget, Check, CollateError, NamedDataLoader, Pad, named
from support import LARGE, Calls, assert_same, said, warned


def mix(batch):
    weight = torch.rand(())
    return {"x": weight * batch + (1 - weight) * batch.roll(1, 0), "weight": weight}


def test_it_follows_the_seed_at_any_number_of_workers_and_after_a_resume():
    def make(seed=0, **options):
        return NamedDataLoader(torch.arange(8.0), 2, seed=seed, batch_transform=mix, **options)

    expected = list(make())
    assert len({float(batch["weight"]) for batch in [*expected, *make(1)]}) == 8
    loader, later = make(num_workers=2), make()
    batches = iter(loader)
    first = next(batches)
    later.load_state_dict(loader.state_dict())
    assert_same([first, *batches], expected)
    assert_same(list(later), expected[1:])
    assert_same(later.batch_at(2), expected[2])


def test_it_gets_the_batch_that_the_loop_would_have_got_where_that_was_made(workers):
    samples = [{"x": [1] * n, "y": n} for n in (1, 9, 2)] + [None]
    with warned() as texts:
        ((batch, pid),) = NamedDataLoader(
            samples,
            4,
            num_workers=workers,
            names={"x": ("time",)},
            pad=Pad("time", lengths="n"),
            check={"y": Check(high=5)},
            max_skipped=2,
            index="id",
            batch_transform=lambda batch: ({k: v * 10 for k, v in batch.items()}, os.getpid()),
        )
    assert len(texts) == 2
    found = {key: value.tolist() for key, value in batch.items()}
    assert found == {"x": [[10, 0], [10, 10]], "y": [10, 20], "n": [10, 20], "id": [0, 20]}
    assert batch["x"].names == ("batch", "time")
    assert (pid == os.getpid()) == (workers == 0)


class Stream(IterableDataset):
    def __iter__(self):
        return (named(torch.ones(2), "time") for _ in range(4))


@pytest.mark.parametrize(
    ("dataset", "options", "expected"),
    [
        (Stream(), {"batch_size": 2}, [4, 4]),
        (Stream(), {"budget": Budget("time", 8), "pad": "time"}, [8]),
        (torch.ones(2, 3), {"batch_size": None}, [3, 3]),
        (torch.ones(2, 3), {"collate_fn": torch.cat, "batch_size": 2}, [6]),
        (torch.ones(2, 3), {"num_workers": 2, "worker_method": "thread"}, [3, 3]),
    ],
)
def test_every_way_of_making_batches(dataset, options, expected):
    assert list(NamedDataLoader(dataset, batch_transform=torch.sum, **options)) == expected


def test_errors_name_the_samples(workers):
    def fails(**options):
        return next(iter(NamedDataLoader([1, 2, "x"], num_workers=workers, **options)))

    with pytest.raises(TypeError) as caught:
        fails(batch_size=2, batch_transform=lambda images, labels: images)
    assert "batch_transform raised this" in said(caught.value)
    assert "asked for [0, 1]" in said(caught.value)
    with pytest.raises(CollateError, match="returned None"):
        fails(batch_transform=lambda _: None)
    with pytest.raises(Exception, match="sample 2"):
        fails(sampler=[1, 2], batch_size=2, batch_transform=mix)
    with pytest.raises(TypeError, match="takes a function"):
        fails(batch_transform=[mix])


class WithTheFirst:
    first = None

    def __call__(self, batch):
        self.first = batch if self.first is None else self.first
        return self.first + batch


def test_a_batch_that_it_keeps_never_changes():
    dataset = Calls(lambda index: torch.full((LARGE,), index + 1.0), 12)
    loader = NamedDataLoader(dataset, num_workers=1, batch_transform=WithTheFirst())
    assert [batch.unique().item() for batch in loader] == list(range(2, 14))


def test_it_runs_once_in_a_loader_that_is_built_again():
    loader = NamedDataLoader(TensorDataset(torch.ones(1)), batch_transform=lambda b: [b[0] * 2])
    dataset, kept = loader.dataset, {"collate_fn": loader.collate_fn}
    for again in (
        DataLoader(dataset, **kept),
        NamedDataLoader(dataset, **kept),
        NamedDataLoader(dataset, **kept, batch_transform=loader.batch_transform),
    ):
        assert_same(list(again), [[torch.tensor([2.0])]])


def test_a_streams_index_must_stay_where_filler_is_marked():
    def first(transform):
        options = {"index": "id", "ranks": "auto", "batch_transform": transform}
        return next(iter(NamedDataLoader(Stream(), 2, **options)))

    assert first(lambda batch: [batch[0] * 2, batch[1]])[1].tolist() == [0, 1]
    with pytest.raises(CollateError, match="dropped, moved or replaced the field of index='id'"):
        first(lambda batch: batch[::-1])
