"""Other libraries' subclasses and containers come out at least as whole as with stock."""

import pytest
import torch
from monai.data import MetaTensor, list_data_collate
from tensordict import TensorDict
from torch.utils.data import DataLoader
from torchvision import tv_tensors

from namedloader import NamedDataLoader
from support import LARGE, assert_same, first_batch


def both(samples, workers, **options):
    return [
        first_batch(cls(samples, len(samples), num_workers=count, **options))
        for cls, count in ((NamedDataLoader, workers), (DataLoader, 0))
    ]


@pytest.mark.parametrize("collate_fn", [None, list_data_collate])
@pytest.mark.parametrize("size", [2, LARGE])
def test_monai(collate_fn, size, workers):
    samples = [
        {"image": MetaTensor(torch.randn(1, size), torch.eye(4) * i, {"file": f"{i}.nii"})}
        for i in (1, 2)
    ]
    ours, theirs = both(samples, workers, collate_fn=collate_fn)[0], list_data_collate(samples)
    ours, theirs = ours["image"], theirs["image"]
    assert type(ours) is MetaTensor
    assert_same([ours.as_tensor(), ours.meta], [theirs.as_tensor(), theirs.meta])
    assert ours.is_batch == theirs.is_batch


@pytest.mark.parametrize("collate_fn", [None, torch.stack])
def test_tensordict(collate_fn, workers):
    samples = [TensorDict({"a": torch.randn(3), "b": {"c": torch.randn(LARGE)}}) for _ in range(2)]
    ours, theirs = both(samples, workers, collate_fn=collate_fn)
    assert (type(ours), ours.batch_size) == (type(theirs), theirs.batch_size)
    assert_same(ours.to_dict(), theirs.to_dict())


@pytest.mark.parametrize("collate_fn", [None, list])
def test_torchvision(collate_fn, workers):
    boxes = tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(4, 5))
    samples = [(tv_tensors.Image(torch.rand(3, 4, 5)), boxes)] * 2
    ours, theirs = both(samples, workers, collate_fn=collate_fn)
    if collate_fn is None:  # Stock's batch has lost the types.
        assert_same([each.as_subclass(torch.Tensor) for each in ours], theirs)
        assert (type(ours[0]), ours[1].canvas_size) == (tv_tensors.Image, (4, 5))
    else:
        assert_same(ours, theirs)
        assert ours[0][1].canvas_size == (4, 5)
