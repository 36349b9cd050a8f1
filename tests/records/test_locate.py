import json
from pathlib import Path

import pytest
from record_files import write
from torch.utils.data import ConcatDataset, IterableDataset, Subset, random_split

from namedloader import Cached, Mix, NamedDataLoader, Records, Shards


def read(path):
    return map(json.loads, Path(path).read_text().splitlines())


@pytest.fixture
def files():
    """Each record says where it is."""
    paths = [f"{number}.jsonl" for number in range(4)]
    for path, count in zip(paths, (5, 0, 1, 9), strict=True):
        lines = (json.dumps({"file": path, "record": n}) + "\n" for n in range(count))
        write(path, "".join(lines).encode())
    return paths


DATASETS = {
    "records": Records,
    "split": lambda files: random_split(Cached(Records(files)), [9, 6])[1],
    "from the end": lambda files: Subset(Records(files), [-1, 2]),
    "joined": lambda files: ConcatDataset([Records(file) for file in reversed(files)]),
    "shards": lambda files: Shards(files, read),
    "mix": lambda files: Mix(
        {"rows": (Records(files[:2]), 1), "files": (Shards(files[2:], read), 2)},
        until="all",
        key="source",
    ),
}


@pytest.mark.parametrize("name", DATASETS)
def test_each_index_leads_to_its_record(name, files):
    loader = NamedDataLoader(DATASETS[name](files), 4, shuffle=True, index="id")
    batches = list(loader)
    assert batches
    for batch in batches:
        sources = batch.get("source", [None] * len(batch["id"]))
        expected = zip(sources, batch["file"], batch["record"].tolist(), strict=True)
        assert list(map(loader.locate, batch["id"])) == list(expected)


def test_a_dataset_with_no_files_gives_its_own_index():
    class Reversed(Subset):
        def __getitem__(self, index):
            return self.dataset[-1 - index]

        def __getitems__(self, indices):
            return [self[index] for index in indices]

    assert NamedDataLoader(Subset(range(9), [7, 3])).locate(1) == (None, None, 3)
    assert NamedDataLoader(Reversed(range(9), [7, 3])).locate(1) == (None, None, 1)


def test_an_index_that_leads_nowhere_is_refused(files):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(3))

    for dataset, index, message in [
        (Records(files), -1, "filler"),
        (Records(files), 15, "out of range for 15"),
        (Shards(files, read), 4 << 32, "no sample"),
        (Shards(files, read), 1 << 56, "no sample"),
    ]:
        with pytest.raises(IndexError, match=message):
            NamedDataLoader(dataset).locate(index)
    with pytest.raises(ValueError, match="your own stream"):
        NamedDataLoader(Stream()).locate(0)
