"""What release 0.3.0 stored still opens, and gives exactly the samples that were left."""

import io
import itertools
import json
import pickle

import pytest
import torch
from torch.distributed import checkpoint

import namedloader
from data.write_release_0_2 import seed_all
from data.write_release_0_3 import CHECKPOINTED, FOLDER, LOADERS, RECORDS, listed, mix
from namedloader import NamedDataLoader, Pack, Shards, SharedList
from namedloader.state.version_2 import upgraded_fingerprint
from support import run_python

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning",
    "ignore:to find its place",
    "ignore:the state lacks",
    "ignore:the loaded state is from the last batch",
    "ignore:sample .* is skipped",
    "ignore:torch.distributed is",
    "ignore:This DataLoader will create",
)
STORED = torch.load(FOLDER / "release_0_3.pt", weights_only=True)
MAP_STYLE = [name for name in LOADERS if name.startswith(("sampler", "seed", "ranks", "budget"))]
CORPORA = [name for name in LOADERS if name.startswith(("shards", "mix", "split", "whole"))]


def assert_is_the_rest(name, batches_by_rank):
    left = [rank["left"] for rank in STORED[name]]
    assert all(left)
    if name in CORPORA:  # A later release may put a corpus's samples in other batches.
        assert numbers_in(batches_by_rank, name) == numbers_in(left, name)
    else:
        assert batches_by_rank == left


def numbers_in(batches_by_rank, name):
    """Every sample or token, without padding."""
    padding = 0 if "budget" in name else -1
    flat = [torch.tensor(batch).flatten().tolist() for batch in itertools.chain(*batches_by_rank)]
    return sorted(number for number in itertools.chain(*flat) if number != padding)


@pytest.mark.parametrize("name", LOADERS)
def test_a_state_gives_what_was_left(name):
    seed_all(9)
    loaders = [make() for make in LOADERS[name]]
    for loader in loaders:
        loader.load_state_dict([rank["state"] for rank in STORED[name]])
    assert_is_the_rest(name, list(map(listed, loaders)))


@pytest.mark.parametrize("name", LOADERS)
def test_a_loaded_state_can_be_saved_again_before_the_loop(name):
    loaders = [make() for make in LOADERS[name]]
    for make, loader in zip(LOADERS[name], loaders, strict=True):
        between = make()
        between.load_state_dict([rank["state"] for rank in STORED[name]])
        loader.load_state_dict(between.state_dict())
    assert_is_the_rest(name, list(map(listed, loaders)))


@pytest.mark.parametrize("name", CHECKPOINTED)
def test_a_distributed_checkpoint_gives_what_was_left(name):
    loaders = [make() for make in LOADERS[name]]
    for loader in loaders:
        checkpoint.load({name: loader}, checkpoint_id=FOLDER / "release_0_3_checkpoint")
    assert_is_the_rest(name, list(map(listed, loaders)))


@pytest.mark.parametrize("name", MAP_STYLE)
def test_a_seed_gives_the_same_map_style_batches(name):
    for make, stored in zip(LOADERS[name], STORED[name], strict=True):
        seed_all(0)
        assert listed(make()) == stored["head"] + stored["left"]


def fingerprint_in(state):
    (text, *_), *_ = filter(None, state["positions"].values())
    return json.loads(text)["loader"]


@pytest.mark.parametrize("name", LOADERS)
def test_every_argument_that_is_checked_today_is_found_in_the_old_state(name):
    """A key that the stored state lacks is taken to fit, so a renamed key would check nothing."""
    loader = LOADERS[name][0]()
    loader.load_state_dict(STORED[name][0]["state"])  # A Mix then describes itself as in lanes.
    present = fingerprint_in(loader.state_dict())
    stored = upgraded_fingerprint(fingerprint_in(STORED[name][0]["state"]))
    if name in CORPORA:  # These may change now, or the migration checks them itself.
        own = {"batch_size", "pack", "source_names", "source_files", "shuffle_windows"}
        stored = {key: value for key, value in stored.items() if key not in own}
        del present["shard_files"], present["by"]
    assert stored == {key: value for key, value in present.items() if value != {}}
    assert all(map(str.isidentifier, present))


@pytest.mark.parametrize("name", [name for name in CORPORA if len(LOADERS[name]) == 2])
def test_the_first_ranks_state_of_a_corpus_is_enough(name):
    loaders = [make() for make in LOADERS[name]]
    for loader in loaders:
        loader.load_state_dict(STORED[name][0]["state"])
    assert list(map(listed, loaders)) == [rank["left"] for rank in STORED[name]]


@pytest.mark.parametrize(("ranks", "size"), [(1, 3), (3, 4), (11, 9)])
def test_a_corpus_goes_on_with_other_ranks_and_batches_and_is_saved_again(ranks, size):
    states, batches = [rank["state"] for rank in STORED["mix"]], []
    for steps in (1, None):
        options = {"shuffle": True, "seed": 4, "uneven": "keep"}
        loaders = [NamedDataLoader(mix(), size, ranks=(r, ranks), **options) for r in range(ranks)]
        for loader in loaders:
            loader.load_state_dict(states)
        batches += [listed(itertools.islice(loader, steps)) for loader in loaders]
        states = [loader.state_dict() for loader in loaders]
    assert_is_the_rest("mix", batches)


@pytest.mark.parametrize(
    "other", [Shards(list(RECORDS)[1:], RECORDS.get, window=8), Shards(RECORDS, RECORDS.get)]
)
def test_other_files_or_another_window_are_refused(other):
    with pytest.raises(ValueError, match=r"list of files|shuffle window"):
        NamedDataLoader(other, 4, shuffle=True).load_state_dict(STORED["shards"][0]["state"])


def test_pickled_objects_open():
    pack, budget = pickle.loads(STORED["objects"]["options"])
    assert (pack, budget.total, budget.window) == (Pack("time", 8), 40, 6)
    saved = namedloader.load(io.BytesIO(STORED["objects"]["saved"]), weights_only=False)
    assert saved == {"list": SharedList(["a", "b"])}


def test_a_pickle_finds_a_moved_class_before_the_package_is_imported():
    source = "import pickle; print(pickle.loads(b'cnamedloader.data.shared_list\\nSharedList\\n.'))"
    assert run_python("-c", source) == "<class 'namedloader.SharedList'>\n"


@pytest.mark.parametrize("workers", [0, 1])
def test_a_mix_is_indexed_from_the_epoch_after_the_stored_one(workers):
    states = [each["state"] for each in STORED["mix of rows"]]
    for make, stored in zip(LOADERS["mix of rows"], STORED["mix of rows"], strict=True):
        loader, later, fresh = make(), make(), make()
        vars(loader).update(num_workers=workers, persistent_workers=workers > 0)
        loader.load_state_dict(states)
        batches = iter(loader)
        first = listed(itertools.islice(batches, 2))
        later.load_state_dict(loader.state_dict())
        assert first + listed(later) == first + listed(batches) == stored["left"]
        fresh.set_epoch(stored["state"]["epoch"] + 1)
        assert listed(loader) == listed(later) == listed(fresh)
