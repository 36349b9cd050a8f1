"""The table from torch's functions and methods to their rules.

A rule takes the operation's arguments before it runs, with names already turned into positions,
and returns one of:

- a tuple of names for every output. A final `...` leaves the remaining dimensions unnamed.
- a list of such tuples, one for each output.
- None, when it is sure of no name.
- PLAIN, when the result should not become a NamedTensor.

Parameters of a rule that are listed in DIM_PARAMETERS accept names, so the signature alone says
where an operation takes a dimension.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..base import operand_names
from ..names import Names

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

PLAIN = "plain"
DIM_PARAMETERS = (
    "dim", "dims", "dim0", "dim1", "dim2", "axis", "axis0", "axis1",
    "dimension", "source", "destination", "start_dim", "end_dim",
)  # fmt: skip
_MOST_DIMS = 64
_KEEP_ORDER = ("same", "broadcast", "cast", "linear", "matmul", "add_product", "view", "reshape_as")
_NAMESPACES = {
    "torch": torch,
    "Tensor": torch.Tensor,
    "F": torch.nn.functional,
    "fft": torch.fft,
    "linalg": torch.linalg,
    "masked": torch.masked,
    "special": torch.special,
}


class Operation:
    def __init__(self, name: str, rule: Rule, *, in_place: bool, reads_sizes: bool) -> None:
        self.name = name
        self.rule = rule
        self.in_place = in_place
        # Unless it does, the rule's answer follows from names, Python arguments, and which
        # dimensions have size one.
        self.reads_sizes = reads_sizes
        self.is_subscript = name in ("__getitem__", "__setitem__")
        # Whether the names of each tensor among the arguments are all that counts of it.
        self.reads_only_names = not (reads_sizes or self.is_subscript)
        # Unless it does, the values of numbers among the arguments make no difference.
        self.reads_numbers = rule.__name__ not in ("same", "broadcast", "subscript", "assignment")
        # Whether a merged dimension can still be split afterwards: nothing moves along it.
        self.keeps_marks = rule.__name__ in _KEEP_ORDER
        self.dim_positions: tuple[int, ...] = ()
        self.dim_keywords: tuple[str, ...] = ()
        for i, parameter in enumerate(inspect.signature(rule).parameters.values()):
            if parameter.name in DIM_PARAMETERS:
                self.dim_keywords += (parameter.name,) + ("axis",) * (parameter.name == "dim")
                if parameter.kind is parameter.VAR_POSITIONAL:
                    self.dim_positions += tuple(range(i, i + _MOST_DIMS))
                elif parameter.kind is not parameter.KEYWORD_ONLY:
                    self.dim_positions += (i,)


OPERATIONS: dict[Any, Operation] = {}
METHODS: dict[str, Operation] = {}
FUNCTIONS: dict[tuple[Any, str], Operation] = {}
ABSENT: list[str] = []  # Listed in a rule, but not in this version of torch.


def rule(paths: str, *, reads_sizes: bool = False) -> Callable[[R], R]:
    """Register a rule for each operation in `paths`, and for its in-place and `_copy` forms.

    A bare name stands for both `torch.name` and `Tensor.name`.
    """

    def register(function: R) -> R:
        for path in paths.split():
            prefix, _, stem = path.rpartition(".")
            found = [
                _register(_NAMESPACES[namespace], name, function, reads_sizes)
                for namespace in ([prefix] if prefix else ["torch", "Tensor"])
                for name in (stem, f"{stem}_", f"{stem}_copy")
            ]
            if not any(found):
                ABSENT.append(path)
        return function

    return register


def _register(namespace: Any, name: str, function: Rule, reads_sizes: bool) -> bool:
    target = getattr(namespace, name, None)
    if inspect.isgetsetdescriptor(target):
        target, namespace = target.__get__, None
    if not callable(target) or isinstance(target, type):
        return False
    special = name.startswith("__")
    in_place = name.startswith(("__i", "__set")) and name != "__invert__" if special else False
    in_place = in_place or (not special and name.endswith("_"))
    operation = Operation(name, function, in_place=in_place, reads_sizes=reads_sizes)
    OPERATIONS[target] = operation
    if namespace is torch.Tensor:
        METHODS[name] = operation
    elif namespace is not None:
        FUNCTIONS[namespace, name] = operation
    return True


def same(input: Any, *_: Any, **__: Any) -> Names:
    """The commonest rule: each dimension of the result is that of the first argument."""
    return operand_names(input)


def same_along(input: Any, dim: Any = None, *_: Any, **__: Any) -> Names:
    return operand_names(input)
