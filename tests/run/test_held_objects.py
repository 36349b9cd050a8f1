"""Looking at what a dataset or sampler holds is never what fails."""

import sys
import weakref

import numpy as np
import pytest
from torch.utils.data import IterableDataset

from namedloader import NamedDataLoader
from support import Calls, identity, ids

pytestmark = pytest.mark.filterwarnings("ignore:to find its place")


class Touchy:
    def __getattribute__(self, name):
        raise RuntimeError(name)

    def __repr__(self):
        raise RuntimeError("repr")


class Four(IterableDataset):
    def __iter__(self):
        return iter(range(4))


@pytest.fixture(params=["archive", "dead proxy", "touchy", "touchy key"])
def held(request, tmp_path):
    np.savez(tmp_path / "a.npz", rows=np.eye(2))
    with np.load(tmp_path / "a.npz") as archive:
        kinds = {"archive": archive, "dead proxy": weakref.proxy(Four()), "touchy": Touchy()}
        yield [kinds.get(request.param, {Touchy(): 1})]


@pytest.mark.skipif(sys.platform == "win32", reason="such objects reach workers only by a fork")
@pytest.mark.parametrize("holder", ["rows", "sampler", "stream"])
def test_whatever_it_holds(holder, held):
    rows, four = Calls(identity, 4), Four()
    rows.held = four.held = held

    def make():
        if holder == "stream":
            return NamedDataLoader(four)
        sampler = four if holder == "sampler" else None
        return NamedDataLoader(rows, sampler=sampler, num_workers=2, multiprocessing_context="fork")

    loader, later = make(), make()
    next(iter(loader))
    later.load_state_dict(loader.state_dict())
    assert ids(later) == [[1], [2], [3]]
