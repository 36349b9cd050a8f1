"""A generator that the dataset draws from, and that seed= does not reach."""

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
def test_under_a_seed_it_gets_one_warning_unless_each_sample_seeds_it(kind, count):
    (text,) = run(Noise(kind), seed=0, num_workers=count)[1]
    assert "dataset.rng does not follow seed=" in text
    assert run(Noise(kind, reseeds=True), seed=0, num_workers=count)[1] == []


def test_without_a_seed_it_gets_one_only_where_its_numbers_repeat():
    (first, second), (text,) = run(Noise("python"), num_workers=1)
    assert first == second
    assert "the same random numbers in every epoch" in text
    for options in ({}, {"num_workers": 1, "persistent_workers": True}):
        (first, second), texts = run(Noise("python"), **options)
        assert (first != second, texts) == (True, [])


def as_advised(index):
    return np.random.default_rng(np.random.randint(2**31)).random()


def test_the_advice_works():
    assert "np.random.default_rng(np.random.randint(2**31))" in run(Noise("torch"), seed=0)[1][0]
    (first, second), texts = found = run(Calls(as_advised, 8), seed=0)
    assert (len({*first, *second}), texts) == (16, [])
    assert run(Calls(as_advised, 8), seed=0, num_workers=2) == found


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
    ("dataset", "path"),
    [
        (Calls(from_module, 8), "MODULE_RNG"),
        (Calls(from_argument, 8), "in the defaults of from_argument()"),
        (Calls(functools.partial(from_argument, rng=random.Random(1)), 8), "keywords['rng']"),
        (Calls(from_closure(), 8), "enclosed"),
        (Calls(np.random.default_rng(0).poisson, 8), "__self__"),
        (OfTheClass(None, 8), "dataset.rng"),
        (Lazy(None, 8), "dataset.rng"),
        (ConcatDataset([[0.5] * 2] + [[]] * 99 + [Noise("python")]), "datasets[100].rng"),
        (Mix({"a": (Noise("python"), 1)}), "sources['a'][0].rng"),
    ],
)
def test_it_is_found_wherever_it_is_kept(dataset, path):
    (text,) = run(dataset, seed=0)[1]
    assert f"{path} does not follow" in text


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
        with pytest.warns(UserWarning, match="does not follow seed="):
            return torch.cat(list(loader)).tolist()

    assert values(slow=0) == values(slow=2)
