"""The fixed cost of a batch without workers: two integers, with and without `seed=`."""

import itertools

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from namedloader import NamedDataLoader

from . import measure


class Counting(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return itertools.count(info.id, info.num_workers) if info else itertools.count()


def run(options):
    rows, numbers = [], range(10**9)
    for name, dataset, seed in [
        ("map-style", numbers, None),
        ("map-style, seed=", numbers, 0),
        ("stream", Counting(), None),
        ("stream, seed=", Counting(), 0),
    ]:
        ours, stock = iter(NamedDataLoader(dataset, 2, seed=seed)), iter(DataLoader(dataset, 2))
        ratio, *seconds = measure.call_ratio(
            ours.__next__, stock.__next__, 10 * options.rounds, 300
        )
        rows.append([name, *(each * 1e6 for each in seconds), ratio])
    header = ["dataset", "ours", "stock", "ratio"]
    measure.print_table("Microseconds for a batch of two integers", header, rows)
