"""Without `ranks=`, two ways of repeating data get one warning each."""

import contextlib

import pytest
import torch
from torch.utils import data

from namedloader import NamedDataLoader
from support import warned

ITEMS = range(8)


def distributed(**options):
    return NamedDataLoader(ITEMS, 2, sampler=data.DistributedSampler(ITEMS, 2, 0, **options))


def test_a_sampler_whose_epoch_is_never_set():
    loader = distributed()
    with warned() as texts:
        for _ in range(3):
            list(loader)
    assert len(texts) == 1
    assert "same order as in the epoch before" in texts[0]


def test_no_false_alarm_about_the_epoch():
    early, late, told, ordered = (
        distributed(),
        distributed(),
        distributed(),
        distributed(shuffle=False),
    )
    with warned() as texts:
        next(iter(early))
        for epoch in range(3):
            early.sampler.set_epoch(epoch), told.set_epoch(0)
            batches = iter(late)
            late.sampler.set_epoch(epoch)
            list(early), list(batches), list(told), list(ordered)
    assert texts == []


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"shuffle": True}, 1),
        ({"sampler": data.WeightedRandomSampler([1] * 8, 8)}, 1),
        ({}, 0),
        ({"shuffle": True, "seed": None}, 0),
        ({"shuffle": True, "ranks": "auto"}, 0),
        ({"shuffle": True, "ranks": (0, 1)}, 0),
        ({"shuffle": True, "generator": torch.Generator()}, 0),
        ({"sampler": data.SubsetRandomSampler([1, 3])}, 0),
        ({"sampler": data.DistributedSampler(ITEMS, 2, 1, shuffle=False)}, 0),
    ],
)
def test_a_seed_that_gives_every_rank_the_same_indices(options, count, monkeypatch):
    loader = NamedDataLoader(ITEMS, **{"seed": 0} | options)
    with warned() as alone:
        list(loader)
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    refusal = pytest.raises(ValueError, match=r"would get the same indices.*ranks='auto'")
    with warned() as texts, refusal if count else contextlib.nullcontext():
        list(loader), list(loader)
    assert alone == texts == []
