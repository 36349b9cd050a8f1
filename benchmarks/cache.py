"""`jpeg` with a random crop, with and without its decoding cached."""

import importlib.util
import random
import statistics
import time

from torch.utils.data import DataLoader, Dataset

from namedloader import Cached, NamedDataLoader

from . import measure, workloads

_BATCHES, _CROP = 64, 192
_LATER_EPOCHS = 2


def _cropped(sample):
    top, left = (random.randrange(size - _CROP) for size in workloads.PICTURE.values())
    return {**sample, "image": sample["image"][top : top + _CROP, left : left + _CROP]}


class Cropped(Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return _cropped(self.dataset[index])


def _monai_wrapper():
    from monai.data import CacheDataset
    from monai.transforms import Transform

    class Decode(Transform):  # It caches the steps of this class that come first.
        def __init__(self, dataset):
            self.dataset = dataset

        def __call__(self, index):
            return self.dataset[index]

    # The crop changes nothing in place, so MONAI can be spared its copy of each sample.
    return lambda dataset: CacheDataset(
        range(len(dataset)), [Decode(dataset), _cropped], progress=False, copy_cache=False
    )


def _cached(dataset):
    return Cached(dataset, transform=_cropped)


def _epoch(loader, began):
    """The seconds until its first batch, and until its last."""
    stamps = []
    for batch in loader:
        measure.touch(batch)
        stamps.append(time.perf_counter() - began)
    return stamps[0], stamps[-1]


def _seconds(cls, wrap, dataset):
    """Until the first batch, of the first epoch, and of a later one."""
    began = time.perf_counter()
    options = {"num_workers": measure.WORKERS, "persistent_workers": True, "shuffle": True}
    loader = cls(wrap(dataset), workloads.JPEG.batch_size, **options)
    first = _epoch(loader, began)
    later = [_epoch(loader, time.perf_counter())[1] for _ in range(_LATER_EPOCHS)]
    return *first, statistics.median(later)


def run(options):
    contenders = {
        "stock": (DataLoader, Cropped),
        "ours": (NamedDataLoader, Cropped),
        "ours, Cached": (NamedDataLoader, _cached),
        "stock, Cached": (DataLoader, _cached),
    }
    if not options.no_peers and importlib.util.find_spec("monai"):
        contenders["stock, MONAI's CacheDataset"] = (DataLoader, _monai_wrapper())
    dataset = workloads.dataset(workloads.JPEG, "plain", _BATCHES)
    rounds = [
        {name: _seconds(*each, dataset) for name, each in contenders.items()}
        for _ in range(options.rounds)
    ]
    rows = [
        [
            name,
            statistics.median(1e3 * each[name][0] for each in rounds),
            statistics.median(each[name][1] / each["ours"][1] for each in rounds),
            statistics.median(each["stock"][2] / each[name][2] for each in rounds),
        ]
        for name in contenders
    ]
    header = [
        "",
        "ms to the first batch",
        "first epoch's time over ours (at most 1.15)",
        "later epochs' rate over stock's (at least 8)",
    ]
    measure.print_table("Caching the decoding of `jpeg`", header, rows)
