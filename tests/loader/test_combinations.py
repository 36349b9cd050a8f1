"""Every feature on every kind of source. The oracle is the same loader in one process."""

import asyncio
import itertools
import os
import random

import pytest
import torch
from torch.utils import data

from namedloader import Budget, Cached, Mix, NamedDataLoader, Pack, Shards, survey, unnamed
from support import said

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning",
    "ignore:to find its place",
    "ignore:sample .* is skipped",
    "ignore:This DataLoader will create",
)

LENGTH, BAD = 150, 77
SIZES = [index * 7 % 5 + 1 for index in range(LENGTH)]


class Rows:
    """Each token is 10 * index + its place. Its `note` holds what a feature wants to see."""

    def __init__(self, fault=None):
        self.fault = fault

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        if index == BAD and self.fault is not None:
            self.fault()
        tokens = [10 * index + place for place in range(SIZES[index])]
        return {"x": tokens, "note": [self.note()] * len(tokens)}

    def note(self):
        return 0


class Noisy(Rows):
    def note(self):
        return random.randrange(10**6)


class Told(Rows):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def note(self):
        return self.epoch


class Counting(Rows):
    count = 0

    def note(self):
        self.count += 1
        return self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Remote(Rows):
    async def __getitem__(self, index):
        await asyncio.sleep(0)
        return super().__getitem__(index)


class Stream(data.IterableDataset):
    """Divides the rows among the ranks and workers. Its iterator goes on after an exception."""

    def __init__(self, rows, ranks):
        self.rows, self.ranks, self.at = rows, ranks, 0

    def __iter__(self):
        info, (rank, count) = data.get_worker_info(), self.ranks
        own = range(rank, LENGTH, count)
        self.own = own[info.id :: info.num_workers] if info else own
        return self

    def __next__(self):
        self.at += 1
        if self.at > len(self.own):
            self.at = 0
            raise StopIteration
        return self.rows[self.own[self.at - 1]]

    def set_epoch(self, epoch):
        self.rows.epoch = epoch


class StatefulStream(Stream):
    def state_dict(self):
        return {"at": self.at, "rows": self.rows.state_dict()}

    def load_state_dict(self, state):
        self.at = state["at"]
        self.rows.load_state_dict(state["rows"])


def stream(rows, ranks):
    return (StatefulStream if isinstance(rows, Counting) else Stream)(rows, ranks)


def shards(rows, names=("000", "050", "100")):
    def read(name):
        return range(int(name), int(name) + 50)

    return Shards(names, read, transform=rows.__getitem__, window=8)


def halves(rows):
    return [data.Subset(rows, range(100)), data.Subset(rows, range(100, LENGTH))]


def mix(rows):
    first, second = halves(rows)
    return Mix({"a": (first, 2), "b": (second, 1)}, until="all")


def mix_with_files(rows):
    return Mix({"a": (halves(rows)[0], 2), "b": (shards(rows, ["100"]), 1)}, until="all")


PADDED = {"batch_size": 4, "pad": "time"}
SHUFFLED = PADDED | {"shuffle": True}
BUDGET = {"pad": "time", "budget": Budget("time", 12, window=10)}
SPLIT = {"batch_size": 2, "pack": Pack("time", 7, value=-1)}
WHOLE = {"batch_size": 2, "pack": Pack("time", 7, split=False, value=-1)}
# For each source, a function of the rows and the ranks that makes its dataset, and its options.
SOURCES = {
    "rows": (lambda rows, _: rows, SHUFFLED),
    "rows, budget": (lambda rows, _: rows, BUDGET | {"budget": Budget("time", 12, sizes=SIZES)}),
    "subset": (lambda rows, _: data.Subset(rows, range(LENGTH)), SHUFFLED),
    "concat": (lambda rows, _: data.ConcatDataset(halves(rows)), SHUFFLED),
    "cached": (lambda rows, _: Cached(rows), SHUFFLED),
    "packed rows": (lambda rows, _: rows, SPLIT | {"shuffle": True}),
    "packed rows, whole": (lambda rows, _: rows, WHOLE),
    "packed sampler": (
        lambda rows, _: rows,
        SPLIT | {"sampler": data.SubsetRandomSampler(range(LENGTH))},
    ),
    "mix": (lambda rows, _: mix(rows), SHUFFLED),
    "packed mix": (lambda rows, _: mix(rows), SPLIT | {"shuffle": True}),
    "mix with files": (lambda rows, _: mix_with_files(rows), SHUFFLED),
    "shards": (lambda rows, _: shards(rows), SHUFFLED),
    "shards, budget": (lambda rows, _: shards(rows), BUDGET),
    "packed shards": (lambda rows, _: shards(rows), WHOLE | {"shuffle": True}),
    "stream": (stream, PADDED),
    "stream, budget": (stream, BUDGET),
    "packed stream": (stream, SPLIT),
    "packed stream, whole": (stream, WHOLE),
}


class Case:
    """One source, from which a feature's test makes its loaders."""

    def __init__(self, name):
        self.name, self.is_stream, self.is_mix = name, "stream" in name, "mix" in name
        self.has_files = "shards" in name or "files" in name
        self.has_lanes = self.has_files or ("packed" in name and not self.is_stream)

    def loader(self, rows=None, **options):
        make, usual = SOURCES[self.name]
        dataset = make(Rows() if rows is None else rows, options.get("ranks", (0, 1)))
        torch.manual_seed(0)
        return NamedDataLoader(dataset, names={...: ("time",)}, **usual | options)

    def batches(self, rows=None, **options):
        return listed(self.loader(rows, **options))

    def assert_like_the_oracle(self, rows=None, **options):
        found, expected = self.batches(rows, **options), self.batches()
        assert tokens_in(found) == tokens_in(expected)
        assert set(tokens_in(found)) == set(ALL_TOKENS)
        assert self.is_stream or found == expected  # A stream's workers each batch their own share.


def listed(batches):
    return [{key: unnamed(field).tolist() for key, field in batch.items()} for batch in batches]


def tokens_in(batches):
    rows = (row for batch in batches for row in batch["x"])
    return sorted(token for row in rows for token in row if token > 0)


def notes_in(batches):
    pairs = (
        zip(*rows, strict=True) for b in batches for rows in zip(b["x"], b["note"], strict=True)
    )
    return {note for token, note in itertools.chain(*pairs) if token > 0}


ALL_TOKENS = tokens_in([{"x": [Rows()[index]["x"] for index in range(LENGTH)]}])


def assert_resumes(case, kind, steps, **options):
    first, later = (case.loader(kind(), **options) for _ in range(2))
    batches = iter(first)
    listed(itertools.islice(batches, steps))
    later.load_state_dict(first.state_dict())
    rest = listed(batches)
    assert rest and listed(later) == rest
    if options.get("seed") is not None:
        assert listed(later) == listed(first)


def fail():
    raise KeyError("a bad row")


def die():
    os._exit(1)


def workers(case):
    case.assert_like_the_oracle(num_workers=2)


def threads(case):
    case.assert_like_the_oracle(num_workers=2, worker_method="thread")


def concurrent_reads(case):
    case.assert_like_the_oracle(concurrent_reads=4)


def async_dataset(case):
    case.assert_like_the_oracle(Remote(), concurrent_reads=4, num_workers=1)


def resume(case):
    for steps in (0, 1, 9):
        assert_resumes(case, Rows, steps)
    assert_resumes(case, Rows if case.name == "cached" else Noisy, 13, num_workers=2, seed=1)


def ranks(case):
    options = {"seed": 1} | ({"lanes": 4} if case.has_lanes else {})
    shares = [case.batches(ranks=(rank, 2), uneven="keep", **options) for rank in range(2)]
    expected = case.batches(ranks=(0, 1), **options)
    assert all(shares) and tokens_in(itertools.chain(*shares)) == tokens_in(expected)
    if not case.is_stream:  # Each rank joins the last samples of its own lanes.
        steps = [batch for step in itertools.zip_longest(*shares) for batch in step if batch]
        assert steps[:8] == expected[:8] and (case.has_lanes or steps == expected)


def seed(case):
    random.seed(0)
    one = case.batches(Noisy(), seed=1)
    random.seed(1)
    assert case.batches(Noisy(), seed=1, num_workers=1 if case.is_stream else 2) == one
    assert len(notes_in(one) & notes_in(case.batches(Noisy(), seed=2))) < 5


def set_epoch(case):
    loader = case.loader(Told(), num_workers=1, persistent_workers=True)
    for epoch in (3, 5):
        loader.set_epoch(epoch)
        assert notes_in(listed(loader)) == {epoch}


def own_state(case):
    for steps in (1, 2, 17):
        assert_resumes(case, Counting, steps)
    assert_resumes(case, Counting, 20, num_workers=2)
    assert_resumes(case, Counting, 20, seed=1)


def skipping(case):
    loader = case.loader(Rows(fail), max_skipped=1)
    assert set(tokens_in(listed(loader))) == {t for t in ALL_TOKENS if t // 10 != BAD}
    assert [type(error) for _, error in loader.stats().skipped] == [KeyError]


def index(case):
    seen = set()
    for batch in case.batches(index="id"):
        samples = {token // 10 for row in batch["x"] for token in row if token > 0}
        seen.update(batch["id"])
        if not (case.is_mix or case.has_files):
            assert set(batch["id"]) - {0} == samples - {0}
    assert len(seen) == LENGTH


def errors(case):
    with pytest.raises(KeyError) as caught:
        case.batches(Rows(fail), num_workers=1)
    words = (
        "record 27 of 050"
        if "shards" in case.name
        else "sample 77"
        if case.is_stream
        else "index 77"
    )
    assert words in said(caught.value)


def death(case):
    words = (
        "record 27 of 050, in transform="
        if "shards" in case.name
        else "sample 77"
        if case.is_stream
        else "index 77"
    )
    with pytest.raises(RuntimeError, match=f"exited unexpectedly.* reading {words}"):
        case.batches(Rows(die), num_workers=1)


def surveyed(case):
    report = survey(case.loader(Rows(fail)).dataset)
    assert [finding.kind for finding in report.findings if "a bad row" in finding.text] == ["error"]


FEATURES = [
    *(workers, threads, concurrent_reads, async_dataset, resume, ranks, seed, set_epoch),
    *(own_state, skipping, index, errors, death, surveyed),
]


def refusal_of(feature, case):
    """The words of the error, for a combination that `docs/combinations.rst` lists as refused."""
    if feature is threads and case.is_stream:
        return "threads would share one stream"
    is_sequential = case.is_stream or "shards" in case.name
    return "one sample after another" * (feature is concurrent_reads and is_sequential)


def makes_sense(feature, case):
    if feature is async_dataset:
        return not (case.is_stream or case.has_files)
    if feature in (set_epoch, own_state) and case.has_files:
        return False  # A file's `read` is a function, which has neither.
    return case.name != "cached" or feature not in (set_epoch, seed, own_state)  # Samples repeat.


@pytest.mark.parametrize(
    ("feature", "case"),
    [
        pytest.param(feature, case, id=f"{feature.__name__}-{case.name}")
        for feature, case in itertools.product(FEATURES, map(Case, SOURCES))
        if makes_sense(feature, case)
    ],
)
def test_a_feature_on_a_source(feature, case):
    if words := refusal_of(feature, case):
        with pytest.raises(ValueError, match=words):
            feature(case)
    else:
        feature(case)
