"""Seeding copies the generators' memory, so it is held to what their public functions do."""

import random

import numpy as np
import pytest
import torch

from namedloader.rng.seeding import SampleSeeds, Seeded, seed_globals


def drawn():
    """An odd number of normals, so that each generator keeps one waiting."""
    normals = [random.gauss(0, 1), np.random.randn(), torch.randn((), dtype=torch.float64).item()]
    uniforms = [random.random() for _ in range(700)], np.random.rand(700).tolist()
    return normals, uniforms, torch.rand(3).tolist()


def seed_publicly(seed):
    torch.default_generator.manual_seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 1])
    np.random.set_bit_generator(np.random.get_bit_generator())  # PCG64 keeps a waiting normal.
    random.seed(seed)


@pytest.fixture(params=[np.random.MT19937, np.random.PCG64], autouse=True)
def _bit_generator(request):
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(request.param())
    yield
    np.random.set_bit_generator(before)


@pytest.mark.parametrize("seed", [0, 1, 2**32 - 1, 2**32, 123456789123456789, 2**63 - 1])
def test_the_streams_are_those_of_the_public_functions(seed):
    seed_publicly(seed)
    expected = drawn()
    seed_globals(seed)
    assert drawn() == expected


@pytest.mark.parametrize("draws_before", [0, 1, 2])
@pytest.mark.parametrize("draws_within", [0, 1])
def test_the_generators_are_put_back(draws_before, draws_within):
    def run(is_disturbed):
        seed_publicly(5)
        for _ in range(draws_before):
            drawn()
        if is_disturbed:
            with Seeded(7):
                for _ in range(draws_within):
                    drawn()
        return drawn()

    assert run(True) == run(False)


@pytest.mark.parametrize(
    "draw", [random.random, np.random.rand, np.random.randn, lambda: torch.rand(624)]
)
def test_a_samples_seed_serves_until_it_is_drawn_from(draw):
    seeds = SampleSeeds(10)
    assert [seeds.next(), seeds.next()] == [11, 11]
    draw()
    assert [seeds.next(), seeds.next()] == [12, 12]
