"""Reads a dataset through the loader, until its end, a limit or Ctrl-C."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sized

from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm import tqdm

from ..foreign.inspection import has_method
from ..foreign.wrappers import is_async
from ..loader import Indexable, NamedDataLoader
from ..rng.generators import preserving_globals
from ..sources.corpus_dataset import corpus_of
from .display import line_of
from .inspector import Observations, SampleInspector
from .report import Survey
from .summary import Summary
from .thumbnails import Comparison, Thumbnailer, compared, is_image

# A worker holds this many samples at a time.
_TASK_SAMPLES = 16
# An iterator that raises on every call would never end.
_MOST_FAILURES_IN_A_ROW = 1000
_MOST_THUMBNAILS = 100
_AT_LIMIT = "stopped at the limit"


def survey(
    dataset: Dataset[object] | Indexable[object], *, limit: int | None = None, num_workers: int = 0
) -> Survey:
    """Read a dataset once, and report each field, every wrong sample, and the options that fit.

    :param limit: read only the first so many samples.
    :param num_workers: as for the loader.
    """
    is_count = isinstance(limit, numbers.Integral) and not isinstance(limit, bool)
    if limit is not None and not (is_count and limit > 0):
        raise ValueError(f"limit= takes a number of samples, 1 or more, not {limit!r}.")
    corpus = corpus_of(dataset)
    if limit is None and corpus is not None and corpus.is_endless:
        raise ValueError("this Mix never ends. Say how many samples to read with limit=.")
    length = _length_of(dataset, limit)
    summary = Summary(length, may_repeat=corpus is not None and corpus.ending.may_repeat)
    total = length if limit is None else min(int(limit), limit if length is None else length)
    with preserving_globals():
        loader = _loader(dataset, length is None, total, num_workers)
        stop, read = _read(loader, summary, total, length)
    if stop is None and length is not None and not isinstance(dataset, Sized):
        stop = _AT_LIMIT
    if stop is None and (broken := _broken_files(loader)):
        stop = f"{broken:,} of the files ended early, so Shards needs max_broken={broken}"
    report = summary.result(stop, loader.stats(), read)
    if length is None or stop == "interrupted":
        return report
    with preserving_globals():
        return dataclasses.replace(report, _images=_images(dataset, report, num_workers))


def _broken_files(loader: NamedDataLoader[object]) -> int:
    lanes = loader._loader_position().lanes
    return 0 if lanes is None else len(lanes.broken)


def _images(
    dataset: Dataset[object] | Indexable[object], report: Survey, workers: int
) -> list[Comparison]:
    """Read the samples again that have a finding in an image, and one ordinary sample."""
    bad, fields = set(report.bad), report.fields
    shown = [
        each
        for each in report.findings
        if each.index in bad and each.field in fields and is_image(fields[each.field])
    ][:_MOST_THUMBNAILS]
    ordinary = next((index for index in range(report.count) if index not in bad), None)
    if not shown or ordinary is None:
        return []
    usual, *others = NamedDataLoader(
        dataset,
        sampler=[ordinary, *(each.index for each in shown)],
        num_workers=workers,
        collate_fn=Thumbnailer(),
        concurrent_reads=1 if is_async(dataset) else None,
    )
    return [
        compared(line_of([each]), found[each.field], usual[each.field])
        for each, found in zip(shown, others, strict=True)
        if each.field in found and each.field in usual
    ]


def _length_of(dataset: object, limit: int | None) -> int | None:
    """None for a stream."""
    if isinstance(dataset, IterableDataset):
        return None
    if isinstance(dataset, DataLoader):
        raise TypeError("survey() takes a dataset, not a loader. Pass loader.dataset.")
    if not has_method(dataset, "__getitem__") or isinstance(dataset, (str, bytes)):
        raise TypeError(
            f"survey() takes a dataset that can be indexed, or an IterableDataset, not a "
            f"{type(dataset).__name__}."
        )
    if isinstance(dataset, Sized):
        return len(dataset)
    if limit is None:
        raise TypeError("the dataset has no __len__. Say how many samples to read with limit=.")
    return int(limit)


class _Tasks:
    """The indices up to `count`. The first tasks are short, so that Ctrl-C loses little."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __iter__(self) -> Iterator[list[int]]:
        start = 0
        while start < self._count:
            end = min(start + min(1 + start // 8, _TASK_SAMPLES), self._count)
            yield list(range(start, end))
            start = end


def _loader(
    dataset: Dataset[object] | Indexable[object], is_stream: bool, total: int | None, workers: int
) -> NamedDataLoader[object]:
    return NamedDataLoader(
        dataset,
        batch_size=min(total or _TASK_SAMPLES, _TASK_SAMPLES) if is_stream else 1,
        batch_sampler=None if is_stream else _Tasks(total or 0),
        num_workers=workers,
        collate_fn=SampleInspector(is_positional=is_stream),
        max_skipped=sys.maxsize,
        # In a distributed run, this process is meant to read the whole of a corpus.
        ranks=None if corpus_of(dataset) is None else (0, 1),
        concurrent_reads=_TASK_SAMPLES if is_async(dataset) else None,
    )


def _read(
    loader: NamedDataLoader[object], summary: Summary, total: int | None, length: int | None
) -> tuple[str | None, int]:
    """Return why it stopped early if it did, and how many samples the loader handed over."""
    read, stop = 0, None
    try:
        # The workers are forked before the progress bar starts its thread.
        with contextlib.closing(iter(loader)) as tasks, _progress(total) as advance:
            task: Observations
            for task in tasks:
                before = summary.count
                wanted = task.items[: None if total is None else total - before]
                with _interrupt_deferred():
                    read += len(task.items)
                    for observation in wanted:
                        summary.add(observation)
                advance(summary.count - before)
                if any(each.ends_stream for each in wanted):
                    stop = "the stream ended with an exception"
                if summary.count == total != length:
                    return _AT_LIMIT, read
                if length is None and summary.failures_in_a_row >= _MOST_FAILURES_IN_A_ROW:
                    return f"{summary.failures_in_a_row:,} samples in a row failed", read
    except KeyboardInterrupt:
        return "interrupted", read
    return stop, read


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """A sample that is counted only in part would give wrong findings."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if caught:
        handler(signal.SIGINT, None)


@contextlib.contextmanager
def _progress(total: int | None) -> Iterator[Callable[[int], object]]:
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    if not is_terminal:
        yield lambda count: None
        return
    with tqdm(total=total, desc="survey", unit=" samples", leave=False) as bar:
        yield bar.update
