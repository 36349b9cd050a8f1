"""Shards beside the last release and other streams: packed tokens, mixing, and a Mix's end."""

import functools
import importlib.util
import itertools
import json
import os
import statistics
import tarfile
import tempfile
from io import BytesIO
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import namedloader
from namedloader import Mix, NamedDataLoader, Records, Shards, unnamed

from . import measure
from .corpora import LENGTH, ROWS, WINDOW, FromHuggingFace
from .last_release import LAST_RELEASE
from .records import parsed_lines, paths_in, write_lines
from .regression import release_at

TOPICS, WORDS = 32, 400


def has(package, options):
    return importlib.util.find_spec(package) is not None and not options.no_peers


def tokenized(record):
    """A byte is a token, so that the time is the loader's and not a tokenizer's."""
    ids = np.frombuffer(record["text"].encode(), np.uint8).astype(np.int64)
    return {"input_ids": ids, "labels": ids}


def packing_loader(package, corpus):
    pack = package.Pack("time", LENGTH, positions="position_ids", first={"labels": -100})
    mix = package.Mix({"all": (corpus, 1)}, until="never")
    # Under its other name, the last release cannot pickle a NamedTensor.
    options = {"names": {...: ("time",)}, "pack": pack, "batch_transform": package.unnamed}
    return package.NamedDataLoader(mix, ROWS, True, num_workers=measure.WORKERS, seed=0, **options)


def hugging_face_stream(folder):
    import datasets

    datasets.disable_progress_bars()
    stream = datasets.Dataset.from_json(paths_in(folder), streaming=True)
    return stream.shuffle(seed=0, buffer_size=8 * WINDOW)


def zephon_batches(folder, count):
    from zephon import Pipeline
    from zephon.build_index import build_index
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    own = folder.with_name("zephon-index")  # Its index must lie beside the files.
    if not own.exists():
        own.mkdir()
        for path in folder.iterdir():
            (own / path.name).symlink_to(path)
        build_index("jsonl", own, progress=False)
    data = [Dataset.from_path("data", str(own))]
    source = StaticMixtureWorkSource(
        data, {"data": 1.0}, chunk_size=1024, shuffle_within_shard=True
    )
    rows = Pipeline(source).map_transform(tokenized)
    rows = rows.pack_flat(LENGTH, algorithm="wrap", tokens_field="input_ids").batch(ROWS)
    for batch in itertools.islice(rows, count):
        payloads = [record.payload for record in batch.records]
        yield {key: np.stack([each[key] for each in payloads]) for key in payloads[0]}


def packed_tokens(folder, options):
    data = write_lines(folder / "lines", 64, 3000)
    loaders = {"Shards": packing_loader(namedloader, Shards(data, transform=tokenized))}
    if (last := release_at(LAST_RELEASE, "before", str(folder))) is not None:
        corpus = last.Shards(paths_in(data), lambda path: map(tokenized, parsed_lines(path)))
        loaders[f"release {last.__version__}"] = packing_loader(last, corpus)
    if has("datasets", options):
        stream = hugging_face_stream(data).map(lambda row: {"tokens": tokenized(row)["labels"]})
        packed = FromHuggingFace(stream.repeat(None))
        loaders["Hugging Face streaming"] = DataLoader(packed, ROWS, num_workers=measure.WORKERS)
    contenders = {name: functools.partial(itertools.islice, each) for name, each in loaders.items()}
    if has("zephon", options):
        contenders["Zephon"] = functools.partial(zephon_batches, data)
    runs = measure.side_by_side(contenders, options.rounds, options.seconds)
    rows = [
        [
            name,
            statistics.median(run.rate for run in each) * ROWS * LENGTH / 1e6,
            measure.ratio(runs, "Shards", name),
        ]
        for name, each in runs.items()
    ]
    measure.print_table("Packed from JSON lines", ["", "million tokens/s", "ours over it"], rows)


def topic_records(topic, count, seed):
    """A text is 12 words, and each topic prefers its own few of them."""
    weights = np.exp(np.random.default_rng(topic).normal(0, 0.9, WORDS))
    words = np.random.default_rng([seed, topic]).choice(
        WORDS, (count, 12), p=weights / weights.sum()
    )
    return [{"words": each, "topic": topic} for each in words.tolist()]


def write_topics(folder):
    for kind in ("topics", "topic-tars"):
        (folder / kind).mkdir()
    for topic in range(TOPICS):
        lines = [json.dumps(each).encode() for each in topic_records(topic, 1000, 0)]
        (folder / "topics" / f"{topic:02}.jsonl").write_bytes(b"\n".join(lines))
        with tarfile.open(folder / "topic-tars" / f"{topic:02}.tar", "w") as tar:
            for number, line in enumerate(lines):
                info = tarfile.TarInfo(f"{topic}-{number}.json")
                info.size = len(line)
                tar.addfile(info, BytesIO(line))
    return folder / "topics", folder / "topic-tars"


def stacked(records):
    return [torch.tensor([each[key] for each in records]) for key in ("words", "topic")]


def trained(batches, held_out):
    """The validation loss after one epoch, and the mean number of files in a batch."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.EmbeddingBag(WORDS, 64), nn.Linear(64, TOPICS))
    optimizer, files = torch.optim.Adam(model.parameters(), 0.005), []
    for words, topics in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(words), topics).backward()
        optimizer.step()
        files.append(len(topics.unique()))
    loss = nn.functional.cross_entropy(model(held_out[0]), held_out[1]).item()
    return loss, statistics.mean(files)


def web_dataset(tars, seed):
    import webdataset

    stream = webdataset.WebDataset(paths_in(tars), shardshuffle=TOPICS, seed=seed)
    return stream.shuffle(8 * WINDOW, seed=seed).map(lambda sample: json.loads(sample["json"]))


def mixing(folder, options):
    lines, tars = write_topics(folder)
    held_out = stacked([each for n in range(TOPICS) for each in topic_records(n, 200, 1)])
    batching = {"batch_size": 32, "num_workers": measure.WORKERS, "collate_fn": stacked}

    def ours(dataset):
        return lambda seed: NamedDataLoader(dataset, shuffle=True, seed=seed, **batching)

    loaders = {"Records": ours(Records(lines, cache=folder)), "Shards": ours(Shards(lines))}
    if has("datasets", options):
        stream = hugging_face_stream(lines)
        loaders["Hugging Face streaming"] = lambda seed: (
            stream.set_epoch(seed) or DataLoader(stream, **batching)
        )
    if has("webdataset", options):
        loaders["WebDataset"] = lambda seed: DataLoader(web_dataset(tars, seed), **batching)
    rows = []
    for name, make in loaders.items():
        losses, files = zip(*(trained(make(seed), held_out) for seed in range(3)), strict=True)
        rows.append([name, f"{statistics.mean(losses):.3f}", statistics.mean(files)])
    header = ["", "validation loss", "files in 32"]
    measure.print_table(
        f"A classifier on {TOPICS} files of one topic each, three seeds", header, rows
    )


def read_before_the_end(files, spread):
    """The files have no size, so nothing tells how many records each holds."""
    lengths = np.random.default_rng(0).lognormal(np.log(500), spread, files).astype(int)
    source = Shards([str(n) for n in range(files)], lambda name: [1] * lengths[int(name)])
    mix = Mix({"a": (source, 1), "b": (Shards(["b"], lambda _: itertools.repeat(0)), 1)})
    loader = NamedDataLoader(mix, 256, shuffle=True, seed=0)
    return sum(int(unnamed(batch).sum()) for batch in loader) / int(lengths.sum())


def repeated_early(files, spread):
    lengths = np.random.default_rng(0).lognormal(np.log(500), spread, files).astype(int)
    starts = [0, *lengths.cumsum().tolist()]
    source = Shards([str(n) for n in range(files)], lambda n: range(*starts[int(n) :][:2]))
    seen = set()
    for batch in NamedDataLoader(Mix({"a": (source, 1)}, until="never"), 32, True, seed=0):
        if not seen.isdisjoint(numbers := batch.tolist()):
            return len(seen) / starts[-1]
        seen.update(numbers)


def run(options):
    with tempfile.TemporaryDirectory() as name:
        peers = {"HF_HUB_OFFLINE": "1", "ZEPHON_CATALOG_DIR": f"{name}/zephon"}
        with mock.patch.dict(os.environ, peers):
            packed_tokens(Path(name), options)
            mixing(Path(name), options)
    rows = [
        [
            f"{files} files",
            *(f(files, s) for f in (read_before_the_end, repeated_early) for s in (0.3, 1)),
        ]
        for files in (16, 128, 1024)
    ]
    header = ["", "'first', sigma 0.3", "sigma 1", "'never', sigma 0.3", "sigma 1"]
    measure.print_table("Share of a source read before a Mix ends, or repeats it", header, rows)
