"""The stored form: through torch.distributed.checkpoint, and after damage."""

import copy
import itertools
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from resume.sources import Endless, Restarting, state_after
from torch import distributed
from torch.utils.data import DistributedSampler

from data.write_release_0_2 import LOADERS
from namedloader import NamedDataLoader
from support import ROOT, ids, run_python, torchrun

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class WithTensor(Endless):
    def state_dict(self):
        return {"position": torch.tensor(self.position), "files": [{"name": "a"}] * self.position}

    def load_state_dict(self, state):
        self.position = int(state["position"])


def through_a_checkpoint(folder, rank=0, count=1):
    items = range(24)
    makers = [
        lambda: NamedDataLoader(items, 2, shuffle=True),
        lambda: NamedDataLoader(items, 2, sampler=DistributedSampler(items, count, rank)),
        lambda: NamedDataLoader(WithTensor(), 2),
        lambda: NamedDataLoader(Restarting(), num_workers=2),
    ]
    torch.manual_seed(rank)
    saved, fresh = ({str(n): make() for n, make in enumerate(makers)} for _ in range(2))
    running = [iter(loader) for loader in saved.values()]
    for batches in running * (1 + rank):  # Each rank is at a place of its own.
        next(batches)
    dcp.save(saved, checkpoint_id=folder)
    dcp.load(fresh, checkpoint_id=folder)
    for loader, batches in zip(fresh.values(), running, strict=True):
        assert ids(itertools.islice(loader, 20)) == ids(itertools.islice(batches, 20))


def test_a_distributed_checkpoint_of_one_rank(tmp_path):
    through_a_checkpoint(tmp_path)


@pytest.mark.slow
def test_a_distributed_checkpoint_of_two_ranks(tmp_path):
    assert run_python(*torchrun(), __file__, tmp_path).count("resumed") == 2


def test_partial_loading_does_not_start_again_silently(tmp_path, monkeypatch):
    loader = NamedDataLoader(range(8))
    next(iter(loader))
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    with pytest.raises(ValueError, match="incomplete or damaged"):
        dcp.load({"loader": NamedDataLoader(range(8))}, checkpoint_id=tmp_path, planner=planner)


def damaged(state, path=()):
    """Each path, with a copy of the state in which that entry is missing or wrong."""
    for key, value in state.items():
        wrong = [...]
        if type(value) is int:
            wrong += [-1, "3", 1.5] + [10**12] * ("seed" not in key)
        elif value is not None:
            wrong += [7]
        for replacement in wrong:
            clone = copy.deepcopy(state)
            clone.pop(key) if replacement is ... else clone.update({key: replacement})
            yield (*path, key, replacement), clone
        if type(value) is dict and key not in ("dials", "state"):
            yield from ((p, state | {key: inner}) for p, inner in damaged(value, (*path, key)))
        if key == "datasets":
            for p, inner in damaged(value[0], (*path, key)):
                yield p, state | {key: [inner, *value[1:]]}


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize("name", ["shuffled", "stateful stream"])
def test_a_damaged_state_is_refused(name, version):
    loader = LOADERS[name]()
    if version == 1:
        stored = torch.load(ROOT / "tests" / "data" / "release_0_2.pt", weights_only=True)
        state = stored[name]["states"]["within"]
    else:
        state = state_after(loader, 2)
    accepted = []
    for path, wrong in damaged(state):
        try:
            loader.load_state_dict(wrong)
            accepted.append(path)
        except ValueError:
            pass
    assert accepted == []


def test_a_users_own_entries_are_harmless():
    later = NamedDataLoader(range(4))
    later.load_state_dict(state_after(NamedDataLoader(range(4)), 2) | {"step": object()})
    assert ids(later) == [[2], [3]]


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    through_a_checkpoint(sys.argv[1], distributed.get_rank(), distributed.get_world_size())
    print("resumed")
    distributed.destroy_process_group()
