"""Shared memory beside the bytes of the batches alive, and over long runs."""

import psutil

from . import measure, workloads
from .contenders import ours


def _shared_bytes():
    """Every block of every worker, from the files that they map."""
    blocks = {}
    me = psutil.Process()
    for process in [me, *me.children()]:
        with open(f"/proc/{process.pid}/maps") as maps:
            for span, _, _, _, inode, *_ in (
                line.split() for line in maps if "memfd:namedl" in line
            ):
                start, end = (int(bound, 16) for bound in span.split("-"))
                blocks[inode] = end - start
    return sum(blocks.values())


def _peak(loader, every):
    return max(_shared_bytes() for i, _ in enumerate(loader) if i % every == every - 1)


def run(options):
    rows = []
    for name, workload in workloads.TRANSPORT.items():
        loader = ours(workload, 200)
        nbytes = sum(field.nbytes for field in next(iter(loader)).values())
        # Those in flight, the loop's, and the one that it holds while it asks for the next.
        alive = loader.prefetch_factor * loader.num_workers + 2
        rows.append([name, _peak(loader, 5) / (alive * nbytes)])
    measure.print_table("Shared memory over the batches alive", ["workload", "(at most 2)"], rows)

    tokens = workloads.TRANSPORT["tokens"]
    sizes = [_shared_bytes() for i, _ in enumerate(ours(tokens, 100_000)) if i % 1000 == 500]
    series = {"100,000 batches": sizes}
    for label, persistent in (("200 epochs", False), ("200 epochs, persistent", True)):
        loader = ours(tokens, 20, persistent_workers=persistent)
        series[label] = [_peak(loader, 10) for _ in range(200)]
    rows = [
        [label, max(sizes[: len(sizes) // 10]) >> 10, max(sizes[-len(sizes) // 10 :]) >> 10]
        for label, sizes in series.items()
    ]
    measure.print_table("Peak shared KiB on `tokens`", ["", "first tenth", "last tenth"], rows)
