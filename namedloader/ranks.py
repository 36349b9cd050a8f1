"""Which rank this process is, and what `ranks=` means."""

from __future__ import annotations

import numbers
import os
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from torch import distributed
from torch.distributed.device_mesh import DeviceMesh

if TYPE_CHECKING:  # A build of torch may have no torch.distributed.
    from torch.distributed import ProcessGroup

RanksOption: TypeAlias = "Literal['auto'] | ProcessGroup | DeviceMesh | tuple[int, int] | None"
Uneven = Literal["split", "pad", "drop", "keep"]

# Far more than any job has. Beyond it, one step over a foreign sampler would seem to hang.
_MOST_RANKS = 2**31


class Ranks(NamedTuple):
    """A process's place among those of a distributed run."""

    rank: int
    world_size: int

    def of(self, count: int) -> range:
        """Return which of `count` lanes or batches are this rank's. Ranks divide all things so."""
        return range(self.rank, count, self.world_size)


ALONE = Ranks(0, 1)


def _has_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def process_group() -> Ranks:
    return Ranks(distributed.get_rank(), distributed.get_world_size()) if _has_group() else ALONE


def global_ranks() -> Ranks:
    """The process group's, or before there is one the launcher's."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    group = process_group()
    is_launched = group.world_size == 1 and rank.isdigit() and size.isdigit()
    return Ranks(int(rank), int(size)) if is_launched else group


def resolved(option: RanksOption) -> tuple[Ranks, ProcessGroup | None]:
    """This process's place among the ranks that divide the data, and their group if one is known.

    It is asked anew each time, since a loader may be made before the process group is.
    """
    if option is None:
        return global_ranks(), None
    if isinstance(option, (str, tuple)):
        ranks = global_ranks() if isinstance(option, str) else Ranks(*option)
        is_world = _has_group() and ranks == process_group()
        return ranks, distributed.group.WORLD if is_world else None
    group = option.get_group() if isinstance(option, DeviceMesh) else option
    return Ranks(group.rank(), group.size()), group


def validated_ranks(option: object) -> RanksOption:
    if option is None or (isinstance(option, str) and option == "auto"):
        return option  # type: ignore[return-value]
    if isinstance(option, DeviceMesh):
        if option.ndim != 1:
            raise ValueError(
                f"ranks= takes a mesh of one dimension, but this one has {option.ndim}. Pass the "
                "data-parallel one, as in mesh['dp']."
            )
        return option
    if distributed.is_available() and isinstance(option, distributed.ProcessGroup):
        return option
    is_pair = isinstance(option, (tuple, list)) and len(option) == 2
    pair = [n for n in option if isinstance(n, numbers.Integral)] if is_pair else []  # type: ignore[attr-defined]
    if len(pair) != 2:
        raise (ValueError if isinstance(option, str) else TypeError)(
            "ranks= takes 'auto', a process group that this process is in, a DeviceMesh or "
            f"(rank, count), not {option!r}."
        )
    rank, count = map(int, pair)
    if not 0 <= rank < count <= _MOST_RANKS:
        raise ValueError(f"ranks=(rank, count) needs 0 <= rank < count <= 2**31, not {option!r}.")
    return rank, count
