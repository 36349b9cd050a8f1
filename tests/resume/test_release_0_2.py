"""What release 0.2.0 stored still opens, and its `seed=` still gives the same batches."""

import pytest
import torch

from data.write_release_0_2 import EPOCHS, LOADERS, begin, listed, seed_all
from namedloader import NamedDataLoader
from support import ROOT

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:to find its place")
STORED = torch.load(ROOT / "tests" / "data" / "release_0_2.pt", weights_only=True)


@pytest.mark.parametrize("name", [name for name in LOADERS if name.startswith("seed")])
def test_a_seed_gives_the_same_batches(name):
    loader = LOADERS[name]()
    assert [listed(begin(loader, epoch)) for epoch in range(EPOCHS)] == STORED[name]["epochs"]


@pytest.mark.parametrize(("moment", "done"), [("between", 0), ("within", 2)])
@pytest.mark.parametrize("name", LOADERS)
def test_a_state_resumes(name, moment, done):
    seed_all(9)
    loader, (_, second, third) = LOADERS[name](), STORED[name]["epochs"]
    loader.load_state_dict(STORED[name]["states"][moment])
    assert [listed(begin(loader, 1)), listed(begin(loader, 2))] == [second[done:], third]


def test_a_state_from_out_of_order():
    loader, stored = NamedDataLoader(range(12)), STORED["out of order"]
    loader.load_state_dict(stored["state"])
    assert listed(loader) == [[i] for i in range(12) if [i] not in stored["head"]]
