"""Samples as libraries and people really return them."""

import collections
import datetime
import pickle

import numpy as np
import pandas
import pytest
import torch
import xarray
from PIL import Image

from namedloader import (
    Check,
    CollateError,
    Concat,
    NamedCollate,
    NamedDataLoader,
    Pad,
    dumps,
    limits,
    loads,
    named,
    unnamed,
)
from support import CARRIERS, assert_named, assert_same, warned, with_names


@pytest.fixture
def load(workers):
    """One batch, and the warnings of two epochs."""

    def load(samples, **options):
        loader = NamedDataLoader(samples, len(samples), num_workers=workers, **options)
        with warned() as texts:
            (batch,), _ = list(loader), list(loader)
        return batch, texts

    return load


def test_an_image_and_its_mask_stay_turned_alike(load):
    plain = torch.arange(9).view(3, 3)
    (images, masks), texts = load(
        [(named(plain, "h", "w").rot90(k), plain.rot90(k)) for k in range(4)]
    )
    assert (images.tolist(), texts) == (masks.tolist(), [])


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_transposed_image_is_not_parted_from_its_plain_mask(load, carrier):
    plain = torch.arange(9).view(3, 3)
    image = with_names(carrier, plain, "h", "w")
    with pytest.raises(CollateError, match=r"\['mask'\] has the same sizes.*named\(\).*rename"):
        load([{"image": image, "mask": plain}, {"image": image.transpose(0, 1), "mask": plain.T}])
    renamed = image.transpose(0, 1).rename("h", "w")
    (images, masks), texts = load([(image, plain), (renamed, plain.T)])
    assert (images.tolist(), masks[1].tolist(), texts) == (masks.tolist(), plain.T.tolist(), [])
    (images, masks), _ = load([(image, image), (image.transpose(0, 1), image.transpose(0, 1))])
    assert images.tolist() == masks.tolist() == [plain.tolist()] * 2


@pytest.mark.parametrize("option", ["pad", "concat"])
@pytest.mark.parametrize("empty", [torch.tensor([]), np.array([]), []], ids=type)
@pytest.mark.parametrize("at", [0, 1])
def test_an_empty_sample_decides_neither_dtype_nor_rank(load, option, empty, at):
    full = {"labels": torch.tensor([3, 16777217]), "boxes": torch.ones(2, 4, dtype=torch.half)}
    samples = [dict.fromkeys(full, empty) if i == at else full for i in range(2)]
    names, check = {"labels": ("n",), "boxes": ("n", "edge")}, {"labels": Check(dtype=torch.int64)}
    batch, _ = load(samples, names=names, check=check, **{option: "n"})
    assert (batch["labels"].dtype, batch["labels"].max().item()) == (torch.int64, 16777217)
    assert (batch["boxes"].dtype, batch["boxes"].shape[-2:]) == (torch.half, (2, 4))


TEXTS = [{"ids": [11, 12, 13], "mask": [1, 1, 1]}, {"ids": [14], "mask": [1]}]


def test_a_value_that_would_fill_a_mask_is_refused(load):
    with pytest.raises(CollateError, match=r"\['mask'\]: it looks like a mask.*{'ids': 50}"):
        load(TEXTS, names={...: ("time",)}, pad=Pad("time", value=50))
    batch, _ = load(TEXTS, names={...: ("time",)}, pad=Pad("time", value={"ids": 50}))
    assert (batch["ids"][1].tolist(), batch["mask"][1].tolist()) == ([14, 50, 50], [1, 0, 0])


def test_fields_of_one_sample_that_differ_in_length_need_two_names(load):
    samples = [{"ids": [5] * 5, "labels": [5] * 3}]
    with pytest.raises(CollateError, match=r"size 3 in sample 0, but 5 in field \['ids'\]"):
        load(samples, names={...: ("time",)}, pad="time")
    batch, _ = load(samples, names={"ids": ("a",), "labels": ("b",)}, pad=["a", "b"])
    assert (batch["ids"].shape, batch["labels"].shape) == ((1, 5), (1, 3))


def forecast(steps):
    variables = {"rain": (("lead time", "x"), np.ones((steps, 2))), "height": ("x", [3, 4])}
    return xarray.Dataset(variables, coords={"x": [10, 20]}, attrs={"model": "a"})


def test_xarray(load, workers):
    (whole,) = NamedDataLoader([forecast(1)], None, num_workers=workers, device="meta")
    xarray.testing.assert_identical(whole, forecast(1))
    batch, texts = load([forecast(1), forecast(3)], pad="lead time")
    assert (type(batch), list(batch), texts) == (dict, ["rain", "height"], [])
    rain = loads(dumps(batch["rain"]))
    assert rain.sum("lead time").tolist() == [[1, 1], [3, 3]]
    assert rain.align_to("lead time", ...).names == ("lead time", "batch", "x")
    assert named(unnamed(rain), rain.names).rename(batch="n").names == ("n", "lead time", "x")
    variable = forecast(1)["rain"].variable
    assert load([variable], names=("x", "lead time"))[0].names == ("batch", "x", "lead time")


@pytest.mark.parametrize("names", [None, ("x",)])
def test_masked_values_become_nan_or_an_error(load, names):
    depths = [np.ma.masked_equal(row, -9999) for row in ([1.0, 2.0], [3.0, -9999.0])]
    assert load(depths, names=names)[0].nan_to_num(7).tolist() == [[1, 2], [3, 7]]
    with pytest.raises(CollateError, match=r"sample 1, it is a masked array of int64.*filled"):
        load([each.astype(np.int64) for each in depths], names=names)
    assert load([np.ma.masked_equal([1, 2], -9999)], names=names)[0].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("lists", "dtype", "expected"),
    [
        ([[11, 12], [14]], torch.int64, [[11, 12], [14, 0]]),
        ([[], (1, 2**40)], torch.int64, [[0, 0], [1, 2**40]]),
        ([[1, 2], [0.5]], torch.float32, [[1, 2], [0.5, 0]]),
        ([[True], [False, True]], torch.bool, [[True, False], [False, True]]),
        ([[np.int32(1)], [np.int32(2)]], torch.int64, [[1], [2]]),
        (
            [[[1, 2]], [], [[3, 4], [5, 6]]],
            torch.int64,
            [[[1, 2], [0, 0]], [[0, 0]] * 2, [[3, 4], [5, 6]]],
        ),
        ([[[1]], [[2, 3]]], torch.int64, [[[1, 0]], [[2, 3]]]),
    ],
)
def test_a_list_of_numbers_is_an_array(load, lists, dtype, expected):
    names = ("time", "part")[: np.ndim(expected) - 1]
    batch, _ = load([{"ids": each} for each in lists], names={"ids": names}, pad=names)
    assert_named(batch["ids"], "named", "batch", *names)
    assert (batch["ids"].dtype, batch["ids"].tolist()) == (dtype, expected)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([1, 2**70], "beyond int64"),
        ([1e300], "beyond float32"),
        ([1, "a"], "other than numbers"),
        ([[1], [2, 3]], "differ in length"),
    ],
)
def test_a_list_that_no_tensor_can_hold(bad, message):
    with pytest.raises(CollateError, match=rf"\['ids'\]: in sample 1 .*{message}") as error:
        NamedCollate(names={"ids": ("t",)}, pad="t")([{"ids": [1]}, {"ids": bad}])
    assert (error.value.field, error.value.index) == (("ids",), 1)


def test_a_tuple_of_names_may_still_mirror_a_tuple():
    for sample in [(torch.ones(2), torch.ones(3)), ([1, 2], [3])]:
        for names in [("t", "t"), ("t", "u")]:
            batch = NamedCollate(names=names)([sample])
            assert [field.names[1] for field in batch] == list(names)


def test_an_ellipsis_names_every_other_field_of_that_rank(load):
    sample = {
        "ids": [1, 2],
        "inner": {"mask": np.ones(2)},
        "labels": [1],
        "own": named(torch.ones(2), "feature"),
        "left": torch.ones(2),
        "image": torch.ones(2, 2),
        "label": 3,
        "words": ["a", "b"],
    }
    batch, _ = load([sample], names={...: ("time",), "labels": ("target",), "left": None})
    assert batch["ids"].names == batch["inner"]["mask"].names == ("batch", "time")
    assert (batch["labels"].names[1], batch["own"].names[1]) == ("target", "feature")
    assert {type(batch[key]) for key in ("left", "image", "label")} == {torch.Tensor}
    assert batch["words"] == [("a",), ("b",)]


@pytest.mark.parametrize("carrier", CARRIERS)
def test_none_matches_any_name(load, carrier):
    data = torch.arange(6).view(2, 3)
    samples = [with_names(carrier, data, None, "w"), data, with_names(carrier, data.T, "w", "h")]
    batch, _ = load(samples)
    assert_named(batch, carrier, "batch", "h", "w")
    assert batch.tolist() == [data.tolist()] * 3


def test_names_that_give_way_do_so_in_a_batch(load):
    sample = named(torch.ones(2, 3), "batch", "w").reshape(2, 3)
    assert load([sample])[0].names == ("batch", None, "w")
    assert load([sample], names=("w", "h"))[0].shape == (1, 2, 3)
    assert load([sample, named(torch.ones(2, 3), "a", "b")])[0].names == ("batch", "a", "b")


@pytest.mark.parametrize(
    "time",
    [
        datetime.date(2020, 1, 2),
        datetime.timedelta(1),
        pandas.Timestamp(2020, 1, 2),
        np.datetime64("2020-01-02"),
        np.timedelta64(3, "s"),
    ],
    ids=type,
)
def test_times_become_a_list(load, time):
    assert load([{"at": time}] * 2)[0] == {"at": [time, time]}


@pytest.mark.parametrize(
    "kind", ["bool", "uint8", "uint16", "uint32", "uint64", "int8", "float16", "complex64"]
)
def test_numpy_scalars(load, kind):
    values = np.array([1, 0], kind)
    assert_same(load(list(values))[0], torch.from_numpy(values))


def test_sparse_samples(load):
    dense = torch.eye(2)
    batch, _ = load([dense.to_sparse(), (2 * dense).to_sparse()])
    assert (batch.is_sparse, batch.to_dense().tolist()) == (
        True,
        [dense.tolist(), (2 * dense).tolist()],
    )
    assert load([dense.to_sparse()], names=("a", "b"))[0].names == ("batch", "a", "b")


def test_read_only_rows_get_no_warning(load):
    table = pandas.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})
    rows = [table.iloc[i].to_numpy() for i in range(2)]
    for row in rows:
        row.flags.writeable = False
    torch.set_warn_always(True)
    try:
        assert load(rows)[1] == load([rows[0], torch.ones(2)])[1] == []
    finally:
        torch.set_warn_always(False)


def test_a_name_beside_a_pad():
    collate = NamedCollate(names=("sample", "token"), pad=["sample", Pad("token", value=9)])
    assert collate([[[1]], [[2, 3], [4, 5]]])[0].tolist() == [[1, 9], [0, 0]]


ODD = {
    "picture": [Image.new("L", (1, 1))] * 2,
    "words": [["a"], ["b", "c"]],
    "caption": [None, "c"],
    "target": [{"boxes": torch.ones(1, 4)}, {"boxes": torch.ones(3, 4)}],
}


@pytest.mark.parametrize("key", ODD)
def test_what_cannot_be_batched_may_be_a_list(load, key):
    samples = [{"x": 1, key: value} for value in ODD[key]]
    with pytest.raises((CollateError, TypeError), match=f"as_list=.*'{key}'"):
        load(samples)
    batch, _ = load(samples, as_list=key)
    assert (batch["x"].tolist(), type(batch[key])) == ([1, 1], list)
    assert_same(batch[key], ODD[key])


Pair = collections.namedtuple("Pair", "left right")


@pytest.mark.parametrize(
    "spec", [1, -1, [1], "right", (None, True), [False, True], {"right": True}]
)
def test_ways_to_say_as_list(spec):
    left, right = NamedCollate(as_list=spec)([Pair(1, 2), Pair(3, None)])
    assert (left.tolist(), right) == ([1, 3], [2, None])


def test_a_key_that_some_samples_lack(load):
    batch, texts = load([{"a": 1}, {"a": 2, "b": 3}, {"a": 4}], as_list="b")
    assert (batch["b"], texts) == ([None, 3, None], [])
    assert load([{"x": 1}], as_list="note")[0]["note"] == [None]  # A whole batch may lack it.


def test_names_and_checks_apply_inside_a_list(load):
    samples = [(0, {"boxes": np.ones((n, 4)), "kind": n}) for n in (1, 3)]
    options = {"as_list": 1, "names": (None, {"boxes": ("box", "edge")})}
    (_, targets), _ = load(samples, **options)
    assert [(t["boxes"].sizes, t["kind"]) for t in targets] == [
        ({"box": n, "edge": 4}, n) for n in (1, 3)
    ]
    with pytest.raises(CollateError, match="sample 1 holds 3") as error:
        load(samples, check=(None, {"kind": Check(high=2)}), **options)
    again = pickle.loads(pickle.dumps(error.value))
    assert (again.field, again.index) == ((1, "kind"), 1)


@pytest.mark.parametrize(
    ("side", "rows"), [("right", [[1, 2], [4, 0]]), ("left", [[2, 3], [0, 4]])]
)
def test_truncation(load, side, rows):
    pad = Pad("t", to=2, truncate=True, side=side, lengths="n")
    (batch, lengths), _ = load([[1, 2, 3], [4]], names=("t",), pad=pad)
    assert (batch.tolist(), lengths.tolist()) == (rows, [2, 1])
    with pytest.raises(ValueError, match="Pass to="):
        Pad("t", truncate=True)


def graph(nodes, edges):
    return {
        "x": named(torch.ones(nodes), "node"),
        "edges": named(torch.tensor(edges), "end", "edge"),
    }


def test_the_fields_of_a_concatenation(load):
    concat = [Concat("node", lengths="n", offsets="at", positions="place", shift="edges"), "edge"]
    batch, _ = load([graph(2, [[0], [1]]), graph(0, [[], []]), graph(3, [[2], [0]])], concat=concat)
    assert_same(batch["n"], named(torch.tensor([2, 0, 3]), "batch"))
    assert_same(batch["at"], named(torch.tensor([0, 2, 2, 5], dtype=torch.int32), None))
    assert_same(batch["place"], named(torch.tensor([0, 1, 0, 1, 2]), "node"))
    assert batch["edges"].tolist() == [[0, 4], [1, 2]]
    with pytest.raises(CollateError, match="sample 0 holds the index 2, but has 2 along 'node'"):
        load([graph(2, [[0], [2]])], concat=concat)
    narrow = {"x": named(torch.ones(200), "node"), "edges": torch.tensor([199], dtype=torch.uint8)}
    with pytest.raises(CollateError, match="uint8 cannot hold the shifted index 399"):
        load([narrow] * 2, concat=concat[0])


def test_a_value_that_the_bounds_pass_over():
    collate = NamedCollate(check=Check(low=0, high=9, ignore=-100))
    assert collate([torch.tensor([-100, 9]), torch.tensor([-100, -100])]).shape == (2, 2)
    with pytest.raises(CollateError, match=r"sample 1 of the batch holds -1 at \[1\]"):
        collate([torch.tensor([-100, 9]), torch.tensor([-100, -1])])


@pytest.mark.parametrize("pad", [Pad("t", to=10**12), Pad("t", multiple_of=10**12, mask="m")])
def test_an_absurd_size_is_refused(load, pad):
    with pytest.raises(CollateError, match=r"sizes \(1, 1000000000000\).*,000,000,000 bytes"):
        load([named(torch.ones(3), "t")], pad=pad)


@pytest.mark.skipif(limits.memory_limit() > 2**62, reason="this system refuses by itself")
@pytest.mark.parametrize(
    ("groups", "file"),
    [("0::/jobs/one", "jobs/memory.max"), ("4:memory:/jobs/one", "memory/memory.limit_in_bytes")],
)
def test_a_containers_limit_counts(tmp_path, groups, file):
    for path, text in {"proc/self/cgroup": groups, f"sys/fs/cgroup/{file}": "4096\n"}.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert limits.memory_limit(tmp_path) == 4096
