"""Padding against `pad_sequence`, and the cost of alignment."""

import torch
from torch.nn.utils.rnn import pad_sequence

from namedloader import NamedCollate, Pad, named, named_collate

from . import measure


def by_hand(sequences):
    padded = pad_sequence(sequences, batch_first=True)
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    return padded, torch.arange(padded.shape[1]) < lengths[:, None]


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
