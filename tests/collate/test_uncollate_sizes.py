"""What uncollate does when the lengths are for another size, or a field has no names."""

import pytest
import torch
from torch.nn import functional as F

from namedloader import CollateError, NamedCollate, NamedDataLoader, Pad, named, uncollate
from support import first_batch, warned

IMAGES = [named(torch.rand(1, h, w), "c", "h", "w") for h, w in [(4, 6), (7, 2), (3, 3)]]


def padded(*dims, workers=0, **options):
    pad = Pad(*dims or ("h", "w"), lengths="sizes", mask="mask", **options)
    return first_batch(NamedDataLoader(IMAGES, 3, pad=pad, num_workers=workers, device="cpu"))


def shapes(batch, **extents):
    with warned() as texts:
        found = [tuple(each.shape[1:]) for each in uncollate(batch, **extents)]
    assert texts == []
    return found


@pytest.mark.parametrize("dims", ["hw", "wh"])
@pytest.mark.parametrize("rounding", [{}, {"to": 16}])
def test_lengths_of_two_dimensions(dims, rounding, workers):
    images, sizes, _ = padded(*dims, workers=workers, **rounding)
    assert shapes(images, h=sizes, w=sizes) == [(4, 6), (7, 2), (3, 3)]
    assert shapes(images, w=sizes) == [(images.size("h"), w) for w in (6, 2, 3)]
    for (image, size), original in zip(
        uncollate([images, sizes], w=sizes, h=sizes), IMAGES, strict=True
    ):
        assert torch.equal(image, original)
        assert vars(size).keys() == {"_names"}


@pytest.mark.parametrize("given", [1, 2], ids=["lengths", "mask"])
@pytest.mark.parametrize(("scale", "fix"), [(2, r"\* 2,"), (0.5, r"\* 8 // 16,")])
def test_a_resized_output_is_an_error(given, scale, fix):
    batch = padded(to=16)
    output = {"logits": F.interpolate(batch[0], scale_factor=scale)}
    with pytest.raises(CollateError, match=rf"\['logits'\].*padded size 16.*lengths {fix}"):
        uncollate(output, h=batch[given], w=batch[given])


def test_scaled_lengths_cut_it_right():
    images, sizes, _ = padded(multiple_of=4)
    output, expected = F.interpolate(images, scale_factor=2), [(8, 12), (14, 4), (6, 6)]
    assert shapes(output, h=sizes * 2, w=sizes * 2) == expected
    sizes *= 2
    assert shapes(output, w=sizes, h=sizes) == expected


def test_lengths_that_do_not_know_the_padded_size_are_refused():
    images, sizes, _ = padded()
    with pytest.raises(CollateError, match="size 14 along 'h', but the longest of h= is 7"):
        uncollate(F.interpolate(images, scale_factor=2), h=sizes[:, 0])


@pytest.mark.parametrize("dims", ["h", "wh"])
def test_a_column_is_never_guessed(dims):
    images, sizes, _ = padded()
    with pytest.raises(CollateError, match=r"cannot tell which.*lengths\[:, 0\]"):
        uncollate(images, **dict.fromkeys(dims, sizes.clone()))


def test_a_pads_lengths_still_split_an_output_without_padding():
    collate = NamedCollate(names=("time",), pad=Pad("time", lengths="n", mask="m"))
    ids, lengths, mask = collate([[1, 2, 3], [4]])
    joined = named(ids[mask], "time")
    assert [each.tolist() for each in uncollate(joined, time=lengths)] == [[1, 2, 3], [4]]


def test_lengths_cannot_undo_padding_on_the_left():
    images, sizes, mask = padded(side="left")
    with pytest.raises(CollateError, match="padded on the left"):
        uncollate(images, h=sizes)
    assert torch.equal(uncollate(images, h=mask, w=mask)[2], IMAGES[2])


def test_an_unnamed_field_that_has_two_possible_batch_dimensions_is_refused():
    batch = {"x": named(torch.ones(3, 2), "time", "batch"), "scores": torch.eye(2)}
    with pytest.raises(CollateError, match=r"batch\['scores'\].*Name that dimension 'batch'"):
        uncollate(batch)
    batch["scores"] = named(torch.tensor([[1, 2], [3, 4]]), None, "batch")
    assert uncollate(batch)[0]["scores"].tolist() == [1, 3]


def test_plain_labels_are_split_without_a_warning():
    samples = [{"x": torch.ones(3), "y": 1, "file": "a"}] * 2
    with warned() as texts:
        for names in (None, {"x": ("f",)}, {"x": ("f",), "y": ()}):
            assert len(uncollate(NamedCollate(names=names)(samples))) == 2
    assert texts == []
