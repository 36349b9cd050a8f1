import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from namedloader import (
    CollateError,
    Concat,
    NamedCollate,
    Pad,
    named,
    named_collate,
    uncollate,
    unnamed,
)
from support import CARRIERS, assert_same, with_names

SIZE = st.integers(0, 3)


@pytest.mark.parametrize("carrier", CARRIERS)
@given(
    st.lists(st.tuples(SIZE, st.integers(1, 3), SIZE), min_size=1, max_size=3),
    st.sets(
        st.sampled_from(["text", "grid", "graph", "boxes", "pair", "words", "file"]), min_size=1
    ),
    st.sampled_from(["left", "right"]),
    st.sampled_from([{}, {"multiple_of": 4}, {"to": 5}, {"to": 3, "truncate": True}]),
    st.sampled_from(["batch", "n"]),
    st.booleans(),
)
@settings(max_examples=400)
def test_it_inverts_collation(carrier, sizes, parts, side, rounding, batch_dim, time_major):
    def sample(steps, nodes, edges):
        ends = torch.randint(nodes, (2, edges))
        fields = {
            "text": {"ids": with_names(carrier, torch.randn(steps, 2), "time", "f")},
            "grid": {"cells": with_names(carrier, torch.randn(steps, nodes), "time", "node")},
            "graph": {
                "x": with_names(carrier, torch.randn(nodes), "node"),
                "ends": with_names(carrier, ends, None, "edge"),
            },
            "boxes": {"target": {"boxes": torch.randn(nodes, 4)}},
            "pair": {"pair": [torch.randn(nodes and 2), torch.tensor(steps)]},
            "words": {"words": ["w"] * nodes},
            "file": {"file": f"{steps}.png", "nothing": None},
        }
        return {key: value for part in sorted(parts) for key, value in fields[part].items()}

    samples = [sample(*each) for each in sizes]
    options = {"batch_dim": batch_dim, "concat": []}
    if {"text", "grid"} & parts:
        options["pad"] = Pad("time", side=side, value=7, mask="_mask", lengths="_time", **rounding)
    if {"grid", "graph"} & parts:
        shift = "ends" if "graph" in parts else None
        options["concat"].append(Concat("node", "_i", lengths="_node", offsets="_at", shift=shift))
    if "graph" in parts:
        options["concat"].append(Concat("edge", lengths="_edge", positions="_place"))
    if time_major and "text" in parts:
        options["names"] = {"ids": ("time", batch_dim, "f")}
        if "pair" in parts:  # Otherwise its batch dimension could be the first or the second.
            options["names"]["pair"] = [(None,), None]
            for each in samples:
                each["pair"][0] = with_names("named", each["pair"][0], None)
    options["as_list"] = [key for key in ("target", "words") if key in samples[0]]

    batch = NamedCollate(**options)(samples)
    extents = {dim: batch[f"_{dim}"] for dim in ("time", "node", "edge") if f"_{dim}" in batch}
    if side == "left" and "time" in extents:
        extents["time"] = batch["_mask"]
    again = uncollate(batch, **extents)
    for ours, theirs in zip(again, samples, strict=True):
        assert_same({key: _exact(ours[key]) for key in theirs}, theirs, strides=False)


def _exact(value):
    return value.as_subclass(torch.Tensor) if type(value).__name__ == "PortableTensor" else value


def test_a_models_output():
    mask = torch.tensor([[0, 1, 1], [1, 1, 1]])
    logits = named(torch.randn(2, 3, 5), None, "time", None)
    first, second = uncollate(
        {"loss": torch.tensor(2.0), "logits": logits, "cache": None}, time=mask
    )
    assert (first["loss"], first["cache"], second["logits"].shape) == (2, None, (3, 5))
    assert_same(first["logits"], logits[0, 1:])
    assert [row.shape[0] for row in uncollate(logits, time=[1, 2])] == [1, 2]


def test_tuples_attributes_and_masks_of_two_dimensions():
    samples = [(named(torch.ones(h, w), "h", "w"), "name") for h, w in [(1, 3), (2, 1)]]
    samples[0][0].unit = samples[1][0].unit = "mm"
    images, names, mask = NamedCollate(pad=Pad("h", "w", mask="m"))(samples)
    again = uncollate([images, names], h=mask, w=mask)
    assert_same(again, [list(sample) for sample in samples], strides=False)
    assert again[1][0].unit == "mm"
    pairs = [[torch.ones(2), torch.zeros(2)]] * 2
    assert_same(uncollate(named_collate(pairs)), pairs)


JOINED = {"x": named(torch.ones(3), "node"), "y": named(torch.ones(2), "batch")}


@pytest.mark.parametrize(
    ("batch", "extents", "message"),
    [
        (JOINED, {}, r"batch\['x'\].*pass its lengths as node="),
        (JOINED, {"node": [1, 1]}, "must add up"),
        (unnamed(JOINED), {"node": [1, 2]}, "no field has that dimension"),
        (named(torch.ones(2, 3), "batch", "t"), {"t": [1, 4]}, "reaches to 4 in sample 1"),
        (named(torch.ones(2, 3), "batch", "t"), {"t": [0.5, 1]}, "one length for each sample"),
    ],
)
def test_errors(batch, extents, message):
    with pytest.raises(CollateError, match=message):
        uncollate(batch, **extents)
