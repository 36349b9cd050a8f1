"""Which form the majority of a field has, and how another differs from it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping

import torch

from .measure import Form
from .results import FindingKind
from .tally import is_rare

Difference = tuple[FindingKind, str]


def layout_of(form: Form) -> Hashable:
    """Equal for forms whose dimensions the loader can pair."""
    return tuple(form.names[at] for at in by_name(form))


def by_name(form: Form) -> list[int]:
    """The dimensions, in an order that does not depend on the sample's if names tell them apart."""
    names, places = form.names, list(range(len(form.names)))
    return places if names.count(None) > 1 else sorted(places, key=lambda at: names[at] or "")


def is_inexact(form: Form) -> bool:
    return form.dtype is not None and (form.dtype.is_floating_point or form.dtype.is_complex)


def usual_form(counts: Mapping[Form, int]) -> Form:
    """Each trait is decided among the samples that agree on those before it."""
    forms = {form: n for form, n in counts.items() if form.category not in ("empty", "none")}
    forms = forms or dict(counts)
    traits: list[Callable[[Form], Hashable]] = [
        lambda form: form.category,
        lambda form: len(form.names),
        layout_of,
        lambda form: form.dtype,
        lambda form: form,
    ]
    for trait in traits:
        votes = Counter[Hashable]()
        for form, count in forms.items():
            votes[trait(form)] += count
        winner = votes.most_common(1)[0][0]
        forms = {form: count for form, count in forms.items() if trait(form) == winner}
    (usual,) = forms
    floats = [form for form in counts if _is_python_float(form) and form.names == usual.names]
    if usual.dtype is torch.int64 and _is_python(usual) and floats:
        # JSON writes a float that happens to be whole as an integer.
        return usual if is_rare(counts[floats[0]], sum(counts.values())) else floats[0]
    return usual


def _is_python(form: Form) -> bool:
    return form.category == "numbers" or form.type in ("int", "float")


def _is_python_float(form: Form) -> bool:
    return _is_python(form) and is_inexact(form)


def is_uneven_list(counts: Mapping[Form, int]) -> bool:
    """Whether it is a list of lists that make an array in some samples only, as polygons do."""
    regular, uneven = (
        sum(count for form, count in counts.items() if form.category == category)
        for category in ("numbers", "sequence")
    )
    return regular > 0 and not is_rare(uneven, regular + uneven)


def differences(counts: Mapping[Form, int]) -> dict[Form, Difference]:
    usual, total = usual_form(counts), sum(counts.values())
    turned = sum(n for form, n in counts.items() if form.names != usual.names)
    lists = ("numbers", "sequence", "empty") if is_uneven_list(counts) else ()
    found = {
        form: _difference(form, usual, is_rare(turned, total))
        for form in counts
        if form.category not in lists
    }
    return {form: difference for form, difference in found.items() if difference is not None}


def _difference(form: Form, usual: Form, is_turning_rare: bool) -> Difference | None:
    if form.category == "empty" and usual.names and usual.category != "text":
        return None
    if form.category != usual.category:
        if form.category == "none":
            return "none", "is None"
        if form.type == usual.type:
            return "type", f"is a {form.type} with other contents than most have"
        return "type", f"has type {form.type}, but most have {usual.type}"
    if len(form.names) != len(usual.names):
        return "dimensions", f"has {len(form.names)} dimensions, but most have {len(usual.names)}"
    if layout_of(form) != layout_of(usual):
        return "names", f"has names {form.names}, but most have {usual.names}"
    is_whole_float = _is_python_float(usual) and _is_python(form) and form.dtype is torch.int64
    if form.dtype != usual.dtype and not is_whole_float:
        return "dtype", f"has dtype {form.dtype}, but most have {usual.dtype}"
    if form.names != usual.names and is_turning_rare:
        return "order", f"has names {form.names}, which the loader aligns to {usual.names}"
    return None
