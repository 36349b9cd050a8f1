"""A plain stream on three real ranks. This file is also the script that they run."""

import copy
import dataclasses
import gc
import itertools
import os
import tempfile
import threading
import warnings
from pathlib import Path

import pytest
import torch
from launching import gathered, launch, run_scenarios
from torch import distributed, nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from namedloader import NamedDataLoader, Shards, named, names_of
from support import identity, warned

PERSISTENT = {"num_workers": 2, "persistent_workers": True}
WAYS = [{}, PERSISTENT]


class Numbers(IterableDataset):
    """Rank r gives `lengths[r]` numbers from 100 r on, in pairs that go to the workers in turn."""

    def __init__(self, lengths, sample=identity):
        self.rank, self.sample = int(os.environ["RANK"]), sample
        self.length = lengths[self.rank]

    def __iter__(self):
        info = get_worker_info()
        for i in range(self.length):
            if info is None or i // 2 % info.num_workers == info.id:
                yield self.sample(100 * self.rank + i)


def loader_of(lengths, sample=identity, **options):
    return NamedDataLoader(Numbers(lengths, sample), 2, ranks="auto", **options)


def own(count):
    return list(range(100 * distributed.get_rank(), 100 * distributed.get_rank() + count))


def ddp_step():
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    return lambda values: model(values.float()[:, None]).sum().backward()


def ranks_end_together():
    step = ddp_step()
    cases = [(3, 9, 6), (0, 4, 1), (0, 0, 0), (2, 41, 1), (19, 2, 8)]
    for lengths, way in [*((case, {}) for case in cases), (cases[3], PERSISTENT)]:
        numbers = [100 * rank + n for rank, length in enumerate(lengths) for n in range(length)]
        # The ranks do not wait for each other at the first step, so an empty one gets filler there.
        batches = sum(max(-(-length // 2), any(lengths)) for length in lengths)
        for uneven, count in (("split", -(-batches // 3)), ("drop", batches // 3)):
            loader = loader_of(lengths, uneven=uneven, index="id", **way)
            for _ in range(2):
                real, sizes = [], []
                with warned() as texts:
                    for values, index in loader:
                        step(values)
                        real += values[index >= 0].tolist()
                        sizes.append(int((index >= 0).sum()))
                assert (len(sizes), texts) == (count, [])
                assert sizes.count(1) <= 1
                seen = sorted(itertools.chain(*gathered(real)))
                assert len(set(seen)) == len(seen) > len(numbers) - 6
                assert uneven == "drop" or seen == numbers


def kept_ranks_differ():
    model, lengths = nn.parallel.DistributedDataParallel(nn.Linear(1, 1)), (3, 9, 0)
    found = []
    with model.join():
        for values in loader_of(lengths, uneven="keep"):
            model(values.float()[:, None]).sum().backward()
            found += values.tolist()
    assert found == own(lengths[distributed.get_rank()])


@dataclasses.dataclass
class Record:
    x: object
    id: object = None


class Opaque:
    def __init__(self, samples):
        self.samples = samples


def filler_is_like_a_batch():
    def record(number):
        return Record(named(torch.full((3,), number), "c"))

    first, second = loader_of((0, 4, 4), record, index="id")
    assert (type(first), names_of(first.x)) == (Record, ("batch", "c"))
    assert first.x.data_ptr() != second.x.data_ptr()
    assert gathered(second.id.tolist()) == [[-1, -1], [2, 3], [2, 3]]
    assert [len(batch.samples) for batch in loader_of((0, 4, 2), collate_fn=Opaque)] == [2, 2]


def filler_that_cannot_be_sent():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* has left the loop")
        try:
            outcome = len(list(loader_of((2, 8, 8), collate_fn=lambda _: threading.Lock())))
        except RuntimeError as error:
            outcome = str(error)
    assert "cannot be pickled" in gathered(outcome)[0]


def the_same_samples_are_an_error():
    def steps(sample, **options):
        loader = loader_of((12, 12, 12), sample, **options)
        return len(list(loader)), len(list(loader))

    for options in ({}, {"index": "id"}, {"uneven": "drop", **PERSISTENT}):
        with pytest.raises(RuntimeError, match="ranks 0 and 2 the same samples"):
            steps(lambda n: n % 200, **options)
        expected = steps(identity, **options)
        assert steps(lambda n: 7, **options) == expected
        assert steps(lambda n: n if n % 100 > 1 else 0, **options) == expected
    with pytest.raises(RuntimeError, match="the same samples"):
        list(NamedDataLoader(Unsplit(), 2, ranks="auto"))


class Unsplit(IterableDataset):
    def __iter__(self):
        return iter(range(8))


def by_break(loader, step):
    for count, values in enumerate(loader, 1):
        step(values)
        if count == 2:
            break


def by_exception(loader, step):
    with pytest.raises(ZeroDivisionError):
        for count, values in enumerate(loader, 1):
            step(values)
            1 / (count - 2)


def one_rank_leaves():
    step, rank = ddp_step(), distributed.get_rank()
    leavings = [(by_break, 2), (by_exception, 2)]
    cases = [*itertools.product(leavings, [{}], [False, True]), (leavings[0], PERSISTENT, True)]
    for (leave, count), way, meets in cases:
        loader = loader_of((8, 8, 8), **way)
        with warned() as texts:
            if rank == 1:
                leave(loader, step)
            else:
                assert len([step(values) for values in loader]) == count
        assert ["has left the loop" in text for text in texts] == [True] * (rank != 1)
        if meets:
            distributed.barrier()
        assert [n for values in loader if not step(values) for n in values.tolist()] == own(8)


def one_stream_raises():
    for way in WAYS:
        found = []
        try:
            for values in loader_of((8, 8, 8), lambda n: n + 0 // (n - 104), **way):
                found.append(values)
        except ZeroDivisionError:
            assert gathered(None) == [2, None, 2]  # While the traceback is alive.
        else:
            gathered(len(found))


def a_rank_keeps_the_iterator_that_it_has_left():
    for way in WAYS:
        loader = loader_of((8, 8, 8), **way)
        batches = iter(loader)
        taken = list(itertools.islice(batches, 2 if distributed.get_rank() == 1 else None))
        assert (len(taken), len(list(loader))) == (2, 4)
        del batches, loader
        gc.collect()
        distributed.barrier()


def a_rank_drops_its_loader_within_a_step():
    loader = loader_of((8, 8, 8))
    batches = iter(loader)
    next(batches), next(batches)
    if distributed.get_rank() == 1:
        del loader, batches
        gc.collect()
        distributed.barrier()
    else:
        distributed.barrier()
        assert list(batches) == []


def every_rank_peeks():
    for way in WAYS:
        loader = loader_of((8, 8, 6), **way)
        with warned() as texts:
            next(iter(loader)), iter(loader)
            assert len(list(loader)) == 4
            if "persistent_workers" not in way:
                assert len([next(iter(loader)) for _ in loader]) == 4
        assert texts == []


def one_rank_peeks():
    step = ddp_step()
    for way in WAYS:
        loader = loader_of((8, 4, 0), index="id", **way)
        if distributed.get_rank() == 1:
            next(iter(loader))
        distributed.barrier()
        real = [
            n for values, index in loader if not step(values) for n in values[index >= 0].tolist()
        ]
        assert sorted(itertools.chain(*gathered(real))) == [*range(8), *range(100, 104)]


def a_checkpoint_after_one_rank_has_left_loses_nothing():
    def make():
        corpus = Shards(
            [f"{n:03}" for n in range(0, 240, 10)], lambda name: range(int(name), int(name) + 10)
        )
        return NamedDataLoader(corpus, 5, ranks="auto")

    loader, later = make(), make()
    with warned():
        seen = list(itertools.islice(loader, 5 if distributed.get_rank() == 0 else None))
    later.load_state_dict(gathered(loader.state_dict()))
    numbers = torch.cat([*seen, *later]).tolist()
    assert sorted(itertools.chain(*gathered(numbers))) == list(range(240))


def a_workers_death_keeps_the_ranks_in_step():
    def sample(number):
        if number == 105 and not mark.exists():
            mark.touch()
            os._exit(1)
        return number

    with tempfile.TemporaryDirectory() as folder, warned():
        mark, step, found = Path(folder, "died"), ddp_step(), []
        batches = iter(loader_of((8, 8, 8), sample, num_workers=2))
        while len(found) < 8:
            try:
                step(values := next(batches))
                found += values.tolist()
            except RuntimeError as error:
                assert "exited unexpectedly" in str(error)
        assert (found, list(batches), mark.exists()) == (own(8), [], distributed.get_rank() == 1)


def a_large_first_batch_serves_as_filler():
    (batch,) = loader_of((0, 2, 0), lambda number: torch.full((1_500_000,), float(number)))
    assert batch.amin(1).tolist() == batch.amax(1).tolist() == [100, 101]


def resuming_at_every_step():
    def steps(batches):
        return [values[index >= 0].tolist() for values, index in batches]

    for way, uneven in [({}, "pad"), ({}, "drop"), (PERSISTENT, "pad")]:
        options = {"index": "id", "uneven": uneven, **way}
        loader, states, expected = loader_of((3, 15, 0 if way else 6), **options), [], []
        for batch in loader:
            expected += steps([batch])
            states.append(copy.deepcopy(loader.state_dict()))
        for count, state in list(enumerate(states, 1))[:: 2 if way else 1]:
            resumed = loader_of((3, 15, 0 if way else 6), **options)
            resumed.load_state_dict(state)
            rest = steps(resumed)
            seen = [n for each in gathered(expected[:count] + rest) for step in each for n in step]
            assert len(set(seen)) == len(seen) >= 18 + (0 if way else 6) - 5 * (uneven == "drop")
            assert steps(resumed) == expected


def resuming_from_rank_0s_state():
    loader, resumed = loader_of((8, 8, 8)), loader_of((8, 8, 8))
    assert len(list(itertools.islice(loader, 3))) == 3
    resumed.load_state_dict(gathered(loader.state_dict())[0])
    with warned():
        assert [number for values in resumed for number in values.tolist()] == own(8)[6:]
    loader = loader_of((2, 8, 8))
    assert len(list(itertools.islice(loader, 3))) == 3
    state = gathered(loader.state_dict())[0]
    if distributed.get_rank() > 0:
        with pytest.raises(ValueError, match="stream had ended"):
            loader.load_state_dict(state)


class Sized(Numbers):
    def __len__(self):
        return self.length


def filler_does_not_count_against_a_length():
    loader = NamedDataLoader(Sized((1, 4, 4)), ranks="auto")
    with warned() as texts:
        assert len(list(loader)) == 3
    assert texts == []


def a_discarded_loader_does_not_harm_the_workers_of_torchs_loader():
    gc.disable()  # The discarded loaders are then still there at the fork.
    for _ in range(3):
        cycle = [loader_of((4, 4, 4))]
        assert len(list(cycle[0])) == 2
        cycle.append(cycle)
    del cycle
    options = {"multiprocessing_context": "fork", "worker_init_fn": lambda _: gc.collect()}
    stock = DataLoader(range(4), 4, num_workers=1, timeout=30, **options)
    assert [batch.tolist() for batch in stock] == [[0, 1, 2, 3]]
    gc.enable()


SCENARIOS = [
    ranks_end_together,
    kept_ranks_differ,
    filler_is_like_a_batch,
    filler_that_cannot_be_sent,
    the_same_samples_are_an_error,
    one_rank_leaves,
    one_stream_raises,
    a_rank_keeps_the_iterator_that_it_has_left,
    a_rank_drops_its_loader_within_a_step,
    a_discarded_loader_does_not_harm_the_workers_of_torchs_loader,
    every_rank_peeks,
    one_rank_peeks,
    a_checkpoint_after_one_rank_has_left_loses_nothing,
    a_workers_death_keeps_the_ranks_in_step,
    a_large_first_batch_serves_as_filler,
    resuming_at_every_step,
    resuming_from_rank_0s_state,
    filler_does_not_count_against_a_length,
]


@pytest.mark.slow
def test_on_three_ranks():
    launch(__file__, 3)


def test_with_no_process_group():
    with warned() as texts:
        assert len(list(NamedDataLoader(Unsplit(), 2, ranks=(0, 2)))) == 4
        list(NamedDataLoader(Unsplit(), 2, ranks=(0, 2), uneven="keep"))
        list(NamedDataLoader(Unsplit(), 2, ranks="auto"))
    assert ["no process group" in text for text in texts] == [True]


if __name__ == "__main__":
    gc.freeze()  # Some scenarios collect garbage, which need not walk all that is imported.
    early = NamedDataLoader(Numbers((2, 4, 6)), 2, ranks="auto", **PERSISTENT)
    with warned():
        next(iter(early))

    def workers_older_than_the_group():
        assert len(list(early)) == 2

    run_scenarios([workers_older_than_the_group, *SCENARIOS])
