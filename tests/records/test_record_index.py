import errno
import functools
import gzip
import multiprocessing
import os
import resource
import shutil
import signal
import stat
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from record_files import entries, json_lines, numbered, parquet_of, write

from namedloader import Records
from namedloader.__main__ import main
from namedloader.sources.store import indexer
from namedloader.sources.store.code_digest import digest_of_code
from support import run_python, write_script


@pytest.fixture
def one_core(monkeypatch):
    monkeypatch.setattr(indexer, "usable_cpus", lambda: 1)


def write_parts(count):
    return [write(f"data/{n}.txt", b"%d" % n) for n in range(count)]


def logged(path):
    """Notes who read which file. If a file named "kill" or "fail" names this file, does that."""
    with open("log", "a") as log:
        print(os.getpid(), path, file=log)
    yield path
    if Path("kill").exists() and Path("kill").read_text() == path:
        os.kill(os.getpid(), signal.SIGKILL)
    if Path("fail").exists() and Path("fail").read_text() == path:
        raise KeyError("no such column")


def together(path):
    """Goes on only when a second process has begun a file."""
    yield from logged(path)
    for _ in range(3000):
        if len({pid for pid, _ in calls()}) > 1:
            return
        time.sleep(0.01)
    raise TimeoutError


def calls():
    return [line.split() for line in Path("log").read_text().splitlines()]


def forked(function, *args):
    process = multiprocessing.get_context("fork").Process(target=function, args=args)
    process.start()
    return process


def test_only_a_changed_file_is_read_again():
    paths = write_parts(3)
    Records("data", logged)
    write(paths[1], b"longer")
    assert list(Records("data", logged)) == paths
    assert sorted(path for _, path in calls()) == sorted([*paths, paths[1]])


@pytest.mark.parametrize(("name", "pack"), [("a.txt", bytes), ("a.txt.gz", gzip.compress)])
def test_a_change_that_keeps_the_size_and_the_time(name, pack):
    before = os.stat(write(name, pack(b"ab\nc\n")))
    assert list(Records(name)) == ["ab", "c"]
    while os.stat(name).st_ctime_ns == before.st_ctime_ns:  # The clock of files is coarse.
        os.utime(write(name, pack(b"a\nbc\n")), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(Records(name)) == ["a", "bc"]


@pytest.mark.parametrize("now", [b"abc\nd", b"ab\n"])
def test_a_file_that_changes_during_a_run_gives_no_wrong_record(now):
    records = Records(write("a.txt", b"ab\nc\n"))
    assert records[1] == "c"
    write("a.txt", now)
    with pytest.raises(OSError, match=r"a\.txt has changed"):
        records[1]


def test_a_file_that_is_still_being_written():
    with pytest.raises(ValueError, match="changed while it was being indexed"):
        Records(write("a.bin", b""), lambda path: [write(path, b"more")], cache="cache")
    assert not entries()


READ = """
import dataclasses, functools, re, threading, numpy, torch, helpers
WORDS, LOCK, PATTERN = {"a", "b", "c", "d"}, threading.Lock(), re.compile("x+")
ARRAY, TENSOR = numpy.array([10]), torch.tensor([11])
@dataclasses.dataclass
class Scale:
    by: int
    def __call__(self, n): return n * self.by + 12
@functools.cache
def cached(): return 13
def make(closed):
    def read(path, given, default=14):
        import late
        with LOCK:
            yield closed(given), default, WORDS, PATTERN, ARRAY, TENSOR, cached(), helpers.f(), 15
    return read
read = functools.partial(make(Scale(16)), given=17)
"""


def digest_of(source, monkeypatch, helper=18, late=19):
    helpers = type(sys)("helpers")
    exec(f"def f(): return {helper}", vars(helpers))
    monkeypatch.setitem(sys.modules, "helpers", helpers)
    write("late.py", b"VALUE = %d" % late)
    monkeypatch.syspath_prepend(os.getcwd())
    exec(source, scope := {"__name__": "__main__"})
    return digest_of_code(scope["read"])


def test_any_change_to_read_is_noticed(monkeypatch):
    digest = functools.partial(digest_of, monkeypatch=monkeypatch)
    assert digest(READ) == digest(f"# A comment.\n{READ}")
    assert digest(READ) == digest(f"{READ}by = f = 'a global that is named like an attribute'")
    changed = [READ.replace(str(n), "0") for n in range(10, 18)]
    changed += [READ.replace('"d"', '"e"'), READ.replace("x+", "y+")]
    digests = [*map(digest, [READ, *changed]), digest(READ, helper=0), digest(READ, late=0)]
    assert len(set(digests)) == len(digests)


def test_a_changed_read_gives_its_own_records():
    path = write("a.bin", b"")
    assert [Records(path, lambda path, n=n: [n])[0] for n in (1, 2, 1)] == [1, 2, 1]


@pytest.mark.slow
def test_an_unchanged_read_is_the_same_in_every_run():
    write("helpers.py", b"def f(): return 1")
    ending = "from namedloader.sources.store.code_digest import *; print(digest_of_code(read))"
    script = write_script(Path(), READ + ending)
    assert run_python(script, PYTHONHASHSEED="1") == run_python(script, PYTHONHASHSEED="2")


def test_indexing_leaves_the_global_generators_alone():
    before = torch.get_rng_state()
    Records(write("a.bin", b""), lambda path: torch.rand(2).tolist())
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.skipif(sys.platform != "linux", reason="helpers are forked")
def test_the_cores_share_the_files(monkeypatch):
    monkeypatch.setattr(indexer, "usable_cpus", lambda: 2)
    paths, children = write_parts(6), multiprocessing.active_children()
    assert list(Records("data", together)) == paths
    assert sorted(path for _, path in calls()) == paths
    assert set(multiprocessing.active_children()) <= set(children)


def test_ranks_share_the_files(one_core, forks):
    def rank():
        assert list(Records("data", together)) == paths

    paths = write_parts(6)
    ranks = [forked(rank) for _ in range(3)]
    for each in ranks:
        each.join()
    assert [each.exitcode for each in ranks] == [0, 0, 0]
    assert sorted(path for _, path in calls()) == paths


def test_a_killed_build_keeps_only_its_finished_files(one_core, forks):
    paths = write_parts(4)
    Path("kill").write_text(paths[2])
    build = forked(lambda: Records("data", logged, cache="cache"))
    build.join()
    assert (build.exitcode, len(entries())) == (-signal.SIGKILL, 2)
    os.remove("kill")
    assert list(Records("data", logged, cache="cache")) == paths
    assert [path for _, path in calls()] == paths[:3] + paths[2:]
    assert not list(Path("cache").glob("*/*.part"))


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_in_read_is_raised_with_its_file(failing, monkeypatch):
    monkeypatch.setattr(indexer, "usable_cpus", lambda: 2)
    Path("fail").write_text(path := write_parts(2)[failing])
    with pytest.raises(KeyError, match="no such column") as caught:
        Records("data", logged)
    assert path in caught.value.__notes__[0]


def test_a_full_disk_leaves_nothing(forks):
    def build():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        with pytest.raises(OSError, match=r"no room for a\.jsonl\.gz.*Shards"):
            Records(path, cache="cache")

    path = write("a.jsonl.gz", gzip.compress(json_lines(numbered(0, 1000))))
    (process := forked(build)).join()
    assert process.exitcode == 0
    assert [each for each in Path("cache").glob("*/*") if each.suffix != ".lock"] == []
    assert list(Records(path, cache="cache")) == numbered(0, 1000)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet"])
def test_files_that_cannot_fit_are_refused_at_the_start(name, monkeypatch):
    rows = [{"text": f"{n} {'x' * 1000}"} for n in range(200)]
    write(name, parquet_of(rows) if "parquet" in name else gzip.compress(json_lines(rows)))
    usage = shutil.disk_usage(".")._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    with pytest.raises(OSError, match=r"must be unpacked.*Shards") as caught:
        Records([name, write("0.jsonl", json_lines(rows))], cache="cache")
    assert (caught.value.errno, entries()) == (errno.ENOSPC, {})
    assert len(Records("0.jsonl", cache="cache")) == 200


DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[:-1],
    "another version": lambda data: data[:8] + b"\x7f" + data[9:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_entry_that_is_not_whole_is_written_again(damage):
    Records(path := write("a.txt", b"a\nb\n"), cache="cache")
    (entry,) = entries()
    entry.write_bytes(DAMAGE[damage](whole := entry.read_bytes()))
    assert list(Records(path, cache="cache")) == ["a", "b"]
    assert entry.read_bytes() == whole


def test_a_damaged_record_in_the_cache_is_an_error_whose_advice_works():
    Records(path := write("a.txt.gz", gzip.compress(b"word\n")), cache="cache")
    (entry,) = entries()
    entry.write_bytes(entry.read_bytes().replace(b"word", b"ward"))
    with pytest.raises(OSError, match=f"delete .*{entry.name}"):
        Records(path, cache="cache")[0]
    entry.unlink()
    assert list(Records(path, cache="cache")) == ["word"]


def test_a_cache_that_is_deleted_during_a_run():
    records = Records(write_parts(1), cache="cache")
    shutil.rmtree("cache")
    with pytest.raises(OSError, match="Make the Records again"):
        records[0]


def test_the_default_cache_is_private_and_the_data_is_left_alone(tmp_path):
    write_parts(2)
    os.chmod("data", 0o555)
    assert list(Records("data")) == ["0", "1"]
    assert sorted(os.listdir("data")) == ["0.txt", "1.txt"]
    (folder,) = tmp_path.rglob("namedloader")
    assert (stat.S_IMODE(folder.stat().st_mode), len(entries(folder))) == (0o700, 2)


def test_a_cache_that_cannot_be_made():
    (path,) = write_parts(1)
    with pytest.raises(OSError, match="Pass another folder as cache="):
        Records(path, cache=path)


def test_threads_that_start_together(one_core):
    paths, found = write_parts(8), []
    thread = threading.Thread(target=lambda: found.append(list(Records("data", logged))))
    thread.start()
    found.append(list(Records("data", logged)))
    thread.join()
    assert found == [paths, paths]
    assert len(calls()) == 8


def test_the_command_indexes_ahead_of_time(capsys):
    write_parts(3)
    main(["index", "data/*.txt", "--cache", "cache"])
    assert capsys.readouterr().out == "3 records are indexed.\n"
    before = entries()
    assert len(Records(os.path.abspath("data"), cache="cache")) == len(before) == 3
    assert entries() == before
    with pytest.raises(SystemExit, match="no file was found for 'nothing'"):
        main(["index", "nothing"])


@pytest.mark.slow
def test_the_command_in_an_ascii_locale():
    write("data/é.jsonl", json_lines(["é", "日本"]))
    write("data/é.txt", "é".encode())
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    output = run_python("-m", "namedloader", "index", "data", **ascii_only)
    assert output == "3 records are indexed.\n"
    script = "import namedloader; print(ascii(list(namedloader.Records('data'))))"
    assert run_python("-c", script, **ascii_only).strip() == ascii(["é", "日本", "é"])
