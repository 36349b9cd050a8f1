"""Packing beside a hand-written generator and Hugging Face streaming; memory; resuming late."""

import functools
import importlib.util
import itertools
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pyarrow
import torch
from pyarrow import parquet
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from namedloader import Mix, NamedDataLoader, Pack, Shards

from . import measure

LENGTH, ROWS, WINDOW = 2048, 8, 512
PACKING = {
    "names": {...: ("time",)},
    "pack": Pack("time", LENGTH, positions="position_ids", first={"labels": -100}),
}


def documents(count, seed=0):
    random = np.random.default_rng(seed)
    sizes = random.lognormal(np.log(400), 0.8, count).astype(int) + 1
    return np.split(random.integers(0, 50_000, sizes.sum()), sizes.cumsum()[:-1])


def packed_by_hand(arrays):
    """The same three fields, as such a generator is usually written."""
    ids, labels, positions = [], [], []
    for array in arrays:
        tokens = array if isinstance(array, list) else array.tolist()
        ids += tokens
        labels += [-100, *tokens[1:]]
        positions += range(len(tokens))
        while len(ids) >= LENGTH:
            row = {"input_ids": ids, "labels": labels, "position_ids": positions}
            yield {key: torch.tensor(values[:LENGTH]) for key, values in row.items()}
            ids, labels, positions = ids[LENGTH:], labels[LENGTH:], positions[LENGTH:]


class ByHand(IterableDataset):
    def __init__(self, arrays):
        self.arrays = arrays

    def __iter__(self):
        info = get_worker_info()
        return packed_by_hand(itertools.cycle(self.arrays[info.id :: info.num_workers]))


class FromHuggingFace(IterableDataset):
    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return packed_by_hand(sample["tokens"] for sample in self.stream)


def read_parquet(path):
    for rows in parquet.ParquetFile(path).iter_batches(256):
        column = rows.column("tokens")
        for tokens in np.split(column.values.to_numpy(), column.offsets.to_numpy()[1:-1]):
            yield {"input_ids": tokens, "labels": tokens}


def write_parquet(folder, name, count):
    paths = [str(folder / f"{name}-{number}.parquet") for number in range(count)]
    for number, path in enumerate(paths):
        parquet.write_table(pyarrow.table({"tokens": documents(1000, number)}), path)
    return paths


def hugging_face(web, code):
    import datasets

    datasets.disable_progress_bars()
    streams = [datasets.IterableDataset.from_parquet(files) for files in (web, code)]
    mixed = datasets.interleave_datasets(streams, [0.7, 0.3], seed=0)
    return FromHuggingFace(mixed.shuffle(seed=0, buffer_size=WINDOW).repeat(None))


def rates(options, folder):
    workers = {"num_workers": measure.WORKERS}

    def ours(sources):
        mix = Mix(sources, until="never")
        return NamedDataLoader(mix, ROWS, shuffle=True, seed=0, **PACKING, **workers)

    arrays = documents(20_000)
    web, code = write_parquet(folder, "web", 16), write_parquet(folder, "code", 16)
    files = {"web": (Shards(web, read_parquet), 0.7), "code": (Shards(code, read_parquet), 0.3)}
    pairs = {
        "ready arrays; a hand-written generator": (
            ours({"all": ([{"input_ids": each, "labels": each} for each in arrays], 1)}),
            DataLoader(ByHand(arrays), ROWS, **workers),
        )
    }
    if importlib.util.find_spec("datasets") and not options.no_peers:
        theirs = DataLoader(hugging_face(web, code), ROWS, **workers)
        pairs["Parquet; Hugging Face streaming"] = ours(files), theirs
    rows = []
    for label, loaders in pairs.items():
        contenders = {
            name: functools.partial(itertools.islice, loader)
            for name, loader in zip(("ours", "theirs"), loaders, strict=True)
        }
        runs = measure.side_by_side(contenders, options.rounds, options.seconds)
        medians = [statistics.median(run.rate for run in each) for each in runs.values()]
        millions = [rate * ROWS * LENGTH / 1e6 for rate in medians]
        rows.append([label, *millions, measure.ratio(runs, "ours", "theirs")])
    measure.print_table("Million packed tokens a second", ["", "ours", "theirs", "ratio"], rows)


def read_made_up(records, path):
    with open(__file__):
        yield from (np.full(256, number) for number in range(records))


def footprint(files, records, batches):
    """Peak bytes, and most open files, in one process."""
    tracemalloc.start()
    names = [f"corpus/part-{number:06}" for number in range(files)]
    corpus, most = Shards(names, functools.partial(read_made_up, records)), 0
    loader = NamedDataLoader(corpus, 64, shuffle=True, seed=0)
    for step, _ in enumerate(itertools.islice(loader, batches)):
        most = max(most, len(psutil.Process().open_files())) if step % 50 == 0 else most
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6, most, len(repr(loader.state_dict())) / 1e3


def resume_seconds(corpus, steps):
    first, second = (NamedDataLoader(corpus, 64, shuffle=True, seed=0) for _ in range(2))
    sum(1 for _ in itertools.islice(first, steps))
    start = time.perf_counter()
    second.load_state_dict(first.state_dict())
    sum(1 for _ in itertools.islice(second, 8))
    return time.perf_counter() - start


def run(options):
    with tempfile.TemporaryDirectory() as folder:
        rates(options, Path(folder))
    sizes = {
        "32 files, a whole epoch": (32, 1000, None),
        "ten times the records": (32, 10_000, None),
        "100,000 files, 1,000 batches": (100_000, 1000, 1000),
    }
    rows = [[label, *footprint(*size)] for label, size in sizes.items()]
    measure.print_table("Samples of 2 KB", ["", "peak MB", "open files", "state, KB"], rows)
    corpus = Shards([f"part-{n}" for n in range(120)], functools.partial(read_made_up, 2560))
    early, late = (resume_seconds(corpus, steps) for steps in (160, 4000))
    rows = [["ms", 1e3 * early, 1e3 * late]]
    measure.print_table("Resuming every lane", ["", "at 3% of the epoch", "at 83%"], rows)
