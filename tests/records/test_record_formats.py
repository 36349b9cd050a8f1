import codecs
import gzip
import json
import random
import sys
import tarfile

import pytest
import torch
from record_files import COMPRESSORS, json_lines, numbered, parquet_of, tar_of, write

from namedloader import NamedDataLoader, Records, named
from namedloader.sources.formats import lines

ROWS = [{"text": "naïve \u2028 \x85 日本"}, {"text": ""}, [1, None], "word"]
CLEAN = json_lines(ROWS)
AS_SAVED = {
    "clean": CLEAN,
    "bom": codecs.BOM_UTF8 + CLEAN,
    "bom and a blank line": codecs.BOM_UTF8 + b"\r\n" + CLEAN,
    "joined files with boms": b"".join(codecs.BOM_UTF8 + line for line in CLEAN.splitlines(True)),
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "blank lines": b"\n" + CLEAN.replace(b"\n", b"\n\n \t\n"),
    "no last newline": CLEAN[:-1],
}


@pytest.mark.parametrize("chunk", [5, 1 << 18])
@pytest.mark.parametrize("saved", AS_SAVED)
def test_lines_as_people_save_them(saved, chunk, monkeypatch):
    monkeypatch.setattr(lines, "_CHUNK_BYTES", chunk)
    assert list(Records(write("A.JSONL", AS_SAVED[saved]))) == ROWS
    assert list(Records(write("a.txt", AS_SAVED[saved]))) == CLEAN.decode().split("\n")[:-1]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_every_member_or_frame_is_read(suffix):
    def in_parts(data):
        return b"".join(map(COMPRESSORS[suffix], [data[:7], b"", data[7:]]))

    assert list(Records(write(f"a.jsonl{suffix.upper()}", in_parts(CLEAN)))) == ROWS
    tar = write(f"a.tar{suffix}", in_parts(tar_of([("a.x", b"1"), ("b.x", b"2")])))
    assert list(Records(tar)) == [{"__key__": "a", "x": b"1"}, {"__key__": "b", "x": b"2"}]


def test_empty_files_have_no_records():
    files = {"a.txt": b"", "b.jsonl": CLEAN, "c.txt.gz": gzip.compress(b""), "d.tar": tar_of([])}
    assert list(Records([write(*each) for each in files.items()])) == ROWS


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(("bad", "cause"), [(b'{"n": ', "valid JSON"), (b'"caf\xe9"', "UTF-8")])
def test_a_bad_line_is_one_bad_sample(suffix, bad, cause):
    data = b'{"n": 0}\n\n' + bad + b'\n{"n": 1}\n'
    records = Records(write(f"a.jsonl{suffix}", COMPRESSORS[suffix](data)))
    with pytest.raises(ValueError, match=rf"a\.jsonl{suffix}, line 3, is not {cause}"):
        records[1]
    with pytest.warns(match="line 3"):
        (batch,) = NamedDataLoader(records, 3, max_skipped=1)
    assert batch["n"].tolist() == [0, 1]


WHOLE = {
    f"a.jsonl{suffix}": pack(json_lines(numbered(0, 99))) for suffix, pack in COMPRESSORS.items()
}
WHOLE["a.parquet"] = parquet_of(numbered(0, 99))
WHOLE["a.tgz"] = gzip.compress(tar_of([("a.x", random.Random(0).randbytes(900))]))


@pytest.mark.parametrize("name", WHOLE)
def test_a_truncated_file_is_an_error(name):
    assert len(Records(write(name, WHOLE[name]))) > 0
    for size in (len(WHOLE[name]) // 2 + 3, -3, 1 if name == "a.jsonl" else 0):
        with pytest.raises(ValueError, match=f"{name} (is|may be) truncated"):
            Records(write(name, WHOLE[name][:size]))


@pytest.mark.parametrize("size", [0, 100, 512, 600, 1536, 1600, 3072])
def test_a_tar_cut_anywhere_is_an_error(size):
    data = tar_of([("a.x", b"1" * 1000), ("b.x", b"2" * 1000)])
    with pytest.raises(ValueError, match=r"a\.tar is truncated"):
        Records(write("a.tar", data[:size]))


def tar_with_a_link():
    info = tarfile.TarInfo("b.x")
    info.type, info.linkname = tarfile.LNKTYPE, "a.x"
    return info.tobuf() + bytes(1024)


TWO = tar_of([("a.x", b"1"), ("b.x", b"2")])
REFUSED = {
    "utf16.jsonl": (CLEAN.decode().encode("utf-16"), "save it as UTF-8"),
    "unmarked.txt": ("text\n".encode("utf-16-le"), "save it as UTF-8"),
    "packed.jsonl": (gzip.compress(CLEAN), "add the extension"),
    "plain.jsonl.gz": (CLEAN, "not what its extension says"),
    "indented.json": (json.dumps([1, 2], indent=1).encode(), "pass read="),
    "list.json": (json.dumps(ROWS).encode(), "pass read="),
    "table.csv": (b"a,b\n", "pass read="),
    "joined.tar": (TWO + TWO, "several tars were joined"),
    "damaged.tar": (TWO[:1024] + b"?" + TWO[1025:], "damaged"),
    "twice.tar": (tar_of([("a.x", b"1"), ("a.X", b"2")]), "holds a.x twice"),
    "link.tar": (tar_with_a_link(), "--hard-dereference"),
    "nameless.tar": (tar_of([("a", b"1")]), "pass read="),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_file_and_the_fix(name):
    data, advice = REFUSED[name]
    with pytest.raises(ValueError, match=f"^{name} .*{advice}"):
        Records(write(name, data))


def test_json_files_hold_lines_or_go_through_read():
    assert list(Records(write("a.json", json_lines(numbered(0, 2))))) == numbered(0, 2)
    whole = write("b.json", json.dumps(ROWS, indent=1).encode())
    assert list(Records(whole, lambda path: json.load(open(path, "rb")))) == ROWS  # noqa: SIM115


def test_an_endless_line_is_refused(monkeypatch):
    monkeypatch.setattr(lines, "_LONGEST_LINE", 1 << 20)
    with pytest.raises(ValueError, match="no line feed for 1 MB after line 2"):
        Records(write("a.txt", b"first\n" + b"x" * (2 << 20)))


@pytest.mark.parametrize("suffix", ["", ".zst"])
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_of_a_folder(format, suffix):
    long = "v1.2/" + "é" * 120
    members = [
        ("v1.2", None),
        ("v1.2/a.JPG", b"image"),
        (f"{long}.jpg", b"long"),
        ("v1.2/._a.jpg", b"from a Mac"),
        ("__meta__/a.json", b"{}"),
        ("_SUCCESS", b""),
        ("v1.2/a.seg.png", b""),
    ]
    data = COMPRESSORS[suffix](tar_of(members, format=format, encoding="utf-8"))
    assert list(Records(write(f"a.tar{suffix}", data))) == [
        {"__key__": "v1.2/a", "jpg": b"image", "seg.png": b""},
        {"__key__": long, "jpg": b"long"},
    ]


@pytest.mark.parametrize("group", [7, 10**6])
def test_parquet_with_nulls_and_nested_columns(group):
    rows = [
        {"n": n if n % 3 else None, "ids": list(range(n % 4)), "meta": {"tags": [{"k": b"v"}]}}
        for n in range(300)
    ]
    assert list(Records(write("a.snappy.PARQUET", parquet_of(rows, row_group_size=group)))) == rows


@pytest.mark.parametrize(
    ("name", "module"), [("a.parquet", "pyarrow.parquet"), ("a.jsonl.zst", "zstandard")]
)
def test_a_missing_extra_is_named(name, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"pip install 'namedloader\[files\]'"):
        Records(write(name, WHOLE[name]))


def test_read_may_refill_one_buffer():
    def read(path):
        buffer = [0]
        for buffer[0] in range(3):
            yield buffer

    assert list(Records(write("a.bin", b""), read)) == [[0], [1], [2]]


def test_a_row_of_a_tensor_is_kept_without_the_other_rows():
    def read(path):
        return named(torch.arange(6000.0).view(3, 2000), "row", "time").unbind("row")

    row = Records(write("a.bin", b""), read)[1]
    assert (row.names, row.tolist()) == (("time",), list(range(2000, 4000)))
    assert row.untyped_storage().nbytes() == row.nbytes


@pytest.mark.parametrize("value", ["text", {"n": 1}, None])
def test_read_must_give_several_records(value):
    with pytest.raises(TypeError, match="yield each record"):
        Records(write("a.bin", b""), lambda path: value)
