"""`ranks=` and budgets under Accelerate. test_two_ranks.py runs these in two processes."""

import itertools

import accelerate
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import gather_object
from packaging.version import Version
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

from namedloader import Budget, NamedDataLoader
from namedloader.integrations import prepare, skip_first_batches, upgrade
from support import Calls, warned

SIZES = [1 + i % 7 for i in range(21)]
IS_RECENT = Version(accelerate.__version__) >= Version("1.16")


def accelerator_with(**config):
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**config))


def noisy(index):
    return {"x": torch.rand(2) + index}


def faulty(index):
    return None if index in (2, 3, 9) else index


class Halves(IterableDataset):
    """Of two ranks, the first has 7 samples and the second 2."""

    def __init__(self, accelerator):
        self.share = [range(9)] if accelerator.num_processes == 1 else [range(7), range(7, 9)]
        self.rank = accelerator.process_index

    def __iter__(self):
        return iter(self.share[self.rank])


def values(batches):
    return [(batch["id"].tolist(), batch["x"].tolist()) for batch in batches]


def check_division_and_skipping():
    accelerator, rows = accelerator_with(), Calls(noisy, 21)
    setups = [
        (rows, {"batch_size": 2, "shuffle": True}),
        (rows, {"batch_size": 2, "shuffle": True, "num_workers": 1, "persistent_workers": True}),
        (rows, {"batch_size": 2, "sampler": WeightedRandomSampler(SIZES, 21), "uneven": "drop"}),
        (rows, {"shuffle": True, "budget": Budget("t", 12, sizes=SIZES)}),
        (rows, {"batch_size": 2, "shuffle": True, "num_workers": "auto"}),
        (rows, {"batch_size": None, "shuffle": True}),
    ]
    for dataset, options in setups:
        plain, bare, *others = (
            NamedDataLoader(dataset, seed=3, ranks="auto", index="id", **options) for _ in range(4)
        )
        epochs = [values(plain) for _ in range(3)]
        loader, later = (prepare(accelerator, each) for each in others)
        assert accelerator.prepare(loader) is loader
        assert (len(loader), [values(loader) for _ in range(2)]) == (len(plain), epochs[:2])

        assert values(itertools.islice(loader, 2)) == epochs[2][:2]
        later.load_state_dict(loader.state_dict())
        assert values(later) == epochs[2][2:]

        for source, count in itertools.product((loader, bare), (2, len(plain) - 1, len(plain), 99)):
            rest = skip_first_batches(skip_first_batches(source, 1), count - 1)
            rest.set_epoch(1)
            assert len(rest) == len(epochs[1][count:])
            # Old releases of Accelerate cannot iterate any empty loader.
            assert not (len(rest) or IS_RECENT) or values(rest) == epochs[1][count:]
            source.set_epoch(2)
            assert values(source) == epochs[2]

    loader = prepare(accelerator, NamedDataLoader(Halves(accelerator), 2, ranks="auto"))
    whole = [batch.tolist() for batch in loader]
    assert [batch.tolist() for batch in skip_first_batches(loader, 1)] == whole[1:] != []


def gathered(accelerator, loader):
    tensors, objects = [], []
    for batch in loader:
        both = accelerator.gather_for_metrics({"rows": batch, "count": torch.tensor(len(batch))})
        assert both["count"].sum() == len(both["rows"])
        is_even = accelerator.gather_for_metrics(batch % 2 == 0)
        assert (is_even.dtype, is_even.tolist()) == (torch.bool, (both["rows"] % 2 == 0).tolist())
        tensors += both["rows"].tolist()
        objects += accelerator.gather_for_metrics(batch.tolist())
    assert tensors == objects
    return tensors


def check_gathering():
    accelerator, budget = accelerator_with(), Budget("t", 12, sizes=SIZES)

    def seen(dataset, *args, **options):
        loader = NamedDataLoader(dataset, *args, ranks="auto", **options)
        return gathered(accelerator, prepare(accelerator, loader))

    for length in (1, 7, 9):
        assert seen(range(length), 2) == list(range(length))
    # Training sees no copies either, and needs no gather_for_metrics for that.
    loader = prepare(accelerator, NamedDataLoader(range(17), 2, shuffle=True, ranks="auto"))
    assert sorted(gather_object(torch.cat(list(loader)).tolist())) == list(range(17))
    assert sorted(seen(range(21), budget=budget)) == list(range(21))
    assert sorted(seen(Halves(accelerator), 2)) == list(range(9))
    with warned():
        kept = seen(Calls(faulty, 11), 2, max_skipped=3, num_workers=1)
    assert kept == [0, 1, 4, 5, 6, 7, 8, 10]
    stock = accelerator.prepare(DataLoader(range(9), 2))
    assert torch.cat([accelerator.gather_for_metrics(b) for b in stock]).tolist() == [*range(9)]

    # Older releases refuse to even out batches that have no one size.
    for sizes, change in itertools.product(
        [SIZES, [12] * 5][: 1 + IS_RECENT], (upgrade, lambda x: x)
    ):
        accelerator = accelerator_with(even_batches=IS_RECENT)
        loader = NamedDataLoader(range(len(sizes)), budget=Budget("t", 12, sizes=sizes))
        found = gathered(accelerator, change(accelerator.prepare(loader)))
        assert sorted(found) == list(range(len(sizes)))


def check_refusals():
    accelerator = accelerator_with()
    for dataset in (range(8), Halves(accelerator)):
        loader = NamedDataLoader(dataset, 2, ranks="auto", index="id")
        for each in (accelerator, accelerator_with(dispatch_batches=False)):
            with pytest.raises(ValueError, match=r"ranks=, index=.*prepare\(accelerator, loader"):
                each.prepare(loader)
        for each in (loader, prepare(accelerator, loader)):
            with pytest.raises(ValueError, match=r"integrations\.skip_first_batches"):
                accelerate.skip_first_batches(each, 1)
        with pytest.raises(ValueError, match="divide it again"):
            upgrade(accelerator.prepare(DataLoader(dataset, 2)), ranks="auto")
        for setting in ("dispatch_batches", "split_batches"):
            with pytest.raises(ValueError, match=f"Set {setting}=False"):
                prepare(accelerator_with(**{setting: True}), loader)
    with pytest.raises(TypeError, match="not yet prepared"):
        prepare(accelerator, prepare(accelerator, loader))
    with pytest.raises(ValueError, match="0 or more"):
        skip_first_batches(loader, -1)
    if accelerator.num_processes > 1:
        with pytest.raises(ValueError, match="would read all the data"):
            prepare(accelerator, NamedDataLoader(range(8)))
        uneven = prepare(accelerator, NamedDataLoader(range(7), ranks="auto", uneven="keep"))
        with pytest.raises(ValueError, match="uneven='split' or 'drop'"):
            gathered(accelerator, uneven)
        uneven.end()
        dispatched = accelerator_with(dispatch_batches=True).prepare(DataLoader(range(8), 2))
        with pytest.raises(ValueError, match="leave out good samples"):
            upgrade(dispatched, max_skipped=1)


def check_options_that_accelerate_divides():
    for dispatches in (False, True):
        accelerator = accelerator_with(dispatch_batches=dispatches)
        stock = DataLoader(Calls(noisy, 24), 2, shuffle=True)
        loader = upgrade(accelerator.prepare(stock), seed=3, index="id")
        epochs = [values(loader) for _ in range(3)]
        rest = skip_first_batches(loader, 2)
        rest.set_epoch(1)
        assert values(rest) == epochs[1][2:]
        ids = torch.tensor([ids for ids, _ in epochs[1]]).flatten()
        assert sorted(accelerator.gather(ids).tolist()) == list(range(24))


def check_all():
    with warned() as texts:
        check_division_and_skipping()
        check_gathering()
        check_refusals()
        check_options_that_accelerate_divides()
    assert texts == []


def test_one_process():
    check_all()
