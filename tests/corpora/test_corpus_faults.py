"""A corpus goes on rightly after an interrupt, a worker's death, or a pickled loader."""

import contextlib
import functools
import gc
import os
import pickle
import signal

import psutil
import pytest
from corpora import ids, loaders_of, plain, read_lines, run, shards

from namedloader import Budget, NamedDataLoader, Shards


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


@pytest.mark.filterwarnings("ignore:sample .* is skipped")
def test_a_file_that_failed_once_and_was_skipped_stays_skipped(tmp_path):
    read = functools.partial(read_until_marked, tmp_path / "mark", fail)
    corpus = shards(
        tmp_path, [20] * 8, first=1000, read=read
    )  # Of one size, so no lanes share one.
    first, second = (loaders_of(corpus, 1, max_skipped=1)[0] for _ in range(2))
    iterator, batches = iter(first), []
    while not first.stats().skipped:
        batches.append(next(iterator))
    second.load_state_dict(first.state_dict())
    assert run([second]) == list(map(plain, iterator))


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
        (lambda: NamedDataLoader([0], num_workers=10**5), "at most 1,024"),
        (lambda: NamedDataLoader([0], num_workers=1, prefetch_factor=10**12), "Lower it"),
        (lambda: Budget("time", 8, window=10**12), "held in memory"),
    ],
)
def test_an_absurd_size_is_refused_at_once(make, text):
    with pytest.raises(ValueError, match=text):
        make()
