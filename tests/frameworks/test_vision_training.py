"""Real models train on fully named, augmented samples exactly as they do on unnamed ones."""

import torch
from monai import transforms as monai
from monai.data import MetaTensor
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from torchvision import tv_tensors
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.transforms import v2

from namedloader import NamedDataLoader, named, names_of


class Augmented(torch.utils.data.Dataset):
    def __init__(self, make, transform, is_named):
        self.make, self.transform, self.is_named = make, transform, is_named

    def __len__(self):
        return 6

    def __getitem__(self, index):
        name = named if self.is_named else lambda tensor, *names: tensor
        return self.transform(self.make(torch.Generator().manual_seed(index), index, name))


def losses(loader, make_model, loss_of):
    torch.manual_seed(0)
    model, found = make_model(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in loader:
        optimizer.zero_grad()
        (loss := loss_of(model, batch)).backward()
        optimizer.step()
        found.append(loss.item())
    assert len(set(found)) == 3
    return found, batch


def photograph(generator, index, name):
    count = 1 + index % 3
    corners = torch.rand(count, 2, generator=generator) * 12 + 4
    boxes = torch.cat([corners, corners + 12], dim=1)
    boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(32, 40))
    image = tv_tensors.Image(torch.rand(3, 32, 40, generator=generator))
    target = {"boxes": name(boxes, "box", "edge"), "labels": name(torch.arange(count), "box")}
    return {"image": name(image, "channel", "height", "width"), "target": target}


def detector():
    backbone = torch.nn.Conv2d(3, 8, 4, stride=4)
    backbone.out_channels = 8
    anchors = AnchorGenerator(((8, 16),), ((1.0,),))
    return RetinaNet(backbone, 3, min_size=32, max_size=32, anchor_generator=anchors)


def test_a_detection_model(workers):
    augment = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(32), v2.ColorJitter(0.3)])

    def run(is_named):
        dataset = Augmented(photograph, augment, is_named)
        loader = NamedDataLoader(dataset, 2, as_list="target", seed=0, num_workers=workers)
        return losses(loader, detector, lambda m, b: sum(m(b["image"], b["target"]).values()))

    (expected, _), (found, batch) = run(False), run(True)
    assert found == expected
    assert batch["image"].names == ("batch", "channel", "height", "width")
    assert batch["target"][0]["boxes"].names == ("box", "edge")


def scan(generator, index, name):
    values, affine = torch.rand(1, 12, 12, 12, generator=generator), torch.eye(4) * (1 + index)
    fields = {"image": values, "label": (values > 0.5).float()}
    return {key: name(MetaTensor(x, affine), "c", "x", "y", "z") for key, x in fields.items()}


def test_a_segmentation_model(workers):
    keys, criterion = ["image", "label"], DiceCELoss(to_onehot_y=True, softmax=True)

    def run(is_named):
        steps = [monai.RandSpatialCropd(keys, 8), monai.RandFlipd(keys, 0.5, 0)]
        dataset = Augmented(scan, monai.Compose(steps), is_named)
        # MONAI's spatial transforms build new tensors, which names= names again.
        names = {...: ("c", "x", "y", "z")} if is_named else None
        loader = NamedDataLoader(dataset, 2, names=names, seed=0, num_workers=workers)
        return losses(
            loader,
            lambda: UNet(3, 1, 2, (4, 8), (2,)),
            lambda model, batch: criterion(model(batch["image"]), batch["label"]),
        )

    (expected, plain), (found, batch) = run(False), run(True)
    assert found == expected
    assert names_of(batch["label"]) == ("batch", "c", "x", "y", "z")
    assert torch.equal(batch["image"].affine, plain["image"].affine)
