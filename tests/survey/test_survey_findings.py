"""Which samples a survey lists, and whether its options load the others."""

import collections
import dataclasses
import datetime
import pathlib

import numpy as np
import pytest
import torch
import xarray
from PIL import Image
from surveyed import Faulty, broken, found, loaded
from torch.utils import data

from namedloader import named, survey

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:sample .* is skipped")

PIXELS = torch.rand(60, 3, 8, 8, generator=torch.Generator().manual_seed(0))
PICTURES = [{"image": image, "label": i % 10} for i, image in enumerate(PIXELS)]


def image(change):
    return lambda sample: {**sample, "image": change(sample["image"])}


def label(value):
    return lambda sample: {**sample, "label": value}


def one_pixel(value):
    return image(lambda x: x.flatten().index_fill(0, torch.tensor(5), value).view_as(x))


# Each with its finding, and whether `max_skipped` can leave it out.
FAULTS = {
    "raises": (broken, ("error",), True),
    "None": (lambda sample: None, ("none",), True),
    "None field": (label(None), ("none", "label"), True),
    "lacks": (lambda sample: {"image": sample["image"]}, ("missing", "label"), True),
    "extra": (lambda sample: {**sample, "note": "x"}, ("extra", "note"), False),
    "tuple": (lambda sample: tuple(sample.values()), ("type",), True),
    "string": (label("cat"), ("type", "label"), True),
    "float label": (label(3.0), ("dtype", "label"), True),
    "double": (image(torch.Tensor.double), ("dtype", "image"), True),
    "rank": (image(lambda x: x[0]), ("dimensions", "image"), True),
    "names": (image(lambda x: named(x, "c", "h", "w")), ("names", "image"), False),
    "grey": (image(lambda x: x[:1]), ("size", "image"), True),
    "RGBA": (image(lambda x: x[[0, 1, 2, 2]]), ("size", "image"), True),
    "HWC": (image(lambda x: x.permute(1, 2, 0)), ("size", "image"), True),
    "empty": (image(lambda x: torch.tensor([])), ("size", "image"), True),
    "NaN": (one_pixel(torch.nan), ("nan", "image"), True),
    "infinity": (one_pixel(-torch.inf), ("infinity", "image"), True),
    "0 to 255": (image(lambda x: x * 255), ("values", "image"), True),
    "no data": (one_pixel(-9999), ("values", "image"), True),
    "label 255": (label(255), ("values", "label"), True),
    "label -100": (label(-100), ("values", "label"), True),
}


@pytest.mark.parametrize("index", [0, 37])
@pytest.mark.parametrize("name", FAULTS)
def test_one_fault(name, index):
    fault, finding, can_skip = FAULTS[name]
    dataset = Faulty(PICTURES, {index: fault})
    report = survey(dataset)
    assert found(report) == {(index, *finding)}
    assert report.bad == [index]
    assert report.good == [i for i in range(60) if i != index]
    assert report.field("label").classes[5] == 6
    assert ("Subset(dataset, report.good)" in str(report)) != can_skip
    if can_skip:
        assert loaded(dataset, report) == report.good
    else:
        assert len(loaded(data.Subset(dataset, report.good), report)) == 59


def test_all_faults_at_once(workers):
    faults = {7 * at: fault for at, fault in enumerate(FAULTS.values())}
    dataset = Faulty(PICTURES * 4, {index: fault[0] for index, fault in faults.items()})
    report = survey(dataset, num_workers=workers)
    assert found(report) == {(index, *fault[1]) for index, fault in faults.items()}
    assert len(loaded(data.Subset(dataset, report.good), report)) == 240 - len(faults)


@pytest.mark.parametrize("where", [range(600), range(3, 8000, 13)], ids=["first", "spread"])
@pytest.mark.parametrize("odd", [np.ones(1), np.ones(3, int), np.arange(3.0) * 255], ids=str)
def test_hundreds_of_faults_are_all_listed(odd, where):
    samples = [odd if i in where else np.arange(3.0) for i in range(8000)]
    report = survey(samples)
    assert report.bad == list(where)
    assert not report.unlisted


def test_indices_that_were_not_kept_are_counted():
    samples = [np.ones(3, int if i < 600 and i % 3 else float) for i in range(2000)]
    report = survey(samples)
    assert report.unlisted > 0
    assert len(report.findings) + report.unlisted == report.options["max_skipped"] == 400
    assert f"{report.unlisted} more findings" in str(report)


def test_channels_among_ragged_images():
    images = [np.ones((3, 20 + i % 13, 30 + i % 7), np.float32) for i in range(100)]
    turned = {i: lambda x: x.transpose(1, 2, 0) for i in (0, 11, 22, 33)}
    dataset = Faulty(images, {**turned, 50: lambda x: x[:1]})
    report = survey(dataset)
    assert report.bad == [0, 11, 22, 33, 50]
    assert report.options["pad"] == ("dim1", "dim2")
    assert loaded(dataset, report) == report.good


def test_a_few_images_that_were_not_resized():
    sizes = {5: 20, 50: 23, 99: 40}
    assert survey([np.ones((sizes.get(i, 32), 2)) for i in range(100)]).bad == list(sizes)


def test_a_list_of_numbers_that_holds_something_else():
    (finding,) = survey([[1, None if i == 3 else 2, 3] for i in range(20)]).findings
    assert finding == (3, "type", (), "is a list with other contents than most have")


def test_a_sample_that_holds_itself():
    sample = {"x": 1}
    sample["left"] = sample["right"] = sample
    assert list(survey([sample]).fields) == [("x",), ("left",), ("right",)]


def test_a_tuple_that_lacks_its_label():
    dataset = Faulty([(x, 1) for x in PIXELS], {0: lambda sample: sample[:1]})
    assert found(survey(dataset)) == {(0, "missing", 1)}


def test_what_is_listed_and_loaded_all_the_same():
    def sample(i):
        x = named(PIXELS[i, :, :4], "c", "h", "w")
        return {
            "x": x if i else x.align_to("h", "w", "c"),
            "sea": np.array([np.nan, i]),
            "caption": "a cat" if i % 3 else None,
        }

    samples = list(map(sample, range(60)))
    report = survey(samples)
    assert found(report) == {
        (0, "order", "x"),
        *((i, "nan", "sea") for i in range(60)),
        *((i, "none", "caption") for i in range(0, 60, 3)),
    }
    assert report.field("x").sizes == ((3, 3), (4, 4), (8, 8))
    assert not report.bad
    assert len(loaded(samples, report)) == 60


def test_nan_in_a_ragged_list():
    samples = [{"crops": [torch.ones(2)] * (i % 5)} for i in range(20)]
    samples[8]["crops"][2] = torch.full((2,), torch.nan)
    assert found(survey(samples)) == {(8, "nan", "crops", 2)}


Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Record:
    ids: list
    weight: float


def length(rng):
    return int(rng.lognormal(3, 1)) + 1


CLEAN = {
    "long tail of classes": lambda rng: int(rng.zipf(1.8)),
    "rare class": lambda rng: int(rng.random() < 0.01),
    "log-normal": lambda rng: rng.lognormal(0, 2),
    "normal": lambda rng: (rng.normal(), np.float32(rng.normal(280, 5))),
    "mostly zero": lambda rng: rng.exponential(100) * (rng.random() < 0.05),
    "JSON prices": lambda rng: {"price": [10, 12, 9.5][rng.integers(3)]},
    "tokens": lambda rng: {"ids": rng.zipf(1.2, length(rng)).clip(0, 50256).tolist()},
    "truncated": lambda rng: torch.ones(128 if rng.random() < 0.95 else rng.integers(1, 128)),
    "boxes": lambda rng: {"boxes": rng.random((rng.geometric(0.92), 4))},
    "no boxes": lambda rng: {"boxes": rng.random((rng.integers(3), 4)).tolist()},
    "empty tensors": lambda rng: torch.tensor([1] * rng.integers(3)),
    "two orientations": lambda rng: np.ones((3, *rng.permutation([6, 9]))),
    "squares": lambda rng: np.ones([length(rng) % 9 + 1] * 2),
    "empty masks": lambda rng: np.eye(4, dtype=np.uint8) * 255 * (rng.random() < 0.05),
    "additive mask": lambda rng: torch.full((3, 3), -torch.inf).triu(1),
    "either order": lambda rng: named(torch.ones(2, 3), "a", "b").align_to(
        *rng.permutation(["a", "b"]).tolist()
    ),
    "named batch": lambda rng: named(torch.ones(2, length(rng)), "batch", None),
    "arrays and tensors": lambda rng: torch.ones(2) if rng.random() < 0.5 else np.ones(2, "f"),
    "words": lambda rng: {"words": ["a"] * rng.integers(5), "text": "a" * length(rng)},
    "word counts": lambda rng: {"counts": {f"w{n}": 1 for n in rng.integers(99, size=3)}, "y": 1},
    "annotations": lambda rng: (np.ones(2), [{"area": 1.0}] * rng.integers(4)),
    "polygons": lambda rng: {"p": [[0.5] * rng.integers(2, 4) for _ in range(rng.integers(1, 3))]},
    "two views": lambda rng: ([torch.ones(2), np.ones((length(rng), 2), int)], True),
    "namedtuple": lambda rng: Pair(np.ones(length(rng)), {"size": (4, length(rng))}),
    "dataclass": lambda rng: Record([1] * length(rng), rng.random()),
    "Pillow": lambda rng: (Image.new("RGB", (length(rng), 4)), 1),
    "xarray": lambda rng: xarray.Dataset({"t": (("time", "lat"), np.ones((length(rng), 2)))}),
    "odd dtypes": lambda rng: [
        torch.ones(2, dtype=torch.bfloat16),
        torch.ones(2, dtype=torch.complex64).conj(),
        np.arange(3, dtype=">i2")[::-1],
        np.full(2, 2**64 - 1, np.uint64),
        np.array([-1e308, 1e308]),
        torch.eye(3).to_sparse(),
    ],
    "objects": lambda rng: [
        object(),
        None,
        b"\0",
        2**2000,
        np.array(["a"]),
        pathlib.Path("a"),
        datetime.date(2020, 1, 1),
        [],
        {},
    ],
}


@pytest.mark.parametrize("name", CLEAN)
def test_a_clean_dataset(name):
    rng = np.random.default_rng(0)
    samples = [CLEAN[name](rng) for _ in range(200)]
    report = survey(samples)
    assert report.findings == []
    assert "No findings" in str(report)
    assert "No findings" in report._repr_html_()
    assert len(loaded(samples, report)) == 200


def test_a_wrong_label_beside_a_long_tail():
    labels = [n for n in range(10) for _ in range(2 ** (9 - n))]
    assert survey([255, *labels]).bad == [0]
    assert survey([*range(100)] * 10 + [255]).bad == [1000]
