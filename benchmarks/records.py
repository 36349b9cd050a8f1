"""Records beside other readers of the same JSON lines and tars; indexing; ten times the records."""

import functools
import importlib.util
import io
import itertools
import json
import os
import statistics
import string
import tarfile
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
from PIL import Image
from torch.utils.data import DataLoader

from namedloader import NamedDataLoader, Records

from . import measure

BATCH, FILES = 32, 64
LOADING = {"batch_size": BATCH, "num_workers": measure.WORKERS}


def write_lines(folder, files, each):
    """Each record has 1 to 2 KB of text, and the number of its file."""
    random, letters = np.random.default_rng(0), list(string.ascii_lowercase + "     ")
    text = "".join(random.choice(letters, 100_000))
    folder.mkdir()
    for number in range(files):
        spans = zip(
            random.integers(0, 98_000, each), random.integers(1000, 2000, each), strict=True
        )
        rows = ({"file": number, "text": text[start : start + size]} for start, size in spans)
        (folder / f"{number:05}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def write_tars(folder, each):
    """Each sample has a JPEG of 500 by 375, and the number of its tar as its class."""
    random, jpegs = np.random.default_rng(0), []
    for _ in range(16):
        image = Image.fromarray(random.integers(0, 256, (94, 125, 3), np.uint8))
        image.resize((500, 375)).save(buffer := io.BytesIO(), "JPEG")
        jpegs.append(buffer.getvalue())
    folder.mkdir()
    for number in range(FILES):
        with tarfile.open(folder / f"{number:05}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for at in range(each):
                for extension, data in (("cls", b"%d" % number), ("jpg", jpegs[at % 16])):
                    info = tarfile.TarInfo(f"{number}-{at}.{extension}")
                    info.size = len(data)
                    tar.addfile(info, io.BytesIO(data))
    return folder


def paths_in(folder):
    return sorted(map(str, folder.iterdir()))


def undecoded(sample):
    return {"file": int(sample["cls"]), "image": sample["jpg"]}


def decoded(sample):
    image = Image.open(io.BytesIO(sample["jpg"])).crop((0, 0, 224, 224))
    return {"file": int(sample["cls"]), "image": np.array(image)}


# A contender takes the data's folder and a folder of its own, and returns shuffled batches.


def ours(data, own, transform=None, loader=NamedDataLoader):
    return loader(Records(data, transform=transform, cache=own), shuffle=True, **LOADING)


def hugging_face(data, own, streaming=False):
    import datasets

    datasets.disable_progress_bars()
    if streaming:
        stream = datasets.Dataset.from_json(paths_in(data), cache_dir=str(own), streaming=True)
        return DataLoader(stream.shuffle(seed=0, buffer_size=10_000), **LOADING)
    table = datasets.Dataset.from_json(paths_in(data), cache_dir=str(own))
    return DataLoader(table, shuffle=True, **LOADING)


def parsed_lines(path):
    with open(path, "rb") as file:
        yield from map(json.loads, file)


def litdata(data, own):
    import litdata

    if not (own / "index.json").exists():
        litdata.optimize(
            parsed_lines,
            paths_in(data),
            str(own),
            chunk_bytes="64MB",
            num_workers=measure.WORKERS,
            start_method="fork",
            verbose=False,
        )
    return litdata.StreamingDataLoader(litdata.StreamingDataset(str(own), shuffle=True), **LOADING)


def zephon(data, own, **shuffling):
    from zephon import Pipeline
    from zephon.build_index import build_index
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    if not (own / "index.json").exists():  # Its index must lie beside the files.
        for path in data.iterdir():
            (own / path.name).symlink_to(path)
        build_index("jsonl", own, progress=False)
    source = StaticMixtureWorkSource(
        [Dataset.from_path("data", str(own))],
        {"data": 1.0},
        chunk_size=1024,
        shuffle_within_shard=True,
        **shuffling,
    )
    for batch in Pipeline(source).batch(BATCH):
        yield {"file": [record.payload["file"] for record in batch.records]}


def webdataset(data, own, transform):
    import webdataset

    stream = webdataset.WebDataset(paths_in(data), shardshuffle=FILES).shuffle(1000)
    return DataLoader(stream.map(transform), **LOADING)


def one_run(contender, seconds):
    """Seconds to the first batch, and then records a second and distinct files in a batch, until
    the epoch or the time ends."""
    start, distinct, records = time.perf_counter(), [], 0
    batches = iter(contender())
    next(batches)
    first = last = time.perf_counter()
    for batch in batches:
        files = np.asarray(batch["file"]).tolist()
        distinct.append(len(set(files)))
        records, last = records + len(files), time.perf_counter()
        if last - first > seconds:
            break
    return first - start, records / (last - first), statistics.mean(distinct)


def compare(title, data, contenders, options):
    """`contenders` has, by label, the package that a contender needs and the contender."""
    ready, folders = {}, {}
    for label, (package, contender) in contenders.items():
        if package is None or (importlib.util.find_spec(package) and not options.no_peers):
            importlib.import_module(package or "namedloader")  # So that importing is not timed.
            folders[label] = Path(tempfile.mkdtemp(dir=data.parent))
            ready[label] = functools.partial(contender, data, folders[label])
    cold = {label: one_run(contender, 0)[0] for label, contender in ready.items()}
    rounds = [
        {label: one_run(contender, 2 * options.seconds) for label, contender in ready.items()}
        for _ in range(options.rounds)
    ]
    rows = []
    for label, folder in folders.items():
        runs = [each[label] for each in rounds]
        warm, rate, distinct = map(statistics.median, zip(*runs, strict=True))
        ratio = statistics.median(each["Records"][1] / each[label][1] for each in rounds)
        disk = sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())
        rows.append([label, f"{rate:,.0f}", ratio, distinct, cold[label], warm, disk / 1e6])
    header = ["", "records/s", "ours over it", f"files in {BATCH}", "first batch, s", "again, s"]
    size = sum(path.stat().st_size for path in data.iterdir())
    measure.print_table(f"{title}: {FILES} files, {size / 1e6:.0f} MB", [*header, "extra MB"], rows)


def seconds_of(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def indexing(lines, many, rounds):
    def rate(paths):
        """One file is indexed by one core."""
        with tempfile.TemporaryDirectory(dir=lines.parent) as cache:
            seconds = seconds_of(lambda: [Records(path, cache=cache) for path in paths])
        return sum(path.stat().st_size for path in lines.iterdir()) / 1e6 / seconds

    opening = functools.partial(Records, many, cache=many.with_name("many-cache"))
    files = f"{len(opening()):,} files"
    measures = {
        "plain lines on one core, MB/s": lambda: rate(paths_in(lines)),
        "plain lines on all cores, MB/s": lambda: rate([lines]),
        f"opening {files} that are indexed, s": lambda: seconds_of(opening),
    }
    rows = [[k, statistics.median(each() for _ in range(rounds))] for k, each in measures.items()]
    measure.print_table("Indexing", ["", ""], rows)


def growth(data):
    """A worker's private memory at 90% of an epoch, and the time to resume there."""

    def loader():
        records = Records(data, cache=data.with_name(f"{data.name}-cache"))
        return NamedDataLoader(records, shuffle=True, seed=0, ranks="auto", **LOADING)

    def resume():
        second = loader()
        second.load_state_dict(state)
        next(iter(second))

    others, first = set(psutil.Process().children(recursive=True)), loader()
    batches = iter(first)
    sum(1 for _ in itertools.islice(batches, len(first) * 9 // 10))
    workers = set(psutil.Process().children(recursive=True)) - others
    memory, state = max(each.memory_full_info().uss for each in workers), first.state_dict()
    resuming = statistics.median(seconds_of(resume) for _ in range(3))
    return [f"{len(first.dataset):,} records", memory / 1e6, 1e3 * resuming]


def run(options):
    scale = min(max(options.seconds / 1.5, 0.05), 1)  # A brief run has less data too.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lines = write_lines(folder / "lines", FILES, int(3000 * scale))
        tenth = write_lines(folder / "tenth", FILES, int(300 * scale))
        header = ["", "a worker's private MB", "resuming, ms"]
        measure.print_table("Ten times the records", header, [growth(tenth), growth(lines)])
        indexing(lines, write_lines(folder / "many", round(10_000 * scale), 1), options.rounds)
        peers = {
            "HF_HUB_OFFLINE": "1",
            "LITDATA_DISABLE_VERSION_CHECK": "1",
            "DATA_OPTIMIZER_CACHE_FOLDER": str(folder / "litdata-chunks"),
            "DATA_OPTIMIZER_DATA_CACHE_FOLDER": str(folder / "litdata-data"),
            "ZEPHON_CATALOG_DIR": str(folder / "zephon"),
        }
        with mock.patch.dict(os.environ, peers):
            compare("JSON lines", lines, LINE_READERS, options)
        tars = write_tars(folder / "tars", int(120 * scale))
        for title, transform in {"JPEGs as bytes": undecoded, "JPEGs decoded": decoded}.items():
            readers = {
                "Records": (None, functools.partial(ours, transform=transform)),
                "WebDataset": ("webdataset", functools.partial(webdataset, transform=transform)),
            }
            compare(title, tars, readers, options)


LINE_READERS = {
    "Records": (None, ours),
    "Records in a stock loader": (None, functools.partial(ours, loader=DataLoader)),
    "Hugging Face Arrow": ("datasets", hugging_face),
    "Hugging Face streaming": ("datasets", functools.partial(hugging_face, streaming=True)),
    "litData": ("litdata", litdata),
    "Zephon, within files": ("zephon", zephon),
    "Zephon, blocks of 8 files": ("zephon", functools.partial(zephon, shuffle_block_size="auto")),
}
