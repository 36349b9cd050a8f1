"""Shards reads the files that Records reads, to the same records."""

import gzip
import itertools

import pytest
from record_files import COMPRESSORS, every_format, json_lines, numbered, tar_of, write
from test_record_formats import AS_SAVED, REFUSED, ROWS, WHOLE

from namedloader import NamedDataLoader, Records, Shards
from namedloader.sources.formats import lines


@pytest.mark.parametrize(
    "files", ["data", "data/*", "data/{a.jsonl,b*,c*,d*,e.txt}", ["data"]], ids=str
)
def test_every_format_by_every_kind_of_name(files):
    contents, records = every_format()
    for name, data in {**contents, "_SUCCESS": b""}.items():
        write(f"data/{name}", data)
    assert list(Shards(files)) == records


def test_read_gets_the_files_of_a_pattern_and_a_lists_entries_as_they_are():
    names = [write(f"data/{n}/part.bin", b"") for n in range(2)]
    assert list(Shards("data", lambda path: [path])) == names
    assert list(Shards(["data/*/*.bin"], lambda path: [path])) == names
    assert list(Shards(["data/1", "data/0"], lambda path: [path])) == ["data/0", "data/1"]


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("saved", AS_SAVED)
def test_lines_as_people_save_them(saved, suffix):
    assert list(Shards(write(f"A.JSONL{suffix}", COMPRESSORS[suffix](AS_SAVED[saved])))) == ROWS


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_file_and_the_fix(name):
    data, advice = REFUSED[name]
    with pytest.raises(ValueError, match=f"^{name} .*{advice}"):
        list(Shards(write(name, data)))


@pytest.mark.parametrize("name", [*WHOLE, "a.tar"])
def test_a_truncated_file_is_an_error_even_with_max_skipped(name):
    data = WHOLE.get(name) or tar_of([("a.x", b"1" * 9000), ("b.x", b"2" * 9000)])
    for size in (len(data) // 2 + 3, 1 if name == "a.jsonl" else 0):
        with pytest.raises(ValueError, match=f"{name} (is|may be) truncated"):
            list(NamedDataLoader(Shards(write(name, data[:size])), max_skipped=99))


def test_a_bad_line_and_a_failed_transform_each_cost_one_sample():
    path = write("a.jsonl", json_lines(numbered(0, 9)) + b"{oops\n" + json_lines(numbered(9, 20)))
    corpus = Shards(path, transform=lambda row: row["n"] + 0 // (row["n"] - 12))
    loader = NamedDataLoader(corpus, 32, max_skipped=2)
    with pytest.warns(match="is skipped"):
        assert sorted(next(iter(loader)).tolist()) == [n for n in range(20) if n != 12]
    (_, unparsed), (index, _) = loader.stats().skipped
    assert "a.jsonl, line 10" in str(unparsed)
    assert loader.locate(index) == (None, "a.jsonl", 13)


def test_a_tar_whose_members_lie_apart_is_read_if_it_can_be_and_else_refused():
    data = tar_of([("a.x", b"1"), ("b.x", b"2"), ("a.y", b"3"), ("b.y", b"4")])
    assert list(Shards(write("a.tar", data))) == list(Records("a.tar"))
    with pytest.raises(ValueError, match="--sort=name"):
        list(Shards(write("a.tar.gz", gzip.compress(data))))


def test_a_rank_parses_only_its_own_lines(monkeypatch):
    parsed = []
    monkeypatch.setattr(lines, "parse_json", lambda line: parsed.append(line) or 0)
    corpus = Shards(write("a.jsonl", json_lines(numbered(0, 4000))))
    loader = NamedDataLoader(corpus, 10, shuffle=True, ranks=(1, 4), uneven="keep")
    list(itertools.islice(loader, 30))
    assert len(parsed) == 300


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_every_format_resumes_in_workers(context):
    contents, records = every_format()
    corpus = Shards([write(*each) for each in contents.items()], window=4)
    options = {"shuffle": True, "seed": 0, "collate_fn": list}
    first = NamedDataLoader(corpus, 2, **options)
    later = NamedDataLoader(corpus, 2, num_workers=1, multiprocessing_context=context, **options)
    seen = list(itertools.islice(first, 9))
    later.load_state_dict(first.state_dict())
    assert sorted(map(str, itertools.chain(*seen, *later))) == sorted(map(str, records))
