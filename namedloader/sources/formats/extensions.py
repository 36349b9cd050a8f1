"""Tells a file's format and compression from its name."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ..files.data_file import DataFile
from .compression import COMPRESSIONS

Kind = Literal["jsonl", "json", "txt", "tar", "parquet"]

_KINDS: dict[str, Kind] = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
    "txt": "txt",
    "tar": "tar",
    "parquet": "parquet",
    "pq": "parquet",
}


class Format(NamedTuple):
    kind: Kind
    compression: str | None


def format_of(file: DataFile) -> Format:
    name = file.path.partition("::")[0].rpartition("/")[2].lower()
    extensions = name.split(".")[1:]
    if extensions[-1:] == ["tgz"]:
        return Format("tar", "gzip")
    compression = COMPRESSIONS.get(extensions[-1]) if extensions else None
    if compression:
        extensions.pop()
    if not extensions or (kind := _KINDS.get(extensions[-1])) is None:
        raise ValueError(
            f"{file.name} is not named .jsonl, .txt, .parquet or .tar, with or without .gz, .zst, "
            ".bz2 or .xz. To read it, pass read=, a function that takes a path and yields its "
            "records. To leave it out, use a pattern such as 'data/*.jsonl'."
        )
    # In a name such as part.parquet.gzip, the compression is Parquet's own.
    return Format(kind, None if kind == "parquet" else compression)
