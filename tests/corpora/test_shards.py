"""Shards: every sample once, on any hardware, from files as they are."""

import gzip
import io
import itertools
import json
import os
import tarfile

import psutil
import pyarrow
import pytest
import torch
from corpora import (
    ids,
    in_any_order,
    loaders_of,
    plain,
    read_documents,
    read_lines,
    run,
    shards,
    write_files,
)
from pyarrow import parquet
from torch.utils.data import DataLoader

from namedloader import Budget, Check, CollateError, NamedDataLoader, Shards

SHAPES = {
    "one file": [301],
    "three files": [100, 3, 50],
    "very unequal": [400, *[1] * 20, 90],
    "empty files": [0, 40, 0, 0, 33, 0],
    "many": [7] * 50,
    "fewer samples than lanes": [2, 1],
    "no samples": [0, 0],
}


@pytest.mark.parametrize("lengths", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 20])
def test_an_epoch_has_each_sample_once(tmp_path, lengths, ranks):
    batches = run(loaders_of(shards(tmp_path, lengths), ranks))
    assert sorted(ids(batches)) == list(range(sum(lengths)))


@pytest.mark.parametrize("lengths", [[301], [100, 3, 50], [7] * 50], ids=len)
def test_batches_and_their_augmentation_are_the_same_on_any_hardware(tmp_path, lengths):
    corpus = shards(tmp_path, lengths, read=read_documents)
    options = {"names": {"tokens": ("time",)}, "pad": "time", "lanes": 8}
    expected = run(loaders_of(corpus, 1, **options))
    assert run(loaders_of(corpus, 1, num_workers=3, **options)) == expected
    assert len({noise for batch in expected for noise in batch["noise"]}) == sum(lengths)
    for ranks, workers in [(2, 2), (4, 0), (8, 0)]:
        batches = run(loaders_of(corpus, ranks, num_workers=workers, **options))
        assert sorted(ids(batches)) == sorted(ids(expected))
        assert batches[:16] == expected[:16]  # The steps agree too, until a lane has ended.


def test_spawned_and_persistent_workers_give_the_same_epochs(tmp_path):
    corpus = shards(tmp_path, [30] * 4)
    (alone,) = loaders_of(corpus, 1)
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    (spawned,) = loaders_of(corpus, 1, **options)
    epochs = [run([alone]) for _ in range(2)]
    assert [run([spawned]) for _ in range(2)] == epochs
    assert epochs[0] != epochs[1]


def test_the_order_of_the_files_as_given_does_not_matter(tmp_path):
    files = write_files(tmp_path, [9, 20, 5, 14])
    given = [files, map(str, files[::-1])]
    one, other = (run(loaders_of(Shards(each, read_lines), 1)) for each in given)
    assert one == other


def test_shuffling_follows_the_seed_or_else_the_global_generator(tmp_path):
    corpus = shards(tmp_path, [40] * 8, first=1000, window=40)

    def order(torch_seed, **options):
        torch.manual_seed(torch_seed)
        return ids(NamedDataLoader(corpus, 40, **options))

    assert order(0) == order(1) == list(range(1000, 1320))
    assert order(0, shuffle=True) == order(0, shuffle=True) != order(1, shuffle=True)
    assert order(0, shuffle=True, seed=1) == order(1, shuffle=True, seed=1)
    shuffled = order(0, shuffle=True, seed=2)
    assert sum(b == a + 1 for a, b in itertools.pairwise(shuffled)) < 30
    assert [number // 40 for number in shuffled[::40]] != list(range(25, 33))


def test_reading_leaves_the_global_generators_alone(tmp_path):
    corpus, before = shards(tmp_path, [20], read=read_documents), torch.get_rng_state()
    assert len(run(loaders_of(corpus, 1, as_list="tokens"))) > 0
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("lengths", [[4000], [2500, *[10] * 50, 1000], [97] * 41], ids=len)
def test_ranks_get_nearly_equal_shares(tmp_path, lengths):
    corpus = shards(tmp_path, lengths, first=10_000)
    counts = [len(ids(loader)) for loader in loaders_of(corpus, 8, 50)]
    assert max(counts) - min(counts) <= 0.07 * max(counts)


def test_lanes_of_one_process_read_their_file_together(tmp_path):
    opened = []
    corpus = shards(tmp_path, [2000], read=lambda path: opened.append(path) or read_lines(path))
    assert len(ids(NamedDataLoader(corpus, 4, shuffle=True))) == 2000
    assert len(opened) == 1


def test_open_files_are_bounded_by_the_lanes_and_are_closed(tmp_path):
    def count():
        return sum(str(tmp_path) in file.path for file in psutil.Process().open_files())

    iterator = iter(NamedDataLoader(shards(tmp_path, [100] * 100), 10))
    assert 0 < max(count() for _ in itertools.islice(iterator, 30)) <= 2 * 8
    del iterator
    assert count() == 0


def read_parquet(path):
    for rows in parquet.ParquetFile(path).iter_batches(16):
        yield from rows.to_pylist()


def read_tar(path):
    with tarfile.open(path) as archive:
        for member in archive:
            yield json.load(archive.extractfile(member))


def write_parquet(path, numbers):
    parquet.write_table(pyarrow.table({"id": list(numbers)}), path, row_group_size=10)


def write_tar(path, numbers):
    with tarfile.open(path, "w") as archive:
        for number in numbers:
            data, member = json.dumps({"id": number}).encode(), tarfile.TarInfo(f"{number}.json")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def write_gzip(path, numbers):
    path.write_bytes(gzip.compress("".join(f'{{"id": {n}}}\n' for n in numbers).encode()))


FORMATS = {
    "jsonl.gz": (write_gzip, read_lines),
    "parquet": (write_parquet, read_parquet),
    "tar": (write_tar, read_tar),
}


def formatted(folder, suffix):
    write, read = FORMATS[suffix]
    files = [folder / f"{at}.{suffix}" for at in range(3)]
    for at, path in enumerate(files):
        write(path, range(50 * at, 50 * at + 50))
    return files, read


@pytest.mark.parametrize("suffix", FORMATS)
def test_real_formats_load_and_resume(tmp_path, suffix, workers):
    corpus = Shards(*formatted(tmp_path, suffix), window=8)
    first, second = (loaders_of(corpus, 1, num_workers=workers) for _ in range(2))
    head = run(first, 11)
    second[0].load_state_dict(first[0].state_dict())
    assert sorted(ids(head + run(second))) == list(range(150))


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_truncated_file_is_an_error_with_its_name_and_record(tmp_path, suffix, workers):
    files, read = formatted(tmp_path, suffix)
    os.truncate(files[1], files[1].stat().st_size // 2 + 2)
    if suffix == "tar":  # Within a member's data, since tarfile takes a cut header for the end.
        os.truncate(files[1], 20 * 1024 + 515)
    with pytest.raises(Exception, match=rf"record \d+ of .*1\.{suffix}"):
        run(loaders_of(Shards(files, read), 1, num_workers=workers))


def test_a_missing_file_is_an_error_with_its_name(tmp_path):
    files = [*write_files(tmp_path, [5]), tmp_path / "gone.jsonl"]
    with pytest.raises(FileNotFoundError, match=r"record 0 of .*gone\.jsonl.*max_broken"):
        list(NamedDataLoader(Shards(files, read_lines)))


def broken(folder, **options):
    files = write_files(folder, [60, 60])
    lines = files[1].read_text().splitlines()
    files[1].write_text("\n".join([*lines[:25], "{oops", *lines[26:]]))
    return Shards(files, read_lines, window=4, **options)


def test_max_broken_leaves_out_the_rest_of_a_file_and_max_skipped_does_not(tmp_path, workers):
    with pytest.raises(json.JSONDecodeError):
        run(loaders_of(broken(tmp_path), 1, max_skipped=99, num_workers=workers))
    (loader,) = loaders_of(broken(tmp_path, max_broken=1), 1, num_workers=workers)
    with pytest.warns(UserWarning, match=r"record 25 of .*part-001\.jsonl") as shown:
        assert sorted(ids(loader)) == list(range(85))
    assert len([each for each in shown if "is left out" in str(each.message)]) == 1
    ((index, error),) = loader.stats().broken
    assert "record 25" in str(index) and str(index) in repr(loader.stats())
    assert isinstance(error, json.JSONDecodeError)


def test_a_stock_loader_follows_max_broken_too(tmp_path):
    with pytest.raises(json.JSONDecodeError):
        list(broken(tmp_path))
    with pytest.warns(UserWarning, match="record 25 of"):
        assert len(list(broken(tmp_path, max_broken=1))) == 85


@pytest.mark.filterwarnings("ignore:a file is left out")
def test_a_broken_file_is_resumed_alike_at_every_step(tmp_path):
    corpus = broken(tmp_path, max_broken=1)
    expected = run(loaders_of(corpus, 1))
    for steps in range(1, len(expected)):
        first, second = (loaders_of(corpus, 1) for _ in range(2))
        head = run(first, steps)
        second[0].load_state_dict(first[0].state_dict())
        assert in_any_order(head + run(second)) == in_any_order(expected)


def test_a_loop_that_catches_the_error_gets_all_else(tmp_path, workers):
    loader = NamedDataLoader(broken(tmp_path), 4, num_workers=workers)
    iterator, batches = iter(loader), []
    for _ in range(100):
        try:
            batches.append(next(iterator))
        except json.JSONDecodeError:
            continue
        except StopIteration:
            break
    assert sorted(ids(batches)) == list(range(85))
    assert "record 25 of" in repr(loader.stats())


def test_a_bad_sample_is_named_by_its_file_and_record(tmp_path, workers):
    corpus, check = shards(tmp_path, [10, 10]), {"id": Check(test=lambda n: n != 13)}
    with pytest.raises(CollateError, match=r"record 3 of .*part-001"):
        list(NamedDataLoader(corpus, 4, check=check, num_workers=workers))
    with pytest.warns(UserWarning, match=r"record 3 of .*part-001"):
        loaded = ids(NamedDataLoader(corpus, 4, check=check, max_skipped=1, num_workers=workers))
    assert sorted(loaded) == [n for n in range(20) if n != 13]


def test_index_is_the_file_and_the_record(tmp_path):
    for batch in run(loaders_of(shards(tmp_path, [10, 10]), 2, index="at")):
        assert [divmod(at, 2**32) for at in batch["at"]] == [divmod(n, 10) for n in batch["id"]]


def test_a_budget_batches_a_corpus(tmp_path):
    options = {"names": {"tokens": ("time",)}, "pad": "time", "budget": Budget("time", 60)}
    batches = run(loaders_of(shards(tmp_path, [90, 60], read=read_documents), 2, 1, **options))
    assert sorted(ids(batches)) == list(range(150))
    assert max(len(batch["tokens"]) * len(batch["tokens"][0]) for batch in batches) <= 60
    assert len(batches) < 60


@pytest.mark.parametrize("lengths", [[50], [9, 0, 30, 11]], ids=len)
def test_a_stock_loader_divides_it_among_its_workers(tmp_path, lengths, workers):
    batches = map(plain, DataLoader(shards(tmp_path, lengths), 4, num_workers=workers))
    assert sorted(ids(batches)) == list(range(50))


def test_a_subclass_with_its_own_iter_is_an_ordinary_stream(tmp_path):
    class Even(Shards):
        def __iter__(self):
            return (sample for sample in super().__iter__() if sample["id"] % 2 == 0)

    assert ids(NamedDataLoader(Even(write_files(tmp_path, [7]), read_lines), 3)) == [0, 2, 4, 6]


def test_ranks_that_do_not_divide_it_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match=r"whole corpus.*ranks=\(0, 1\)"):
        list(NamedDataLoader(shards(tmp_path, [9]), 3))
    assert len(ids(NamedDataLoader(shards(tmp_path, [9]), 3, ranks=(0, 1)))) == 9


@pytest.mark.parametrize(
    ("files", "options", "error", "text"),
    [
        ("web/*.jsonl", {}, FileNotFoundError, "no file was found"),
        ([], {}, ValueError, "is empty"),
        (["a", "b", "a"], {}, ValueError, "the same file"),
        ([__file__, f"{os.path.dirname(__file__)}/./test_shards.py"], {}, ValueError, "same file"),
        (["a"], {"interleave": 10**9}, ValueError, "interleave"),
        (["a"], {"max_broken": -1}, ValueError, "max_broken"),
        (["a"], {"transform": 3}, TypeError, "transform"),
        ([3], {}, TypeError, "strings or paths"),
        (["a"], {"window": 0}, ValueError, "window"),
        (["a"], {"window": 10**12}, ValueError, "window"),
    ],
)
def test_bad_arguments_are_refused(files, options, error, text):
    with pytest.raises(error, match=text):
        Shards(files, read_lines, **options)
