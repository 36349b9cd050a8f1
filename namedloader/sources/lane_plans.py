"""Chooses how each source is cut into groups, and into the runs that lanes take in turn."""

from __future__ import annotations

from ..state.lane_position import LanePlan, SourcePlan
from .corpus import Corpus
from .shard_files import Files

# Unless it has more workers, a rank has so many lanes, so that its batches do not depend on them.
LANES_FOR_A_RANK = 8
# Groups are made smaller rather than let more ranks than this read one file.
_MOST_RANKS_FOR_A_FILE = 4
# The large sources of a Mix share this many open files in each lane.
_OPEN_FILES = 64
# A map-style dataset is read in blocks. Samples that are packed are small, so more of those fit.
_BLOCK_ROWS, _PACKED_BLOCK_ROWS = 16, 64
_FEWEST_BLOCKS_FOR_A_LANE = 32


def lane_plan(
    corpus: Corpus,
    count: int,
    ranks: int,
    seed: int | None,
    *,
    shuffles: bool,
    run: int = 1,
    is_packed: bool = False,
) -> LanePlan:
    """:param run: how many samples a batch has, if that is fixed."""
    sources, is_in_order = {}, not (shuffles or corpus.names[0])
    large = sum(isinstance(s, Files) and len(s.paths) > s.interleave for s in corpus.sources)
    for name, source, length in zip(corpus.names, corpus.sources, corpus.lengths, strict=True):
        if not isinstance(source, Files):
            most = _PACKED_BLOCK_ROWS if is_packed else _BLOCK_ROWS
            block = min(max(length // (count * _FEWEST_BLOCKS_FOR_A_LANE), 1), most)
            sources[name] = SourcePlan(1, block, f"{length} samples")
            continue
        # Lanes that share one group have equal parts of the source, whatever its files hold.
        together = 1 if is_in_order else source.interleave
        if length > together:
            together = min(together, max(max(_OPEN_FILES, together) // max(large, 1), 1))
            together = together if shuffles else 1
        groups = max(-(-length // together), min(length, -(-ranks // _MOST_RANKS_FOR_A_FILE)))
        sources[name] = SourcePlan(groups, run if is_in_order else 1, source.identity)
    return LanePlan(count, ranks, seed, sources)
