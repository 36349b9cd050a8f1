"""Makes the files that the tests of Records read."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
from pathlib import Path

import pyarrow
import zstandard
from pyarrow import parquet

COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".zst": zstandard.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}


def write(name, data):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return str(name)


def numbered(start, stop):
    return [{"n": n} for n in range(start, stop)]


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def tar_of(members, **options):
    """A member whose data is None is a folder."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", **options) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.type, info.size = (tarfile.DIRTYPE, 0) if data is None else (info.type, len(data))
            tar.addfile(info, io.BytesIO(data or b""))
    return buffer.getvalue()


def parquet_of(rows, **options):
    parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def every_format():
    """The bytes of some files by name, and all of their records in order."""
    files = {
        "a.jsonl": json_lines(numbered(0, 10)),
        "b.jsonl.gz": gzip.compress(json_lines(numbered(10, 20))),
        "c.parquet": parquet_of(numbered(20, 30)),
        "d.tar": tar_of([(f"{n}.{kind}", b"%d" % n) for n in range(3) for kind in ("cls", "jpg")]),
        "e.txt": b"one\ntwo\n",
    }
    samples = [{"__key__": str(n), "cls": b"%d" % n, "jpg": b"%d" % n} for n in range(3)]
    return files, [*numbered(0, 30), *samples, "one", "two"]


def entries(cache="cache"):
    """Each whole entry in a cache folder, with what shows whether it has been written again."""
    found = [path for path in Path(cache).glob("*/*") if not path.suffix]
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in found}
