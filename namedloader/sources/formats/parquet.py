"""The rows of a Parquet file, as dicts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, BinaryIO, Protocol

from .problems import BadFile, from_extra

_BATCH_ROWS = 128
_BUFFER_BYTES = 1 << 20


class RowBatch(Protocol):
    """What is used of pyarrow's RecordBatch."""

    nbytes: int
    num_rows: int

    def slice(self, offset: int, length: int) -> RowBatch: ...

    def to_pylist(self) -> list[dict[str, object]]: ...


def parquet_batches(stream: BinaryIO) -> Iterator[RowBatch]:
    # With a buffer, pyarrow reads a few pages at a time instead of a whole row group.
    file = from_extra("pyarrow.parquet").ParquetFile(
        stream, buffer_size=_BUFFER_BYTES, pre_buffer=False
    )
    if len(set(names := file.schema_arrow.names)) < len(names):
        raise BadFile(f"has two columns of one name among {names}. Rename one, or pass read=.")
    rows = _BUFFER_BYTES * file.metadata.num_rows // max(_total_bytes(file.metadata), 1)
    yield from file.iter_batches(min(max(rows, 1), _BATCH_ROWS), use_threads=False)


def parquet_rows(stream: BinaryIO) -> Iterator[dict[str, object]]:
    for batch in parquet_batches(stream):
        yield from batch.to_pylist()


def row_count(stream: BinaryIO) -> int:
    return int(from_extra("pyarrow.parquet").read_metadata(stream).num_rows)


def uncompressed_bytes(stream: BinaryIO) -> int:
    return _total_bytes(from_extra("pyarrow.parquet").read_metadata(stream))


def _total_bytes(metadata: Any) -> int:
    return sum(metadata.row_group(at).total_byte_size for at in range(metadata.num_row_groups))
