"""A corpus goes on rightly after an interrupt, a worker's death, or a pickled loader."""

import contextlib
import functools
import gc
import os
import pickle
import random
import signal
import time

import numpy as np
import psutil
import pytest
from corpora import flat, ids, loaders_of, numbered, plain, read_lines, run, shards
from torch.utils.data import IterableDataset, get_worker_info

from namedloader import Budget, Mix, NamedDataLoader, Pack, Shards


def read_until_marked(mark, fault, path):
    """Strikes once, at document 77."""
    for record in read_lines(path):
        if record["id"] % 1000 == 77 and not mark.exists():
            mark.touch()
            fault()
        yield record


def interrupt():
    raise KeyboardInterrupt


def die():
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


def fail():
    raise OSError("the disk was busy")


def survived(loader, kind):
    iterator, batches, count = iter(loader), [], 0
    while count < 50:
        try:
            batches.append(plain(next(iterator)))
        except kind:
            count += 1
        except StopIteration:
            break
    assert count == 1
    return batches


@pytest.mark.parametrize(
    ("fault", "kind", "workers"), [(interrupt, KeyboardInterrupt, 0), (die, RuntimeError, 2)]
)
def test_nothing_is_lost_if_the_loop_goes_on(tmp_path, fault, kind, workers):
    read = functools.partial(read_until_marked, tmp_path / "mark", fault)
    (loader,) = loaders_of(shards(tmp_path, [20] * 8, read=read), 1, num_workers=workers)
    assert sorted(ids(survived(loader, kind))) == list(range(160))


def test_a_file_that_failed_once_is_whole_after_a_resume_from_before_the_error(tmp_path):
    read = functools.partial(read_until_marked, tmp_path / "mark", fail)
    corpus, batches = shards(tmp_path, [20] * 8, read=read), []
    first, second = (loaders_of(corpus, 1) for _ in range(2))
    with pytest.raises(OSError, match="busy"):
        batches.extend(first[0])
    second[0].load_state_dict(first[0].state_dict())
    assert sorted(ids(batches + run(second))) == list(range(160))


@pytest.mark.filterwarnings("ignore:a file is left out")
def test_a_file_that_failed_once_and_was_left_out_stays_left_out(tmp_path):
    read = functools.partial(read_until_marked, tmp_path / "mark", fail)
    corpus = shards(tmp_path, [20] * 8, first=1000, read=read, max_broken=1)
    first, second = (NamedDataLoader(corpus, 4) for _ in range(2))
    iterator = iter(first)
    while not first.stats().broken:
        next(iterator)
    second.load_state_dict(first.state_dict())
    assert run([second]) == list(map(plain, iterator))


def test_a_file_that_fails_on_one_rank_does_not_disturb_the_ranks_that_share_it(tmp_path):
    read = functools.partial(read_until_marked, tmp_path / "mark", fail)
    with pytest.warns(UserWarning, match="a file is left out"):
        seen = ids(run(loaders_of(shards(tmp_path, [60] * 4, read=read, max_broken=1), 2)))
    assert len(seen) == len(set(seen))
    assert set(range(240)).difference(seen) < set(range(77, 120))


class ReadTimeout(Exception):
    """As an HTTP client might define it."""


@pytest.mark.parametrize("kind", [ConnectionResetError, TimeoutError, ReadTimeout])
def test_a_dropped_connection_costs_no_sample_and_changes_no_random_number(kind, monkeypatch):
    def batches(failures):
        def read(name):
            for number in range(200):
                if name == "b" and failures and number == failures[-1]:
                    raise OSError("the request failed") from kind(failures.pop())
                yield name, number, random.random()

        return list(NamedDataLoader(Shards(list("abc"), read), 50, True, seed=0, collate_fn=list))

    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    assert batches([199, 130, 3, 130, 0, 0]) == batches([])
    with pytest.raises(OSError, match="the request failed"):
        batches([5] * 99)


@pytest.mark.parametrize("size", [1, 10**6])
def test_a_read_that_refills_one_buffer_is_refused(size):
    def read(name):
        buffer = np.zeros(size)
        for buffer[:] in range(9):
            yield {"x": buffer}

    with pytest.raises(ValueError, match="give a copy"):
        next(iter(NamedDataLoader(Shards(["a"], read, max_broken=1), 4, max_skipped=9)))


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 4}, {"concurrent_reads": 1}, {"pack": Pack("time", 1), "names": ("time",)}],
    ids=lambda options: next(iter(options)),
)
def test_a_dataset_that_refills_one_buffer_is_refused(options):
    class Refilling:
        buffer = np.zeros(1)

        def __len__(self):
            return 4000

        def __getitem__(self, index):
            self.buffer[0] = index
            return self.buffer

    with pytest.raises(ValueError, match="give a copy"):
        next(iter(NamedDataLoader(Refilling(), **options)))


def test_read_sees_no_worker_and_transform_does():
    corpus = Shards(
        list("ab"),
        lambda _: [get_worker_info() is None] * 4,
        transform=lambda was_hidden: was_hidden and get_worker_info() is not None,
    )
    assert flat(NamedDataLoader(corpus, 1, num_workers=2)) == [True] * 8


def test_shards_behind_a_wrapper_are_refused_under_ranks():
    class Wrapper(IterableDataset):
        inner = None

        def __iter__(self):
            return iter(self.inner)

    wrapper = Wrapper()
    wrapper.inner = numbered([9])
    for dataset in (numbered([9]) + numbered([9], 9), wrapper):
        with pytest.raises(ValueError, match="Give it to the loader directly"):
            iter(NamedDataLoader(dataset, ranks=(0, 2)))
        assert flat(NamedDataLoader(dataset, ranks=(0, 1)))[:9] == list(range(9))


def test_an_empty_source_is_named(workers):
    mix = Mix({"full": (range(800), 9), "gone": (numbered([0] * 40), 1)})
    with pytest.raises(ValueError, match="'gone' has no samples"):
        list(NamedDataLoader(mix, 16, shuffle=True, num_workers=workers))


def test_a_pickled_loader_goes_on_with_the_next_epoch(tmp_path):
    (loader,) = loaders_of(shards(tmp_path, [30, 30]), 1)
    run([loader])
    assert run([pickle.loads(pickle.dumps(loader))]) == run([loader])


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "worker_method": "thread"}], ids=len)
def test_a_read_error_leaves_no_file_open(tmp_path, options):
    def read(path):
        for record in read_lines(path):
            yield 1 // (record["id"] - 1500)

    with contextlib.suppress(ZeroDivisionError):
        list(NamedDataLoader(shards(tmp_path, [200] * 8, read=read), 10, **options))
    gc.collect()
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: NamedDataLoader(Shards(["a"], list), ranks=(0, 10**9)), "up to 16,384 ranks"),
        (lambda: NamedDataLoader(Shards(["a"], list), lanes=10**9), "from 1 to"),
        (lambda: NamedDataLoader(Shards(["a"], list), lanes=10**5), "Lower it"),
        (lambda: NamedDataLoader(Shards(["a"], list), lanes=4, ranks=(0, 3)), "a multiple"),
        (lambda: NamedDataLoader([0], lanes=4), "drop it"),
        (lambda: NamedDataLoader([0], num_workers=10**5), "at most 1,024"),
        (lambda: NamedDataLoader([0], num_workers=1, prefetch_factor=10**12), "Lower it"),
        (lambda: Budget("time", 8, window=10**12), "held in memory"),
    ],
)
def test_an_absurd_size_is_refused_at_once(make, text):
    with pytest.raises(ValueError, match=text):
        make()
