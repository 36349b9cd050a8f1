import collections
import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from namedloader import CollateError, Concat, NamedCollate, NamedDataLoader, Pad, named, unnamed
from support import CARRIERS, LARGE, assert_named, with_names

DTYPES = st.sampled_from([torch.int64, torch.float32, torch.uint8, torch.bfloat16, torch.complex64])
Text = collections.namedtuple("Text", "ids mask")


@dataclasses.dataclass
class Utterance:
    ids: torch.Tensor
    mask: torch.Tensor | None = None


def steps(*lengths):
    return [named(torch.arange(1, length + 1), "time") for length in lengths]


def collated(samples, in_worker, **options):
    (batch,) = NamedDataLoader(samples, len(samples), num_workers=int(in_worker), **options)
    return batch


@st.composite
def ragged(draw, most_free):
    """Names, those that vary in size, and samples with no zero in them."""
    names = draw(st.permutations("xyz"))[: draw(st.integers(1, 3))]
    free = draw(st.lists(st.sampled_from(names), min_size=1, max_size=most_free, unique=True))
    fixed = {name: draw(st.sampled_from([0, 1, 2, 2, 3])) for name in names}
    scale = {names[0]: draw(st.sampled_from([1, 1, 1, 5000]))}
    dtype, samples = draw(DTYPES), []
    for _ in range(draw(st.integers(1, 4))):
        sizes = [draw(st.integers(0, 4)) if name in free else fixed[name] for name in names]
        sizes = [size * scale.get(name, 1) for name, size in zip(names, sizes, strict=True)]
        sample = torch.randint(10, 99, sizes).to(dtype)
        samples.append(
            sample.movedim(0, -1).contiguous().movedim(-1, 0) if draw(st.booleans()) else sample
        )
    return names, free, samples


SOMETIMES = st.sampled_from([False] * 5 + [True])


@pytest.mark.parametrize("carrier", CARRIERS)
@given(
    ragged(3),
    st.sampled_from(["left", "right"]),
    st.sampled_from([None, 3]),
    st.sampled_from([0, 7]),
    SOMETIMES,
)
@settings(max_examples=200)
def test_padding_matches_a_plain_reference(carrier, case, side, step, value, in_worker):
    names, free, samples = case
    pad = Pad(*free, value=value, side=side, multiple_of=step, lengths="n", mask="m")
    given_ = [{"v": with_names(carrier, sample, *names)} for sample in samples]
    batch = collated(given_, in_worker, pad=pad)
    assert_named(batch["v"], carrier, "batch", *names)
    assert_named(batch["m"], carrier, "batch", *free)
    assert_named(batch["n"], carrier, "batch", *[None][: len(free) - 1])
    values, lengths, mask = unnamed([batch["v"], batch["n"], batch["m"]])

    shape = [max(sample.shape[i] for sample in samples) for i in range(len(names))]
    for at in map(names.index, free):
        shape[at] += -shape[at] % (step or 1)
    for i, sample in enumerate(samples):
        region = {
            name: slice(total - size, total) if side == "left" else slice(size)
            for name, total, size in zip(names, shape, sample.shape, strict=True)
        }
        expected = torch.full(shape, value, dtype=sample.dtype)
        expected[tuple(region.values())] = sample
        real = torch.zeros([shape[names.index(name)] for name in free], dtype=torch.bool)
        real[tuple(region[name] for name in free)] = True
        torch.testing.assert_close(values[i], expected, rtol=0, atol=0)
        torch.testing.assert_close(mask[i], real)
        assert lengths[i].reshape(-1).tolist() == [sample.shape[names.index(n)] for n in free]


@pytest.mark.parametrize("carrier", CARRIERS)
@given(ragged(1), SOMETIMES)
def test_every_sample_can_be_cut_from_a_concatenation(carrier, case, in_worker):
    names, (dim,), samples = case
    given_ = [with_names(carrier, sample, *names) for sample in samples]
    joined, index = collated(given_, in_worker, concat=Concat(dim, index="i"))
    assert_named(joined, carrier, *names)
    assert_named(index, carrier, dim)
    assert len(index) == joined.size(dim)
    for i, sample in enumerate(samples):
        rows = (unnamed(index) == i).nonzero()[:, 0]
        assert torch.equal(unnamed(joined).index_select(names.index(dim), rows), sample)


def test_fields_share_one_size_and_have_their_own_values(workers):
    samples = [{"ids": t, "labels": t + 1, "id": 0} for t in steps(3, 2)]
    batch = collated(samples, workers, pad=Pad("time", value={"labels": -100}))
    assert batch["ids"].tolist() == [[1, 2, 3], [1, 2, 0]]
    assert batch["labels"].tolist() == [[2, 3, 4], [2, 3, -100]]
    assert batch["id"].tolist() == [0, 0]


def test_pad_beside_concat_and_another_pad():
    samples = [named(torch.ones(n, n, n), "box", "h", "w") for n in (1, 2)]
    batch = NamedCollate(pad=[Pad("h", value=5), Pad("w", side="left")], concat="box")(samples)
    assert batch.names == ("box", "h", "w")
    assert batch.tolist() == [[[0, 1], [5, 5]]] + [[[1, 1], [1, 1]]] * 2


def test_time_major():
    batch = NamedCollate(names=("time", "batch"), pad=Pad("time", to=3))(steps(2, 1))
    assert (batch.names, batch.tolist()) == (("time", "batch"), [[1, 1], [2, 0], [0, 0]])


@pytest.mark.parametrize("option", ["pad", "concat"])
@pytest.mark.parametrize("size", [1, 4 * LARGE])
def test_mixed_dtypes_are_promoted(option, size, workers):
    samples = [torch.ones(1, dtype=torch.uint8), torch.full((size,), 300)]
    batch = collated(samples, workers, names=("t",), **{option: "t"})
    assert (batch.dtype, batch.max().item()) == (torch.int64, 300)


def test_gradients_pass_through_padding():
    weight = torch.ones(3, requires_grad=True)
    NamedCollate(pad="t")([named(weight, "t"), named(weight[:1], "t")]).sum().backward()
    assert weight.grad.tolist() == [2, 1, 1]


@pytest.mark.parametrize(
    ("make", "pick"),
    [
        (lambda t: t, lambda batch: batch[1]),
        (lambda t: (t, 0), lambda batch: batch[2]),
        (lambda t: {"ids": t}, lambda batch: batch["mask"]),
        (lambda t: Text(t, None), lambda batch: batch.mask),
        (Utterance, lambda batch: batch.mask),
    ],
)
def test_extra_fields_join_the_container(make, pick, workers):
    samples = [make(t) for t in steps(2, 1)]
    mask = pick(collated(samples, workers, pad=Pad("time", mask="mask")))
    assert mask.tolist() == [[True, True], [True, False]]


def test_a_tuple_gains_lengths_then_mask_then_index():
    samples = [(t, t.rename("box")) for t in steps(2, 1)]
    collate = NamedCollate(pad=Pad("time", mask="m", lengths="n"), concat=Concat("box", "i"))
    extras = [extra.tolist() for extra in collate(samples)[2:]]
    assert extras == [[2, 1], [[True, True], [True, False]], [0, 0, 1]]


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (steps(2, 5), {"pad": Pad("time", to=4)}, "size 5 in sample 1.*to=4"),
        (steps(2, 1), {"pad": "tmie"}, r"'tmie'.*\['time'\]"),
        (steps(2, 1), {"concat": "box"}, r"'box'.*\['time'\]"),
        (steps(2, 1), {"pad": Pad("time", value=0.5)}, "cannot hold the padding value 0.5"),
        ([t.byte() for t in steps(2, 1)], {"pad": Pad("time", value=-100)}, "uint8 cannot hold"),
        ([{"a": t} for t in steps(2)], {"pad": Pad("time", mask="a")}, "'a'.*already hold data"),
        ([{"a": t} for t in steps(2)], {"pad": Pad("time", value={"b": 1})}, "'b', which no"),
        ([Utterance(t) for t in steps(2)], {"pad": Pad("time", lengths="n")}, "Declare that field"),
        ([tuple(steps(2, 3))], {"pad": Pad("time", mask="m")}, r"\[1\].*size 3.*2 in field \[0\]"),
        ([tuple(steps(2, 3))], {"concat": "time"}, r"\[1\].*size 3.*2 in field \[0\]"),
        (
            [named(torch.ones(2, n), "time", "f") for n in (2, 3)],
            {"pad": "time"},
            "'f' has size 3 in sample 1",
        ),
    ],
)
def test_bad_data(samples, options, message):
    with pytest.raises(CollateError, match=message):
        NamedCollate(**options)(samples)


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (Pad, TypeError, "dimension names"),
        (lambda: Pad(1), TypeError, "dimension names"),
        (lambda: Pad("t", side="top"), ValueError, "'left' or 'right'"),
        (lambda: Pad("t", multiple_of=0), ValueError, "at least 1"),
        (lambda: Pad("t", to=5, multiple_of=2), ValueError, "not a multiple"),
        (lambda: Pad("t", mask=True), TypeError, "name of the field"),
        (lambda: NamedCollate(pad="t", concat="t"), ValueError, "one role"),
        (lambda: NamedCollate(pad=Pad("t", mask="m", lengths="m")), ValueError, "two extra"),
        (lambda: NamedDataLoader([], None, pad="t"), ValueError, "need batches"),
        (lambda: NamedDataLoader([], pad="t", collate_fn=list), ValueError, "NamedCollate"),
    ],
)
def test_bad_options(make, kind, message):
    with pytest.raises(kind, match=message):
        make()
