import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from namedloader import CollateError, NamedCollate, NamedDataLoader, named, named_collate


def along(labels, values=None, dim="lat"):
    return xr.DataArray(np.array(labels if values is None else values), {dim: labels}, dim)


def test_an_input_and_its_target_give_the_loss_that_xarray_gives(workers):
    north_first = along([60.0, 0.0, -60.0])
    sample = {"x": north_first, "y": north_first.sortby("lat")}
    (batch,) = NamedDataLoader([sample] * 2, 2, num_workers=workers)
    assert ((batch["x"] - batch["y"]) ** 2).mean() == ((sample["x"] - sample["y"]) ** 2).mean() == 0
    assert sample["y"].values.tolist() == [-60, 0, 60]


LABELS = {
    "lat": np.linspace(-1, 1, 4),
    "level": np.array([1000, 500, 850]),
    "variable": np.array(["u", "v", "t"]),
    "time": pd.date_range("2020", periods=2),
}


@given(st.data())
def test_the_fields_of_a_sample_in_any_order_of_labels(data):
    cube = xr.DataArray(np.arange(72.0).reshape(4, 3, 3, 2), LABELS, list(LABELS))
    orders = {dim: data.draw(st.permutations(range(n))) for dim, n in cube.sizes.items()}
    other = cube.isel(orders).transpose(*data.draw(st.permutations(cube.dims)))
    first, second = named_collate([(other, cube)] * 2)
    assert first.tolist() == second.align_as(first).tolist() == [other.values.tolist()] * 2


def test_strings_and_a_stacked_index_are_aligned():
    batch = named_collate([{"t": along([1, 2]), "name": along([2, 1], ["b", "a"])}])
    assert (batch["t"].tolist(), list(batch["name"][0])) == ([[1, 2]], ["a", "b"])
    cells = (along([1, 2]) * along([3, 5], dim="lon")).stack(cell=("lat", "lon"))
    assert named_collate([(cells, cells[::-1])])[1].tolist() == [[3, 5, 6, 10]]


def test_labels_that_differ_only_by_rounding_are_aligned():
    down, up = np.linspace(0.7, -0.7, 15), np.linspace(-0.7, 0.7, 15, dtype=np.float32)
    first, second = named_collate([(along(down), along(up))])
    torch.testing.assert_close(first, second.double(), atol=1e-6, rtol=0)


def test_a_field_without_labels_makes_alignment_ambiguous():
    sample = {"x": along([1, 2, 3]), "y": along([3, 2, 1]), "weights": np.ones(3)}
    with pytest.raises(CollateError, match=r"\['weights'\] has no labels.*sortby\('lat'\)"):
        named_collate([sample])
    assert named_collate([sample | {"y": sample["y"].sortby("lat")}])["y"].tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize(
    "labels",
    [
        ([60, 0, -60], [-60, 0, 60]),
        ([0, 90, 180], [180, 0, 90]),
        ([0, 1, 2], [3, 2, 1]),
        (["u", "v"], ["v", "u"]),
    ],
    ids=["flipped", "rolled", "other window", "variables"],
)
def test_samples_with_labels_in_two_orders_are_refused(workers, batch_size, labels):
    samples = [along(each, range(len(each))) for each in labels]
    with pytest.raises(CollateError, match=r"(?s)sample 1 .*sample 0 .*sortby.*drop_vars"):
        list(NamedDataLoader(samples, batch_size, num_workers=workers))
    for mended in ([s.sortby("lat") for s in samples], [s.drop_vars("lat") for s in samples]):
        batches = list(NamedDataLoader(mended, batch_size, num_workers=workers))
        assert torch.cat(batches).tolist() == [each.values.tolist() for each in mended]


@pytest.mark.parametrize(
    "labels",
    [
        ([0, 1, 2], [1, 2, 3]),
        ([1, 1, 2], [2, 1, 1]),
        (["a", "b"], ["c", "a"]),
        (["1", "2"], [2, 1]),
        ([0, np.nan], [np.nan, 1]),
    ],
)
def test_different_labels_stay_as_they_are(labels):
    samples = [along(each, range(len(each))) for each in labels]
    assert named_collate(samples).tolist() == [list(range(len(labels[0])))] * 2


def test_windows_of_several_lengths_are_padded():
    samples = [along([0, 1]), along([5, 6, 7]), xr.Variable("lat", [9, 8])]
    assert NamedCollate(pad="lat")(samples).tolist() == [[0, 1, 0], [5, 6, 7], [9, 8, 0]]


def test_dimensions_in_two_orders_need_names(workers):
    field = named(torch.arange(4.0).view(2, 2), "lat", "lon")
    samples = [field, field.transpose(0, 1)]
    with pytest.raises(CollateError, match="names="):
        list(NamedDataLoader(samples, num_workers=workers))
    first, second = NamedDataLoader(samples, num_workers=workers, names=("lat", "lon"))
    assert first.tolist() == second.tolist() == [field.tolist()]
