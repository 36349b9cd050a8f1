"""Says what would make a loader faster. It names only options that this loader would accept."""

from __future__ import annotations

import contextlib
import itertools
import sys
from typing import NamedTuple

import numpy as np
import torch

from ..foreign.inspection import has_method, length_of
from ..foreign.wrappers import layers_of, with_members
from ..plan.loader_plan import Plan
from ..plan.refusals import has_only_files, is_known_sampler
from ..sources.cached import Cached
from ..tensor.containers import format_path, is_tensor, leaves
from ..tensor.pickling import detached_data

_BOTTLENECK_FRACTION = 0.1
_OUTLIER_FACTOR = 5
_REPEATED_READS = 1.25
_MOST_FIELDS = 64
# So many pixels of one channel are looked at. Fewer than 16 values among them make a mask.
_PIXELS, _FEWEST_LEVELS = 2048, 16


class Remedies(NamedTuple):
    """What could be changed about a loader."""

    takes_workers: bool = True  # Whether more workers need no change to the dataset.
    takes_concurrent_reads: bool = False
    takes_threads: bool = False
    repeats_reading: bool = False  # Whether this epoch reads what a cache could have kept.
    float_images: str | None = None  # A field that could be uint8.


class Symptoms(NamedTuple):
    """What an epoch's statistics show."""

    stage: str  # The one of reading, collating and sending that has taken the longest.
    wait_fraction: float
    workers: int
    is_tuned: bool
    concurrent_reads: int
    is_growing: bool  # Whether the workers' private memory is.
    reads_per_record: float  # By the user's `read`.
    slowest_in_batches: float  # The slowest sample's time, over that of a whole batch.


def remedies_of(plan: Plan, is_later_epoch: bool) -> Remedies:
    source, ordering = plan.source, plan.ordering
    has_own_order = ordering.divides and not is_known_sampler(ordering.sampler)
    return Remedies(
        takes_workers=not source.divides_itself or plan.workers.count > 1,
        takes_concurrent_reads=not (source.divides_itself or has_only_files(source)),
        takes_threads=not (source.divides_itself or plan.batching.must_repeat or has_own_order),
        repeats_reading=is_later_epoch and _can_be_cached(plan),
    )


def _can_be_cached(plan: Plan) -> bool:
    source = plan.source
    if sys.platform == "win32" or not source.follows_sampler or source.has_position:
        return False
    members = [each for _, each in with_members("", source.dataset)]
    if any(isinstance(each, Cached) or has_method(each, "set_epoch") for each in members):
        return False
    is_numbered = not any(type(each) is list for each in layers_of(plan.ordering.sampler))
    return (
        is_numbered and is_known_sampler(plan.ordering.sampler) and bool(length_of(source.dataset))
    )


def float_images_in(batch: object) -> str | None:
    """Return a field of colour images whose floats have no more levels than uint8 has."""
    with contextlib.suppress(Exception):  # A batch may hold anything, and advice must not fail it.
        for path, value in itertools.islice(leaves(batch), _MOST_FIELDS):
            if is_tensor(value) and _could_be_uint8(value):
                return format_path("batch", path)
    return None


def _could_be_uint8(images: torch.Tensor) -> bool:
    has_colours = images.ndim == 4 and 3 in images.shape[1::2]
    if not (has_colours and images.dtype is torch.float32 and images.is_cpu):
        return False
    image = np.from_dlpack(detached_data(images)[0])
    channel = image[0] if len(image) == 3 else image[..., 0]
    levels = np.unique(channel.flat[:: max(channel.size // _PIXELS, 1)])
    return channel.size >= _PIXELS and _FEWEST_LEVELS <= len(levels) <= 256


def advice(seen: Symptoms, remedies: Remedies) -> list[str]:
    texts, stage = [], seen.stage
    if seen.is_growing:
        texts.append(
            "The workers' private memory keeps growing. If the dataset holds a long list of Python "
            "objects, each worker is copying it: put it in a SharedList. If the dataset keeps "
            "samples, use Cached."
        )
    if (repeats := seen.reads_per_record) > _REPEATED_READS:
        texts.append(
            f"Lanes in several processes share files, so read= gives each record {repeats:.1f} "
            "times. Move any decoding or tokenizing from read= to transform=, which runs once."
        )
    if seen.wait_fraction < _BOTTLENECK_FRACTION:
        return [*texts, "The loader is not the bottleneck."]
    texts.append(f"The loader is the bottleneck, mostly in {stage}. {_for_stage(seen, remedies)}")
    if remedies.float_images is not None:
        texts.append(
            f"{remedies.float_images} holds float32 images that have only 256 levels. Return them "
            "as uint8, which is a quarter of the bytes, and normalize them on the device."
        )
    if remedies.repeats_reading and stage == "reading":
        texts.append(
            "This epoch makes again the samples that an earlier one made. Leave decoding and "
            "resizing in the dataset, and use Cached(dataset, transform=) for the random part."
        )
    return texts


def _for_stage(seen: Symptoms, remedies: Remedies) -> str:
    stage = seen.stage
    if stage == "sending":
        threads = ", or try worker_method='thread'" * (remedies.takes_threads and not seen.is_tuned)
        return f"Return tensors or arrays rather than Python objects, in a narrow dtype{threads}."
    more = "Raise num_workers if cores are free" if seen.workers else "Try num_workers=2 or more"
    if seen.is_tuned:
        more = "Give the process more cores"
    elif not remedies.takes_workers:
        more = "Divide the stream by get_worker_info() and raise num_workers"
    if stage == "collating":
        return f"{more}, or return fewer and larger arrays."
    text = f"{more}, or make the dataset do less for each sample."
    if remedies.takes_concurrent_reads:
        verb = "raise" if seen.concurrent_reads else "try"
        text += f" If it waits for storage or the network, {verb} concurrent_reads=."
    if seen.slowest_in_batches > _OUTLIER_FACTOR:
        text += " A few samples are far slower than the rest: look at those first."
    return text
