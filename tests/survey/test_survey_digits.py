"""Scikit-learn's handwritten digits, clean and with faults put in."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from surveyed import Faulty, broken, found, loaded

from namedloader import survey

pytestmark = pytest.mark.filterwarnings("ignore:sample .* is skipped")


@pytest.fixture(scope="module")
def digits():
    bunch = load_digits()
    return list(zip((bunch.images[:, None] / 16).astype(np.float32), bunch.target, strict=True))


def test_clean(digits):
    report = survey(digits)
    assert report.findings == []
    assert (report.field(0).low, report.field(0).high) == (0, 1)
    assert list(report.field(1).classes.values()) == np.bincount([y for _, y in digits]).tolist()


def test_with_faults(digits):
    faults = {
        0: lambda s: (s[0] * 255, s[1]),
        200: lambda s: (s[0], 255),
        400: lambda s: (s[0].transpose(1, 2, 0), s[1]),
        600: lambda s: (s[0] * np.nan, s[1]),
        800: lambda s: (s[0].astype(float), s[1]),
        1796: broken,
    }
    dataset = Faulty(digits, faults)
    report = survey(dataset)
    assert found(report) == {
        (0, "values", 0),
        (200, "values", 1),
        (400, "size", 0),
        (600, "nan", 0),
        (800, "dtype", 0),
        (1796, "error"),
    }
    assert loaded(dataset, report) == report.good
