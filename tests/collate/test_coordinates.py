import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from namedloader import NamedCollate, NamedDataLoader
from support import warned


def along(labels, values=None, dim="lat"):
    return xr.DataArray(np.array(labels if values is None else values), {dim: labels}, dim)


def collated(samples, **options):
    with warned() as texts:
        return NamedCollate(**options)(samples), texts


def test_the_same_labels_are_aligned_with_one_warning(workers):
    samples = [{"t": along(lat)} for lat in ([60, 0, -60], [-60, 0, 60], [0, 60, -60])] * 2
    with warned() as texts:
        batches = list(NamedDataLoader(samples, 3, num_workers=workers))
    assert [batch["t"].tolist() for batch in batches] == [[[60, 0, -60]] * 3] * 2
    (text,) = texts
    assert all(part in text for part in ("['t']", "labels of sample", ".sortby('lat')"))
    assert samples[1]["t"].values.tolist() == [-60, 0, 60]
    assert collated([sample["t"].sortby("lat") for sample in samples])[1] == []


LABELS = {
    "lat": np.linspace(-1, 1, 4),
    "level": np.array([1000, 500, 850]),
    "variable": np.array(["u", "v", "t"]),
    "time": pd.date_range("2020", periods=2),
}


@given(st.data())
def test_any_order_of_labels_and_dimensions(data):
    cube = xr.DataArray(np.arange(72.0).reshape(4, 3, 3, 2), LABELS, list(LABELS))
    orders = {dim: data.draw(st.permutations(range(n))) for dim, n in cube.sizes.items()}
    other = cube.isel(orders).transpose(*data.draw(st.permutations(cube.dims)))
    batch, _ = collated([other, cube, other])
    assert batch.tolist() == [other.values.tolist()] * 3


def test_datasets_strings_and_a_stacked_index():
    first = xr.Dataset({"t": along([1, 2]), "name": along([1, 2], ["a", "b"])})
    batch, _ = collated([first, first.isel(lat=[1, 0])[["name", "t"]]])
    assert batch["t"].tolist() == [[1, 2]] * 2
    assert [list(names) for names in batch["name"]] == [["a", "b"]] * 2
    cells = (along([1, 2]) * along([3, 5], dim="lon")).stack(cell=("lat", "lon"))
    assert collated([cells, cells[::-1]])[0].tolist() == [[3, 5, 6, 10]] * 2


def test_labels_that_differ_only_by_rounding():
    down, up = np.linspace(0.7, -0.7, 15), np.linspace(-0.7, 0.7, 15, dtype=np.float32)
    batch, _ = collated([along(down), along(up)])
    torch.testing.assert_close(batch[0], batch[1], atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "labels",
    [
        ([0, 1, 2], [1, 2, 3]),
        ([0, 1, 2], [3, 2, 1]),
        ([1e9, 1e9 + 1], [1e9 + 2, 1e9 + 1]),
        ([1, 1, 2], [2, 1, 1]),
        (["a", "b"], ["c", "a"]),
        (["1", "2"], [2, 1]),
        ([0, np.nan], [np.nan, 1]),
    ],
)
def test_different_labels_stay_as_they_are(labels):
    samples = [along(each, range(len(each))) for each in labels]
    batch, texts = collated(samples)
    assert (batch.tolist(), texts) == ([list(range(len(labels[0])))] * 2, [])


def test_each_window_takes_the_order_of_its_first_sample():
    samples = [along([0, 1]), along([7, 6, 5]), along([5, 6, 7]), xr.Variable("lat", [9, 8])]
    batch, _ = collated(samples, pad="lat")
    assert batch.tolist() == [[0, 1, 0], [7, 6, 5], [7, 6, 5], [9, 8, 0]]


def test_another_order_in_a_later_batch_gets_a_warning():
    with warned() as texts:
        batches = list(NamedDataLoader([along([1, 2]), along([2, 1])], names=("lat",)))
    assert [batch.tolist() for batch in batches] == [[[1, 2]], [[2, 1]]]
    assert ["an earlier batch" in text for text in texts] == [True]
