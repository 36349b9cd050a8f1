"""Writes the stub of NamedTensor's methods from the table of rules. Run it after a change."""

import inspect
from pathlib import Path

from torch import Tensor

from namedloader import NamedTensor
from namedloader.tensor.rules.table import METHODS, OPERATIONS

STUB = Path(__file__).parent.parent / "namedloader" / "tensor" / "signatures.pyi"

HEADER = """\
# Written by tools/write_stub.py from the table of rules. Do not edit.
# mypy: disable-error-code="override, overload-overlap, assignment, misc"
# pyright: reportIncompatibleMethodOverride=false, reportIncompatibleVariableOverride=false
# pyright: reportOverlappingOverload=false

from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar, overload

from torch import Tensor
from typing_extensions import NamedTuple, Self

from .base import HasNames

_T = TypeVar("_T")
_Dim = int | str
_Flag = bool  # Within the class, `bool` is a method.

class _Picked(NamedTuple, Generic[_T]):
    values: _T
    indices: _T

class _Range(NamedTuple, Generic[_T]):
    min: _T
    max: _T

class TakesNames(HasNames):
    def __iter__(self) -> Iterator[Self]: ...
"""
ANYTHING = "*args: Any, **kwargs: Any"
RETURNS = {
    "_Picked[Self]": "cummax cummin kthvalue mode sort topk",
    "_Range[Self]": "aminmax",
    "tuple[Self, ...]": """
        chunk dsplit hsplit split split_with_sizes tensor_split unbind unsafe_chunk unsafe_split
        unsafe_split_with_sizes vsplit
    """,
    "None": "__setitem__",
}
# What these return depends on their arguments in ways that torch's own stubs describe no better,
# and they take no name. So they keep those stubs.
AS_IN_TORCH = "frexp geqrf lu qr slogdet svd triangular_solve type".split()  # noqa: SIM905
VARYING = {
    "unique": [(ANYTHING, "Any")],
    "unique_consecutive": [(ANYTHING, "Any")],
    **dict.fromkeys(
        ["max", "min", "median", "nanmedian"],
        (
            ("", "Self"),
            ("other: Tensor", "Self"),
            ("dim: _Dim, keepdim: _Flag = ...", "_Picked[Self]"),
        ),
    ),
}
# Not in every torch that is supported, or of no use to a type checker.
LEFT_OUT = {"hash_tensor", "__div__", "__idiv__", "__rdiv__", "resize", "resize_as"}


def signatures(name):
    returned = next((kind for kind, names in RETURNS.items() if name in names.split()), "Self")
    if name in VARYING:
        return VARYING[name]
    # A dimension is the one argument whose type differs from torch's.
    if name in ("sum", "mean", "nansum", "nanmean", "amax", "amin", "logsumexp"):
        return [
            ("dim: _Dim | Sequence[_Dim] | None = ..., keepdim: _Flag = ..., **kwargs: Any", "Self")
        ]
    return [(ANYTHING, returned)]


def stub():
    lines = []
    for name in sorted(vars(Tensor.__base__)):
        member = getattr(Tensor, name)
        if inspect.isgetsetdescriptor(member) and member.__get__ in OPERATIONS and name != "data":
            lines += ["@property", f"def {name}(self) -> Self: ..."]
    own = {name for name, member in vars(NamedTensor).items() if "methods.py" not in _file(member)}
    for name in sorted(METHODS.keys() - own - LEFT_OUT - set(AS_IN_TORCH)):
        forms = signatures(name)
        for parameters, returned in forms:
            lines += ["@overload"] * (len(forms) > 1)
            lines.append(
                f"def {name}({', '.join(filter(None, ['self', parameters]))}) -> {returned}: ..."
            )
    return HEADER + "".join(f"    {line}\n" for line in lines)


def _file(member):
    return getattr(getattr(member, "__code__", None), "co_filename", "")


if __name__ == "__main__":
    STUB.write_text(stub())
