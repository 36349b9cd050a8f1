"""Lanes mix well, stay even, and hold little."""

import collections
import functools
import itertools
import os
import resource
import weakref

import numpy as np
import pytest
import torch
from corpora import flat, loaders_of, numbered, read_lines, write_files
from torch.utils.data import get_worker_info

from namedloader import Budget, Mix, NamedDataLoader, Pack, Shards

TIME = {"names": ("time",)}


@pytest.mark.parametrize(
    ("files", "ranks", "fewest"), [(512, 1, 12), (512, 3, 12), (16, 1, 8), (16, 4, 8)]
)
def test_a_shuffled_batch_draws_on_many_files(files, ranks, fewest):
    loader = loaders_of(numbered([1000] * files), ranks, 32)[-1]
    counts = [len(set((batch // 1000).tolist())) for batch in itertools.islice(loader, 100)]
    assert np.mean(counts) >= fewest + 1


def test_files_are_read_in_proportion_to_their_sizes(tmp_path):
    corpus = Shards(write_files(tmp_path, [9000, 3000], 10**5), window=32)
    numbers = flat(batch["id"] for batch in NamedDataLoader(corpus, 100, shuffle=True, seed=0))
    for part in np.array_split(numbers, 5):
        assert (part >= 109_000).mean() == pytest.approx(0.25, abs=0.03)


def test_at_most_four_ranks_read_a_file():
    def files_of(rank):
        opened = set()
        corpus = Shards([f"{n:02}" for n in range(16)], lambda n: opened.add(n) or range(40))
        list(loaders_of(corpus, 16)[rank])
        return opened

    readers = collections.Counter(itertools.chain(*map(files_of, range(16))))
    assert set(readers.values()) == {4}


@pytest.mark.parametrize("size", [None, 1, 7, 64])
def test_one_unshuffled_file_comes_in_its_order(size, workers):
    assert flat(
        map(torch.as_tensor, NamedDataLoader(numbered([400]), size, num_workers=workers))
    ) == list(range(400))


def test_one_unshuffled_file_is_packed_in_its_order(workers):
    corpus = numbered([400], transform=lambda n: [2 * n, 2 * n + 1])
    loader = NamedDataLoader(corpus, 2, pack=Pack("time", 5), num_workers=workers, **TIME)
    assert flat(loader) == list(range(800))


@pytest.mark.parametrize("lengths", [[400], [50] * 8, [390, 0, 9, 1], [2] * 200], ids=len)
@pytest.mark.parametrize("shuffle", [False, True])
def test_only_the_last_batch_is_short(lengths, shuffle, workers):
    loader = functools.partial(NamedDataLoader, numbered(lengths), 64, shuffle, num_workers=workers)
    assert list(map(len, loader())) == [64] * 6 + [16]
    assert len(set(flat(loader(drop_last=True)))) == 384


def test_samples_that_cannot_be_pickled_are_joined_too():
    corpus = numbered([9] * 9, transform=lambda n: lambda: n)
    loader = NamedDataLoader(corpus, 64, num_workers=2, collate_fn=lambda fs: [f() for f in fs])
    assert sorted(itertools.chain(*loader)) == list(range(81))


def test_a_budget_joins_what_the_lanes_have_left():
    corpus = numbered([3] * 8, transform=lambda n: [n])
    assert list(map(len, NamedDataLoader(corpus, budget=Budget("time", 99), **TIME))) == [24]


@pytest.mark.parametrize("workers", [2, 9])
def test_every_worker_has_work(workers):
    corpus = numbered([99], transform=lambda _: get_worker_info().id)
    assert set(flat(NamedDataLoader(corpus, 4, num_workers=workers))) == set(range(workers))


def test_transform_runs_once_for_each_sample_and_stats_notice_repeated_reads(tmp_path):
    def transform(number):
        with open(tmp_path / "calls", "a") as file:
            print(number, file=file)
        return number

    corpus = numbered([200, 7, 95], transform=transform)
    first, later = (loaders_of(corpus, 1, 8, num_workers=n)[0] for n in (0, 2))
    seen = flat(itertools.islice(first, 11))
    assert "transform=" not in repr(first.stats())
    later.load_state_dict(first.state_dict())
    assert sorted(seen + flat(later)) == list(range(302))
    assert sorted(map(int, (tmp_path / "calls").read_text().split())) == list(range(302))
    assert "from read= to transform=" in repr(later.stats())


@pytest.mark.parametrize("options", [{"pack": Pack("time", 2048)}, {"pad": "time"}], ids=len)
def test_by_holds_the_shares_of_tokens(options):
    def source(mark, mean):
        sizes = np.random.default_rng(mark).lognormal(np.log(mean), 1, 4000).astype(int) + 1
        return numbered([1000] * 4, transform=lambda n: np.full(sizes[n], mark, np.int8))

    sources = {
        "books": (source(1, 9000), 0.3),
        "web": (source(2, 1000), 0.6),
        "chat": (source(3, 200), 0.1),
    }
    loader = NamedDataLoader(
        Mix(sources, until="never", by="time"), 32, True, seed=0, **TIME, **options
    )
    counts, batches = np.zeros(4), iter(loader)
    while counts[1:].sum() < 10**7:
        counts += np.bincount(np.asarray(next(batches)).ravel(), minlength=4)
    assert counts[1:] / counts[1:].sum() == pytest.approx([0.3, 0.6, 0.1], abs=0.01)


def test_by_names_a_sample_that_lacks_the_dimension_and_must_agree_within_a_mix():
    with pytest.raises(Exception, match="sample 0 of 'a' has no such dimension"):
        next(iter(NamedDataLoader(Mix({"a": ([[1]], 1)}, by="time"))))
    with pytest.raises(ValueError, match="Give both the same"):
        Mix({"inner": (Mix({"a": ([1], 1), "b": ([1], 1)}), 1)}, by="time")


@pytest.mark.long
@pytest.mark.parametrize("lengths", [[400, 4000] * 4, [40, 900, 7] * 30], ids=len)
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_source_is_nearly_through_before_the_mix_ends_or_repeats_it(tmp_path, lengths, ranks):
    source, count = Shards(write_files(tmp_path, lengths, 10**6), window=64), sum(lengths)
    other = numbered([10**5], transform=lambda n: {"id": n})
    loaders = loaders_of(Mix({"a": (source, 3), "b": (other, 1)}), ranks, 100)
    assert sum(int((b["id"] >= 10**6).sum()) for each in loaders for b in each) >= 0.95 * count
    assert loaders[0].stats().unread == pytest.approx({"a": 0, "b": 1 - count / 3e5}, abs=0.05)
    assert "unread     b (about" in repr(loaders[0].stats())
    seen, endless = set(), loaders_of(Mix({"a": (source, 1)}, until="never"), ranks, 16)
    for batch in itertools.chain.from_iterable(zip(*endless, strict=True)):
        if not seen.isdisjoint(numbers := batch["id"].tolist()):
            break
        seen.update(numbers)
    assert len(seen) >= 0.95 * count


SOURCES = {
    "by format": lambda files: Shards(files),
    "by read": lambda files: Shards(files, read_lines),
    "small groups": lambda files: Shards(files, interleave=2, window=16),
    "mix": lambda files: Mix({"a": (Shards(files), 1), "b": ([{"id": 0}] * 9000, 1)}),
    "indexed": lambda files: range(5000),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("shuffle", [False, True])
def test_progress_follows_the_epoch(tmp_path, source, shuffle):
    files = write_files(tmp_path, [900, 50, 2000, 400] * 2, 10**5)
    loader = loaders_of(SOURCES[source](files), 2, 20, shuffle=shuffle)[1]
    assert loader.stats().progress == 0
    shares = [loader.stats().progress for _ in loader]
    assert shares == pytest.approx(np.arange(1, len(shares) + 1) / len(shares), abs=0.04)
    assert loader.stats().progress == 1


def test_an_endless_mix_has_no_progress():
    loader = NamedDataLoader(Mix({"a": (numbered([9]), 1)}, until="never"))
    next(iter(loader))
    assert loader.stats().progress is None


@pytest.mark.parametrize(("shuffle", "most"), [(False, 25), (True, 150)])
@pytest.mark.parametrize("files", [1, 16, 200])
def test_few_large_samples_are_held(shuffle, most, files):
    def read(name):
        for _ in range(1000):
            alive.append(weakref.ref(sample := np.broadcast_to(np.uint8(0), 10**7)))
            yield sample

    alive, corpus = [], Shards([f"{n}" for n in range(files)], read)
    for _ in itertools.islice(NamedDataLoader(corpus, 2, shuffle, collate_fn=len), 100):
        alive[:] = [each for each in alive if each() is not None]
        assert len(alive) <= most + 16 * 8 * (shuffle and files > 1)


@pytest.mark.parametrize("files", [16, 512])
def test_twenty_sources_fit_in_1024_open_files(files):
    def read(name):
        with open(os.devnull):
            yield from range(10**5)

    names = [[f"{source}/{file}" for file in range(files)] for source in range(20)]
    mix = Mix({each[0]: (Shards(each, read, window=32), 1) for each in names})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        assert len(list(itertools.islice(NamedDataLoader(mix, 32, shuffle=True), 64))) == 64
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_tiny_source_is_opened_at_most_once_for_each_sample():
    opened = []
    tiny = Shards(["tiny"], lambda name: opened.append(name) or range(3))
    mix = Mix({"a": (numbered([10**5] * 64, 3), 9), "b": (tiny, 1)}, until="never")
    counts = np.bincount(
        [n for n in flat(itertools.islice(NamedDataLoader(mix, 20), 240)) if n < 3]
    )
    assert counts.tolist() == [160] * 3
    assert len(opened) <= 480
