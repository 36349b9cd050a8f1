"""Whatever a program does with a loader, in whatever order, it gets what a plain model gives."""

import itertools
import json
import sys

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from resume.sources import (
    LENGTH,
    Endless,
    OwnIterator,
    Restarting,
    SlowEndless,
    Stateless,
    loaded,
    state_after,
)
from torch.utils.data import DataLoader, get_worker_info

from interrupts import strike
from namedloader import NamedDataLoader
from support import ids

pytestmark = pytest.mark.filterwarnings("ignore:to find its place", "ignore:the loaded state is")
STREAMS = {cls.__name__: cls for cls in (Endless, SlowEndless, Restarting, OwnIterator, Stateless)}


def shuffled(**options):
    return NamedDataLoader(range(LENGTH), 2, shuffle=True, seed=0, **options)


class Program(RuleBasedStateMachine):
    """The model is `rest`, the batches that the open epoch has yet to give, and two counts."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.is_endless = kind, "Endless" in kind
        self.batches = self.rest = self.saved = None
        self.epochs = self.read = 0
        self.before = None  # The model before the latest iter(), while that may turn out a peek.
        self.follows_peek = False

    def make(self):
        if self.kind == "rows":
            return shuffled(**self.options)
        return NamedDataLoader(STREAMS[self.kind](), 2, **self.options)

    @initialize(workers=st.sampled_from([0, 0, 0, 2]), persistent=st.booleans())
    def start(self, workers, persistent):
        has_workers = workers and not self.is_endless
        self.options = {"num_workers": 2, "persistent_workers": persistent} if has_workers else {}
        self.loader, self.is_resuming = self.make(), False
        if not self.is_endless:
            self.share = ids(DataLoader(Stateless(), 2, num_workers=2 if has_workers else 0))

    def new_epoch(self):
        self.epochs += 1
        if self.is_endless:
            return [[n, n + 1] for n in range(self.read, self.read + 200, 2)]
        if self.kind != "rows":
            return self.share
        unbroken = shuffled()
        return [ids(unbroken) for _ in range(self.epochs)][-1]

    def expect(self, batch):
        assert (None if batch is None else batch.tolist()) == (self.rest[0] if self.rest else None)
        self.read, self.taken, self.is_interrupted = self.read + 2, self.taken + 1, False
        self.rest = self.rest[1:] if self.rest else None
        self.is_resuming = False
        if self.rest is None:
            self.batches = None

    @precondition(lambda self: self.batches is None)
    @rule()
    def iterate(self):
        if self.before is not None:
            self.forgive_peek()
        self.batches = iter(self.loader)
        self.before = self.rest, self.epochs, self.read, self.is_resuming
        self.taken, self.is_interrupted = 0, False
        if not self.is_resuming:
            self.rest = self.new_epoch()

    def forgive_peek(self):
        is_peek = self.taken <= 1 and self.rest is not None and not self.is_interrupted
        if is_peek and not (self.taken and self.follows_peek):
            rest, self.epochs, read, self.is_resuming = self.before
            if self.is_resuming:  # Otherwise an unseeded stream goes on, as it does with stock.
                self.rest, self.read = rest, read
        self.follows_peek = is_peek and (self.taken > 0 or self.follows_peek)

    @precondition(lambda self: self.batches is not None)
    @rule(count=st.integers(1, 4))
    def step(self, count):
        for _ in range(count):
            if self.batches is not None:
                self.expect(next(self.batches, None))

    @precondition(lambda self: self.batches is not None and self.rest)
    @rule(place=st.integers(0, 400))
    def interrupt(self, place):
        self.is_interrupted = True
        for batch in strike(self.batches, KeyboardInterrupt, place)[0]:
            self.expect(batch)

    @precondition(lambda self: self.batches is not None)
    @rule()
    def leave(self):
        self.batches = None

    @precondition(lambda self: self.kind in ("rows", "Stateless") and self.batches is not None)
    @rule()
    def peek(self):
        # Persistent workers have one iterator, so there a peek is no more than a new epoch.
        if not (self.is_resuming or self.options.get("persistent_workers")):
            assert next(iter(self.loader)).tolist() == self.new_epoch()[0]
            self.epochs -= 1
            self.before = None

    @rule()
    def save(self):
        state = json.loads(json.dumps(self.loader.state_dict()))
        self.saved = state, self.rest, self.epochs, self.read

    @precondition(lambda self: self.saved)
    @rule()
    def load(self):
        state, self.rest, self.epochs, self.read = self.saved
        self.batches, self.loader = None, self.make()
        self.loader.load_state_dict(state)
        self.rest = self.new_epoch() if self.rest is None else self.rest
        self.is_resuming, self.before, self.follows_peek = True, None, False

    def teardown(self):
        if hasattr(self, "loader"):
            self.save(), self.load()
            for _ in range(2):
                self.iterate(), self.step(8), self.leave()
        self.batches = self.loader = None


@pytest.mark.long
@pytest.mark.parametrize("kind", ["rows", *STREAMS])
def test_any_program(kind):
    # Shrinking would start thousands of workers.
    chosen = settings(max_examples=40, stateful_step_count=14, phases=[Phase.generate])
    run_state_machine_as_test(lambda: Program(kind), settings=chosen)


@pytest.mark.skipif(sys.platform == "win32", reason="it lowers a POSIX limit")
def test_an_iter_that_fails_keeps_the_loaded_state():
    import resource

    state = state_after(shuffled(), 2)
    loader = loaded(state, range(LENGTH), 2, shuffle=True, seed=0, num_workers=2)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(OSError, match="open files"):
            iter(loader)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert ids(loader) == ids(shuffled())[2:]


@pytest.mark.parametrize("cls", [Endless, SlowEndless, Restarting])
@pytest.mark.parametrize(
    ("steps", "strikes"), [(0, 1), (1, 1), (3, 1), (0, 2), (1, 2), (2, 2), (3, 2)]
)
def test_a_new_loop_after_ctrl_c_goes_on_from_the_last_batch(cls, steps, strikes):
    for place in range(0, 800, 67 if cls is SlowEndless else 17):
        loader = NamedDataLoader(cls(), 2)
        batches = iter(loader)
        seen = list(itertools.islice(batches, steps))
        if strikes == 2:  # The second one then falls into the recovery from the first.
            seen += strike(batches, KeyboardInterrupt, 150)[0]
        seen += strike(batches, KeyboardInterrupt, place)[0]
        first = 0 if cls is Restarting else 2 * len(seen)
        assert next(iter(loader)).tolist() == [first, first + 1], place


def test_a_resumed_loop_is_begun_again_after_ctrl_c():
    state = NamedDataLoader(Endless(), 2).state_dict()
    for place in range(0, 400, 17):
        loader = loaded(state, Endless(), 2)
        first = 2 * len(strike(iter(loader), KeyboardInterrupt, place)[0])
        assert next(iter(loader)).tolist() == [first, first + 1], place


@pytest.mark.parametrize("place", [10, 40, 70])
def test_persistent_workers_go_back_after_ctrl_c(place):
    loader = NamedDataLoader(Endless(), 2, num_workers=1, persistent_workers=True)
    batches = iter(loader)
    assert next(batches).tolist() == [0, 1]
    assert strike(batches, KeyboardInterrupt, place) == ([], True)
    assert next(iter(loader)).tolist() == [2, 3]


def test_a_counter_that_a_new_stream_lacks_is_not_set_back():
    loader = NamedDataLoader(Restarting(), 2)
    next(iter(loader))
    loader = loaded(state_after(loader, 2), Restarting(), 2)
    list(loader)
    loader = loaded(loader.state_dict(), Restarting(), 2)
    iter(loader), iter(loader)
    assert ids(loaded(loader.state_dict(), Restarting(), 2))[0] == [0, 1]


def test_two_loops_over_one_loader():
    loader = shuffled()
    outer, inner = iter(loader), iter(loader)
    for batches in (outer, inner, outer):
        next(batches)
    assert ids(loaded(loader.state_dict(), range(LENGTH), 2, shuffle=True, seed=0)) == ids(outer)


class Resetting(Endless):
    """Its position goes back only when it sees its end, which worker 1 does early."""

    def __iter__(self):

        mine = [range(90), [100, 101]][get_worker_info().id]
        while self.position < len(mine):
            self.position += 1
            yield mine[self.position - 1]
        self.position = 0


def test_the_epoch_after_persistent_workers_were_replaced():
    loader = NamedDataLoader(Resetting(), None, num_workers=2, persistent_workers=True)
    batches = iter(loader)
    seen, pids = [next(batches) for _ in range(8)], [worker.pid for worker in batches._workers]
    for place in range(0, 120, 3):
        seen += [*strike(batches, KeyboardInterrupt, place)[0], next(batches)]
        if [worker.pid for worker in batches._workers] != pids:
            break
    assert [worker.pid for worker in batches._workers] != pids
    assert sorted([*seen, *batches]) == sorted(loader) == [*range(90), 100, 101]
