import pickle
import sys

import numpy as np
import pytest

from namedloader import Cached, NamedDataLoader, SharedList
from support import Calls, filled

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")


def stats_of(dataset, epochs=1, **options):
    loader = NamedDataLoader(dataset, **{"num_workers": 2, **options})
    for _ in range(epochs):
        for _ in loader:
            pass
    return loader.stats()


def test_a_long_list_is_reported_and_a_shared_one_is_not(forks):
    records = [str(i).zfill(400) for i in range(250_000)]
    # A record or two of each page are enough to copy it.
    plain = stats_of(Calls(lambda i: len(records[4 * i]), len(records) // 4), batch_size=500)
    assert sorted(plain.growing) == [0, 1]
    assert all(20e6 < size < 130e6 for size in plain.growing.values())
    assert "worker 1 has grown by" in repr(plain) and "SharedList" in repr(plain)
    assert pickle.loads(pickle.dumps(plain)).growing == plain.growing
    records = SharedList(records)
    shared = stats_of(Calls(lambda i: len(records[4 * i]), len(records) // 4), batch_size=500)
    assert not shared.growing and "SharedList" not in repr(shared)


def keeping(count, size):
    kept = []
    return lambda index: kept.append(np.ones(size, np.uint8) if len(kept) < count else None) or 0


@pytest.mark.usefixtures("forks")
def test_a_leak_over_many_short_epochs_is_reported():
    dataset = Calls(keeping(100, 4 << 20), 4)
    assert list(stats_of(dataset, 8, num_workers=1, persistent_workers=True).growing) == [0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Calls(keeping(4, 20 << 20), 200),
        lambda: Cached(Calls(filled, 600)),
        lambda: Calls(lambda i: np.broadcast_to(np.uint8(1), (i + 1) << 19), 60),
    ],
    ids=["warming up", "cached", "ever larger batches"],
)
def test_other_uses_of_memory_are_not_reported(make):
    assert stats_of(make(), num_workers=1).growing == {}
