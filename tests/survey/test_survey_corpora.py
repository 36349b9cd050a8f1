"""Surveying `Shards` and `Mix`."""

import json

import pytest
from surveyed import Faulty, broken, pasted

from namedloader import Mix, NamedDataLoader, Shards, survey

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:sample .* is skipped|a file is left"
)


def document(number):
    return {"ids": [1, 2, 3, 4, 5][: 1 + number % 5], "label": number % 4}


def read(path):
    with open(path) as file:
        yield from map(json.loads, file)


@pytest.fixture
def shards(tmp_path):
    files = {name: [json.dumps(document(n)) for n in range(40)] for name in "abc"}
    files["a"][0] = json.dumps({"ids": [1], "label": 255})
    files["b"][7] = "null"
    files["c"][30] = "{"
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(lines))
    return Shards(tmp_path.iterdir(), read, max_broken=1)


def test_shards(shards, tmp_path, workers, monkeypatch):
    with monkeypatch.context() as launcher:
        launcher.setenv("RANK", "1")
        launcher.setenv("WORLD_SIZE", "2")
        report = survey(shards, num_workers=workers)
    assert [(repr(each.index), each.kind) for each in report.findings] == [
        (f"(record 0 of {tmp_path / 'a'})", "values"),
        (f"(record 7 of {tmp_path / 'b'})", "none"),
        (f"(record 30 of {tmp_path / 'c'})", "error"),
    ]
    assert (report.count, report.options["max_skipped"]) == (111, 3)
    assert report.partial
    assert "1 of the files ended early, so Shards needs max_broken=1" in str(report)
    loader = NamedDataLoader(shards, 8, shuffle=True, **pasted(report))
    assert sum(len(batch["label"]) for batch in loader) == 108
    stats = loader.stats()
    assert sorted(index for index, _ in stats.skipped + stats.broken) == report.bad


def test_a_mix_lists_a_repeated_sample_once(shards, workers):
    rows = Faulty(list(map(document, range(20))), {3: broken})
    mix = Mix({"files": (shards, 1), "rows": (rows, 1)}, until="all", key="source")
    report = survey(mix, num_workers=workers)
    assert [each.kind for each in report.findings] == ["values", "none", "error", "error"]
    assert repr(report.bad[-1]) == "3 of 'rows'"
    assert set(report.field("source").classes) == {"files", "rows"}
    loader = NamedDataLoader(mix, 8, **pasted(report))
    assert max(batch["label"].max() for batch in loader) == 3


def test_an_endless_mix_needs_a_limit(shards):
    mix = Mix({"files": (shards, 1)}, until="never")
    assert survey(mix, limit=300).count == 300
    with pytest.raises(ValueError, match="never ends"):
        survey(mix)
