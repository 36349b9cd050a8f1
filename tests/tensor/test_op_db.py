"""Every operator in torch's own test database, with a named first argument."""

import itertools
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from namedloader import NamedTensor, named, unnamed

SAMPLES_EACH = 12
UNINITIALIZED = ("empty", "new_empty", "resize")


def _with_names(value):
    if not isinstance(value, torch.Tensor):
        return value
    return named(value, *[f"d{value.ndim - i}" for i in range(value.ndim)])


def _outputs(op, sample, prepare):
    def fresh(value):
        is_dense = torch.is_tensor(value) and value.layout is torch.strided
        return value.clone() if is_dense and "strided" not in op.name else value

    first, args, kwargs = tree_map(fresh, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    return tree_leaves(op(tree_map(prepare, first), *args, **kwargs))


def _samples(op):
    supported = op.supported_dtypes("cpu")
    for dtype in (torch.float32, torch.int64, torch.complex64, torch.bool):
        if dtype in supported:
            return itertools.islice(op.sample_inputs("cpu", dtype), SAMPLES_EACH)
    return []


def _keeps_a_name(op, sample):
    """None if the sample has no name to keep, or the result no dimension for one."""
    try:
        expected = _outputs(op, sample, lambda value: value)
    except Exception:
        return None
    results = _outputs(op, sample, _with_names)
    if not op.name.startswith(UNINITIALIZED):
        plain = [unnamed(result) for result in results]
        torch.testing.assert_close(plain, expected, equal_nan=True)
    found = False
    for result in results:
        if isinstance(result, NamedTensor):
            given = [name for name in result.names if name]
            assert len(vars(result)["_names"]) == result.ndim
            assert len(set(given)) == len(given)
            found = found or bool(given)
    can_keep = all(
        any(torch.is_tensor(value) and value.ndim for value in values)
        for values in (tree_leaves(sample.input), results)
    )
    return found if can_keep else None


@pytest.mark.long
def test_every_operator_works_and_only_the_known_ones_drop_names():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

        failures, droppers = {}, set()
        for op in op_db:
            try:
                verdicts = {_keeps_a_name(op, sample) for sample in _samples(op)}
                droppers |= {op.name} if verdicts - {None} == {False} else set()
            except Exception as error:
                failures[op.full_name] = f"{type(error).__name__}: {error}"[:300]
    assert failures == {}
    assert droppers - set(Path(__file__).with_name("drop_names.txt").read_text().split()) == set()
