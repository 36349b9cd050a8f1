"""A generator that a map-style dataset holds is reseeded in workers, and under seed=."""

import functools
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, get_worker_info

from namedloader import Mix, NamedDataLoader
from support import Calls, warned

MODULE_RNG = np.random.default_rng(0)
KINDS = {
    "torch": (torch.Generator, lambda g: torch.rand((), generator=g), torch.Generator.manual_seed),
    "python": (lambda: random.Random(0), random.Random.random, random.Random.seed),
    "legacy": (lambda: np.random.RandomState(0), lambda g: g.rand(), lambda g, i: g.seed(i)),
    "heavy": (lambda: np.random.RandomState(0), lambda g: g.rand(9999)[0], lambda g, i: g.seed(i)),
}


class Noise(Dataset):
    def __init__(self, kind, reseeds=False):
        self.kind, self.reseeds, self.rng = kind, reseeds, KINDS[kind][0]()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        _, draw, seed = KINDS[self.kind]
        if self.reseeds:
            seed(self.rng, index)
        return float(draw(self.rng))


def run(dataset, **options):
    loader = NamedDataLoader(dataset, 2, **options)
    with warned() as texts:
        values = [torch.cat(list(loader)).tolist() for _ in range(2)]
    return values, texts


@pytest.mark.parametrize(
    ("kind", "count"), [*((kind, 0) for kind in KINDS), ("legacy", 1), ("torch", 2)]
)
def test_under_a_seed_its_numbers_are_new_and_the_same_with_any_workers(kind, count):
    (first, second), texts = found = run(Noise(kind), seed=0, num_workers=count)
    assert (len({*first, *second}), texts) == (16, [])
    assert found == run(Noise(kind), seed=0) != run(Noise(kind), seed=1)


@pytest.mark.parametrize("options", [{"seed": 0}, {"num_workers": 2}])
def test_a_dataset_that_seeds_it_for_each_sample_keeps_its_numbers(options):
    assert run(Noise("python", reseeds=True), **options)[0][0] == list(
        map(Noise("python", reseeds=True).__getitem__, range(8))
    )


@pytest.mark.parametrize("kind", KINDS)
def test_without_a_seed_workers_and_epochs_get_different_numbers(kind):
    torch.manual_seed(0)
    (first, second), texts = found = run(Noise(kind), num_workers=2)
    assert (len({*first, *second}), texts) == (16, [])
    torch.manual_seed(0)
    assert run(Noise(kind), num_workers=2) == found


def test_with_no_workers_and_no_seed_nothing_is_touched():
    untouched = random.Random(0)
    assert run(Noise("python"))[0] == [[untouched.random() for _ in range(8)] for _ in range(2)]


def test_two_generators_that_were_seeded_alike_stay_in_step(workers):
    image, mask = random.Random(1), random.Random(1)
    dataset = Calls(lambda _: image.random() - mask.random(), 8)
    assert run(dataset, seed=0, num_workers=workers)[0] == [[0] * 8] * 2


def from_module(index):
    return MODULE_RNG.random()


def from_argument(index, rng=random.Random(0)):  # noqa: B008
    return rng.random()


def from_closure():
    enclosed = random.Random(0)
    return lambda _: enclosed.random()


class OfTheClass(Calls):
    rng = random.Random(0)

    def __getitem__(self, index):
        return self.rng.random()


class Lazy(Calls):
    rng = None

    def __getitem__(self, index):
        self.rng = self.rng or random.Random(0)
        return self.rng.random()


@pytest.mark.parametrize(
    "dataset",
    [
        Calls(from_module, 8),
        Calls(from_argument, 8),
        Calls(functools.partial(from_argument, rng=random.Random(1)), 8),
        Calls(from_closure(), 8),
        Calls(np.random.default_rng(0).normal, 8),
        OfTheClass(None, 8),
        Lazy(None, 8),
        ConcatDataset([[0.5] * 2] + [[]] * 99 + [Noise("python")]),
        Mix({"a": (Noise("python"), 1)}),
    ],
)
def test_it_is_found_wherever_it_is_kept(dataset):
    (first, second), _ = found = run(dataset, seed=0)
    assert first != second
    assert run(dataset, seed=0) == run(dataset, seed=0, num_workers=2) == found


def test_the_global_generators_and_the_loops_own_draws_get_no_warning():
    dataset = Calls(lambda _: dataset.draw() + float(torch.rand(())), 8)
    dataset.draw, dataset.held = random.random, [torch.default_generator, random.Random(0)]
    with warned() as texts:
        for _ in NamedDataLoader(dataset, 2, seed=0):
            dataset.held[1].random()
    assert texts == []


class Uneven(Dataset):
    def __init__(self, slow, rng):
        self.slow, self.rng = slow, rng

    def __len__(self):
        return 24

    def __getitem__(self, index):
        time.sleep(0.1 * (index == self.slow))
        return self.rng.random()


def give_each_its_own(worker):
    get_worker_info().dataset.rng = random.Random(worker)


@pytest.mark.parametrize(("rng", "init"), [(random.Random(0), None), (None, give_each_its_own)])
def test_equal_runs_are_equal_whichever_worker_is_late(rng, init):
    def values(slow):
        loader = NamedDataLoader(Uneven(slow, rng), 2, seed=0, num_workers=2, worker_init_fn=init)
        return torch.cat(list(loader)).tolist()

    assert values(slow=0) == values(slow=2)
