"""A cache that several runs or ranks share."""

import asyncio
import copy
import dataclasses
import multiprocessing
import operator
import os
import random
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from namedloader import Cached, NamedDataLoader, Records, SharedList, named
from support import assert_same, run_python, torchrun, write_script

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs Linux or macOS")
COUNT = 1000


class Scaled:
    """Sample i is i times the scale, unless it has been changed. A file counts the calls."""

    def __init__(self, folder, scale=1, changed=()):
        self.log, self.scale, self.changed = folder / "calls", scale, changed
        self.log.write_text("")

    def __len__(self):
        return COUNT

    def value(self, index):
        return -1 if index in self.changed else index * self.scale

    def __getitem__(self, index):
        with open(self.log, "a") as file:
            file.write(".")
        return named(torch.full((100,), self.value(index)), "x")


def run(dataset, folder, **options):
    """Check one epoch of a new cache, and return how many samples it had to make."""
    loader = NamedDataLoader(Cached(dataset, path=folder / "cache"), 50, **options)
    found = torch.cat(list(loader))
    assert found.names == ("batch", "x")
    assert found.tolist() == [[dataset.value(index)] * 100 for index in range(COUNT)]
    return len(dataset.log.read_text())


def cache_file(folder):
    (file,) = (folder / "cache").glob("*.v1.samples")
    return file


def test_a_later_run_makes_only_the_samples_that_it_compares(tmp_path, workers):
    assert COUNT < run(Scaled(tmp_path), tmp_path, num_workers=workers) < 1.1 * COUNT
    assert run(Scaled(tmp_path), tmp_path, num_workers=workers) == 64


def test_so_does_another_interpreter_with_spawned_workers(tmp_path):
    script = """
        import pathlib, sys
        from shared.test_cached_on_disk import Scaled, run
        if __name__ == "__main__":
            folder = pathlib.Path(sys.argv[1])
            print(run(Scaled(folder), folder, num_workers=1, multiprocessing_context="spawn"))
    """
    run(Scaled(tmp_path), tmp_path)
    assert run_python(write_script(tmp_path, script), tmp_path) == "64\n"


@pytest.mark.parametrize(
    "change",
    [{"scale": 2}, {"changed": range(500, 1000)}, {"changed": range(960, 1000)}],
    ids=["all", "half", "a stretch that the key misses"],
)
def test_a_changed_dataset_gets_no_stale_sample(change, tmp_path, workers):
    """From any random start the compared samples are at most 35 apart, so one is changed."""
    run(Scaled(tmp_path), tmp_path)
    assert run(Scaled(tmp_path, **change), tmp_path, num_workers=workers) > COUNT
    assert run(Scaled(tmp_path, **change), tmp_path) == 64


@dataclasses.dataclass
class Annotation:
    label: int
    tags: frozenset = frozenset("abc")


def as_frame(labels):
    return pd.DataFrame({"path": map(Path, map(str, labels)), "label": labels})


# For each kind of table, how it is made from the labels and how a label is read from it.
TABLES = {
    "list": (list, operator.getitem),
    "dict": (lambda labels: dict(enumerate(labels)), operator.getitem),
    "array": (np.array, operator.getitem),
    "tensor": (torch.tensor, operator.getitem),
    "small tensors": (lambda labels: list(torch.tensor(labels)), operator.getitem),
    "shared": (SharedList, operator.getitem),
    "paths": (lambda labels: [Path(str(n)) for n in labels], lambda t, at: t[at].name),
    "dataclasses": (lambda labels: list(map(Annotation, labels)), lambda t, at: t[at].label),
    "data frame": (as_frame, lambda table, at: table["label"][at]),
    "series": (pd.Series, operator.getitem),
}


class Labelled(Dataset):
    def __init__(self, kind, labels):
        make, self.read = TABLES[kind]
        self.table, self.itself = make(labels), self

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return int(self.read(self.table, index))


@pytest.fixture
def few_compared(monkeypatch):
    """No sample is compared at random, so chance cannot find a change."""
    monkeypatch.setattr("namedloader.sources.cached._MOST_COMPARED", 0)


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize(
    "wrap", [lambda dataset: dataset, lambda dataset: ConcatDataset([dataset])]
)
def test_one_corrected_label_is_noticed(kind, wrap, tmp_path, few_compared):
    labels = [0] * 200
    for labels[101] in (0, 7, 7):
        assert list(Cached(wrap(Labelled(kind, labels)), path=tmp_path)) == labels
    assert len(list(tmp_path.glob("*.samples"))) == 2


def test_so_is_one_other_index_of_a_subset(tmp_path, few_compared):
    indices = list(range(200))
    for indices[101] in (101, 999):
        assert list(Cached(Subset(range(1000), indices), path=tmp_path)) == indices


def test_so_is_one_changed_line_of_records(tmp_path, few_compared):
    lines, file = ["a" * 500] * 2000, tmp_path / "lines.txt"
    for date, lines[1001] in enumerate(["a" * 500, "b" * 500]):
        file.write_text("\n".join(lines))
        os.utime(file, (date, date))
        assert list(Cached(Records(file), path=tmp_path / "cache")) == lines


def test_a_table_may_hold_anything(tmp_path):
    odd = [threading.Lock(), b"bytes", {(1, 2): 3}, np.zeros((99, 99)), 1j, []]
    odd[-1].append(odd[-1])
    for _ in range(2):
        dataset = Labelled("list", range(len(odd)))
        dataset.odd, dataset.lock, dataset.number = odd, threading.Lock(), np.array(3)
        dataset.sparse = torch.eye(len(odd)).to_sparse()
        dataset.absent = torch.empty(len(odd), device="meta")
        assert list(Cached(dataset, path=tmp_path)) == list(range(len(odd)))
    assert len(list(tmp_path.glob("*.samples"))) == 1


def test_two_datasets_may_share_a_folder(tmp_path):
    first, second = (Cached(Scaled(tmp_path, scale), path=tmp_path) for scale in (1, 2))
    for index in [*range(COUNT)] * 2:
        assert (first[index][0], second[index][0]) == (index, 2 * index)


@pytest.mark.parametrize("damage", ["cut", "zeros", "noise", "empty"])
def test_a_damaged_file_gives_no_torn_sample(damage, tmp_path):
    run(Scaled(tmp_path), tmp_path)
    data = bytearray(cache_file(tmp_path).read_bytes())
    for at in random.Random(0).sample(range(9000, len(data) - 99), 50):
        data[at : at + 99] = {"zeros": bytes(99), "noise": os.urandom(99)}.get(
            damage, data[at:][:99]
        )
    cache_file(tmp_path).write_bytes(data[: {"cut": len(data) // 2, "empty": 0}.get(damage)])
    assert run(Scaled(tmp_path), tmp_path) > 64
    assert run(Scaled(tmp_path), tmp_path) == 64


def test_a_full_disk_costs_only_time(tmp_path, forks):
    def allow_little(worker):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    run(Scaled(tmp_path), tmp_path, num_workers=2, worker_init_fn=allow_little)
    assert cache_file(tmp_path).stat().st_size <= 300_000
    assert 64 < run(Scaled(tmp_path), tmp_path) < COUNT


def test_room_is_left_on_the_disk(tmp_path, monkeypatch):
    nearly_full = os.statvfs_result((4096, 4096, 10**6, 999, 999, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "fstatvfs", lambda descriptor: nearly_full)
    run(Scaled(tmp_path), tmp_path)
    assert cache_file(tmp_path).stat().st_size < 100


def test_two_runs_at_once(tmp_path, forks):
    runs = [multiprocessing.Process(target=run, args=(Scaled(tmp_path), tmp_path)) for _ in "ab"]
    for step in (multiprocessing.Process.start, multiprocessing.Process.join):
        list(map(step, runs))
    assert [each.exitcode for each in runs] == [0, 0]
    assert run(Scaled(tmp_path), tmp_path) == 64


class Remote(Scaled):
    async def __getitem__(self, index):
        await asyncio.sleep(0)
        return super().__getitem__(index)


def test_an_asynchronous_dataset(tmp_path):
    for _ in range(2):
        run(Remote(tmp_path), tmp_path, concurrent_reads=8)
    assert run(Remote(tmp_path, 2), tmp_path, concurrent_reads=8) > COUNT


def test_a_bad_sample_among_those_of_the_key_fails_only_itself(tmp_path):
    class Faulty(list):
        def __getitem__(self, index):
            return 12 // index

    cached = Cached(Faulty(range(5)), path=tmp_path)
    assert [cached[3], copy.deepcopy(cached)[4]] == [4, 3]
    with pytest.raises(ZeroDivisionError):
        cached[0]


def test_a_random_dataset_is_refused_and_leaves_nothing_to_find(tmp_path):
    class Noise(list):
        def __getitem__(self, index):
            return np.random.default_rng().random()

    for _ in range(2):
        with pytest.raises(ValueError, match="two different samples"):
            Cached(Noise(range(50)), path=tmp_path)[7]


def test_arguments(tmp_path):
    assert_same(Cached([torch.ones(2)], path=tmp_path, limit=1e15)[0], torch.ones(2))
    with pytest.raises(ValueError, match="not the URL"):
        Cached([1], path="s3://bucket/cache")
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"cannot write in .*file.*path="):
        Cached([1], path=tmp_path / "file")


RANKS = """
    import os, pathlib, sys, torch, torch.distributed as dist
    from namedloader import Cached, NamedDataLoader
    from shared.test_cached_on_disk import COUNT, Scaled

    dist.init_process_group("gloo")
    folder, rank = pathlib.Path(os.environ["FOLDER"]), dist.get_rank()
    for path, scale in [(None, 1), (folder / "cache", 1), (None, 2 + rank)]:
        dataset = Scaled(folder, scale)
        dist.barrier()
        # Each rank alone has room for a third of the samples.
        cached = Cached(dataset, path=path, limit=None if path else 400_000)
        loader = NamedDataLoader(cached, 25, shuffle=True, ranks="auto", index="i", num_workers=1)
        for epoch in range(3):
            for values, indices in loader:
                assert values[:, 0].tolist() == (indices * scale).tolist()
            dist.barrier()
        calls = len(dataset.log.read_text())
        assert calls < 1.35 * COUNT if scale == 1 else calls > 2 * COUNT, (path, scale, calls)
        dist.barrier()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="ranks find each other's memory in /proc")
def test_four_ranks_make_each_sample_about_once_unless_their_data_differs(tmp_path):
    script = write_script(tmp_path, RANKS)
    run_python(*torchrun(4, "namedloader"), script, FOLDER=str(tmp_path))
    assert len((tmp_path / "calls").read_text()) > 2 * COUNT
