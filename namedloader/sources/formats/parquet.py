"""The rows of a Parquet file, as dicts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

from .problems import BadFile, from_extra

_BATCH_ROWS = 128
_BUFFER_BYTES = 1 << 20


def parquet_rows(stream: BinaryIO) -> Iterator[dict[str, object]]:
    # With a buffer, pyarrow reads a few pages at a time instead of a whole row group.
    file = from_extra("pyarrow.parquet").ParquetFile(
        stream, buffer_size=_BUFFER_BYTES, pre_buffer=False
    )
    if len(set(names := file.schema_arrow.names)) < len(names):
        raise BadFile(f"has two columns of one name among {names}. Rename one, or pass read=.")
    for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
        yield from batch.to_pylist()


def uncompressed_bytes(stream: BinaryIO) -> int:
    metadata = from_extra("pyarrow.parquet").read_metadata(stream)
    return sum(metadata.row_group(at).total_byte_size for at in range(metadata.num_row_groups))
