import itertools

import numpy as np
import pytest
import torch
from torch.utils import data

from namedloader import Budget, CollateError, NamedDataLoader, Pad
from support import Calls, run_python, torchrun

SIZES = np.random.default_rng(0).lognormal(4, 0.8, 3000).astype(int).clip(1, 1000)
TEXTS = Calls(lambda i: {"ids": np.ones(SIZES[i], np.int8), "id": i}, len(SIZES))
NAMES = {"ids": ("time",)}


class Stream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return map(
            TEXTS.function,
            range(info.id if info else 0, len(SIZES), info.num_workers if info else 1),
        )


def by_size(dataset=TEXTS, total=2048, **options):
    sizes = None if isinstance(dataset, Stream) else SIZES
    options = {"pad": "time", **options}
    return NamedDataLoader(
        dataset, budget=Budget("time", total, sizes=sizes), names=NAMES, **options
    )


def sized(sizes, **options):
    return NamedDataLoader(range(len(sizes)), budget=Budget("t", 9, sizes=sizes), **options)


def groups(batches):
    return [batch["id"].tolist() for batch in batches]


def assert_whole_and_tight(batches, most_padding):
    assert sorted(itertools.chain(*groups(batches))) == list(range(len(SIZES)))
    elements = [batch["ids"].numel() for batch in batches]
    assert max(elements) <= 2048
    assert 1 - SIZES.sum() / sum(elements) <= most_padding
    assert np.mean(elements) > 0.8 * 2048


def test_each_epoch_is_whole_and_new(workers):
    loader = by_size(shuffle=True, num_workers=workers)
    state, length = torch.get_rng_state(), len(loader)
    assert torch.equal(state, torch.get_rng_state())
    first, second = list(loader), list(loader)
    for batches in (first, second):
        assert_whole_and_tight(batches, 0.1)
        assert len(batches) == length
    assert [b["ids"].shape for b in first] != [b["ids"].shape for b in second]
    assert sorted(groups(first)) != sorted(groups(second))


def test_what_counts_is_the_size_in_the_batch():
    assert_whole_and_tight(list(by_size(pad=None, concat="time")), 0)
    assert_whole_and_tight(list(by_size(pad=Pad("time", multiple_of=16))), 0.2)
    cut = by_size(total=64, pad=Pad("time", to=8, truncate=True))
    assert {batch["ids"].shape for batch in cut} == {(8, 8)}


@pytest.mark.filterwarnings("ignore:to find its place")
def test_a_stream(workers):
    loader, later = (by_size(Stream(), num_workers=workers) for _ in range(2))
    batches = iter(loader)
    first = list(itertools.islice(batches, 50))
    later.load_state_dict(loader.state_dict())
    rest = list(batches)
    assert_whole_and_tight(first + rest, 0.15)
    assert groups(later) == groups(rest)
    with pytest.raises(TypeError, match="no length"):
        len(loader)


@pytest.mark.parametrize("dataset", [TEXTS, Stream()], ids=type)
def test_a_sample_beyond_the_budget(dataset):
    index = int(np.flatnonzero(SIZES > 400)[0])
    with pytest.raises(CollateError, match=f"sample {index} has size {SIZES[index]}") as error:
        list(by_size(dataset, 400))
    assert error.value.index == index


class Thinned(data.DistributedSampler):
    def __iter__(self):
        return (index for index in super().__iter__() if index % 2)


@pytest.mark.parametrize("ranks", [2, 5])
@pytest.mark.parametrize("cls", [data.DistributedSampler, Thinned])
def test_ranks_share_the_samples_and_the_number_of_steps(cls, ranks):
    loaders = [by_size(sampler=cls(TEXTS, ranks, rank)) for rank in range(ranks)]
    shares = [list(loader.batch_sampler) for loader in loaders]
    assert len({*map(len, shares), *map(len, loaders)}) == 1
    wanted = range(len(SIZES)) if cls is data.DistributedSampler else range(1, len(SIZES), 2)
    assert sorted(index for share in shares for batch in share for index in batch) == list(wanted)
    loaders[0].sampler.set_epoch(1)
    assert list(loaders[0].batch_sampler) != shares[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: by_size(batch_size=4), "takes the place of batch_size"),
        (lambda: by_size(range(3)), "each of the 3 samples"),
        (lambda: NamedDataLoader([1], budget=Budget("t", 9)), "needs sizes="),
        (lambda: NamedDataLoader([1], budget=Budget("t", 9, sizes=["1"])), "one number"),
        (lambda: sized([1, float("nan")]), "nan for sample 1"),
        (lambda: sized([1, -2]), "-2 for sample 1"),
        (lambda: sized([0.5], pad=Pad("t", to=4)), "what Pad's to= costs"),
        (lambda: Budget("t", float("inf")), "positive integer or float"),
        (lambda: Budget("t", 9, max_samples=0), "max_samples is a positive integer"),
        (lambda: Budget("t", 9, jitter=10), "from 0 to 1"),
        (lambda: Budget("t", 9, jitter=True), "from 0 to 1"),
        (
            lambda: NamedDataLoader(Stream(), budget=Budget("t", 9, sizes=[1])),
            "Drop Budget's sizes",
        ),
        (lambda: list(NamedDataLoader(Stream(), budget=Budget("t", 9))), "no such dimension"),
        (lambda: Budget("t", 0), "positive integer"),
        (lambda: Budget(4096, "t"), "a name first"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises((TypeError, ValueError, CollateError), match=message):
        make()


@pytest.mark.slow
def test_two_real_ranks_stay_in_step():
    assert run_python(*torchrun(), __file__).count("each sample once") == 2


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    seen = torch.zeros(len(SIZES))
    for batch in by_size(sampler=data.DistributedSampler(TEXTS)):
        step = torch.bincount(batch["id"], minlength=len(SIZES))
        torch.distributed.all_reduce(step)  # A rank with a step more would wait here for good.
        seen += step
    print("each sample once" if (seen == 1).all() else seen)
    torch.distributed.destroy_process_group()
