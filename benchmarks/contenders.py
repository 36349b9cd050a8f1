"""Ways to load a workload. Each takes the workload and a number of batches, and gives a loader."""

import importlib.util
import multiprocessing
import time

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, default_collate

from namedloader import NamedDataLoader, named, unnamed

from .measure import WORKERS
from .workloads import dataset


def stock(workload, batches, carrier="plain", **options):
    data = dataset(workload, carrier, batches)
    return DataLoader(
        data, **{"batch_size": workload.batch_size, "num_workers": WORKERS, **options}
    )


def ours(workload, batches, carrier="named", **options):
    data = dataset(workload, carrier, batches)
    options = {"batch_size": workload.batch_size, "num_workers": WORKERS, **options}
    return NamedDataLoader(data, **options)


def _collate_unnamed(samples):
    return default_collate(unnamed(samples))


def workaround(workload, batches):
    """Drop the names before collation, and put them back in the loop."""
    loader = stock(workload, batches, "named", collate_fn=_collate_unnamed)
    return (
        {key: named(data, "batch", *workload.fields[key].dims) for key, data in batch.items()}
        for batch in loader
    )


def torchdata_threads(workload, batches):
    from torchdata import nodes

    data = dataset(workload, "plain", batches)
    indices = nodes.SamplerWrapper(BatchSampler(range(len(data)), workload.batch_size, False))

    def load(batch):
        return default_collate([data[i] for i in batch])

    mapper = nodes.ParallelMapper(indices, load, WORKERS)
    return nodes.Loader(mapper)


def grain(workload, batches):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    source = grain.MapDataset.source(dataset(workload, "numpy", batches))
    in_order = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    stream = source.batch(workload.batch_size).to_iter_dataset(in_order)
    return stream.mp_prefetch(grain.MultiprocessingOptions(WORKERS, per_worker_buffer_size=2))


def spdl(workload, batches):
    from spdl.dataloader import get_pytorch_dataloader

    data = dataset(workload, "plain", batches)
    # It starts processes from a thread, which can deadlock under fork.
    multiprocessing.set_forkserver_preload(["torch", "spdl.dataloader"])
    return get_pytorch_dataloader(
        data, workload.batch_size, num_workers=WORKERS, multiprocessing_context="forkserver"
    )


def spdl_threads(workload, batches):
    from spdl.pipeline import PipelineBuilder

    data = dataset(workload, "plain", batches)

    def load(batch):
        return default_collate([data[i] for i in batch])

    pipeline = (
        PipelineBuilder()
        .add_source(BatchSampler(range(len(data)), workload.batch_size, False))
        .pipe(load, concurrency=WORKERS, output_order="input")
        .add_sink(2 * WORKERS)
        .build(num_threads=WORKERS)
    )
    with pipeline.auto_stop():
        yield from pipeline


def installed_peers():
    peers = {
        "torchdata threads": torchdata_threads,
        "grain": grain,
        "spdl processes": spdl,
        "spdl threads": spdl_threads,
    }
    return {name: peer for name, peer in peers.items() if importlib.util.find_spec(name.split()[0])}


def _stack_repeatedly(workload, seconds, barrier, rates):
    torch.set_num_threads(1)
    data, size = dataset(workload, "plain", 2), workload.batch_size
    columns = [
        [[data[i][key] for i in range(start, start + size)] for key in workload.fields]
        for start in (0, size)
    ]
    outs = [torch.stack(column) for column in columns[0]]
    barrier.wait()
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        for column, out in zip(columns[count % 2], outs, strict=True):
            torch.stack(column, out=out)
        count += 1
    rates.put(count / elapsed)


def limit(workload, seconds):
    """Batches a second if each core did nothing but stack into warm memory."""
    barrier, rates = multiprocessing.Barrier(WORKERS), multiprocessing.SimpleQueue()
    args = (workload, seconds, barrier, rates)
    processes = [
        multiprocessing.Process(target=_stack_repeatedly, args=args) for _ in range(WORKERS)
    ]
    for process in processes:
        process.start()
    total = float(np.sum([rates.get() for _ in processes]))
    for process in processes:
        process.join()
    return total
