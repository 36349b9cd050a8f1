"""Release 0.3.0 wrote the file and the folder beside this script.

`release_0_3.pt` holds, for each loader below, every rank's state from within an epoch and the
batches that were left. `release_0_3_checkpoint` is a distributed checkpoint from two ranks, written
with torch 2.8 so that every supported torch reads it. To write that folder, the script is started
by `torchrun --nproc-per-node 2`.
"""

import io
import itertools
import os
import pickle
from pathlib import Path

import numpy as np
import torch
from torch import distributed
from torch.distributed import checkpoint
from torch.utils import data

import namedloader
from data.write_release_0_2 import Noisy, Stateful, Stateless, Tally, noisy, seed_all, share
from namedloader import Budget, Mix, NamedDataLoader, Pack, Shards, SharedList

FOLDER = Path(__file__).parent
STEPS = 3
TIME = {"names": ("time",)}
RECORDS = {"web/a": range(70), "web/b": range(70, 75), "web/c": range(0), "web/d": range(75, 120)}


class Long(Noisy):
    def __len__(self):
        return 50


def tokens(number):
    """Each token says which document it is in, and where in it."""
    return 100 * number + np.arange(number * 7 % 11 + 1)


def read_documents(name):
    return map(tokens, RECORDS[name])


DOCUMENTS = [tokens(number) for number in range(200, 290)]


class Documents(data.IterableDataset):
    def __iter__(self):
        return (tokens(index + 12 * lap) for lap in range(4) for index in share())


class Gaps(data.IterableDataset):
    def __iter__(self):
        return (None if index in (1, 4, 5) else noisy(index) for index in share())


def shards(read=RECORDS.get):
    return Shards(RECORDS, read, window=8)


def mix(read=RECORDS.get, rows=range(200, 260)):
    return Mix({"web": (shards(read), 2), "rows": (rows, 1)})


def divided(dataset, batch_size, **options):
    """Makes the loader of one rank of two."""
    options = {"shuffle": True, "seed": 4, "uneven": "keep"} | options
    return [
        lambda rank=rank: NamedDataLoader(dataset(), batch_size, ranks=(rank, 2), **options)
        for rank in range(2)
    ]


def alone(dataset, batch_size, **options):
    return [lambda: NamedDataLoader(dataset(), batch_size, **options)]


SIZES = list(map(len, DOCUMENTS))
PADDED = {"pad": "time", **TIME}
SPLIT = {"pack": Pack("time", 8, value=-1), **TIME}
WHOLE = {"pack": Pack("time", 16, split=False, value=-1), **TIME}
# For each name, the function that makes each rank's loader.
LOADERS = {
    "sampler": alone(Long, 4, sampler=data.SubsetRandomSampler(range(5, 45)), seed=4),
    "seed": alone(Long, 4, shuffle=True, seed=4, num_workers=2),
    "ranks": divided(Long, 4),
    "ranks, padded": divided(Long, 4, uneven="pad"),
    "ranks, sampler": divided(Long, 4, shuffle=None, sampler=data.SubsetRandomSampler(range(45))),
    "budget": alone(
        DOCUMENTS.copy, 1, shuffle=True, budget=Budget("time", 40, sizes=SIZES), **PADDED
    ),
    "budget, ranks": divided(
        DOCUMENTS.copy, 1, budget=Budget("time", 40, sizes=SIZES, jitter=0.1), **PADDED
    ),
    "stateful rows": alone(Tally, 2, num_workers=2),
    "stream": alone(Stateless, 2, num_workers=2),
    "stream, skipping": alone(Gaps, 2, max_skipped=3, seed=4),
    "stream, budget": alone(Documents, 1, budget=Budget("time", 20, window=9), **PADDED),
    "stream, packed": alone(Documents, 2, **SPLIT),
    "stateful stream": alone(Stateful, 2),
    "stateful stream, workers": alone(Stateful, 2, num_workers=2),
    "shards": alone(shards, 4, shuffle=True),
    "shards, ranks": divided(shards, 4),
    "shards, budget": divided(
        lambda: shards(read_documents), 1, budget=Budget("time", 20, window=6), **PADDED
    ),
    "mix": divided(mix, 4),
    "mix of rows": divided(lambda: Mix({"a": (range(90), 2), "b": (range(100, 150), 1)}), 4),
    "split": divided(lambda: mix(read_documents, DOCUMENTS), 2, **SPLIT),
    "whole": divided(lambda: mix(read_documents, DOCUMENTS), 2, **WHOLE),
    "split rows": alone(DOCUMENTS.copy, 2, shuffle=True, **SPLIT),
    "whole rows": divided(DOCUMENTS.copy, 2, **WHOLE),
}
CHECKPOINTED = ("ranks", "ranks, sampler", "shards, ranks", "split")


def listed(batches):
    return [batch.tolist() for batch in batches]


def recorded(make):
    seed_all(0)
    loader = make()
    batches = iter(loader)
    head = listed(itertools.islice(batches, STEPS))
    return {"head": head, "state": loader.state_dict(), "left": listed(batches)}


def saved_objects():
    """Objects whose classes a pickle finds by the path of their module."""
    file = io.BytesIO()
    namedloader.save({"list": SharedList(["a", "b"])}, file)
    options = [Pack("time", 8), Budget("time", 40, window=6)]
    return {"saved": file.getvalue(), "options": pickle.dumps(options)}


def write_checkpoint():
    distributed.init_process_group("gloo")
    loaders = {name: LOADERS[name][distributed.get_rank()]() for name in CHECKPOINTED}
    for loader in loaders.values():
        listed(itertools.islice(loader, STEPS))
    os.chdir(FOLDER)  # The checkpoint keeps the path that it is given.
    checkpoint.save(loaders, checkpoint_id="release_0_3_checkpoint")
    distributed.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        write_checkpoint()
    else:
        stored = {name: list(map(recorded, makers)) for name, makers in LOADERS.items()}
        with open(FOLDER / "release_0_3.pt", "xb") as file:
            torch.save(stored | {"objects": saved_objects()}, file)
