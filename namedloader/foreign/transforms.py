"""Seeds MONAI's and Albumentations' transforms, which hold generators of their own.

Their `set_random_state` gives a transform new generators. The old ones are put back after each
batch, so what is seeded, and how, never depends on the batches that came before.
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

from ..rng.accessors import generator_accessor, is_generator
from ..rng.generators import derived
from .inspection import Found, has_method
from .search import reachable
from .wrappers import inner_indices, with_members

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
    """Which transforms of one dataset must be seeded, each with the name that its seed is from."""

    def __init__(self, roots: Iterable[Found]) -> None:
        found = transforms_among(reachable(roots, through_code=True))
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


class TransformSeeder:
    """Seeds the transforms that a batch can meet.

    :param functions: what else runs under the batch's seed, each with its name.
    """

    def __init__(self, dataset: object, functions: Sequence[Found] = ()) -> None:
        self._dataset, self._functions = dataset, functions
        self._plans: dict[str, _Plan] = {}

    def forget(self) -> None:
        """A dataset may have other transforms in another epoch."""
        self._plans = {}

    @staticmethod
    def is_needed() -> bool:
        return "monai.transforms" in sys.modules or "albumentations" in sys.modules

    def has_transforms(self) -> bool:
        whole = with_members("dataset", self._dataset)
        return self.is_needed() and bool(self._plan("dataset", whole).transforms)

    @contextlib.contextmanager
    def seeding(self, seed: int, indices: object = None) -> Iterator[None]:
        if not self.is_needed():
            yield
            return
        plans = [self._plan("functions", self._functions)]
        for path, part in _parts_read("dataset", self._dataset, indices):
            plans.append(self._plan(path, with_members(path, part)))
        with _restoring(each for plan in plans for each in plan.transforms) as note_changes:
            for plan in plans:
                for name, transform in plan.outermost:
                    _seed(transform, derived(seed, name))
            note_changes()
            yield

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
