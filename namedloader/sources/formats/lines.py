"""Text lines and JSON lines, in UTF-8."""

from __future__ import annotations

import codecs
import io
import itertools
import json
from collections.abc import Callable, Iterator
from typing import BinaryIO

from .problems import BadFile

Parser = Callable[[bytes], object]

_CHUNK_BYTES = 1 << 18
_LONGEST_LINE = 1 << 28
_OPEN_BRACE = ord("{")
_decode_json = json.JSONDecoder().decode


def parse_text(line: bytes) -> str:
    return line.decode("utf-8-sig").rstrip("\r\n")


def parse_json(line: bytes) -> object:
    return _decode_json(line.removeprefix(codecs.BOM_UTF8).decode())


def why_unparsed(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return f"is not UTF-8 at byte {error.start + 1}. Save the file as UTF-8"
    if isinstance(error, json.JSONDecodeError):
        return (
            f"is not valid JSON ({error.msg}: column {error.pos + 1}). Give each line one whole "
            "JSON value"
        )
    return f"cannot be parsed ({error}). Mend the line"


def parsed(parse: Parser, line: bytes, name: str, number: int) -> object:
    try:
        return parse(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{name}, line {number}, {why_unparsed(error)}, or give the loader max_skipped= to "
            "pass over such lines."
        ) from None


def lines_of(stream: BinaryIO, kind: str) -> Iterator[tuple[int, int, bytes]]:
    """Like `split_lines`, for a file with this extension."""
    found = split_lines(stream, parser_of(kind))
    first = list(itertools.islice(found, 1))
    if first and kind == "json":
        check_is_json_lines(first[0][2])
    return itertools.chain(first, found)


def parser_of(kind: str) -> Parser:
    return parse_text if kind == "txt" else parse_json


def split_lines(stream: BinaryIO, parse: Parser) -> Iterator[tuple[int, int, bytes]]:
    """Yield the offset, the number from 1 and the bytes of each line that is not blank.

    Only the last line is parsed, and only if it has no line end, to notice a truncated file.
    """
    offset, first = 0, 1
    while chunk := stream.read(_CHUNK_BYTES):
        if not offset:
            _check_encoding(chunk)
        rest = stream.readline(_LONGEST_LINE)
        chunk += rest
        # Both ways give the same lines. The second is quicker, but knows only "\n".
        lines = chunk.splitlines(True) if b"\r" in chunk else io.BytesIO(chunk).readlines()
        if len(rest) == _LONGEST_LINE:
            raise BadFile(
                f"has no line feed for {_LONGEST_LINE >> 20} MB after line "
                f"{first + len(lines) - 1}. If it is not a file of lines, pass read=."
            )
        for number, line in enumerate(lines, first):
            if line[0] == _OPEN_BRACE or line.removeprefix(codecs.BOM_UTF8).strip():
                if line[-1] not in b"\r\n":
                    _check_last(line, number, parse)
                yield offset, number, line
            offset += len(line)
        first += len(lines)


def _check_encoding(start: bytes) -> None:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in start[:4]:
        raise BadFile(
            "is not UTF-8 text. If it is UTF-16 or UTF-32, save it as UTF-8. If it is compressed, "
            "add the extension, such as .gz."
        )


def _check_last(line: bytes, number: int, parse: Parser) -> None:
    try:
        parse(line)
    except (ValueError, RecursionError) as error:
        raise BadFile(
            f"may be truncated: its last line, {number}, has no line end and "
            f"{why_unparsed(error)}, or copy the file again."
        ) from None


def check_is_json_lines(first_line: bytes) -> None:
    """A ".json" file may instead be one document, some of whose lines would parse by chance."""
    try:
        is_object = isinstance(json.loads(first_line), dict)
    except ValueError:
        is_object = False
    if not is_object:
        raise BadFile(
            "does not have a JSON object on its first line. If it has one value on each line, "
            "name it .jsonl. If it is one list, pass read=lambda path: json.load(open(path, 'rb'))."
        )
