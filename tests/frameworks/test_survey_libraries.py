"""Surveys of what real libraries return, clean and with faults put in."""

import codecs
import contextlib
import io
import pathlib
import shutil

import datasets
import pytest
import skimage
import torch
import transformers
from monai.data import MetaTensor
from PIL import Image
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from namedloader import Budget, NamedDataLoader, survey

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:sample .* is skipped")

PICTURES = {
    "life": ["astronaut.png", "chelsea.png", "coffee.png", "ihc.png"],
    "things": ["color.png", "motorcycle_left.png", "motorcycle_right.png", "rocket.jpg"],
}


def copy_picture(name, target):
    shutil.copy(pathlib.Path(skimage.data_dir, name), target)


@pytest.fixture
def folder(tmp_path):
    for label, names in PICTURES.items():
        (tmp_path / label).mkdir()
        for name in names:
            copy_picture(name, tmp_path / label)
    return tmp_path


def test_a_clean_image_folder(folder):
    dataset = ImageFolder(folder, ToTensor())
    report = survey(dataset)
    assert report.findings == []
    assert report.field(1).classes == {0: 4, 1: 4}
    budget = Budget(report.options["pad"], 10**6, sizes=report.sizes(*report.options["pad"]))
    batches = list(NamedDataLoader(dataset, budget=budget, **report.options))
    assert sum(len(labels) for _, labels in batches) == 8


def test_an_image_folder_without_a_transform(folder):
    report = survey(ImageFolder(folder))
    assert (report.findings, report.field(0).dtype, report.field(0).high) == ([], torch.uint8, 255)
    ((images, _),) = NamedDataLoader(ImageFolder(folder), 8, **report.options)
    assert len(images) == 8


def test_an_image_folder_with_faults(folder, workers):
    copy_picture("camera.png", folder / "life" / "a_grey.png")
    copy_picture("logo.png", folder / "things" / "rgba.png")
    whole = (folder / "things" / "rocket.jpg").read_bytes()
    (folder / "things" / "truncated.jpg").write_bytes(whole[:5000])
    dataset = ImageFolder(folder, ToTensor(), loader=Image.open)
    report = survey(dataset, num_workers=workers)
    found = [(pathlib.Path(dataset.imgs[f.index][0]).stem, f.kind) for f in report.findings]
    assert found == [("a_grey", "size"), ("rgba", "size"), ("truncated", "error")]
    assert sum(len(labels) for _, labels in NamedDataLoader(dataset, 4, **report.options)) == 8


@pytest.fixture(scope="module")
def encodings():
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    return [tokenizer(line) for line in codecs.decode(this.s, "rot13").splitlines()]


@pytest.mark.parametrize("form", [None, "python", "torch", "numpy"])
def test_a_tokenizers_output(encodings, form):
    dataset = encodings
    if form is not None:
        dataset = datasets.Dataset.from_list(list(map(dict, encodings))).with_format(form)
    report = survey(dataset)
    assert report.findings == []
    assert report.options["names"] == {"input_ids": ("dim0",), "attention_mask": ("dim0",)}
    assert report.sizes("dim0").tolist() == [len(each["input_ids"]) for each in encodings]
    (batch,) = NamedDataLoader(dataset, 99, **report.options)
    assert batch["attention_mask"].sum() == report.sizes("dim0").sum()


def test_a_tokenizers_output_with_faults(encodings):
    samples = list(map(dict, encodings))
    samples[0]["input_ids"] = [samples[0]["input_ids"]]
    del samples[5]["attention_mask"]
    samples[9]["input_ids"] = [2**31, *samples[9]["input_ids"][1:]]
    report = survey(samples)
    found = [(each.index, each.kind) for each in report.findings]
    assert found == [(0, "dimensions"), (5, "missing"), (9, "values")]
    (batch,) = NamedDataLoader(torch.utils.data.Subset(samples, report.good), 99, **report.options)
    assert len(batch["input_ids"]) == len(samples) - 3


def test_tensor_subclasses():
    def sample(n):
        boxes = tv_tensors.BoundingBoxes(torch.ones(n, 4), format="XYXY", canvas_size=(9, 9))
        return {"scan": MetaTensor(torch.ones(n, 2)), "boxes": boxes, "y": n}

    samples = list(map(sample, range(1, 9)))
    report = survey(samples)
    assert (report.findings, report.field("scan").type) == ([], "MetaTensor")
    (batch,) = NamedDataLoader(samples, 8, **report.options)
    assert isinstance(batch["boxes"], tv_tensors.BoundingBoxes)
    assert (batch["boxes"].shape, batch["boxes"].canvas_size) == ((8, 8, 4), (9, 9))
