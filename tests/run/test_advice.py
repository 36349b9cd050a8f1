"""`stats()` gives a piece of advice where it applies, and where the loader would accept it."""

import time

import pytest
import torch
from torch.utils.data import IterableDataset

from namedloader import Cached, NamedDataLoader, Shards
from support import Calls


def advice(loader, epochs=1):
    for _ in range(epochs):
        list(loader)
    return str(loader.stats())


def slow(index):
    time.sleep(0.005)
    return index


PIXELS = torch.randint(256, (3, 64, 64), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("image", "applies"),
    [
        ((PIXELS / 255 - 0.5) / 0.2, True),
        (PIXELS.permute(1, 2, 0).float(), True),
        (PIXELS, False),
        (torch.rand(3, 64, 64), False),
        ((PIXELS > 9).float(), False),
    ],
)
def test_float_images_that_could_stay_uint8(image, applies):
    text = advice(NamedDataLoader([{"image": image}] * 4, 2))
    assert ("batch['image'] holds float32 images" in text) == applies


class WithEpoch(Calls):
    def set_epoch(self, epoch):
        self.epoch = epoch


@pytest.mark.parametrize(
    ("make", "epochs", "applies"),
    [
        (lambda: Calls(slow, 4), 2, True),
        (lambda: Calls(slow, 4), 1, False),
        (lambda: WithEpoch(slow, 4), 2, False),
        (lambda: Cached(range(4), transform=slow), 2, False),
    ],
)
def test_an_epoch_that_repeats_the_reading(make, epochs, applies):
    assert ("use Cached(" in advice(NamedDataLoader(make(), 2, shuffle=True), epochs)) == applies


class Stream(IterableDataset):
    def __iter__(self):
        return map(slow, range(4))


def test_concurrent_reads_are_advised_only_where_they_are_accepted(tmp_path):
    (tmp_path / "a.txt").write_text("1\n2\n")
    assert "try concurrent_reads=" in advice(NamedDataLoader(Calls(slow, 4)))
    assert "concurrent_reads" not in advice(NamedDataLoader(Shards(tmp_path, transform=slow)))
    assert "concurrent_reads" not in (text := advice(NamedDataLoader(Stream())))
    assert "Divide the stream by get_worker_info()" in text


class SlowToPickle:
    def __reduce__(self):
        return int, (slow(slow(slow(1))),)


@pytest.mark.parametrize("seed", [None, 0])
def test_nor_are_threads_advised_under_a_seed(seed, forks):
    text = advice(NamedDataLoader([SlowToPickle()] * 8, None, num_workers=1, seed=seed))
    assert "mostly in sending" in text
    assert ("worker_method='thread'" in text) == (seed is None)
