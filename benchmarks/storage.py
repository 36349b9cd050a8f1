"""`concurrent_reads=` against an HTTP server on localhost that takes 20 ms to answer."""

import asyncio
import contextlib
import http.client
import importlib.util
import multiprocessing
import socket
import threading
import time
from functools import partial

import numpy as np
from torch.utils.data import DataLoader, default_collate

from namedloader import NamedDataLoader

from . import measure

_HOST, _LATENCY_SECONDS, _BYTES, _READS = "127.0.0.1", 0.02, 4096, 32
_TOTAL = _READS * measure.WORKERS


async def _answer(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
        while await reader.readuntil(b"\r\n\r\n"):
            await asyncio.sleep(_LATENCY_SECONDS)
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % _BYTES + bytes(_BYTES))


def _serve(listener):
    async def serve():
        await (await asyncio.start_server(_answer, sock=listener, backlog=1024)).serve_forever()

    asyncio.run(serve())


@contextlib.contextmanager
def _server():
    with socket.create_server((_HOST, 0), backlog=1024) as listener:
        process = multiprocessing.Process(target=_serve, args=(listener,), daemon=True)
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.terminate()
            process.join()


class Blocking:
    """Keeps a connection for each thread."""

    def __init__(self, port, length):
        self.port, self.length, self.connections = port, length, {}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if (thread := threading.get_ident()) not in self.connections:
            self.connections[thread] = http.client.HTTPConnection(_HOST, self.port)
        self.connections[thread].request("GET", f"/{index}")
        return np.frombuffer(self.connections[thread].getresponse().read(), np.uint8).copy()


class Asynchronous(Blocking):
    """Keeps the connections that are idle."""

    async def __getitem__(self, index):
        idle = self.connections.setdefault("idle", [])
        reader, writer = idle.pop() if idle else await asyncio.open_connection(_HOST, self.port)
        writer.write(f"GET /{index} HTTP/1.1\r\nHost: {_HOST}\r\n\r\n".encode())
        await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(_BYTES)
        idle.append((reader, writer))
        return np.frombuffer(body, np.uint8).copy()


def _torchdata(dataset, size):
    from torchdata import nodes

    samples = nodes.ParallelMapper(
        nodes.IterableWrapper(range(len(dataset))), dataset.__getitem__, _TOTAL
    )
    return nodes.Loader(nodes.Mapper(nodes.Batcher(samples, size), default_collate))


def _spdl(dataset, size):
    from spdl.pipeline import PipelineBuilder

    pipeline = (
        PipelineBuilder()
        .add_source(range(len(dataset)))
        .pipe(dataset.__getitem__, concurrency=_TOTAL, output_order="input")
        .aggregate(size)
        .pipe(default_collate)
        .add_sink(2 * measure.WORKERS)
        .build(num_threads=_TOTAL + 1)
    )
    with pipeline.auto_stop():
        yield from pipeline


def _rate(loader, size):
    """Samples a second, after the first quarter."""
    stamps = [time.perf_counter() for _ in loader]
    stamps = stamps[len(stamps) // 4 :]
    return size * (len(stamps) - 1) / (stamps[-1] - stamps[0])


def run(options):
    in_workers = partial(NamedDataLoader, num_workers=measure.WORKERS, concurrent_reads=_READS)
    makers = {
        "2 workers": in_workers,
        "no workers": partial(NamedDataLoader, concurrent_reads=_TOTAL),
    }
    for name, peer in {"torchdata": _torchdata, "spdl": _spdl}.items():
        if not options.no_peers and importlib.util.find_spec(name):
            makers[name] = peer
    length, rows = int(options.seconds / 2 * _TOTAL / _LATENCY_SECONDS), []
    with _server() as port:
        for size in (1, 8):
            stock = DataLoader(Blocking(port, 96), size, num_workers=measure.WORKERS)
            stock_rate = _rate(stock, size)
            for client in (Blocking, Asynchronous):
                able = [name for name in makers if client is Blocking or name != "torchdata"]
                rounds = [
                    {name: _rate(makers[name](client(port, length), size), size) for name in able}
                    for _ in range(options.rounds)
                ]
                rates = {name: np.median([each[name] for each in rounds]) for name in able}
                ratios = [rates[name] / stock_rate if name in rates else "-" for name in makers]
                rows.append([f"{client.__name__.lower()}, batches of {size}", *ratios, 20])
    title = f"Samples a second with {_TOTAL} reads at once, over those of stock's 2 workers"
    measure.print_table(title, ["client", *makers, "must reach"], rows)
