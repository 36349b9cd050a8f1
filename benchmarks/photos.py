"""The usual ImageNet pipeline on real photographs, from stock's way to a cache on a disk."""

import importlib.util
import io
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler, default_collate

from namedloader import Cached, NamedDataLoader

from . import measure

_COUNT, _BATCH_SIZE, _SIZE = 1024, 32, (500, 375)
_SHIPPED = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_OPTIONS = {"batch_size": _BATCH_SIZE, "num_workers": measure.WORKERS, "persistent_workers": True}


def write_photographs(folder, count=_COUNT):
    """Parts of the photographs that scikit-image ships, as JPEG files of ImageNet's usual size."""
    import skimage.data

    home, rng = Path(skimage.data.__file__).parent, np.random.default_rng(0)
    originals = [Image.open(home / name).convert("RGB") for name in _SHIPPED]
    for number in range(count):
        image = originals[number % len(originals)]
        width, height = np.array(image.size) * rng.uniform(0.85, 1)
        left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
        part = image.resize(_SIZE, box=(left, top, left + width, top + height))
        part.save(folder / f"{number:05}.jpg", quality=95)
    return sorted(folder.glob("*.jpg"))


class Photos(Dataset):
    def __init__(self, paths, prepare):
        self.paths, self.prepare = paths, prepare

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.prepare(Image.open(self.paths[index]).convert("RGB")), index % 1000


class Pipelines:
    def __init__(self):
        from torchvision.transforms import v2

        self.augment = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
        self.uint8 = v2.Compose([self.augment, v2.PILToTensor()])
        to_float = v2.ToDtype(torch.float32, scale=True)
        self.usual = v2.Compose([self.uint8, to_float, v2.Normalize(_MEAN, _STD)])
        self.resized = v2.Compose([v2.Resize(256), v2.PILToTensor()])

    def augmented(self, sample):
        return self.augment(sample[0]), sample[1]

    def from_array(self, array, label):
        return self.augmented((torch.from_numpy(array).permute(2, 0, 1), label))

    def from_bytes(self, sample):
        return self.from_array(np.load(io.BytesIO(sample["npy"])), int(sample["cls"]))


def _arrays(paths, pipelines):
    """What the peers convert the files to, so that they too decode and resize only once."""
    dataset = Photos(paths, pipelines.resized)
    return ((image.permute(1, 2, 0).contiguous().numpy(), label) for image, label in dataset)


def _saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def _webdataset(folder, paths, pipelines):
    import webdataset

    with webdataset.ShardWriter(str(folder / "%02d.tar"), maxcount=128, verbose=0) as writer:
        for number, (array, label) in enumerate(_arrays(paths, pipelines)):
            writer.write({"__key__": str(number), "npy": _saved(array), "cls": label})
    tars = list(map(str, folder.glob("*.tar")))
    stream = webdataset.WebDataset(tars, shardshuffle=len(tars)).shuffle(256)
    return lambda: DataLoader(stream.map(pipelines.from_bytes), **_OPTIONS)


def _litdata(folder, paths, pipelines):
    import litdata
    from litdata.streaming.cache import Cache

    cache = Cache(str(folder), chunk_bytes="32MB")
    for number, (array, label) in enumerate(_arrays(paths, pipelines)):
        cache[number] = {"image": array, "label": label}
    cache.done()
    cache.merge()

    def transform(sample):
        return pipelines.from_array(sample["image"], sample["label"])

    return lambda: litdata.StreamingDataLoader(
        litdata.StreamingDataset(str(folder), shuffle=True, transform=transform), **_OPTIONS
    )


def _spdl(folder, paths, pipelines):
    from spdl.pipeline import PipelineBuilder

    for number, (array, _) in enumerate(_arrays(paths, pipelines)):
        np.save(folder / f"{number}.npy", array)

    def load(batch):
        return default_collate(
            [pipelines.from_array(np.load(folder / f"{n}.npy"), n % 1000) for n in batch]
        )

    class Epochs:
        def __iter__(self):
            batches = BatchSampler(RandomSampler(paths), _BATCH_SIZE, False)
            builder = PipelineBuilder().add_source(batches).pipe(load, concurrency=measure.WORKERS)
            pipeline = builder.add_sink(4).build(num_threads=measure.WORKERS)
            with pipeline.auto_stop():
                yield from pipeline

    return Epochs


def _ffcv(folder, paths, pipelines):
    """FFCV crops and flips with compiled operations of its own."""
    from ffcv import fields, loader, transforms, writer
    from ffcv.fields import decoders

    path, kinds = str(folder / "photos.beton"), {"image": fields.RGBImageField(write_mode="raw")}
    converter = writer.DatasetWriter(path, kinds | {"label": fields.IntField()}, num_workers=1)
    converter.from_indexed_dataset(list(_arrays(paths, pipelines)))

    def make():
        crop = decoders.RandomResizedCropRGBImageDecoder((224, 224))
        steps = {
            "image": [crop, transforms.RandomHorizontalFlip(), transforms.ToTensor()],
            "label": [decoders.IntDecoder(), transforms.ToTensor()],
        }
        order = loader.OrderOption.RANDOM
        return loader.Loader(path, _BATCH_SIZE, measure.WORKERS, order=order, pipelines=steps)

    return make


PEERS = {"webdataset": _webdataset, "litdata": _litdata, "spdl": _spdl, "ffcv": _ffcv}


def _epoch_seconds(loader):
    began = time.perf_counter()
    for batch in loader:
        measure.touch(batch)
    return time.perf_counter() - began


def _two_epochs(make):
    loader = make()
    return _epoch_seconds(loader), _epoch_seconds(loader)


def _contenders(folder, paths, pipelines):
    def ours(prepare):
        return NamedDataLoader(Photos(paths, prepare), shuffle=True, **_OPTIONS)

    def cached(**options):
        dataset = Cached(Photos(paths, pipelines.resized), transform=pipelines.augmented, **options)
        return NamedDataLoader(dataset, shuffle=True, **_OPTIONS)

    _epoch_seconds(cached(path=folder / "earlier run"))
    return {
        "stock": lambda: DataLoader(Photos(paths, pipelines.usual), shuffle=True, **_OPTIONS),
        "ours": lambda: ours(pipelines.usual),
        "ours, uint8": lambda: ours(pipelines.uint8),
        "ours, resized but not cached": lambda: cached(limit=0),
        "ours, Cached": cached,
        "ours, Cached(path=), first run": lambda: cached(path=tempfile.mkdtemp(dir=folder)),
        "ours, Cached(path=), second run (7)": lambda: cached(path=folder / "earlier run"),
    }


def run(options):
    if not importlib.util.find_spec("torchvision"):
        return print("\nThe photos section needs torchvision.")
    with tempfile.TemporaryDirectory() as name:
        folder, pipelines = Path(name), Pipelines()
        paths = write_photographs(folder, min(int(_COUNT * options.seconds), _COUNT))
        contenders = _contenders(folder, paths, pipelines)
        for peer, convert in PEERS.items():
            if not options.no_peers and importlib.util.find_spec(peer):
                (folder / peer).mkdir()
                contenders[f"{peer}, converted"] = convert(folder / peer, paths, pipelines)
        rounds = [
            {name: _two_epochs(make) for name, make in contenders.items()}
            for _ in range(options.rounds)
        ]

    def over(name, baseline, epoch):
        return statistics.median(each[baseline][epoch] / each[name][epoch] for each in rounds)

    uncached = "ours, resized but not cached"
    rows = [
        [name, over(name, "stock", 0), over(name, "stock", 1), 1 / over(name, uncached, 0)]
        for name in contenders
    ]
    header = ["", "first epoch", "second epoch", "first epoch's time over the uncached (1.15)"]
    return measure.print_table("Photographs a second, over stock's", header, rows)
