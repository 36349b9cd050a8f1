"""A remembered layout delivers what one that is worked out anew does."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from namedloader import named, named_collate, names_of, unnamed
from namedloader.transport import layout, packing
from namedloader.transport.packing import pack
from namedloader.transport.unpacking import unpack
from support import CARRIERS, LARGE, assert_same, with_names


def _with_attribute(tensor):
    tensor.unit = "mm"
    return tensor


_MEMORY = torch.arange(12.0)
SIMPLE = {
    "scalar": lambda: torch.tensor(3),
    "bytes": lambda: torch.arange(3, dtype=torch.uint8),
    "bfloat16": lambda: torch.randn(2, 1, 3).bfloat16(),
    "complex": lambda: torch.randn(2, dtype=torch.complex128),
    "named": lambda: named(torch.randn(2, 3), "a", None),
    "slice": lambda: torch.randn(4, 3)[2],
}
OTHERS = {
    "empty": lambda: torch.ones(0, 2),
    "large": lambda: torch.ones(LARGE),
    "transposed": lambda: torch.randn(2, 3).T,
    "one channel, last": lambda: torch.randn(2, 3, 3, 1).permute(0, 3, 1, 2),
    "expanded": lambda: torch.randn(1).expand(3),
    "conjugate": lambda: torch.randn(2, dtype=torch.complex64).conj(),
    "negative": lambda: torch.randn((), dtype=torch.complex64).conj().imag,
    "requires grad": lambda: torch.ones(2, requires_grad=True),
    "parameter": lambda: torch.nn.Parameter(torch.ones(2), requires_grad=False),
    "attribute": lambda: _with_attribute(torch.ones(2)),
    "named, attribute": lambda: _with_attribute(named(torch.ones(2), "a")),
    "head": lambda: _MEMORY[:8],
    "tail": lambda: _MEMORY[7:],
}
MAKERS = SIMPLE | OTHERS
CONTAINERS = [list, tuple, lambda fields: {f"f{i}": field for i, field in enumerate(fields)}]


def _traits(batch):
    fields = list(batch.values() if isinstance(batch, dict) else batch)
    storages = [field.untyped_storage() for field in fields]
    return [
        (field.stride(), field.requires_grad, vars(field), own.nbytes(), storages.index(own))
        for field, own in zip(fields, storages, strict=True)
    ]


@given(
    st.lists(st.sampled_from(list(SIMPLE)), max_size=3),
    st.lists(st.sampled_from(list(MAKERS)), max_size=2),
    st.sampled_from(CONTAINERS),
)
@settings(max_examples=400)
def test_both_ways_agree(simple, others, container):
    batch = container([MAKERS[kind]() for kind in simple + others])
    with mock.patch.object(packing, "laid_out", layout._arranged):
        expected = unpack(*pack(batch, None))
    arrived = unpack(*pack(batch, None))
    assert_same(arrived, expected)
    assert_same(arrived, batch, strides=False)
    assert _traits(arrived) == _traits(expected)


def test_batches_that_are_alike_share_a_layout():
    first, second = (pack([make() for make in SIMPLE.values()], None) for _ in range(2))
    assert first.layout is second.layout


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_collated_batch_arrives(carrier):
    samples = [{"x": with_names(carrier, torch.ones(3), "f"), "label": 7}] * 2
    batch = named_collate(samples)
    if carrier == "native":  # As our loader makes it.
        batch["x"].__class__ = torch.Tensor
    arrived = unpack(*pack(batch, None))
    assert names_of(arrived["x"]) == ("batch", "f")
    assert_same(unnamed(arrived), {"x": torch.ones(2, 3), "label": torch.tensor([7, 7])})
