"""Random generators: deriving seeds, seeding the global ones, and keeping a saved copy of them."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Container, Iterator

from .accessors import GLOBALS, SavedAttributes


def derived(*parts: object) -> int:
    """A seed of 63 bits that depends on every part, and on nothing else."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@contextlib.contextmanager
def preserving_globals(exempt: Container[str] = ()) -> Iterator[None]:
    """Undo what the block does to the global generators, but for those in `exempt` by its end."""
    before = GLOBALS.read(GLOBALS)
    try:
        yield
    finally:
        GLOBALS.write({name: state for name, state in before.items() if name not in exempt})


class SavedGlobalRng:
    """The global generators as they were in the run that has been resumed.

    The loader draws from these, and leaves the real ones alone. Once the program uses or seeds a
    real one, the same happened in the earlier run, and so the loader goes back to it.
    """

    def __init__(self) -> None:
        self._ours: SavedAttributes = {}
        self._theirs: SavedAttributes = {}

    def adopt(self, readings: SavedAttributes) -> None:
        self._theirs = GLOBALS.read(readings)
        self._ours = {n: readings[n] for n, theirs in self._theirs.items() if theirs != readings[n]}

    def __bool__(self) -> bool:
        return bool(self._ours)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        ours = {n: state for n, state in self._ours.items() if GLOBALS[n].get() == self._theirs[n]}
        self._ours = {}  # A nested use then does nothing.
        try:
            GLOBALS.write(ours)
            yield
        finally:
            self._ours = GLOBALS.read(ours)
            GLOBALS.write({name: self._theirs[name] for name in ours})

    @contextlib.contextmanager
    def loading_dataset(self) -> Iterator[None]:
        """If the dataset's own state sets a real generator, give that the saved value instead.

        The saved one is later: it includes what the loop and the loader drew after the last batch.
        """
        with self.in_use():
            saved = GLOBALS.read(self._theirs)
        before = GLOBALS.peek(saved)
        yield
        for name in GLOBALS.changed_since(before):
            GLOBALS[name].set(saved[name])
            self._ours.pop(name, None)
