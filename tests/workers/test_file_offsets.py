"""A file that was opened before the fork gives each worker the right bytes."""

import contextlib
import io
import itertools
import logging
import multiprocessing
import os
import sys
import tarfile
import warnings
import weakref
import zipfile

import numpy as np
import pytest
from torch.utils.data import IterableDataset, get_worker_info

from namedloader import NamedDataLoader
from namedloader.workers import file_offsets, process_main
from support import Calls, identity

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="this needs /proc")
SIZE = 20_000  # Larger than a file object's buffer.
RECORDS = [bytes([i]) * SIZE for i in range(8)]


def loader_of(dataset, **options):
    options = {"num_workers": 2, "multiprocessing_context": "fork", **options}
    return NamedDataLoader(dataset, None, collate_fn=identity, **options)


def warnings_of(dataset):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert list(loader_of(dataset)) == list(range(len(dataset)))
    return [str(each.message) for each in caught if "position" in str(each.message)]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "records").write_bytes(b"".join(RECORDS))
    return tmp_path / "records"


def test_two_workers_seek_and_then_read(path):
    both = multiprocessing.Barrier(2)

    def read(i):
        file.seek(i * SIZE)
        both.wait(60)
        return file.read(SIZE)

    with open(path, "rb") as file:
        path.unlink()
        assert list(loader_of(Calls(read, 8))) == RECORDS
        assert file.read(SIZE) == RECORDS[0]


@pytest.mark.parametrize("kind", ["zip", "tar", "npz"])
def test_archives(kind, tmp_path):
    path = tmp_path / f"records.{kind}"
    if kind == "npz":
        np.savez(path, *[np.frombuffer(record, np.uint8) for record in RECORDS])
        archive, read = np.load(path), lambda i: archive[f"arr_{i}"].tobytes()
    elif kind == "zip":
        with zipfile.ZipFile(path, "w") as writer:
            for i, record in enumerate(RECORDS):
                writer.writestr(str(i), record)
        archive, read = zipfile.ZipFile(path), lambda i: archive.read(str(i))
    else:
        with tarfile.open(path, "w") as writer:
            for i, record in enumerate(RECORDS):
                member = tarfile.TarInfo(str(i))
                member.size = SIZE
                writer.addfile(member, io.BytesIO(record))
        archive, read = tarfile.TarFile(path), lambda i: archive.extractfile(str(i)).read()
    with archive:
        loader = loader_of(Calls(lambda i: read(i % 8), 200))
        assert list(loader) == list(loader) == RECORDS * 25


def test_the_offset_is_that_at_the_fork(path, monkeypatch):
    has_moved = multiprocessing.Event()

    def late(dataset):
        has_moved.wait(60)
        return file_offsets.separate_file_offsets(dataset)

    monkeypatch.setattr(process_main, "separate_file_offsets", late)
    with open(path, "rb") as file:
        file.read(SIZE)
        batches = iter(loader_of(Calls(lambda _: file.read(SIZE), 2)))
        file.read()
        has_moved.set()
        assert list(batches) == [RECORDS[1]] * 2


class Lines(IterableDataset):
    def __init__(self, file):
        self.file = file

    def __iter__(self):
        worker = get_worker_info()
        return map(int, itertools.islice(self.file, worker.id, None, worker.num_workers))


def test_a_stream_that_takes_its_share_of_the_lines(path):
    path.write_text("".join(f"{i:0999}\n" for i in range(40)))
    with open(path) as file:
        file.readline()
        loader = loader_of(Lines(file))
        assert list(loader) == list(loader) == list(range(1, 40))


@pytest.mark.parametrize("is_inheritable", [False, True])
def test_a_bare_descriptor_keeps_its_flags(path, is_inheritable):
    def read(_):
        return os.read(descriptor, 1), os.get_inheritable(descriptor), os.get_blocking(descriptor)

    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    os.set_inheritable(descriptor, is_inheritable)
    with open(descriptor, "rb", buffering=0) as file:
        assert list(loader_of(Calls(read, 2))) == [(b"\0", is_inheritable, False)] * 2
        assert file.tell() == 0


@pytest.mark.parametrize("mode", ["r+b", "w+"])
def test_a_file_that_is_also_written_is_refused(path, mode):
    dataset = Calls(identity, 4)
    with open(path, mode) as file:
        dataset.parts = {"train": file}
        with pytest.raises(ValueError, match=r"dataset.parts\['train'\] is a file.*in the worker"):
            list(loader_of(dataset))


def test_a_system_with_no_proc_refuses_an_open_file(tmp_path, monkeypatch):
    monkeypatch.setattr(file_offsets, "_DESCRIPTORS", str(tmp_path / "absent"))
    zipfile.ZipFile(tmp_path / "a.zip", "w").close()
    dataset = Calls(identity, 4)
    refusal = pytest.raises(ValueError, match=r"dataset\.archive\.fp is a file")
    with zipfile.ZipFile(tmp_path / "a.zip") as dataset.archive, refusal:
        list(loader_of(dataset))


def test_no_false_alarm(path):
    dataset = Calls(identity, 4)
    with contextlib.ExitStack() as stack:
        modes = ["r", "w", "ab", "a+", "w+", "r+"]
        *dataset.files, logged, dataset.closed = [stack.enter_context(open(path, m)) for m in modes]
        dataset.closed.close()
        dataset.handler = logging.StreamHandler(logged)
        dataset.others = [sys.__stdout__, io.BytesIO(), weakref.proxy(Lines(None))]
        assert warnings_of(dataset) == []


def test_workers_still_share_a_log(path):
    with open(path, "wb", buffering=0) as log:
        assert sum(loader_of(Calls(lambda i: log.write(bytes([i])), 8))) == 8
    assert sorted(path.read_bytes()) == list(range(8))
