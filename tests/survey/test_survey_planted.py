"""The benchmark's planted faults, with one seed."""

import numpy as np
import pytest
from torch.utils.data import IterableDataset

from namedloader import Shards, survey
from support import ROOT

with pytest.MonkeyPatch.context() as patch:  # The benchmarks are not installed with the package.
    patch.syspath_prepend(ROOT)
    from benchmarks import planted_faults

UNSEEN = {"red and blue swapped", "another sampling rate"}


@pytest.mark.parametrize("kind", planted_faults.FAULTS, ids=lambda kind: kind.__name__)
def test_planted_faults_are_found_and_nothing_else(kind):
    missed, false = planted_faults.outcome(kind, 0)
    assert (set(missed) - UNSEEN, false) == (set(), 0)


def test_public_data_is_not_accused():
    datasets = planted_faults.public_datasets()
    assert {name: found for name, each in datasets if (found := survey(each).findings)} == {}


@pytest.mark.parametrize("count", [30, 100, 400])
def test_nor_are_long_tailed_classes(count):
    for rng in map(np.random.default_rng, range(20)):
        for labels in (rng.zipf(1.5, count) % 50, rng.geometric(0.3, count), rng.poisson(3, count)):
            assert survey(labels.tolist()).findings == []


class Labels(IterableDataset):
    def __init__(self, labels):
        self.labels = labels

    def __iter__(self):
        return ({"label": label} for label in self.labels)


def test_a_stream_that_is_sorted_by_class(tmp_path, workers):
    for name in ("cat", "dog", "owl"):
        (tmp_path / f"{name}.jsonl").write_text(f'{{"label": "{name}"}}\n' * 300)
    report = survey(Shards(tmp_path), num_workers=workers)
    assert [finding[:3] for finding in report.findings] == [(None, "sorted", ("label",))]
    assert "the stream: ['label'] is sorted" in str(report)
    assert report.bad == []
    shuffled = np.random.default_rng(0).integers(3, size=900).tolist()
    assert survey(Labels(shuffled)).findings == survey(sorted(shuffled)).findings == []
