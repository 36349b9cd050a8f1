"""Mix: proportions, the three ends, and sources of both kinds."""

import collections
import itertools

import pytest
from corpora import ids, loaders_of, plain, read_documents, run, shards
from torch.utils.data import DataLoader, IterableDataset

from namedloader import CollateError, Mix, NamedDataLoader, Pack


def rows(first, count):
    return [{"id": number} for number in range(first, first + count)]


@pytest.mark.parametrize("ranks", [1, 4])
def test_proportions_hold_to_within_one_percent(tmp_path, ranks):
    sources = {
        "web": (shards(tmp_path, [4000] * 2, window=100), 7),
        "code": (rows(10_000, 5000), 2.9),
        "rare": (rows(20_000, 3), 0.1),
        "none": (rows(30_000, 9), 0),
    }
    mix = Mix(sources, until="never", key="from")
    batches = run(loaders_of(mix, ranks, 100), 100 // ranks)
    counts = collections.Counter(name for batch in batches for name in batch["from"])
    assert counts == pytest.approx({"web": 7000, "code": 2900, "rare": 100}, abs=15)
    assert {n for n in ids(batches) if n >= 20_000} == {20_000, 20_001, 20_002}


def test_first_repeats_nothing_and_all_loses_nothing(tmp_path):
    sources = {"long": (shards(tmp_path, [300, 100]), 1), "short": (rows(1000, 80), 1)}
    first = ids(run(loaders_of(Mix(sources), 2)))
    assert len(first) == len(set(first)) < 200
    assert set(first) >= set(range(1000, 1080))
    counts = collections.Counter(ids(run(loaders_of(Mix(sources, until="all"), 2))))
    assert [counts[n] for n in range(400)] == [1] * 400
    assert all(4 <= counts[n] <= 6 for n in range(1000, 1080))


def test_the_order_of_the_sources_as_given_does_not_matter():
    a, b = (rows(0, 40), 1), (rows(100, 40), 2)
    assert run(loaders_of(Mix({"a": a, "b": b}), 1)) == run(loaders_of(Mix({"b": b, "a": a}), 1))


def test_stats_show_each_source(tmp_path, workers):
    a, b = (shards(tmp_path / n, [99], at, read_documents) for n, at in [("a", 0), ("b", 100)])
    mix, pack = Mix({"a": (a, 3), "b": (b, 1)}), Pack("time", 16, value=-1)
    loader = NamedDataLoader(mix, 2, names={"tokens": ("time",)}, pack=pack, num_workers=workers)
    tokens = [token for batch in loader for token in batch["tokens"].flatten().tolist()]
    of_b = [token for token in tokens if token >= 10_000]
    share = len(of_b) / sum(token >= 0 for token in tokens)
    sources = loader.stats().sources
    assert sources["b"] == (len({token // 100 for token in of_b}), len(of_b), share)
    assert sources["a"].samples == 99
    assert f"{share:.1%} of the packed data" in repr(loader.stats())


def test_a_stock_loader_divides_it_among_its_workers(tmp_path, workers):
    mix = Mix({"a": (shards(tmp_path, [30, 20]), 1), "b": (rows(100, 10), 1)}, until="all", key="k")
    batches = list(map(plain, DataLoader(mix, 4, num_workers=workers)))
    assert sorted(n for n in ids(batches) if n < 100) == list(range(50))
    assert all(
        (n < 100) == (k == "a") for b in batches for n, k in zip(b["id"], b["k"], strict=True)
    )


def test_the_key_joins_any_sample():
    mix = Mix({"pair": ([(1, 2)], 1)}, key="from"), Mix({"number": ([1], 1)}, key="from")
    assert [next(iter(each)) for each in mix] == [(1, 2, "pair"), (1, "number")]
    with pytest.raises(CollateError, match="another name for the Mix's key="):
        list(Mix({"a": (rows(0, 1), 1)}, key="id"))


class Faulty:
    epoch = 0

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return None if index == 9 else {"id": index + 0 // (index - 70), "epoch": self.epoch}

    def set_epoch(self, epoch):
        self.epoch = epoch


def test_a_bad_row_is_named_and_only_it_is_skipped(workers):
    mix = Mix({"rows": (Faulty(), 1)})
    with pytest.raises(ZeroDivisionError, match="index 70 of 'rows'"):
        list(itertools.islice(mix, 100))
    (loader,) = loaders_of(mix, 1, max_skipped=2, num_workers=workers)
    loader.set_epoch(5)
    with pytest.warns(UserWarning, match="of 'rows' is skipped"):
        batches = run([loader])
    assert sorted(ids(batches)) == [n for n in range(200) if n not in (9, 70)]
    assert {epoch for batch in batches for epoch in batch["epoch"]} == {5}


def test_an_endless_run_of_bad_samples_meets_the_limit():
    loader = NamedDataLoader(Mix({"a": ([None] * 8, 1)}, until="never"), max_skipped=3)
    with (
        pytest.warns(UserWarning, match="skipped"),
        pytest.raises(Exception, match="max_skipped=3"),
    ):
        next(iter(loader))


def test_an_empty_source_cannot_be_repeated():
    with pytest.raises(ValueError, match="'b' has no samples"):
        list(NamedDataLoader(Mix({"a": (rows(0, 99), 1), "b": ([], 1)}, until="all")))


class Stream(IterableDataset):
    def __iter__(self):
        return iter([1])


@pytest.mark.parametrize(
    ("sources", "options", "error", "text"),
    [
        ({"a": [1, 2, 3]}, {}, TypeError, "weights"),
        ({}, {}, ValueError, "1 to 128"),
        ({"a": ([1], -1)}, {}, ValueError, "weight of 'a'"),
        ({"a": ([1], float("nan"))}, {}, ValueError, "weight of 'a'"),
        ({"a": ([1], 0)}, {}, ValueError, "every weight"),
        ({"a": (Stream(), 1)}, {}, TypeError, "Pass Shards"),
        ({"a": (Mix({"b": ([1], 1)}), 1), "a/b": ([1], 1)}, {}, ValueError, "named 'a/b'"),
        ({"a": ([1], 1)}, {"until": "last"}, ValueError, "until="),
    ],
)
def test_bad_arguments_are_refused(sources, options, error, text):
    with pytest.raises(error, match=text):
        Mix(sources, **options)
