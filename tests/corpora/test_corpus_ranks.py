"""A corpus under torchrun. As a script, this is one of its ranks."""

import itertools
import json
import sys
import time
import warnings
from pathlib import Path

import pytest
from corpora import ids, numbered, read_lines, write_files
from torch import distributed
from torch.distributed import checkpoint

from namedloader import Mix, NamedDataLoader, Shards
from support import run_python, torchrun

LENGTHS = [150, 3, 0, 77, 20]
FIRST = 1000
ALL = list(range(FIRST, FIRST + sum(LENGTHS)))


def loader_of(folder, files=slice(None), **options):
    corpus = Shards(sorted(folder.glob("*.jsonl"))[files], read_lines, window=8)
    return NamedDataLoader(corpus, 4, shuffle=True, ranks="auto", index="at", **options)


def gathered(value):
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def counted(batches):
    """Without filler."""
    return ids(batch for batch in batches if batch["at"][0] >= 0)


def ranks_end_together(folder):
    step = 4 * distributed.get_world_size()
    # One made-up file has most records, and another rank's files have none.
    for make in (loader_of, unequal_loader):
        for uneven, fewest in [("split", len(ALL)), ("drop", len(ALL) - step + 1)]:
            batches = list(make(folder, uneven=uneven))
            (steps,) = set(gathered(len(batches)))
            seen = list(itertools.chain(*gathered(counted(batches))))
            assert fewest <= len(seen) == len(set(seen)) > (steps - 2) * step
            assert sum(len(b["at"]) < 4 for b in batches if b["at"][0] >= 0) <= 1


def unequal_loader(folder, **options):
    corpus = numbered([227, *[1] * 23], FIRST, transform=lambda number: {"id": number})
    return NamedDataLoader(corpus, 4, ranks="auto", index="at", **options)


def a_state_from_within_the_trading_loses_nothing(folder):
    first, later = unequal_loader(folder), unequal_loader(folder)
    seen = counted(itertools.islice(first, 20))
    states = gathered(first.state_dict())
    with pytest.raises(ValueError, match="Load all ranks' states"):
        later.load_state_dict(states[distributed.get_rank() - 1])
    later.load_state_dict(states)
    assert sorted(itertools.chain(*gathered(seen + counted(later)))) == ALL


def with_a_new_source(folder):
    """Three ranks go on from the checkpoint of two, with other batches and one more source."""
    ranks = distributed.get_world_size()
    sources = {"old": (Shards(folder / "*.jsonl", window=8), 1)}
    sources |= {"new": ([{"id": number} for number in range(900)], 1)} if ranks == 3 else {}
    loader = NamedDataLoader(Mix(sources), 1 + ranks, True, num_workers=1, ranks="auto", index="at")
    if ranks == 3:
        checkpoint.load({"loader": loader}, checkpoint_id=folder / "mixed")
    seen = gathered(counted(itertools.islice(loader, 11 if ranks == 2 else None)))
    if ranks == 2:
        checkpoint.save({"loader": loader}, checkpoint_id=folder / "mixed")
    if distributed.get_rank() == 0:
        (folder / f"mixed on {ranks}").write_text(json.dumps(seen))


def other_files_on_one_rank_are_caught(folder):
    with pytest.raises(RuntimeError, match=r"differ in their order.*the same files"):
        for _ in loader_of(folder, slice(distributed.get_rank(), None), uneven="keep"):
            time.sleep(0.1)  # The rank that began first hears of the difference in a later step.


def go_on(folder, source, target, steps):
    """Return what this rank gets between two distributed checkpoints."""
    loader = loader_of(folder)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the state lacks")
        checkpoint.load({"loader": loader}, checkpoint_id=folder / source)
        batches = list(itertools.islice(loader, steps))
    checkpoint.save({"loader": loader}, checkpoint_id=folder / target)
    return counted(batches)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_two_ranks_go_on_from_one_and_one_from_two(tmp_path):
    write_files(tmp_path, LENGTHS, FIRST)
    checkpoint.save({"loader": loader_of(tmp_path)}, checkpoint_id=tmp_path / "fresh")
    seen = go_on(tmp_path, "fresh", "one", 7)
    run_python(*torchrun(), __file__, tmp_path)
    seen += json.loads((tmp_path / "seen").read_text())
    assert len(seen) == 4 * (7 + 2 * 9)
    assert sorted(seen + go_on(tmp_path, "two", "end", None)) == ALL


@pytest.mark.slow
def test_three_ranks_go_on_from_two_with_a_new_source(tmp_path):
    write_files(tmp_path, LENGTHS, FIRST)
    for ranks in (2, 3):
        run_python(*torchrun(ranks), __file__, tmp_path, "with a new source")
    before, after = (json.loads((tmp_path / f"mixed on {n}").read_text()) for n in (2, 3))
    seen = list(itertools.chain(*before, *after))
    assert len(seen) == len(set(seen))
    assert sorted(number for number in seen if number >= FIRST) == ALL
    assert all(sum(number < FIRST for number in own) > 50 for own in after)


def main(folder, *is_mixed):
    if is_mixed:
        return with_a_new_source(folder)
    ranks_end_together(folder)
    a_state_from_within_the_trading_loses_nothing(folder)
    other_files_on_one_rank_are_caught(folder)
    numbers = gathered(go_on(folder, "one", "two", 9))
    if distributed.get_rank() == 0:
        (folder / "seen").write_text(json.dumps(list(itertools.chain(*numbers))))


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    main(Path(sys.argv[1]), *sys.argv[2:])
    distributed.destroy_process_group()
