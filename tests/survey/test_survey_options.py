"""Whatever the samples, a report's options load all that it does not call bad."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from surveyed import pasted
from torch.utils.data import IterableDataset, Subset

from namedloader import NamedDataLoader, named, survey

LEAVES = {
    "label": lambda n: n % 4,
    "float": lambda n: n / 7,
    "bool": lambda n: n % 2 == 0,
    "text": lambda n: f"text {n}",
    "bytes": lambda n: b"x" * (1 + n % 3),
    "none": lambda n: None,
    "fixed list": lambda n: [n, 2, 3],
    "ragged list": lambda n: [1] * (n % 4),
    "nested list": lambda n: [[0.5, n]] * (n % 3),
    "uneven lists": lambda n: [[1], [2] * (1 + n % 2)],
    "list with nulls": lambda n: [1, None if n % 2 else 2],
    "words": lambda n: ["a"] * (n % 3),
    "records": lambda n: [{"a": n}] * (n % 3),
    "array": lambda n: np.arange(3.0) + n % 5,
    "ragged tensor": lambda n: torch.ones(2, 1 + n % 3),
    "named": lambda n: named(torch.ones(1 + n % 3), "t"),
    "otherwise named": lambda n: named(torch.ones(1 + n % 5), "t"),
    "NaN": lambda n: np.array([np.nan, 1, 2]),
    "empty dict": lambda n: {},
}
ABSENT = object()
# How often another value stands in a field's place: once, rarely, or often.
PERIODS = st.sampled_from([40, 13, 3, 2])


def containers(children):
    return st.one_of(
        st.tuples(st.just("dict"), st.dictionaries(st.sampled_from("abc"), children, min_size=1)),
        st.tuples(st.just("tuple"), st.lists(children, min_size=1, max_size=3)),
        st.tuples(st.just("either"), st.tuples(children, children, PERIODS, st.integers(0, 1))),
        st.tuples(
            st.just("either"),
            st.tuples(children, st.sampled_from(["none", "absent"]), PERIODS, st.integers(0, 1)),
        ),
    )


SCHEMAS = st.recursive(st.sampled_from(list(LEAVES)), containers, max_leaves=6)


def made(schema, n):
    if isinstance(schema, str):
        return ABSENT if schema == "absent" else LEAVES[schema](n)
    kind, parts = schema
    if kind == "either":
        usual, other, period, phase = parts
        return made(other if n % period == phase else usual, n)
    pairs = parts.items() if kind == "dict" else enumerate(parts)
    fields = {key: value for key, part in pairs if (value := made(part, n)) is not ABSENT}
    return fields if kind == "dict" else tuple(fields.values())


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def skipped_by(dataset, batch_size, options):
    loader = NamedDataLoader(dataset, batch_size, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        list(loader)
    return {index for index, _ in loader.stats().skipped}


@given(SCHEMAS, st.sampled_from([list, Stream]))
@settings(max_examples=150)
def test_the_options_load_every_sample_that_is_not_bad(schema, kind):
    samples = [None if (each := made(schema, n)) is ABSENT else each for n in range(40)]
    report = survey(kind(samples))
    options, bad = pasted(report), set(report.bad)
    for batch_size in (1, 7):
        skipped = skipped_by(kind(samples), batch_size, options)
        assert skipped <= bad
        assert skipped == bad or "max_skipped cannot leave out" in str(report)
    if kind is list:
        assert not skipped_by(Subset(samples, report.good), 7, options)


@pytest.mark.parametrize("label", [-1, 10, 12, 255, -100])
@pytest.mark.parametrize("kind", [list, Stream])
def test_a_wrong_label_is_never_made_legal(label, kind):
    samples = [(torch.rand(4), label if n == 5 else n % 10) for n in range(500)]
    report = survey(kind(samples))
    assert (report.bad, skipped_by(kind(samples), 8, pasted(report))) == ([5], {5})


def test_an_ignore_index_is_kept_and_named():
    masks = [torch.arange(64).view(8, 8) % 5 for _ in range(150)]
    for mask in masks[::15]:
        mask[0] = 255
    masks[7][3, 3] = 40
    report = survey([{"mask": mask, "ids": [-100, 7, 900]} for mask in masks])
    assert (report.bad, report.options["check"]["mask"].ignore) == ([7], 255)
    assert skipped_by([{"mask": m, "ids": [-100, 7, 900]} for m in masks], 8, report.options) == {7}
