import math

import pytest
import torch

from namedloader import Check, CollateError, NamedCollate, NamedDataLoader, Pad, named
from support import CARRIERS, with_names


def is_sorted(tensor):
    return tensor.names == ("x",) and tensor.tolist() == sorted(tensor.tolist())


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize(
    ("check", "bad", "message"),
    [
        (Check(dtype=torch.float32), [0, 1], "dtype torch.int64, expected torch.float32"),
        (Check(sizes={"x": 2}), [0.0], "size 1 in dimension 'x', expected 2"),
        (Check(finite=True), [0, math.nan], r"nan at \[1\], expected finite"),
        (Check(finite=True), [-math.inf, 0], r"-inf at \[0\], expected finite"),
        (Check(low=0), [0, -0.5], "-0.5 at .*at least 0"),
        (Check(high=1), [1.5, 0], "1.5 at .*at most 1"),
        (Check(low=0, high=1), [math.nan, 0], "nan"),
        (Check(test=is_sorted), [1.0, 0.0], "fails the test is_sorted"),
    ],
)
def test_the_bad_sample_is_named(carrier, check, bad, message, workers):
    rows = [[0.0, 1.0]] * 3 + [bad]
    samples = [{"v": with_names(carrier, torch.tensor(row), "x")} for row in rows]
    batches = iter(NamedDataLoader(samples, 2, check={"v": check}, num_workers=workers))
    assert next(batches)["v"].tolist() == rows[:2]
    with pytest.raises(CollateError, match=rf"\['v'\]: sample 3 .*{message}"):
        next(batches)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_python_label_is_checked(batch_size):
    loader = NamedDataLoader([("a", 9), ("b", 10)], batch_size, check=(None, Check(high=9)))
    with pytest.raises(CollateError, match=r"\[1\]: sample 1 holds 10, expected at most 9"):
        list(loader)


def test_numbers_are_judged_before_promotion():
    with pytest.raises(CollateError, match=r"sample 2 of the batch has dtype torch\.float64"):
        NamedCollate(check=Check(dtype=torch.int64))([1, 2, 2.5])


@pytest.mark.parametrize(
    ("data", "check"),
    [
        (torch.zeros(1, dtype=torch.float16), Check(low=1e-8)),
        (torch.zeros(1), Check(low=1e-60)),
        (torch.ones(1, dtype=torch.bfloat16), Check(high=0.999)),
    ],
)
def test_bounds_are_not_rounded_away(data, check):
    with pytest.raises(CollateError, match="expected at"):
        NamedCollate(check=check)([data])


def test_padding_is_not_judged():
    collate = NamedCollate(pad=Pad("t", value=-100), check=Check(low=0))
    samples = [named(torch.ones(n), "t") for n in (1, 0)]
    assert collate(samples).tolist() == [[1], [-100]]


@pytest.mark.parametrize(
    ("data", "check"),
    [
        (torch.tensor([0.1]), Check(high=0.1)),
        (torch.tensor([200], dtype=torch.uint8), Check(low=-1, high=300)),
        (torch.ones(1, dtype=torch.bfloat16), Check(finite=True, low=1)),
        (torch.tensor([1j]).conj(), Check(finite=True)),
    ],
)
def test_good_values_pass_in_any_dtype(data, check):
    assert torch.equal(NamedCollate(check=check)([data])[0], data)


def test_a_misplaced_check_is_an_error():
    with pytest.raises(CollateError, match="'lable', which no sample has"):
        NamedCollate(check={"lable": Check()})([{"label": 1}])
    with pytest.raises(CollateError, match="expected a dimension 'y'"):
        NamedCollate(check=Check(sizes={"y": 1}))([named(torch.ones(1), "x")])
    with pytest.raises(ValueError, match="above its high"):
        Check(low=2, high=1)
