import collections
import dataclasses
import functools
import pickle

import numpy as np
import pytest
import torch
import xarray

from namedloader import (
    CollateError,
    NamedCollate,
    NamedDataLoader,
    NamedTensor,
    named,
    named_collate,
    names_of,
    unnamed,
)
from support import CARRIERS, assert_named, with_names

Pair = collections.namedtuple("Pair", "image label")


@dataclasses.dataclass(frozen=True)
class Scan:
    image: torch.Tensor
    label: int


class Volume(NamedTensor):
    pass


class Foreign(torch.Tensor):
    pass


def one_batch(samples, workers, **options):
    (batch,) = NamedDataLoader(samples, len(samples), num_workers=workers, **options)
    return batch


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 3, 4), (2, 200, 200), (300, 300)])
def test_the_batch_dimension_is_named(carrier, shape, workers):
    data, names = torch.randn(4, *shape), "xyz"[: len(shape)]
    batch = one_batch([with_names(carrier, row, *names) for row in data], workers, batch_dim="n")
    assert_named(batch, carrier, "n", *names)
    assert type(batch) is (NamedTensor if carrier == "named" else torch.Tensor)
    assert torch.equal(unnamed(batch), data)


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("side", [4, 150])
@pytest.mark.parametrize("order", [None, ("w", "c", "h"), ("c", "batch", "h", "w")])
def test_samples_are_brought_to_one_order(carrier, side, order, workers):
    data = torch.randn(2, 3, side, side)
    samples = [
        with_names(carrier, data[0], "c", "h", "w"),
        with_names(carrier, data[1].permute(1, 2, 0).contiguous(), "h", "w", "c"),
    ]
    batch = one_batch(samples, workers, names=order)
    names = order if order and "batch" in order else ("batch", *(order or "chw"))
    assert_named(batch, carrier, *names)
    assert torch.equal(unnamed(batch.align_to("batch", "c", "h", "w")), data)


@pytest.mark.parametrize(
    ("make", "names", "pick"),
    [
        (lambda t: t, ("h", "w"), lambda b: b),
        (lambda t: t.numpy(), ("h", "w"), lambda b: b),
        (lambda t: (t, 1), (("h", "w"),), lambda b: b[0]),
        (lambda t: (1, t), (None, ("h", "w")), lambda b: b[1]),
        (lambda t: {"a": {"b": t}, "c": "x"}, {"a": {"b": ("h", "w")}}, lambda b: b["a"]["b"]),
        (lambda t: Pair(t, 1), (("h", "w"), None), lambda b: b.image),
        (lambda t: Pair(t, 1), {"image": ("h", "w")}, lambda b: b.image),
        (lambda t: Scan(t, 1), {"image": ("h", "w")}, lambda b: b.image),
    ],
)
def test_names_mirror_the_sample(make, names, pick, workers):
    samples = [make(torch.ones(2, 3))] * 2
    assert pick(one_batch(samples, workers, names=names)).names == ("batch", "h", "w")
    alone = next(iter(NamedDataLoader(samples, None, names=names, num_workers=workers)))
    assert pick(alone).names == ("h", "w")


def test_a_number_can_be_named():
    assert NamedCollate(names={"y": ()})([{"y": 1}, {"y": 2}])["y"].names == ("batch",)


def test_naming_leaves_the_samples_alone():
    sample = torch.ones(2)
    NamedCollate(names=("x",))([sample])
    next(iter(NamedDataLoader([sample], None, names=("x",))))
    assert type(sample) is torch.Tensor
    assert not vars(sample)


def test_dataclasses_keep_their_type(workers):
    batch = one_batch([Scan(named(torch.ones(2), "x"), i) for i in range(3)], workers)
    assert type(batch) is Scan
    assert (batch.image.names, batch.label.tolist()) == (("batch", "x"), [0, 1, 2])


def test_a_dataclass_batch_holds_nothing_of_its_first_sample_alone():
    @dataclasses.dataclass
    class Signal:
        values: torch.Tensor

        def __post_init__(self):
            self.peak = self.values.max().item()

        @functools.cached_property
        def doubled(self):
            return self.values * 2

    samples = [Signal(torch.tensor([i])) for i in (1, 2)]
    assert samples[0].doubled.tolist() == [2]
    batch = named_collate(samples)
    assert (batch.peak, batch.doubled.tolist()) == ([1, 2], [[2], [4]])


def test_xarray_dims_become_names(workers):
    first = xarray.DataArray(np.arange(6).reshape(2, 3), dims=("lat", "lon"))
    batch = one_batch([first, first.T], workers)
    assert batch.names == ("batch", "lat", "lon")
    assert batch.tolist() == [first.values.tolist()] * 2


def test_a_subclass_keeps_its_type(workers):
    batch = one_batch([torch.ones(2).as_subclass(Volume).rename("x")] * 2, workers)
    assert (type(batch), batch.names) == (Volume, ("batch", "x"))


@pytest.mark.parametrize("cls", [torch.Tensor, Foreign])
def test_attributes_become_lists(cls, workers):
    samples = [torch.ones(2).as_subclass(cls) for _ in range(3)]
    samples[1].unit, samples[2].unit = "mm", "cm"
    batch = one_batch(samples, workers)
    assert (type(batch), batch.unit) == (cls, [None, "mm", "cm"])


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("holder", [0, 2])
def test_an_attribute_in_one_field_of_one_sample_is_found(carrier, holder, workers):
    samples = [
        (i, torch.ones(2), "text", with_names(carrier, torch.ones(3), "x")) for i in range(3)
    ]
    samples[holder][3].unit = "mm"
    labels, plain, _, last = one_batch(samples, workers)
    assert (labels.tolist(), vars(plain), names_of(last)) == ([0, 1, 2], {}, ("batch", "x"))
    assert last.unit == ["mm" if i == holder else None for i in range(3)]


def test_registered_types_use_their_function(monkeypatch, workers, forks):
    def join(values, *, collate_fn_map):
        return "+".join(str(value.label) for value in values)

    monkeypatch.setitem(torch.utils.data._utils.collate.default_collate_fn_map, Scan, join)
    assert one_batch([{"s": Scan(None, 1)}, {"s": Scan(None, 2)}], workers) == {"s": "1+2"}


def test_the_collate_function_pickles():
    collate = pickle.loads(pickle.dumps(NamedCollate(batch_dim="n", names=("t",), pad="t")))
    assert names_of(collate([torch.ones(1), torch.ones(2)])) == ("n", "t")


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("other", [("y", "z"), ("z", None)])
def test_differing_names_are_an_error(carrier, other, workers):
    data = torch.ones(2, 2)
    odd = with_names(carrier, data, *other)
    samples = [{"a": [with_names(carrier, data, "x", "y")]}, {"a": [odd]}]
    with pytest.raises(CollateError) as error:
        one_batch(samples, workers)
    for part in ("['a'][0]", "sample 1", str(other), "('x', 'y')"):
        assert part in str(error.value)


def test_a_plain_first_sample_does_not_hide_names():
    assert named_collate([torch.ones(2), named(torch.ones(2), "x")]).names == ("batch", "x")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"a": ("x",)}, r"\['a'\].*1 names \('x',\).*2 dimensions"),
        ({"a": ("x", "x")}, r"\['a'\].*'x' is repeated"),
        ({"a": ("x", "1y")}, r"\['a'\].*invalid name '1y'"),
        ({"b": ("x", "y")}, r"'b', which no sample has.*'a'"),
        ({"text": ("x",)}, r"\['text'\].*not an array"),
        ({"named": ("u",)}, r"\['named'\].*\('v',\).*\('u',\).*rename"),
        (("x", "y"), "Mirror it"),
    ],
)
def test_bad_names_option(names, message):
    sample = {
        "a": torch.ones(2, 2),
        "text": "t",
        "named": named(torch.ones(2), "v"),
    }
    with pytest.raises(CollateError, match=message):
        NamedCollate(names=names)([sample, sample])


def test_a_sample_may_not_use_the_batch_name():
    with pytest.raises(CollateError, match="batch_dim="):
        named_collate([named(torch.ones(2), "batch")])
