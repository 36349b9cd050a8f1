"""A corpus under torchrun. As a script, this is one of its ranks."""

import itertools
import json
import sys
import time
import warnings
from pathlib import Path

import pytest
from corpora import ids, read_lines, write_files
from torch import distributed
from torch.distributed import checkpoint

from namedloader import NamedDataLoader, Shards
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
    for uneven, fewest in [("pad", len(ALL)), ("drop", len(ALL) - 16)]:
        batches = list(loader_of(folder, uneven=uneven))
        assert len(set(gathered(len(batches)))) == 1
        seen = list(itertools.chain(*gathered(counted(batches))))
        assert fewest <= len(seen) == len(set(seen))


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


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_two_ranks_go_on_from_one_and_one_from_two(tmp_path):
    write_files(tmp_path, LENGTHS, FIRST)
    checkpoint.save({"loader": loader_of(tmp_path)}, checkpoint_id=tmp_path / "fresh")
    seen = go_on(tmp_path, "fresh", "one", 7)
    run_python(*torchrun(), __file__, tmp_path)
    seen += json.loads((tmp_path / "seen").read_text())
    assert len(seen) == 4 * (7 + 2 * 9)
    assert sorted(seen + go_on(tmp_path, "two", "end", None)) == ALL


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    ranks_end_together(Path(sys.argv[1]))
    other_files_on_one_rank_are_caught(Path(sys.argv[1]))
    numbers = gathered(go_on(Path(sys.argv[1]), "one", "two", 9))
    if distributed.get_rank() == 0:
        Path(sys.argv[1], "seen").write_text(json.dumps(list(itertools.chain(*numbers))))
    distributed.destroy_process_group()
