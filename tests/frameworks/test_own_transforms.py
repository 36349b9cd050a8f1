"""MONAI's and Albumentations' transforms hold generators, and follow seed= all the same."""

import os

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it asks the network for a newer one.
os.environ["ALBUMENTATIONS_OFFLINE"] = "1"  # For AlbumentationsX, which has the same import name.

import albumentations as A
import numpy as np
import pytest
import torch
from monai import data, transforms
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, StackDataset, Subset

from namedloader import Cached, Mix, NamedDataLoader, Shards
from support import Calls, warned

PIXELS = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)


def monai_crop(seed=None):
    crop = transforms.Compose([transforms.RandSpatialCrop((2, 2)), transforms.RandFlip(0.5)])
    return crop.set_random_state(seed)


def albumentations_crop(seed=None):
    return A.Compose([A.RandomCrop(2, 2), A.HorizontalFlip()], seed=seed)


def bare_monai_crop():
    return transforms.RandSpatialCrop((2, 2))


def hidden_monai_crop():
    """Compose does not pass its seed through a Lambda."""
    return transforms.Compose([transforms.Lambda(bare_monai_crop())])


def corner(transform):
    if isinstance(transform, (A.BaseCompose, A.BasicTransform)):
        return int(transform(image=PIXELS)["image"][0, 0])
    return int(transform(torch.from_numpy(PIXELS)[None])[0, 0, 0])


class Crops(Dataset):
    def __init__(self, *transforms):
        self.transforms = transforms

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([corner(each) for each in self.transforms])


def epochs(dataset, count=2, **options):
    loader = NamedDataLoader(dataset, 2, **{"seed": 0} | options)
    with warned() as texts:
        found = [torch.cat(list(loader)).tolist() for _ in range(count)]
    assert texts == []
    return found


LIBRARIES = pytest.mark.parametrize("make", [monai_crop, albumentations_crop])


@pytest.mark.parametrize(
    "make", [monai_crop, albumentations_crop, bare_monai_crop, hidden_monai_crop]
)
def test_crops_follow_the_seed_and_the_epoch_alone(make):
    first, second = expected = epochs(Crops(make()))
    assert len({row[0] for row in first + second}) >= 14
    assert epochs(Crops(make()), seed=1)[0] != first
    assert epochs(Crops(make()), num_workers=1) == expected
    assert epochs(Crops(make()), num_workers=2, persistent_workers=True) == expected


@LIBRARIES
def test_a_resume_and_batch_at(make, workers):
    def loader():
        return NamedDataLoader(Crops(make(1)), 2, seed=0, num_workers=workers)

    earlier, later = loader(), loader()
    batches = iter(earlier)
    next(batches)
    later.load_state_dict(earlier.state_dict())
    again = earlier.batch_at(2)
    rest = torch.stack(list(batches))
    assert torch.equal(torch.stack(list(later)), rest)
    assert torch.equal(again, rest[1])


def nested(dataset):
    for _ in range(8):
        dataset = Subset(ConcatDataset([dataset]), range(8))
    return dataset


@LIBRARIES
@pytest.mark.parametrize(
    "wrap",
    [
        lambda make: nested(Crops(make())),
        lambda make: Subset(ConcatDataset([Crops(make(5)) for _ in range(70)]), range(7, 560, 70)),
        lambda make: Subset(ConcatDataset([Crops(make()), Crops(make())]), range(-12, -4)),
        lambda make: nested(Cached(range(8), transform=Crops(make()).__getitem__)),
    ],
    ids=["deep", "many", "negative", "cached"],
)
def test_inside_wrappers(make, wrap):
    expected = epochs(wrap(make))
    assert len({row[0] for rows in expected for row in rows}) >= 14
    assert epochs(wrap(make), num_workers=2) == expected


SHARED = albumentations_crop()


def by_global(index):
    return torch.tensor([corner(SHARED)])


def by_closure():
    transform = monai_crop()
    return lambda _: torch.tensor([[corner(transform)]])


def test_in_a_global_a_closure_and_a_batch_transform():
    assert epochs(Calls(by_global, 8)) == epochs(Calls(by_global, 8), num_workers=2)
    assert epochs(Calls(by_closure(), 8)) == epochs(Calls(by_closure(), 8))
    runs = [epochs(range(8), batch_transform=by_closure(), seed=seed) for seed in (0, 0, 1)]
    assert runs[0] == runs[1] != runs[2]


@LIBRARIES
def test_two_seeded_alike_stay_in_step_and_others_do_not(make):
    for rows in epochs(Crops(make(3), make(3), make())):
        assert all(image == mask for image, mask, _ in rows)
        assert any(image != view for image, _, view in rows)
    for image, mask in NamedDataLoader(StackDataset(Crops(make(3)), Crops(make(3))), 4, seed=0):
        assert torch.equal(image, mask)


def test_two_that_share_the_generator_of_their_class_are_independent():
    assert any(a != b for a, b in epochs(Crops(bare_monai_crop(), bare_monai_crop()))[0])


def test_the_parts_of_a_compose_do_not_fire_together():
    flips = A.Compose([A.HorizontalFlip(), A.VerticalFlip()])
    assert len({row[0] for rows in epochs(Crops(flips), 8) for row in rows}) == 4


@LIBRARIES
def test_the_transform_is_left_as_it_was(make):
    transform, untouched = make(3), make(3)
    epochs(Crops(transform))
    assert [corner(transform) for _ in range(4)] == [corner(untouched) for _ in range(4)]


def kept_as(name):
    return property(lambda self: vars(self)[name], lambda self, new: vars(self).update({name: new}))


class Guarded(A.RandomCrop):
    """Keeps its generators behind properties, as the transforms of AlbumentationsX do."""

    random_generator, py_random = kept_as("_numpy"), kept_as("_python")

    def __call__(self, **data):
        self.calls = getattr(self, "calls", 0) + 1
        return super().__call__(**data)


@pytest.mark.skipif(hasattr(A.core, "invocation"), reason="AlbumentationsX needs no stand-in")
def test_generators_behind_properties_are_put_back_and_other_changes_are_kept():
    transform, untouched = Guarded(2, 2), Guarded(2, 2)
    for each in (transform, untouched):
        each.set_random_seed(3)
    assert epochs(Crops(transform)) == epochs(Crops(Guarded(2, 2)), num_workers=1)
    assert transform.calls == 16
    assert [corner(transform) for _ in range(4)] == [corner(untouched) for _ in range(4)]


def test_a_dataset_that_seeds_its_transforms_itself():
    def run(**options):
        arrays = [PIXELS[None]] * 4
        dataset = data.ArrayDataset(arrays, monai_crop(), arrays, monai_crop())
        images, masks = next(
            iter(NamedDataLoader(dataset, 4, collate_fn=data.list_data_collate, **options))
        )
        assert images.tolist() == masks.tolist()
        return images.tolist()

    assert run(seed=0) == run(seed=0, num_workers=1) != run(seed=1)


class Stream(IterableDataset):
    def __init__(self, transform):
        self.transform = transform

    def __iter__(self):
        return (torch.tensor([corner(self.transform)]) for _ in range(8))


@LIBRARIES
def test_a_stream(make):
    first, second = epochs(Stream(make()))
    assert [first, second] == epochs(Stream(make()), num_workers=1)
    assert first != second
    earlier, later = (NamedDataLoader(Stream(make()), 2, seed=0) for _ in range(2))
    next(batches := iter(earlier))
    later.load_state_dict(earlier.state_dict())
    with warned() as texts:
        assert torch.cat(list(later)).tolist() == torch.cat(list(batches)).tolist() == first[2:]
    assert not [text for text in texts if "did not repeat" in text]


@LIBRARIES
def test_in_a_mix_of_a_dataset_and_files(make, tmp_path):
    (file := tmp_path / "rows").write_text("rows")

    def mix():
        crops = Crops(make())
        shards = Shards([file], lambda _: (crops[row] for row in range(8)))
        return Mix({"a": (Crops(make()), 1), "b": (shards, 1)}, until="all")

    first, second = epochs(mix())
    assert epochs(mix(), num_workers=2) == [first, second]
    assert first != second
    earlier, later = (NamedDataLoader(mix(), 2, seed=0) for _ in range(2))
    next(batches := iter(earlier))
    later.load_state_dict(earlier.state_dict())
    assert torch.cat(list(later)).tolist() == torch.cat(list(batches)).tolist() == first[2:]


@pytest.mark.parametrize("make", [monai_crop, albumentations_crop, bare_monai_crop])
@pytest.mark.parametrize("count", [1, 2])
def test_without_a_seed_workers_and_epochs_crop_differently(make, count, forks):
    loader = NamedDataLoader(Crops(make()), 2, num_workers=count)
    with warned() as texts:
        batches = [str(batch.tolist()) for _ in range(2) for batch in loader]
    assert (len(set(batches)), texts) == (len(batches), [])


def test_reads_that_overlap_cannot_be_seeded():
    with pytest.raises(ValueError, match="transform="):
        list(NamedDataLoader(Crops(albumentations_crop()), 2, seed=0, concurrent_reads=2))


@pytest.mark.parametrize("make", [monai_crop, albumentations_crop, bare_monai_crop])
def test_a_cache_refuses_to_freeze_their_crops(make):
    with pytest.raises(ValueError, match="two different samples"):
        list(NamedDataLoader(Cached(Crops(make())), 2))
