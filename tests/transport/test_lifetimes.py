"""A batch is the user's: nothing that refers to its memory ever sees it change."""

import gc
import multiprocessing
import os
import random
import time

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from namedloader import NamedDataLoader, unnamed
from support import LARGE, Calls, filled

pytestmark = pytest.mark.usefixtures("source")


def _array_then_shared(batch):
    array = batch.numpy()
    batch.share_memory_()
    return array


ALIASES = {
    "batch": lambda batch: batch,
    "view": lambda batch: batch[0, 5:],
    "detach": lambda batch: batch.detach(),
    "numpy": lambda batch: batch.numpy(),
    "dlpack": lambda batch: np.from_dlpack(unnamed(batch)),
    "dlpack in torch": lambda batch: torch.from_dlpack(unnamed(batch)),
    "storage": lambda batch: batch.untyped_storage(),
    "set_": lambda batch: torch.empty(0).set_(batch.untyped_storage()),
    "numpy, then share_memory_": _array_then_shared,
}


def is_intact(kept):
    alias, value = kept
    if isinstance(alias, torch.UntypedStorage):
        alias = torch.empty(0).set_(alias)
    return bool((np.asarray(alias) == value).all())


class Reader:
    """A forked child that holds what its parent held, and looks at it later."""

    def __init__(self, kept):
        self.go, theirs = multiprocessing.Pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                theirs.recv()
                os._exit(0 if all(map(is_intact, kept)) else 1)
            finally:
                os._exit(2)

    def found_all_intact(self):
        self.go.send(None)
        return os.waitpid(self.pid, 0)[1] == 0


class Keeper(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.kept, self.readers, self.loader, self.batches = [], [], None, None

    @initialize(persistent=st.booleans())
    def start(self, persistent):
        options = {"num_workers": 2, "prefetch_factor": 1, "persistent_workers": persistent}
        self.loader = NamedDataLoader(Calls(filled, 30), shuffle=True, **options)
        self.start_epoch()

    @precondition(lambda self: self.loader is not None)
    @rule()
    def start_epoch(self):
        self.batches = iter(self.loader)

    @precondition(lambda self: self.batches is not None)
    @rule(aliases=st.lists(st.sampled_from([None, *ALIASES]), min_size=1, max_size=8))
    def take(self, aliases):
        for alias, batch in zip(aliases, self.batches, strict=False):
            if alias is not None:
                self.kept.append((ALIASES[alias](batch), batch[0, 0].item()))

    @precondition(lambda self: self.batches is not None)
    @rule()
    def churn(self):
        self.take([None] * 8)

    @precondition(lambda self: self.kept)
    @rule(place=st.integers(0, 99))
    def drop(self, place):
        del self.kept[place % len(self.kept)]

    @precondition(lambda self: self.kept)
    @rule()
    def fork_and_drop_all(self):
        self.readers.append(Reader(self.kept))
        self.kept = []

    @precondition(lambda self: self.loader is not None and len(self.kept) > 5)
    @rule()
    def drop_the_loader(self):
        self.loader = self.batches = None

    @precondition(lambda self: self.loader is None)
    @rule(persistent=st.booleans())
    def start_again(self, persistent):
        self.start(persistent)

    @invariant()
    def kept_data_is_unchanged(self):
        assert all(map(is_intact, self.kept))

    def teardown(self):
        self.loader = self.batches = None
        verdicts = [reader.found_all_intact() for reader in self.readers]
        assert all(verdicts)
        self.kept_data_is_unchanged()
        self.kept = []


def test_kept_data_never_changes():
    run_state_machine_as_test(Keeper, settings=settings(max_examples=20, stateful_step_count=15))


@pytest.mark.parametrize("alias", ALIASES)
def test_each_kind_of_alias_holds_its_block(alias):
    batches = iter(NamedDataLoader(Calls(filled, 30), num_workers=1))
    kept = ALIASES[alias](next(batches)), 0
    gc.collect()
    assert sum(1 for _ in batches) == 29
    assert is_intact(kept)


def test_a_child_keeps_its_view_after_the_parent_lets_go():
    batches = iter(NamedDataLoader(Calls(filled, 30), num_workers=1))
    reader = Reader([(next(batches), 0)])
    assert sum(1 for _ in batches) == 29
    assert reader.found_all_intact()


def mapped_blocks(pid="self"):
    with open(f"/proc/{pid}/maps") as maps:
        lines = [line for line in maps if "memfd:namedloader" in line or "/dev/shm/nl" in line]
    spans = [line.split()[0].split("-") for line in lines]
    return [int(end, 16) - int(start, 16) for start, end in spans]


def blocks_in_a_forked_child():
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(len(mapped_blocks()))
    )
    child.start()
    child.join()
    return child.exitcode


def test_a_child_does_not_keep_idle_blocks():
    batches = iter(NamedDataLoader(Calls(filled, 30), num_workers=1))
    for _ in range(10):
        next(batches)
    assert mapped_blocks()
    assert blocks_in_a_forked_child() == 0
    assert next(batches)[0, 0] == 10


def test_a_child_does_not_keep_batches_that_have_arrived_early(tmp_path):
    def marked(index):
        (tmp_path / str(index)).touch()
        return filled(index)

    batches = iter(NamedDataLoader(Calls(marked, 30), num_workers=1, prefetch_factor=6))
    for expected in range(16):
        while not (tmp_path / str(expected + 5)).exists():
            time.sleep(0.01)
        assert next(batches)[0, 0] == expected
        assert blocks_in_a_forked_child() == 0


def test_blocks_are_reused():
    addresses = {batch.data_ptr() for batch in NamedDataLoader(Calls(filled, 200), num_workers=2)}
    assert len(addresses) <= 8


def test_keeping_the_labels_costs_only_the_labels():
    dataset = Calls(lambda i: (filled(i), i), 200)
    labels, most = [], 0
    for image, label in NamedDataLoader(dataset, 2, num_workers=2):
        labels.append(label)
        most = max(most, sum(mapped_blocks()) / image.nbytes)
    del image
    assert most <= 12
    assert mapped_blocks() == []
    assert sum(label.untyped_storage().nbytes() for label in labels) == 200 * 8


def test_keeping_a_large_field_does_not_keep_its_neighbour():
    dataset = Calls(lambda i: (torch.ones(30 * LARGE), filled(i)), 10)
    masks = [mask for _, mask in NamedDataLoader(dataset, num_workers=1)]
    assert sum(mapped_blocks()) <= 2 * sum(mask.nbytes for mask in masks)


def test_keeping_everything_holds_few_blocks():
    batches = list(NamedDataLoader(Calls(filled, 300), num_workers=2))
    assert all(is_intact((batch, i)) for i, batch in enumerate(batches))
    assert 0 < len(mapped_blocks()) <= 20


def test_memory_follows_the_size_of_batches_down():
    sizes = [100 * LARGE] * 4 + [LARGE] * 60
    loader = NamedDataLoader(Calls(lambda i: torch.ones(sizes[i]), len(sizes)), num_workers=1)
    totals = [sum(mapped_blocks()) for _ in loader]
    assert totals[-1] <= 2 * 4 * (4 * LARGE)


def test_memory_is_bounded_when_sizes_keep_changing():
    sizes = random.Random(0).choices(range(LARGE, 20 * LARGE), k=300)
    loader = NamedDataLoader(Calls(lambda i: torch.ones(sizes[i]), len(sizes)), num_workers=2)
    assert max(sum(mapped_blocks()) for _ in loader) <= 2 * 6 * 4 * max(sizes)


@pytest.mark.parametrize("persistent", [False, True])
def test_epochs_leak_nothing(persistent):
    loader = NamedDataLoader(Calls(filled, 12), num_workers=2, persistent_workers=persistent)
    counts = []
    for epoch in range(20):
        for i, _ in enumerate(loader):
            if i == epoch:
                break
        counts.append((len(mapped_blocks()), len(os.listdir("/proc/self/fd"))))
    assert max(blocks for blocks, _ in counts) <= 8
    assert counts[-1][1] <= counts[0][1]


ARRIVALS = {
    "small": lambda i: torch.full((1000,), i),
    "lent, and then copied": lambda i: torch.full((LARGE,), i),
    "bfloat16, seen as integers": lambda i: torch.full((1000,), i).short().view(torch.bfloat16),
    "strided": lambda i: torch.full((40, 30), i).T,
    "with an attribute": lambda i: tagged(torch.full((1000,), i)),
}


def tagged(tensor):
    tensor.unit = "mm"
    return tensor


@pytest.mark.parametrize("way", ARRIVALS)
def test_an_array_outlasts_its_batch_going_on_a_queue(way):
    queue, kept = multiprocessing.SimpleQueue(), []
    for batch in NamedDataLoader(Calls(ARRIVALS[way], 30), None, num_workers=1):
        kept.append((batch.view(torch.int16) if batch.is_floating_point() else batch).numpy())
        queue.put(batch)
        queue.get()
    assert [np.unique(array).tolist() for array in kept] == [[i] for i in range(30)]
