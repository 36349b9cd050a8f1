"""Padding against `pad_sequence`, the cost of alignment, and the padding that a budget leaves."""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from namedloader import Budget, NamedCollate, NamedDataLoader, Pad, named, named_collate

from . import measure


def by_hand(sequences):
    padded = pad_sequence(sequences, batch_first=True)
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    return padded, torch.arange(padded.shape[1]) < lengths[:, None]


class Stream(torch.utils.data.IterableDataset):
    """Samples that take no memory, in the same order each time."""

    def __init__(self, sizes):
        self.sizes = sizes

    def __iter__(self):
        return ({"x": torch.ones(()).expand(*row), "id": i} for i, row in enumerate(self.sizes))


def budget_row(label, dims, sizes, total, is_stream=False, **options):
    budget = Budget(dims, total, sizes=None if is_stream else sizes, **options)
    sizes = sizes.reshape(len(sizes), -1)
    if is_stream:
        collation = {"names": {"x": dims}, "as_list": "x"}
        loader = NamedDataLoader(Stream(sizes.tolist()), budget=budget, **collation)
        first, second = ([batch["id"].tolist() for batch in loader] for _ in range(2))
    else:
        loader = NamedDataLoader(range(len(sizes)), shuffle=True, budget=budget)
        first, second = (list(loader.batch_sampler) for _ in range(2))
    same = len({*map(frozenset, first)} & {*map(frozenset, second)}) / len(second)
    cost = sum(len(batch) * sizes[batch].max(axis=0).prod() for batch in second)
    padding, full = 1 - sizes.prod(axis=1).sum() / cost, cost / total / len(second)
    return [label, len(second), 100 * same, 100 * padding, 100 * full]


def photographs(count, scaled):
    """Landscape, portrait and square. A fifth are cropped freely, and `scaled` varies the size."""
    rng = np.random.default_rng(0)
    ratios = rng.choice([3 / 4, 2 / 3, 9 / 16, 1], count, p=[0.45, 0.3, 0.1, 0.15])
    ratios = np.where(rng.random(count) < 0.2, rng.uniform(0.4, 1, count), ratios)
    long = rng.uniform(400, 1024, count) if scaled else rng.choice([500, 640, 640, 1024], count)
    sizes = np.stack([long * ratios, long], axis=1).astype(int)
    return np.where(rng.random((count, 1)) < 0.3, sizes[:, ::-1], sizes)


def budgets(rounds):
    header = ["", "batches", "% the same next epoch", "% padding (under 10)", "% of the total used"]
    lengths = np.random.default_rng(0).lognormal(7, 0.7, 10_000).astype(int).clip(1, 8000)
    rows = [
        budget_row(
            f"{kind}, jitter={jitter}", "t", lengths, 24_000, kind == "stream", jitter=jitter
        )
        for kind in ("map-style", "stream")
        for jitter in (0, 0.05, 0.1, 0.15, 0.2)
    ]
    measure.print_table("A budget on 10,000 log-normal lengths", header, rows)

    rows = [
        budget_row(
            f"{kind}, {'any size' if scaled else 'three sizes'}, jitter={jitter}",
            *(("h", "w"), photographs(5000, scaled), 16 * 640 * 480, kind == "stream"),
            jitter=jitter,
        )
        for kind in ("map-style", "stream")
        for scaled in (False, True)
        for jitter in (0, 0.1)
    ]
    measure.print_table("A budget on 5,000 photographs", header, rows)

    samples = [{"ids": torch.ones(length, dtype=torch.int64)} for length in lengths[:2000] // 8]
    collation = {"names": {"ids": ("t",)}, "pad": "t"}
    budget = Budget("t", 4096, sizes=lengths[:2000] // 8)
    checked = NamedDataLoader(samples, budget=budget, **collation)
    unchecked = NamedDataLoader(samples, batch_sampler=list(checked.batch_sampler), **collation)
    _, ours, plain = measure.call_ratio(lambda: list(checked), lambda: list(unchecked), rounds, 1)
    row = ["token ids", *(1e6 * seconds / len(checked) for seconds in (plain, ours))]
    header = ["", "ready lists, us a batch", "planned and checked, us a batch"]
    measure.print_table("Planning, and the check for stale sizes", header, [row])


def run(options):
    rounds, rows = 5 * options.rounds, []
    collate = NamedCollate(pad=Pad("time", mask="mask"))
    lengths = torch.randint(64, 513, (32,), generator=torch.Generator().manual_seed(0)).tolist()
    for label, rest, dtype in (("token ids", {}, torch.int64), ("80 features", {"f": 80}, None)):
        plain = [torch.ones(length, *rest.values(), dtype=dtype) for length in lengths]
        samples = [named(sequence, "time", *rest) for sequence in plain]
        ratio, ours, theirs = measure.call_ratio(
            lambda s=samples: collate(s), lambda p=plain: by_hand(p), rounds, 100
        )
        rows.append([label, theirs * 1e6, ours * 1e6, 1 / ratio])
    header = ["", "by hand us", "pad= us", "speed (at least 1)"]
    measure.print_table("32 sequences of 64 to 512 steps, with a mask", header, rows)

    chw = [named(torch.ones(3, 224, 224), "c", "h", "w") for _ in range(16)]
    hwc = [named(torch.ones(224, 224, 3), "h", "w", "c") for _ in range(16)]
    mixed = chw + hwc
    views = [sample.align_to("c", "h", "w").as_subclass(torch.Tensor) for sample in mixed]
    ratio, *_ = measure.call_ratio(
        lambda: named_collate(mixed), lambda: torch.stack(views), rounds, 5
    )
    with torch.profiler.profile(profile_memory=True) as profile:
        batch = named_collate(mixed)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    header = ["", "time over one stack", "bytes allocated over the batch's"]
    measure.print_table("Alignment", header, [["HWC beside CHW", ratio, allocated / batch.nbytes]])
    budgets(rounds)
