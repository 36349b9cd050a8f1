"""A run that is stopped and resumed gives what an unbroken one does."""

import copy
import io
import itertools
import json
import multiprocessing
import pickle
import random
import runpy
import threading

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from torch.utils import data

from namedloader import Budget, NamedDataLoader
from support import ROOT, Calls, identity, ids, warned

pytestmark = pytest.mark.filterwarnings("ignore:to find its place")
LENGTH = 11


def noisy(index):
    return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()])


def share(length):
    info = data.get_worker_info()
    # Uneven, so that one worker's stream ends before another's.
    return list(range(length)) if info is None else list(range(length))[info.id :: info.id + 2]


class Plain(data.IterableDataset):
    def __iter__(self):
        items = share(LENGTH)
        random.shuffle(items)
        yield from items


class Stateful(data.IterableDataset):
    """Each epoch differs, and its state is reset as it ends."""

    def __init__(self):
        self.at = self.lap = 0

    def __iter__(self):
        items = share(LENGTH)
        while self.at < len(items):
            self.at += 1
            yield items[self.at - 1] + 100 * self.lap
        self.at, self.lap = 0, self.lap + 1

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class StatefulSampler(Stateful):
    def __iter__(self):
        order = random.Random(self.lap).sample(range(LENGTH), LENGTH)
        while self.at < LENGTH:
            self.at += 1
            yield order[self.at - 1]
        self.at, self.lap = 0, self.lap + 1


class InChunks:
    """Draws from NumPy's global generator throughout the epoch."""

    def __iter__(self):
        for start in range(0, LENGTH, 4):
            yield np.random.permutation(range(start, min(start + 4, LENGTH))).tolist()


class OwnGenerator:
    def __init__(self):
        self.generator = np.random.default_rng(3)

    def __iter__(self):
        return iter(self.generator.permutation(LENGTH).tolist())


class CountsEpochs:
    def __init__(self):
        self.calls = 0

    def __iter__(self):
        self.calls += 1
        yield from random.Random(self.calls).sample(range(LENGTH), LENGTH)


ITEMS = range(LENGTH)
SETUPS = {
    "in order": lambda: (ITEMS, {"batch_size": 2, "drop_last": True}),
    "shuffled": lambda: (ITEMS, {"batch_size": 3, "shuffle": True}),
    "unbatched": lambda: (ITEMS, {"batch_size": None, "shuffle": True}),
    "generator": lambda: (ITEMS, {"shuffle": True, "generator": torch.Generator().manual_seed(1)}),
    "weighted": lambda: (ITEMS, {"sampler": data.WeightedRandomSampler([1] * LENGTH, 7)}),
    "distributed": lambda: (ITEMS, {"sampler": data.DistributedSampler(ITEMS, 2, 1)}),
    "lazy": lambda: (ITEMS, {"batch_sampler": InChunks()}),
    "own generator": lambda: (ITEMS, {"batch_size": 2, "sampler": OwnGenerator()}),
    "counting": lambda: (ITEMS, {"batch_size": 2, "sampler": CountsEpochs()}),
    "stateful sampler": lambda: (ITEMS, {"batch_size": 3, "sampler": StatefulSampler()}),
    "budget": lambda: (ITEMS, {"shuffle": True, "budget": Budget("t", 12, sizes=ITEMS)}),
    "seeded": lambda: (Calls(noisy, LENGTH), {"batch_size": 2, "shuffle": True, "seed": 7}),
    "seeded stream": lambda: (Plain(), {"batch_size": 2, "seed": 7}),
    "stateful stream": lambda: (Stateful(), {"batch_size": 2}),
    "stream": lambda: (Plain(), {"batch_size": 2}),
}
EPOCHS = 3


def seed_all(seed):
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(json.loads(json.dumps(state)), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def begin(loader, epoch):
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(epoch)
    return iter(loader)


class Resumer(RuleBasedStateMachine):
    def __init__(self, setup):
        super().__init__()
        self.setup, self.loader, self.batches = setup, None, None

    def make(self, workers):
        dataset, options = SETUPS[self.setup]()
        if workers:
            options |= {"num_workers": workers, "persistent_workers": self.persistent}
            if self.threads and not {"seed"} & set(options) and "stream" not in self.setup:
                options["worker_method"] = "thread"
        return NamedDataLoader(dataset, **options)

    @initialize(
        workers=st.sampled_from([0, 0, 1, 2]), persistent=st.booleans(), threads=st.booleans()
    )
    def start(self, workers, persistent, threads):
        # Without seed=, a persistent worker's generator is not restored between epochs.
        self.persistent = persistent and self.setup != "stream"
        self.workers, self.threads = workers, threads
        seed_all(0)
        unbroken = self.make(workers)
        self.expected = [
            [torch.as_tensor(b).tolist() for b in begin(unbroken, e)] for e in range(EPOCHS)
        ]
        seed_all(0)
        self.loader, self.epoch, self.at = self.make(workers), 0, 0

    @rule(count=st.integers(0, 7))
    def take(self, count):
        for _ in range(count):
            if self.epoch == EPOCHS:
                return
            if self.batches is None:
                self.batches = begin(self.loader, self.epoch)
            batch, expected = next(self.batches, None), self.expected[self.epoch]
            if batch is None:
                assert self.at == len(expected)
                self.batches, self.epoch, self.at = None, self.epoch + 1, 0
            else:
                assert torch.as_tensor(batch).tolist() == expected[self.at]
                self.at += 1

    @rule(workers=st.integers(0, 2), noise=st.integers(1, 9))
    def resume(self, workers, noise):
        state, had_workers = through_a_file(self.loader.state_dict()), self.loader.num_workers
        # Stock's own draws depend on whether workers persist, and so on whether there are any.
        if "stream" in self.setup or (self.persistent and bool(workers) != bool(self.workers)):
            workers = self.workers
        self.batches = self.loader = None
        seed_all(noise)  # As in a new process.
        self.loader = self.make(workers)
        self.loader.load_state_dict(state)
        again = through_a_file(self.loader.state_dict())
        # A state has a position for each worker's copy of the dataset.
        assert again == state or workers != had_workers

    def teardown(self):
        if self.loader is not None:
            self.take(99)
        self.batches = self.loader = None


@pytest.mark.long
@pytest.mark.parametrize("setup", SETUPS)
def test_stopping_anywhere(setup):
    chosen = settings(max_examples=10, stateful_step_count=8)
    run_state_machine_as_test(lambda: Resumer(setup), settings=chosen)


def resumed(make, count):
    """The first `count` batches of one loader, and the rest from another."""
    loader, later = make(), make()
    first = list(itertools.islice(loader, count))
    later.load_state_dict(loader.state_dict())
    return first, list(later)


def test_finished_samples_are_not_read_again():
    read = []
    first, rest = resumed(lambda: NamedDataLoader(Calls(lambda i: read.append(i) or i, 9), 2), 3)
    assert read == torch.cat(first + rest).tolist() == list(range(9))


def test_out_of_order():
    go = multiprocessing.Event()
    dataset = Calls(lambda i: (i or go.wait(60), i)[1], 8)
    loader = NamedDataLoader(dataset, num_workers=2, in_order=False)
    batches = iter(loader)
    first, state = [next(batches), next(batches)], loader.state_dict()
    go.set()
    later = NamedDataLoader(dataset)
    later.load_state_dict(state)
    assert (ids(first), ids(later)) == ([[1], [3]], [[0], [2], [4], [5], [6], [7]])


def test_only_a_stream_without_state_is_replayed(workers):
    with warned() as texts:
        resumed(lambda: NamedDataLoader(Stateful(), 2, num_workers=workers), 2)
    assert texts == []
    with warned() as texts:
        resumed(lambda: NamedDataLoader(Plain(), 2, num_workers=workers), 2)
    assert len(texts) == 1
    assert "read again from its start" in texts[0]


class Tally(Calls):
    count = 0

    def __getitem__(self, index):
        self.count += 1
        return self.count

    state_dict, load_state_dict = (lambda self: {"count": self.count}), Stateful.load_state_dict


def test_a_map_style_dataset_is_asked_in_each_worker():
    first, rest = resumed(lambda: NamedDataLoader(Tally(None, 7), None, num_workers=2), 3)
    assert first + rest == [1, 1, 2, 2, 3, 3, 4]


def test_a_state_that_cannot_be_had_stops_nothing(workers):
    class Locked(Stateful):
        def state_dict(self):
            return {"lock": threading.Lock()}

    first, rest = resumed(lambda: NamedDataLoader(Locked(), 2, num_workers=workers), 1)
    assert ids(first + rest) == ids(NamedDataLoader(Locked(), 2, num_workers=workers))


def test_a_sampler_that_cannot_repeat_itself_gets_a_warning():
    class Fickle:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(1000).tolist())

    with pytest.raises(RuntimeError, match="did not repeat its order"):
        resumed(lambda: NamedDataLoader(range(1000), 10, sampler=Fickle()), 2)


def test_a_batch_that_failed_is_tried_again():
    loader, later = NamedDataLoader(Calls(lambda i: 1 // (i - 2), 4)), NamedDataLoader(range(4))
    with pytest.raises(ZeroDivisionError):
        list(loader)
    later.load_state_dict(loader.state_dict())
    assert ids(later) == [[2], [3]]


def test_resuming_leaves_the_global_generator_to_the_program():
    def run(stop):
        torch.manual_seed(0)
        loader, seen = NamedDataLoader(range(6), 2, shuffle=True), []
        for _ in range(2):
            batches = iter(loader)
            while (batch := next(batches, None)) is not None:
                seen += [batch.tolist(), torch.rand(()).item()]
                if len(seen) == stop:
                    state, generator = loader.state_dict(), torch.get_rng_state()
                    loader = NamedDataLoader(range(6), 2, shuffle=True)
                    loader.load_state_dict(state)
                    torch.set_rng_state(generator)
                    batches = iter(loader)
        return seen

    assert run(2) == run(6) == run(None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: (range(9), 2, state), "dataset length is 8, but here it is 9"),
        (lambda state: (range(8), 4, state), "batch size is 2, but here it is 4"),
        (lambda state: (Plain(), 2, state), "kind of dataset"),
        (lambda state: (range(8), 2, state | {"version": 4}), "version 4.*upgrade"),
        (lambda state: (range(8), 2, {"_num_yielded": 3}), "no version"),
        (lambda state: (range(8), 2, {"version": 1}), "incomplete"),
    ],
)
def test_a_state_that_does_not_fit(change, message):
    dataset, batch_size, state = change(NamedDataLoader(range(8), 2).state_dict())
    with pytest.raises(ValueError, match=message):
        NamedDataLoader(dataset, batch_size).load_state_dict(state)


def test_a_stream_needs_its_number_of_workers():
    loader = NamedDataLoader(Plain(), num_workers=2)
    next(iter(loader))
    with pytest.raises(ValueError, match=r"number of workers.* is 2, but here it is 1"):
        NamedDataLoader(Plain()).load_state_dict(loader.state_dict())


def test_states_of_version_1_still_resume():
    folder = ROOT / "tests" / "data"
    makers = runpy.run_path(str(folder / "write_state_1.py"))["LOADERS"]
    for name, stored in torch.load(folder / "state_1.pt", weights_only=True).items():
        loader = makers[name]()
        loader.load_state_dict(stored["state"])
        assert ids(loader) == stored["rest"]


def test_a_loader_that_has_run_can_be_copied():
    loader = NamedDataLoader([1, None, 3], max_skipped=1, collate_fn=identity)
    with pytest.warns(UserWarning, match="skipped"):
        list(loader)
    for clone in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert clone.state_dict() == loader.state_dict()


def two_epochs(shuffle=True, **options):
    loader = NamedDataLoader(Calls(noisy, 6), 2, shuffle, **options)
    return ids(loader), ids(loader)


def test_a_seed_decides_all_and_disturbs_nothing(monkeypatch):
    seed_all(1)
    expected = noisy(0)
    seed_all(1)
    first, second = two_epochs(seed=3)
    assert torch.equal(noisy(0), expected)
    assert first != second
    assert len({value for batch in first for row in batch for value in row[1:]}) == 18
    for options in ({"num_workers": 1}, {"num_workers": 3, "persistent_workers": True}):
        assert two_epochs(seed=3, **options) == (first, second)
    assert two_epochs(seed=4)[0] != first

    theirs = torch.tensor(two_epochs(False, seed=3)[0])
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    ours = torch.tensor(two_epochs(False, seed=3)[0])
    assert torch.equal(ours[..., 0], theirs[..., 0])
    assert (ours[..., 1:] != theirs[..., 1:]).all()


def test_with_a_seed_free_workers_go_on_past_a_slow_batch():
    later_is_read = multiprocessing.Event()

    def sample(index):
        if index == 9:
            later_is_read.set()
        return index or int(not later_is_read.wait(30))

    assert list(NamedDataLoader(Calls(sample, 12), None, num_workers=2, seed=0)) == list(range(12))


def test_a_subclass_may_have_its_own_seed_and_budget():
    class Own(NamedDataLoader):
        budget = property(lambda self: "mine")

        def __init__(self, dataset):
            self.seed = "before"
            super().__init__(dataset, 2, shuffle=True)
            self.max_skipped = self.as_list = "after"

    loader = Own(range(6))
    torch.manual_seed(0)
    ours = ids(loader)
    torch.manual_seed(0)
    assert ours == ids(data.DataLoader(range(6), 2, shuffle=True))
    assert (loader.seed, loader.budget, loader.max_skipped) == ("before", "mine", "after")
