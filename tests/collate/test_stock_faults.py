"""Samples that stock collation gets wrong, or refuses without saying where."""

import pathlib

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from namedloader import CollateError, NamedDataLoader, named, named_collate
from support import LARGE, first_batch


@pytest.fixture(params=["ours", "stock"])
def load(request, workers):
    cls = NamedDataLoader if request.param == "ours" else DataLoader
    return lambda samples: first_batch(
        cls(samples, len(samples), num_workers=workers, collate_fn=named_collate)
    )


@pytest.mark.parametrize("size", [1, 4 * LARGE])
@pytest.mark.parametrize(
    ("narrow", "wide", "value"),
    [(torch.uint8, torch.int64, 300), (torch.float16, torch.float32, 1e5)],
)
def test_mixed_dtypes_are_promoted(load, narrow, wide, value, size):
    batch = load([torch.ones(size, dtype=narrow), torch.full((size,), value, dtype=wide)])
    assert (batch.dtype, batch[:, -1].tolist()) == (wide, [1, value])


@pytest.mark.parametrize("scale", [1, LARGE])
def test_unequal_lengths_suggest_padding(load, scale):
    samples = [{"ids": named(torch.ones(n * scale), "time")} for n in (5, 3)]
    message = (
        rf"\['ids'\].*'time' has size {3 * scale} in sample 1.*{5 * scale} in sample 0.*pad='time'"
    )
    with pytest.raises(CollateError, match=message):
        load(samples)


@pytest.mark.parametrize("array", [np.arange(3)[::-1], np.array([2, 1, 0], ">i4")])
def test_arrays_that_torch_cannot_describe(load, array):
    assert load([array, array]).tolist() == [[2, 1, 0]] * 2
    assert named(array, "x").tolist() == [2, 1, 0]


def test_named_copies_no_other_array():
    array = np.arange(6.0)[::2]
    assert named(array, "x").data_ptr() == array.ctypes.data


def test_an_extra_key_is_an_error(workers):
    samples = [{"a": 1}, {"a": 2, "b": 3}]
    with pytest.raises(KeyError, match=r"sample 1 has the key 'b', which sample 0 lacks.*as_list"):
        list(NamedDataLoader(samples, 2, num_workers=workers))
    (batch,) = NamedDataLoader(samples, 2, num_workers=workers, as_list="b")
    assert batch["b"] == [None, 3]
    with pytest.raises(KeyError, match="sample 1 of the batch has the key 'b'"):
        named_collate(samples)


def test_a_missing_key_names_the_sample(load):
    with pytest.raises(KeyError, match=r"sample 1.* has no key 'b'"):
        load([{"a": 1, "b": 2}, {"a": 1}])


@pytest.mark.parametrize("good", [torch.ones(1), np.ones(1), 1, 1.0, [1], {"k": 1}, pathlib.Path()])
@pytest.mark.parametrize("at", [0, 1])
def test_none_in_one_sample(load, good, at):
    samples = [{"x": None if i == at else good} for i in range(2)]
    with pytest.raises(TypeError, match=rf"\['x'\].*sample {at}( of the batch)? has None"):
        load(samples)


def test_all_none_gives_none(load):
    assert load([{"x": None}] * 2) == {"x": None}


def test_paths_become_a_list(load):
    paths = [pathlib.Path("a"), pathlib.Path("b")]
    assert load([{"file": path} for path in paths]) == {"file": paths}


@pytest.mark.parametrize("size", [1, LARGE])
def test_requires_grad(load, workers, size):
    samples = [{"x": torch.ones(size)}, {"x": torch.ones(size, requires_grad=True)}]
    if workers:
        with pytest.raises(CollateError, match=r"\['x'\].*sample 1.*detach\(\)"):
            load(samples)
    else:
        assert load(samples)["x"].requires_grad


def test_parameters_load_under_no_grad(load, forks):
    with torch.no_grad():
        assert load([torch.nn.Parameter(torch.ones(1))] * 2).tolist() == [[1], [1]]


def test_errors_give_the_dataset_index(workers):
    samples = [torch.ones(3 if i == 17 else 2) for i in range(20)]
    with pytest.raises(CollateError, match="size 3 in sample 17, but 2 in sample 5"):
        list(NamedDataLoader(samples, batch_sampler=[[0, 1], [5, 17]], num_workers=workers))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter([torch.ones(2)] * 3 + [torch.ones(3)])


def test_errors_give_the_position_where_there_is_no_index(workers):
    with pytest.raises(CollateError, match="size 3 in sample 1 of the batch"):
        list(NamedDataLoader(Stream(), 2, num_workers=workers))


def test_errors_read_no_values():
    samples = [named(torch.empty(n, device="meta"), "time") for n in (5, 3)]
    with pytest.raises(CollateError, match="size 3"):
        named_collate(samples)
