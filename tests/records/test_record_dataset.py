import copy
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from record_files import every_format, json_lines, numbered, write
from torch.utils.data import DataLoader, Subset, random_split

from namedloader import Mix, NamedDataLoader, Records
from namedloader.sources.store.indexed_file import MOST_OPEN_FILES


def parts(files, each, **options):
    for n in range(files):
        write(f"data/{n:03}.jsonl", json_lines(numbered(n * each, (n + 1) * each)))
    return Records("data", **options)


def numbers(loader):
    return [n for batch in loader for n in batch["n"].tolist()]


def with_noise(record):
    return {**record, "noise": random.random()}


def test_indices():
    write("data/001b.jsonl", b"")
    records = parts(3, 4)
    assert [records[i]["n"] for i in (0, np.int64(8), torch.tensor(5), -1)] == [0, 8, 5, 11]
    assert records._locate(9) == (os.path.join("data", "002.jsonl"), 1)
    for index in (12, -13):
        with pytest.raises(IndexError, match="12 records"):
            records[index]
    with pytest.raises(TypeError):
        records[1.0]


@pytest.mark.parametrize("loader", [DataLoader, NamedDataLoader])
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_every_format_in_workers(loader, start):
    files, expected = every_format()
    records = Records([write(*each) for each in files.items()])
    assert list(records) == expected  # So the workers inherit open files.
    os.chdir("..")
    batches = loader(records, 4, num_workers=2, collate_fn=list, multiprocessing_context=start)
    assert [record for batch in batches for record in batch] == expected


def test_subsets_and_splits():
    records = parts(4, 10)
    assert numbers(NamedDataLoader(Subset(records, [31, 2]), 2)) == [31, 2]
    training, held_out = random_split(records, [0.8, 0.2])
    assert numbers(NamedDataLoader(held_out, 3)) == held_out.indices
    assert numbers(DataLoader(training, 3)) == training.indices


def test_a_global_shuffle_on_ranks_with_a_resume():
    def loader(**options):
        return NamedDataLoader(records, 16, shuffle=True, seed=0, **options)

    records = parts(16, 16, transform=with_noise)
    batches = list(loader())
    assert sorted(numbers(batches)) == list(range(256))
    assert len({n // 16 for n in numbers(batches[:1])}) > 6
    assert loader().batch_at(3)["noise"].tolist() == batches[3]["noise"].tolist()
    assert sorted(numbers([*loader(ranks=(0, 2)), *loader(ranks=(1, 2))])) == list(range(256))
    first, second, steps = loader(), loader(), range(5)
    seen = [batch for _, batch in zip(steps, first, strict=False)]
    second.load_state_dict(first.state_dict())
    assert numbers([*seen, *second]) == numbers(batches)


def test_a_failing_transform_names_its_record():
    records = parts(2, 3, transform=lambda record: 1 / (record["n"] - 4))
    with pytest.raises(ZeroDivisionError) as caught:
        records[4]
    assert "record 1 of data/001.jsonl" in caught.value.__notes__[0]
    records.transform = None
    assert records[4] == {"n": 4}


def test_a_pickle_holds_neither_the_records_nor_read():
    records = Records(write("a.bin", b""), lambda path: range(20_000))
    assert records[7] == 7
    assert len(pickled := pickle.dumps(records)) < 1500
    assert pickle.loads(pickled)[19_999] == copy.deepcopy(records)[-1] == 19_999


def test_open_files_are_bounded_among_threads():
    before, count = psutil.Process().num_fds(), 2 * MOST_OPEN_FILES
    records = parts(count, 2)
    order = random.Random(0).choices(range(len(records)), k=3000)
    with ThreadPoolExecutor(8) as pool:
        assert [record["n"] for record in pool.map(records.__getitem__, order)] == order
    assert psutil.Process().num_fds() <= before + 2 * MOST_OPEN_FILES
    del records
    assert psutil.Process().num_fds() <= before


@pytest.mark.parametrize("option", ["read", "transform"])
def test_functions_are_checked(option):
    with pytest.raises(TypeError, match=f"{option}= takes a function"):
        Records("data", **{option: "jsonl"})


@pytest.mark.parametrize(
    "wrapped",
    [lambda each: each, lambda each: Subset(each, range(6)), lambda e: Mix({"a": (e, 1)})],
)
def test_a_state_notices_that_the_files_have_changed(wrapped):
    def loader_over(folder, numbers):
        os.makedirs(folder, exist_ok=True)
        Path(folder, "a.jsonl").write_text("".join(f"{number}\n" for number in numbers))
        return NamedDataLoader(wrapped(Records(folder)), 2, shuffle=True, seed=0)

    loader = loader_over("first", range(8))
    batches = iter(loader)
    next(batches)
    state, moved = loader.state_dict(), loader_over("moved", range(8))
    moved.load_state_dict(state)
    assert [each.tolist() for each in moved] == [each.tolist() for each in batches]
    with pytest.raises(ValueError, match=r"digest of the files.*afresh"):
        loader_over("first", reversed(range(8))).load_state_dict(state)
