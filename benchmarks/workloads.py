"""What the loader benchmarks load.

In the first four workloads the samples are made ahead of time, so they measure collation and
transport alone. The last two do real work for each sample, and show where the gain is small.
"""

import io
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from namedloader import named


class Field(NamedTuple):
    dims: dict[str, int]
    dtype: torch.dtype


class Workload(NamedTuple):
    batch_size: int
    fields: dict[str, Field]


LABEL = Field({}, torch.int64)
PLANE = {"height": 320, "width": 320}
PICTURE = {"height": 224, "width": 224}


def features(count, batch_size=64):
    return Workload(
        batch_size, {f"f{i}": Field({"feature": 16}, torch.float32) for i in range(count)}
    )


TRANSPORT = {
    "images": Workload(
        32, {"image": Field({"channel": 3, **PICTURE}, torch.float32), "label": LABEL}
    ),
    "mri": Workload(
        4,
        {
            "kspace": Field({"coil": 8, **PLANE}, torch.complex64),
            "mask": Field(PLANE, torch.bool),
            "target": Field(PLANE, torch.float32),
        },
    ),
    "fields": features(20),
    "tokens": Workload(
        32,
        {
            "ids": Field({"time": 512}, torch.int64),
            "mask": Field({"time": 512}, torch.bool),
            "label": LABEL,
        },
    ),
}
JPEG = Workload(32, {"image": Field({**PICTURE, "channel": 3}, torch.uint8), "label": LABEL})
PYTHON = Workload(32, {"ids": Field({"time": 512}, torch.int64), "label": LABEL})
ALL = {**TRANSPORT, "jpeg": JPEG, "python": PYTHON}

CARRIERS = {
    "plain": lambda data, dims: data,
    "numpy": lambda data, dims: data.numpy(),
    "named": lambda data, dims: named(data, *dims),
    "native": lambda data, dims: data.refine_names(*dims),
}


class Samples(Dataset):
    """Cycles through two batches of distinct samples."""

    def __init__(self, workload, carrier, batches):
        self.workload, self.carrier = workload, carrier
        self.length = batches * workload.batch_size
        self.stock = [self.prepare() for _ in range(2 * workload.batch_size)]

    def prepare(self):
        fields = self.workload.fields.items()
        return self.dress(
            {key: torch.randint(2, [*dims.values()]).to(dtype) for key, (dims, dtype) in fields}
        )

    def dress(self, sample):
        dress, fields = CARRIERS[self.carrier], self.workload.fields
        return {key: dress(data, fields[key].dims) for key, data in sample.items()}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.stock[index % len(self.stock)]


class Jpegs(Samples):
    def prepare(self):
        blotches = Image.fromarray(np.random.randint(256, size=(28, 28, 3), dtype=np.uint8))
        file = io.BytesIO()
        blotches.resize(tuple(PICTURE.values())).save(file, "JPEG", quality=90)
        return file.getvalue()

    def __getitem__(self, index):
        pixels = np.array(Image.open(io.BytesIO(super().__getitem__(index))))
        return self.dress({"image": torch.from_numpy(pixels), "label": torch.tensor(index)})


class Texts(Samples):
    """Hashes words into ids, in Python that holds the interpreter lock."""

    def prepare(self):
        return " ".join(f"word{number}" for number in np.random.randint(10_000, size=512))

    def __getitem__(self, index):
        ids = []
        for word in super().__getitem__(index).split():
            code = 0
            for letter in word:
                code = (code * 31 + ord(letter)) % 50_000
            ids.append(code)
        return self.dress({"ids": torch.tensor(ids), "label": torch.tensor(index)})


def chosen(options, among):
    """Those of `among` that the command line asks for."""
    return {name: each for name, each in among.items() if name in (options.workloads or among)}


def dataset(workload, carrier, batches):
    cls = Jpegs if workload is JPEG else Texts if workload is PYTHON else Samples
    return cls(workload, carrier, batches)
