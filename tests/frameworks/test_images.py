"""torchvision's types and MONAI's, where naming or padding could silently harm them."""

import pytest
import torch
from accelerate import Accelerator
from monai.data import MetaTensor
from monai.data.utils import collate_meta_tensor_fn
from torch.utils.data._utils.collate import default_collate_fn_map
from torchvision import tv_tensors
from torchvision.transforms import v2

import snippets
from namedloader import NamedCollate, NamedDataLoader, Pad, named
from namedloader.integrations import upgrade
from support import ROOT, Calls, assert_same, run_python, warned

KINDS = {
    tv_tensors.Mask: ("h", "w"),
    tv_tensors.Image: ("c", "h", "w"),
    tv_tensors.Video: ("t", "c", "h", "w"),
}


def ramp(cls, width=3):
    return cls(torch.arange(1, width + 1).view(*[1] * (len(KINDS[cls]) - 1), width))


@pytest.mark.parametrize("cls", KINDS)
def test_named_says_that_the_type_is_lost(cls):
    with pytest.warns(UserWarning, match=f"no longer a tv_tensors.{cls.__name__}") as caught:
        named(ramp(cls), *KINDS[cls])
    assert caught[0].filename == __file__
    with warned() as texts:
        named(ramp(cls).as_subclass(torch.Tensor), *KINDS[cls])
    assert texts == []


def test_workers_say_so_once_in_the_main_process():
    dataset = Calls(lambda _: named(ramp(tv_tensors.Mask), "h", "w"), 4)
    loader = NamedDataLoader(dataset, num_workers=2)
    with warned() as texts:
        list(loader), list(loader)
    assert ["tv_tensors.Mask" in text for text in texts] == [True]


@pytest.mark.parametrize("cls", KINDS)
@pytest.mark.parametrize("options", [{"as_list": "x"}, {"batch_size": None}])
@pytest.mark.parametrize("key", ["x", ...])
def test_so_does_names_where_the_type_would_have_stayed(cls, options, key):
    samples = [{"x": ramp(cls)}] * 2
    with warned() as texts:
        list(NamedDataLoader(samples, names={key: KINDS[cls]}, **options))
        batch, _ = NamedDataLoader(samples, names={key: KINDS[cls]} | {"x": None}, **options)
    (text,) = texts
    assert f"field ['x']: a named tensor is no longer a tv_tensors.{cls.__name__}" in text
    assert type(batch["x"][0] if "as_list" in options else batch["x"]) is cls


def test_names_after_the_transforms_keep_an_image_and_its_mask_together(workers):
    sample = v2.RandomHorizontalFlip(1)(ramp(tv_tensors.Image), ramp(tv_tensors.Mask))
    names = [KINDS[tv_tensors.Image], KINDS[tv_tensors.Mask]]
    with warned() as texts:
        (batch,) = NamedDataLoader([sample], names=names, num_workers=workers)
    assert ([each.flatten().tolist() for each in batch], texts) == ([[3, 2, 1]] * 2, [])


@pytest.mark.parametrize(
    ("pad", "widths", "fill", "warns"),
    [
        ("w", (2, 3), 0, True),
        (Pad("w", to=3), (2, 2), 0, True),
        (Pad("w", value={"image": 7}), (2, 3), 0, True),
        (Pad("w", value={"mask": 255}), (2, 3), 255, False),
        (Pad("w", value={"mask": 0}), (2, 3), 0, False),
        (Pad("w", value=0), (2, 3), 0, False),
        ("w", (3, 3), 3, False),
    ],
)
def test_a_mask_padded_with_class_0_by_default(pad, widths, fill, warns):
    samples = [
        {"image": ramp(tv_tensors.Image, w), "mask": ramp(tv_tensors.Mask, w)} for w in widths
    ]
    collate = NamedCollate(names={"image": ("c", "h", "w"), "mask": ("h", "w")}, pad=pad)
    with warned() as texts:
        batch, _ = collate(samples), collate(samples)
    assert batch["mask"][0, 0, 2] == fill
    assert ["value={'mask': 255}" in text for text in texts] == [True] * warns


@pytest.mark.parametrize("is_registered", [False, True])
def test_the_ellipsis_says_that_it_leaves_a_meta_tensor_unnamed(is_registered, monkeypatch):
    # MONAI's list_data_collate registers this for good, the first time that it is called.
    monkeypatch.setitem(default_collate_fn_map, MetaTensor, collate_meta_tensor_fn)
    if not is_registered:
        monkeypatch.delitem(default_collate_fn_map, MetaTensor)
    samples = [{"scan": MetaTensor(torch.ones(1, 2)), "plain": torch.ones(1, 2)}] * 4
    with warned() as texts:
        batch, _ = NamedDataLoader(samples, 2, names={...: ("c", "x")})
        list(NamedDataLoader(samples, 2, names={...: ("c", "x"), "scan": None}))
        list(NamedDataLoader(samples, 2, names={...: ("x",)}))
    assert (type(batch["scan"]), batch["plain"].names) == (MetaTensor, ("batch", "c", "x"))
    (text,) = texts
    assert "field ['scan'] is left unnamed" in text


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
