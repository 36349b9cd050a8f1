"""The stored form: through torch.distributed.checkpoint, and after damage."""

import copy
import inspect
import itertools
import sys

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from resume.sources import Endless, Restarting, state_after
from torch import distributed
from torch.utils.data import DistributedSampler

from data.write_release_0_2 import LOADERS
from namedloader import NamedDataLoader, Shards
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
        lambda: NamedDataLoader(WithTensor(), 2, ranks=(0, 1)),
        lambda: NamedDataLoader(range(24 + rank), 2, shuffle=True, ranks=(0, 1)),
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


def test_a_rank_that_the_checkpoint_lacks_does_not_start_again(tmp_path, monkeypatch):
    loader, later = NamedDataLoader(range(4)), NamedDataLoader(range(4))
    next(iter(loader))
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    dcp.load({"loader": later}, checkpoint_id=tmp_path)
    assert ids(later) == [[1], [2], [3]]


class App:
    def __init__(self, **loaders):
        self.loaders = loaders

    def state_dict(self):
        return {name: loader.state_dict() for name, loader in self.loaders.items()}

    def load_state_dict(self, state):
        for name, loader in self.loaders.items():
            loader.load_state_dict(state[name])


@pytest.mark.filterwarnings("error:the state lacks")
def test_a_corpus_from_more_than_64_ranks_beside_another_loader(tmp_path):
    def app(rank, count):
        corpus = Shards([f"{n:03}" for n in range(128)], lambda name: [int(name)] * 2)
        train = NamedDataLoader(corpus, ranks=(rank, count), uneven="keep")
        return App(train=train, val=NamedDataLoader(range(8), ranks=(rank, count)))

    before = [app(rank, 128) for rank in range(128)]
    seen = [next(iter(each.loaders["train"])).item() for each in before]
    state = before[0].state_dict()
    for each in before:  # Real ranks would each save their own key.
        state["train"]["positions"] |= each.state_dict()["train"]["positions"]
    dcp.save({"app": state}, checkpoint_id=tmp_path)
    for rank in range(2):
        dcp.load({"app": (later := app(rank, 2))}, checkpoint_id=tmp_path)
        seen += torch.cat(list(later.loaders["train"])).tolist()
    assert sorted(seen) == sorted([*range(128)] * 2)


class WithArray(Endless):
    """Its state does not load weights-only."""

    def state_dict(self):
        return {"position": self.position, "history": [np.arange(2)] * self.position}


def test_a_state_with_arrays_goes_through_a_distributed_checkpoint(tmp_path):
    loader, later = NamedDataLoader(WithArray(), 2), NamedDataLoader(WithArray(), 2)
    batches = iter(loader)
    next(batches), next(batches)
    dcp.save({"loader": loader}, checkpoint_id=tmp_path, no_dist=True)
    dcp.load({"loader": later}, checkpoint_id=tmp_path)
    assert ids(itertools.islice(later, 5)) == ids(itertools.islice(batches, 5))


@pytest.mark.parametrize("make", [WithTensor, lambda: Shards(["a", "b"], lambda _: range(40))])
def test_cached_staging_finds_one_shape_in_every_state(make, tmp_path):
    if "no_dist" not in inspect.signature(dcp.async_save).parameters:
        pytest.skip("this torch saves in the background only with a process group")
    loader, later = NamedDataLoader(make(), 2), NamedDataLoader(make(), 2)
    writer = dcp.FileSystemWriter(tmp_path, cache_staged_state_dict=True)
    batches = iter(loader)
    for each in (later, loader, loader, loader):
        next(batches)
        dcp.async_save({"loader": each}, storage_writer=writer, no_dist=True).result()
    dcp.load({"loader": later}, checkpoint_id=tmp_path)
    assert ids(itertools.islice(later, 5)) == ids(itertools.islice(batches, 5))


def test_each_rank_with_data_of_its_own_gets_its_own_state_from_a_list(monkeypatch):
    def loader_of(rank, make):
        monkeypatch.setenv("RANK", str(rank)), monkeypatch.setenv("WORLD_SIZE", "2")
        return NamedDataLoader(make(range(100 * rank, 110 * rank + 8)), ranks=(0, 1))

    for make in (list, lambda numbers: Shards([str(numbers)], lambda _: numbers)):
        states = [state_after(loader_of(rank, make), 2 + rank) for rank in range(2)]
        for rank in range(2):
            (later := loader_of(rank, make)).load_state_dict(states)
            assert ids(later) == ids(loader_of(rank, make))[2 + rank :]


def test_states_from_different_steps_are_refused():
    loaders = [NamedDataLoader(range(40), 2, ranks=(rank, 2)) for rank in range(2)]
    states = list(map(state_after, loaders, (8, 3)))
    with pytest.raises(ValueError, match=r"step 8 of epoch 0, and rank 1's from step 3.*afresh"):
        loaders[0].load_state_dict(states)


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
