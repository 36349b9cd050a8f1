"""Seeds the generators that a dataset holds itself, and MONAI's and Albumentations' transforms.

Their `set_random_state` gives a transform new generators. Any other generator is seeded in place.
Everything is put back after each batch, so what is seeded, and how, never depends on the batches
that came before.
"""

from __future__ import annotations

import bisect
import contextlib
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from ..rng.accessors import Generator, generator_accessor, is_generator
from ..rng.generators import derived
from ..rng.own import reseed, restorer
from .inspection import Found, has_method
from .search import reachable
from .wrappers import Wrapper, inner_indices, with_members

_GENERATORS = ("R", "random_generator", "py_random")


def _monai_class() -> type | tuple[()]:
    return getattr(sys.modules.get("monai.transforms"), "Randomizable", ())


def _classes() -> tuple[type, ...]:
    """Return the transform classes of the libraries that the program has imported."""
    module = sys.modules.get("albumentations")
    found = [_monai_class(), *(getattr(module, n, ()) for n in ("BasicTransform", "BaseCompose"))]
    return tuple(cls for cls in found if isinstance(cls, type))


def transforms_among(found: Iterable[Found]) -> list[Found]:
    """Streams are not reseeded, because all workers may rely on shuffling alike before they
    shard."""
    classes = _classes()
    return [
        (path, value)
        for path, value in found
        if issubclass(type(value), classes)
        and not issubclass(type(value), IterableDataset)
        and has_method(value, "set_random_state")
    ]


def generators_of(transform: object) -> list[Found]:
    """Until they are seeded, MONAI's transforms share a generator that belongs to their class."""
    found = [(f".{name}", getattr(transform, name, None)) for name in _GENERATORS]
    return [(step, value) for step, value in found if is_generator(value)]


def _identities(transform: object) -> list[int]:
    return [id(generator) for _, generator in generators_of(transform)]


def _states(transform: Any) -> tuple[object, ...]:
    generators: list[Any] = [generator for _, generator in generators_of(transform)]
    return tuple(generator_accessor(generator).peek() for generator in generators)


def _seed(transform: Any, seed: int) -> None:
    if issubclass(type(transform), _monai_class()):
        transform.set_random_state(seed=seed % 2**31)
    else:
        # Its set_random_seed() gives every part the same numbers, so that all fire together.
        transform.set_random_state(np.random.default_rng(seed), random.Random(seed))


@contextlib.contextmanager
def _restoring(transforms: Iterable[object]) -> Iterator[Callable[[], None]]:
    """Put back each attribute that seeding sets, since a transform may keep its generators under
    any name. Call the yielded function once the seeding is done, and later changes are kept."""
    scopes = [(vars(transform), dict(vars(transform))) for transform in transforms]
    seeded: list[tuple[dict[str, Any], dict[str, Any], str]] = []

    def note_changes() -> None:
        seeded[:] = [
            (scope, before, name)
            for scope, before in scopes
            for name, value in scope.items()
            if name not in before or before[name] is not value
        ]

    try:
        yield note_changes
    finally:
        if not seeded:
            note_changes()
        for scope, before, name in seeded:
            if name in before:
                scope[name] = before[name]
            else:
                scope.pop(name, None)


class _Plan:
    """What must be seeded in one dataset, each with the name that its seed is from."""

    def __init__(self, roots: Iterable[Found]) -> None:
        everything = list(reachable(roots, through_code=True))
        found = transforms_among(everything)
        self.generators = _own_generators(everything, found)
        self.transforms = [transform for _, transform in found]
        self.outermost: list[Found] = []
        before = [(_identities(each), _states(each)) for each in self.transforms]
        firsts: dict[object, tuple[list[int], str]] = {}
        uses = Counter[str]()  # The closures of two functions may use one name.
        with _restoring(self.transforms):
            for (path, transform), (identities, states) in zip(found, before, strict=True):
                if _identities(transform) == identities:  # No outer one has passed its seed on.
                    uses[path] += 1
                    own = f"{path} {uses[path]}"
                    # Two that were seeded alike, for an image and its mask, must stay in step.
                    theirs, name = firsts.setdefault(states, (identities, own))
                    self.outermost.append((own if theirs == identities else name, transform))
                    _seed(transform, 0)

    def seed(self, seed: int) -> None:
        for name, transform in self.outermost:
            _seed(transform, derived(seed, name))
        for name, generator in self.generators:
            reseed(generator, derived(seed, name))


def _own_generators(
    everything: list[Found], transforms: list[Found]
) -> list[tuple[str, Generator]]:
    """Streams are not reseeded, because all workers may have to shuffle alike and then shard."""
    left_out = {id(each) for _, transform in transforms for _, each in generators_of(transform)}
    streams = tuple(f"{path}." for path, each in everything if _is_users_stream(each))
    names, found, uses = dict[object, str](), list[tuple[str, Generator]](), Counter[str]()
    for path, value in everything:
        if is_generator(value) and id(value) not in left_out and not path.startswith(streams):
            with contextlib.suppress(Exception):  # A subclass may have no state to give.
                uses[path] += 1
                # Two that were seeded alike, for an image and its mask, must stay in step.
                state = generator_accessor(value).peek()
                found.append((names.setdefault(state, f"{path} {uses[path]}"), value))
    return found


def _is_users_stream(value: object) -> bool:
    return issubclass(type(value), IterableDataset) and not issubclass(type(value), Wrapper)


class TransformSeeder:
    """Seeds the transforms and generators that a batch can meet.

    :param functions: what else runs under the batch's seed, each with its name.
    """

    def __init__(self, dataset: object, functions: Sequence[Found] = ()) -> None:
        self._dataset, self._functions = dataset, functions
        self.forget()

    def forget(self) -> None:
        """A dataset may have other transforms in another epoch."""
        self._plans: dict[str, _Plan] = {}
        self._whole: _Plan | None = None

    def _everything(self) -> _Plan:
        if self._whole is None:
            self._whole = _Plan([*with_members("dataset", self._dataset), *self._functions])
        return self._whole

    def is_needed(self) -> bool:
        whole = self._whole or self._everything()
        return bool(whole.transforms or whole.generators)

    def finds_more(self) -> bool:
        """Search again, and return whether there is more to seed than there was."""
        before = self._everything()
        self.forget()
        now = self._everything()
        return len(now.transforms + now.generators) > len(before.transforms + before.generators)

    def generators(self) -> list[Generator]:
        """Return every generator that would be seeded, as it is now."""
        whole = self._everything()
        theirs = [pair for each in whole.transforms for pair in generators_of(each)]
        return [each for _, each in (*whole.generators, *theirs) if is_generator(each)]

    def seed_for_good(self, seed: int) -> None:
        self._everything().seed(seed)

    @contextlib.contextmanager
    def seeding(self, seed: int, indices: object = None) -> Iterator[None]:
        if not self.is_needed():
            yield
            return
        plans = [self._plan("functions", self._functions)]
        for path, part in _parts_read("dataset", self._dataset, indices):
            plans.append(self._plan(path, with_members(path, part)))
        restorers = [restorer(generator) for plan in plans for _, generator in plan.generators]
        try:
            with _restoring(each for plan in plans for each in plan.transforms) as note_changes:
                for plan in plans:
                    plan.seed(seed)
                note_changes()
                yield
        finally:
            for restore in restorers:
                restore()

    def _plan(self, key: str, roots: Iterable[Found]) -> _Plan:
        if key not in self._plans:
            self._plans[key] = _Plan(roots)
        return self._plans[key]


def _parts_read(path: str, dataset: Any, indices: Any) -> Iterator[Found]:
    """Seeding all of a thousand joined datasets would take longer than making the batch."""
    if type(dataset) is Subset and type(indices) is list and indices:
        yield from _parts_read(
            f"{path}.dataset", dataset.dataset, inner_indices([dataset], indices)
        )
    elif vars(type(dataset)).get("_keeps_indices"):  # This is true of Cached, not of a subclass.
        yield f"{path}.transform", dataset.transform
        yield from _parts_read(f"{path}.dataset", dataset.dataset, indices)
    elif type(dataset) is ConcatDataset and _are_rows(indices, len(dataset)):
        starts, rows = [0, *dataset.cumulative_sizes], dict[int, list[int]]()
        for index in map(int, indices):
            at = bisect.bisect_right(starts, index) - 1
            rows.setdefault(at, []).append(index - starts[at])
        for at in sorted(rows):
            yield from _parts_read(f"{path}.datasets[{at}]", dataset.datasets[at], rows[at])
    else:
        yield path, dataset


def _are_rows(indices: object, length: int) -> bool:
    return type(indices) is list and all(
        isinstance(index, (int, np.integer)) and 0 <= index < length for index in indices
    )
