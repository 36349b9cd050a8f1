"""Notices ranks that are not in the same epoch of the same data. No rank ever waits for this check.

After its first batch, each rank offers a description of its loop to the process group's store. The
store keeps the first offer, and a rank whose own description differs from that one raises.

The ranks find the same key without talking to each other. They have all issued the same number of
collectives when they come to the same point of a program. Loops that have no collective between
them are told apart by their order.
"""

from __future__ import annotations

import json
import weakref
from typing import TYPE_CHECKING

from .._torch_private import collectives_so_far
from ..plan.loader_plan import Plan
from ..schedule.ordering import Schedule
from ..state.position import Position
from .rank_store import store_of_attempt

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

CHECKED_STEPS = 16

_ADVICE = {
    "seed": "Give every rank the same seed=. Each batch still gets its own random numbers.",
    "length": "Give every rank the whole dataset, or pass ranks=(0, 1) if each has its own data.",
    "files": "Give every rank the same files, or pass ranks=(0, 1) if each has its own.",
    "epoch": "Call loader.set_epoch(epoch) on every rank before each epoch.",
    "batch size": "Give every rank the same batch_size.",
    "first batch": "Load the states that the ranks saved at one step, on every rank.",
    "order": "Give every rank the same files, and a sampler that gives the whole epoch in the same "
    "order. Seed any generator alike on every rank, and call set_epoch on every rank.",
}

# By group: its counts of collectives at the latest loop, and the loops that began at those counts.
_loops = weakref.WeakKeyDictionary["ProcessGroup", tuple[str, list[str]]]()


class RankCheck:
    """Checks one loop. `position` is where that loop begins."""

    def __init__(
        self, group: ProcessGroup, plan: Plan, schedule: Schedule, position: Position
    ) -> None:
        self._group, self._plan, self._schedule, self._position = group, plan, schedule, position
        self._key: str | None = None

    def _described(self) -> dict[str, object]:
        ordering, position = self._plan.ordering, self._position
        if not ordering.is_dealt:  # A stream that divides itself may have its own seed and length.
            return {"epoch": position.seeds.epoch}
        always = self._schedule.fingerprint().always
        return {
            "seed": ordering.order_seed,
            "length": always.get("length", always.get("source_lengths")),
            "files": list(self._plan.source.file_digests.values()),
            "epoch": position.seeds.epoch,
            "batch size": self._plan.batching.batch_size,
            "first batch": position.order.taken if self._plan.source.is_indexed else None,
            "order": self._schedule.order_digest(),
        }

    def check(self) -> None:
        """Call before each of the first steps, but not before a batch that a peek may take."""
        store = store_of_attempt(self._group, "loop")
        if self._key is None:
            mine = self._described()
            self._key = key = _key_of(self._group, json.dumps(mine))
            rank = self._plan.ordering.ranks.rank
            other, theirs = json.loads(store.compare_set(key, "", json.dumps([rank, mine])))
            for name in (name for name in mine if mine[name] != theirs.get(name)):
                values = f": {theirs.get(name)} and {mine[name]}" * (name != "order")
                fault = f"ranks {other} and {rank} differ in their {name}{values}"
                store.set(
                    f"{key}/error", f"{fault}, so their shares would overlap. {_ADVICE[name]}"
                )
                break
        if store.check([f"{self._key}/error"]):
            raise RuntimeError(store.get(f"{self._key}/error").decode())


def _key_of(group: ProcessGroup, description: str) -> str:
    counts = collectives_so_far(group)
    earlier_counts, loops = _loops.get(group, ("", []))
    loops = loops if counts == earlier_counts else []
    if description not in loops[-1:]:  # One rank may have begun this very loop before, alone.
        loops.append(description)
    _loops[group] = counts, loops
    return f"{counts}/{len(loops)}"
