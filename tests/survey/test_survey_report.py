"""A survey's result: its data, its sizes, and how it shows."""

import pickle
import time
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from surveyed import Faulty, broken, pasted

from namedloader import Budget, NamedDataLoader, named, survey
from support import Calls

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:sample .* is skipped")


def clip(index):
    audio = torch.linspace(-1, 2, 10 + index)[None].repeat(2, 1)
    audio[0, 1:3] = torch.nan if index == 4 else 0
    return {"audio": named(audio, None, "time"), "meta": (index % 3, ["en", "fr"][index % 2])}


def test_the_fields():
    report = survey(Calls(clip, 30))
    assert list(report.fields) == [("audio",), ("meta", 0), ("meta", 1)]
    audio = report.field("audio")
    assert (audio.type, audio.dtype, audio.names) == ("NamedTensor", torch.float32, (None, "time"))
    assert audio.sizes == ((2, 2), (10, 39))
    assert (audio.low, audio.high, audio.non_finite, audio.classes) == (-1, 2, 2, None)
    assert report.field("meta", 0).classes == {0: 10, 1: 10, 2: 10}
    assert report.field("meta", 1).classes == {"en": 15, "fr": 15}
    assert report.bytes_per_sample == 2 * 24.5 * 4 + 8 + 2
    assert report.options["names"] == {"audio": ("dim0", "time")}
    assert pickle.loads(pickle.dumps(report)) == report == survey(Calls(clip, 30))
    with pytest.raises(KeyError, match=r"Choose from .*audio"):
        report.field("video")


def test_classes_of_arrays():
    samples = [(np.eye(9, dtype=np.uint8) * 255, np.arange(999), -np.eye(9, dtype=int))] * 3
    classes = [field.classes for field in survey(samples).fields.values()]
    assert classes == [{0: 216, 255: 27}, None, {-1: 27, 0: 216}]


def test_the_time():
    report = survey(Calls(lambda i: time.sleep(0.2 * (i == 3)) or i, 10))
    assert report.seconds_per_sample >= 0.02
    assert 3 in dict(report.slowest)


def test_tensors_can_still_be_resized():
    samples = [torch.ones(4)]
    survey(samples)
    assert samples[0].resize_(99).numel() == 99


def test_placeholders_are_shared_only_by_sizes_that_always_agree():
    def pair(i):
        return {"ids": [7] * (i % 9), "mask": [1] * (i % 9), "target": [7] * (i % 7)}

    report = survey(Calls(pair, 40))
    assert report.options["names"] == {"ids": ("dim0",), "mask": ("dim0",), "target": ("dim1",)}
    assert report.sizes("dim0").tolist() == [i % 9 for i in range(40)]


def test_sizes_serve_a_budget():
    shapes = [(10 + i % 7, 20 - i % 5) for i in range(40)]
    dataset = Faulty([(np.ones((3, *s)), np.ones(s, int)) for s in shapes], {9: broken})
    report = survey(dataset)
    sizes = report.sizes("dim1", "dim2")
    assert sizes[report.good].tolist() == [list(shapes[i]) for i in report.good]
    budget = Budget(("dim1", "dim2"), 1000, sizes=sizes)
    masks = [mask for _, mask in NamedDataLoader(dataset, budget=budget, **pasted(report))]
    assert sum(map(len, masks)) == 39
    assert max(mask.numel() for mask in masks) <= 1000
    with pytest.raises(ValueError, match=r"one or more of \['dim0', 'dim1', 'dim2'\]"):
        report.sizes("time")


def test_the_table_stays_short():
    samples = [{f"f{n}": float(n) for n in range(100)}] * 60
    lines = str(survey(Faulty(samples, dict.fromkeys(range(25), broken)))).splitlines()
    assert "and 60 more fields" in lines
    assert "  samples 0, 1, 2, 3, 4 and 20 more: raises OSError: truncated file" in lines
    assert lines.index("Options:") < 50


def test_html_has_histograms_and_escapes_the_data():
    markup = "<script>&\x1b[2J</script>"

    def raises(sample):
        raise ValueError(markup)

    samples = [{markup: markup, "x": np.arange(i + 2.0), "y": i % 3} for i in range(30)]
    report = survey(Faulty(samples, {5: raises}))
    page = ElementTree.fromstring(report._repr_html_())
    assert page.find(".//script") is None
    assert "<script>&" in page.find(".//td").text
    assert "<script>&" in page.find(".//li").text
    assert [len(chart) for chart in page.iter("svg")] == [1, 20, 3]
    assert page.find("pre").text == report.code
    assert "\x1b" not in str(report)
