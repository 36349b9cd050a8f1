"""Names on torchvision's types and on MONAI's, which stay what they were."""

import copy
import pickle

import pytest
import torch
from accelerate import Accelerator
from monai import transforms as monai
from monai.data import MetaTensor, decollate_batch
from monai.data.utils import collate_meta_tensor_fn
from torch.utils.data._utils.collate import default_collate_fn_map
from torchvision import tv_tensors
from torchvision.transforms import v2

import snippets
from namedloader import (
    CollateError,
    NamedCollate,
    NamedDataLoader,
    NamingError,
    Pad,
    dumps,
    loads,
    named,
    named_collate,
    names_of,
    uncollate,
    unnamed,
)
from namedloader.integrations import upgrade
from support import ROOT, assert_same, run_python, warned


def ramp(*shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape)


def boxes(canvas=(2, 3)):
    return tv_tensors.BoundingBoxes([[0.0, 0, 1, 2]], format="XYWH", canvas_size=canvas)


def scan(step=1.0, width=3):
    affine = torch.diag(torch.tensor([step, step, step, 1.0]))
    return MetaTensor(ramp(1, 2, width), affine, {"file": f"{step}.nii"})


KINDS = {
    "image": (lambda: tv_tensors.Image(ramp(1, 2, 3)), ("c", "h", "w")),
    "video": (lambda: tv_tensors.Video(ramp(2, 1, 2, 3)), ("t", "c", "h", "w")),
    "mask": (lambda: tv_tensors.Mask(ramp(2, 3).long()), ("h", "w")),
    "boxes": (boxes, ("box", "edge")),
    "points": (lambda: tv_tensors.KeyPoints([[0.0, 1]], canvas_size=(2, 3)), ("point", "xy")),
    "scan": (scan, ("c", "h", "w")),
}
each_kind = pytest.mark.parametrize(("make", "names"), KINDS.values(), ids=KINDS)


def assert_still(found, original, names):
    assert isinstance(found, type(original))
    assert names_of(found) == names
    assert found.tolist() == original.tolist()
    for key in ("format", "canvas_size"):
        assert getattr(found, key, None) == getattr(original, key, None)
    if isinstance(original, MetaTensor):
        assert found.affine.tolist() == original.affine.tolist()
        assert found.meta["file"] == original.meta["file"]


@each_kind
def test_a_named_one_is_still_what_it_was(make, names):
    tensor = named(make(), *names)
    assert_still(tensor, make(), names)
    for copied in (tensor.clone(), copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor))):
        assert_still(copied, make(), names)
    assert_still(loads(dumps(tensor)), make(), names)
    assert type(unnamed(tensor)) is type(make())
    assert_still(unnamed(tensor), make(), (None,) * len(names))
    assert tensor.sum(names[0]).names == names[1:]
    with pytest.raises(NamingError):
        tensor + named(torch.ones(tensor.shape[-1]), "other")


@each_kind
@pytest.mark.parametrize("by_option", [False, True])
def test_type_metadata_and_names_reach_the_batch_and_come_back(make, names, by_option, workers):
    samples = [{"x": make() if by_option else named(make(), *names)} for _ in range(2)]
    options = {"names": {...: names}} if by_option else {}
    with warned() as texts:
        (batch,) = NamedDataLoader(samples, 2, num_workers=workers, device="cpu", **options)
    assert (batch["x"].names, texts) == (("batch", *names), [])
    assert isinstance(batch["x"], type(make()))
    for again in uncollate(loads(dumps(batch))):
        assert_still(again["x"], make(), names)


@each_kind
@pytest.mark.parametrize("options", [{"as_list": "x"}, {"batch_size": None}])
def test_so_they_do_without_stacking(make, names, options, workers):
    loader = NamedDataLoader([{"x": make()}], names={"x": names}, num_workers=workers, **options)
    (batch,) = loader
    assert_still(batch["x"][0] if "as_list" in options else batch["x"], make(), names)


@each_kind
def test_so_they_do_on_another_device(make, names):
    (batch,) = NamedDataLoader([named(make(), *names)], device="meta")
    assert isinstance(batch, type(make()))
    assert (batch.device.type, batch.names) == ("meta", ("batch", *names))
    assert getattr(batch, "canvas_size", None) == getattr(make(), "canvas_size", None)


def test_named_samples_are_augmented_as_unnamed_ones():
    plain = {key: make() for key, (make, _) in KINDS.items() if key not in ("scan", "video")}
    sample = {key: named(value, *KINDS[key][1]) for key, value in plain.items()}
    augment = v2.Compose([v2.RandomHorizontalFlip(1), v2.Resize((4, 6)), v2.CenterCrop(4)])
    found, expected = augment(sample), augment(plain)
    assert found["mask"].tolist() != plain["mask"].tolist()
    for key in plain:
        assert_still(found[key], expected[key], KINDS[key][1])


def test_a_named_scan_is_transformed_as_an_unnamed_one():
    augment = monai.Compose([monai.Flip(1), monai.Spacing((0.5, 0.5)), monai.ScaleIntensity()])
    found, expected = augment(named(scan(), "c", "h", "w")), augment(scan())
    assert isinstance(found, MetaTensor)
    assert (found.tolist(), found.affine.tolist()) == (expected.tolist(), expected.affine.tolist())


@pytest.mark.parametrize("is_named", [False, True])
def test_a_batch_transform_moves_masks_and_boxes_with_their_images(is_named, workers):
    keys = ("image", "mask", "boxes")
    samples = [{key: KINDS[key][0]() for key in keys}] * 2
    names, flip = {key: KINDS[key][1] for key in keys if is_named}, v2.RandomHorizontalFlip(1)
    options = {"names": names or None, "as_list": "boxes", "num_workers": workers}
    (batch,) = NamedDataLoader(samples, 2, batch_transform=flip, **options)
    for key, expected in flip(samples[0]).items():
        assert batch[key][1].tolist() == expected.tolist() != samples[1][key].tolist()


def test_boxes_on_different_canvases_are_refused():
    samples = [{"boxes": boxes()}, {"boxes": boxes((5, 5))}]
    with pytest.raises(CollateError, match=r"canvas_size \(5, 5\).*Resize.*as_list='boxes'"):
        named_collate(samples)
    kept = NamedCollate(as_list="boxes")(samples)["boxes"]
    assert [each.canvas_size for each in kept] == [(2, 3), (5, 5)]


def test_padding_an_image_would_leave_its_boxes_a_wrong_canvas():
    sample = {"image": KINDS["image"][0](), "boxes": boxes()}
    with pytest.raises(CollateError, match="would no longer be the size"):
        NamedCollate(names={"image": ("c", "h", "w")}, pad=Pad("w", to=4))([sample])


@pytest.mark.parametrize("is_registered", [False, True])
@pytest.mark.parametrize("names", [None, ("c", "h", "w")])
def test_each_scan_keeps_its_own_affine(is_registered, names, workers, monkeypatch):
    # MONAI's list_data_collate registers this for good, the first time that it is called.
    monkeypatch.setitem(default_collate_fn_map, MetaTensor, collate_meta_tensor_fn)
    if not is_registered:
        monkeypatch.delitem(default_collate_fn_map, MetaTensor)
    with warned() as texts:
        (batch,) = NamedDataLoader([scan(1.0), scan(2.0)], 2, names=names, num_workers=workers)
    assert (batch.affine[:, 0, 0].tolist(), texts) == ([1, 2], [])
    for split in (uncollate, decollate_batch):
        assert [each.affine[0, 0].item() for each in split(batch)] == [1, 2]


def test_scans_of_several_sizes_are_padded_on_the_right():
    samples, names = [scan(1.0, 2), scan(2.0, 3)], ("c", "h", "w")
    batch, lengths = NamedCollate(names=names, pad=Pad("w", lengths="n"))(samples)
    for again, original in zip(uncollate(batch, w=lengths), samples, strict=True):
        assert_still(again, original, names)
    with pytest.raises(CollateError, match="Pad on the right"):
        NamedCollate(names=names, pad=Pad("w", side="left"))(samples)


def padded_masks(pad, widths):
    samples = [
        {"image": tv_tensors.Image(ramp(1, 1, w)), "mask": tv_tensors.Mask(ramp(1, w).long())}
        for w in widths
    ]
    return NamedCollate(names={"image": ("c", "h", "w"), "mask": ("h", "w")}, pad=pad)(samples)


@pytest.mark.parametrize("pad", ["w", Pad("w", to=3), Pad("w", value={"image": 7})])
def test_padding_a_mask_needs_a_value(pad):
    with pytest.raises(CollateError, match=r"value=\{'mask': 255\}"):
        padded_masks(pad, (2, 3))


@pytest.mark.parametrize(
    ("pad", "widths", "fill"),
    [
        (Pad("w", value={"mask": 255}), (2, 3), 255),
        (Pad("w", value={"mask": 0}), (2, 3), 0),
        (Pad("w", value=0), (2, 3), 0),
        ("w", (3, 3), 3),
    ],
)
def test_a_padded_mask_is_a_mask(pad, widths, fill):
    masks = padded_masks(pad, widths)["mask"]
    assert isinstance(masks, tv_tensors.Mask)
    assert (masks.names, masks[0, 0, 2].item()) == (("batch", "h", "w"), fill)


def test_a_compiled_model_takes_a_named_image():
    model = torch.nn.Conv2d(1, 2, 1)
    batch = named_collate([named(KINDS["image"][0](), "c", "h", "w")])
    found = torch.compile(model, backend="eager")(batch)
    assert found.tolist() == model(ramp(1, 1, 2, 3)).tolist()


@pytest.mark.parametrize("cls", [v2.MixUp, v2.CutMix])
def test_mixing_as_a_batch_transform(cls):
    samples = [(tv_tensors.Image(torch.rand(3, 8, 8)), label) for label in range(4)]
    mixer = cls(num_classes=4)
    options = {"names": [("c", "h", "w")], "seed": 0, "batch_transform": mixer}
    (batch,) = NamedDataLoader(samples, 4, **options)
    assert (batch[0].names, batch[1].shape) == (("batch", "c", "h", "w"), (4, 4))
    assert_same(list(NamedDataLoader(samples, 4, num_workers=1, **options)), [batch])
    unseeded = NamedDataLoader(samples, 4, **options | {"seed": None})
    prepared = upgrade(Accelerator(cpu=True).prepare(unseeded), seed=0)
    assert_same(list(prepared), [batch])


def test_the_recipes(tmp_path):
    page = ROOT / "docs" / "images.rst"
    assert run_python(snippets.__file__, page, cwd=tmp_path) == "0 failures\n"
