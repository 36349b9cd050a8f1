"""Runs one operation on named tensors: resolve names, apply the rule, call torch, name the result.

Rules run before the operation, so a conflict leaves in-place targets untouched. A rule that cannot
read its arguments gives no names, and leaves any complaint about them to torch. Dynamo traces this
module, so it keeps to plain Python.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch_private import (
    PARAMETER_FLAG,
    allow_in_compiled_graphs,
    changes_geometry,
    is_export_input_query,
    is_fake,
    no_torch_function,
    run_while_tracing,
    subclasses_disabled,
)
from . import exporting, native
from .base import HasNames, adopt, alias, as_named, is_adoptable, operand_names
from .merging import without_marks
from .names import Names, NamingError, blank, firm, position, unified, visible, without_repeats
from .rules import OPERATIONS, PLAIN, Operation

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Native:
    """Set by `compat.enable()`, for what native names did and we otherwise do not."""

    is_imitated = False


class Dims(NamedTuple):
    """The positions that take the place of names among the arguments."""

    args: tuple[tuple[int, object], ...]
    kwargs: Kwargs

    def applied(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        items = [*args]
        for i, dim in self.args:
            items[i] = dim
        return tuple(items), {**kwargs, **self.kwargs} if self.kwargs else kwargs


class Plan(NamedTuple):
    dims: Dims | None
    answer: Any  # The rule's.
    names: Names | None  # Those of the one new tensor that it returns, in the usual case.


_NUMPY_KEYWORDS = {
    "axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input", "x2": "other",
}  # fmt: skip


def dispatch(cls: type[HasNames], func: Any, types: Any, args: Args, kwargs: Kwargs) -> Any:
    for other in types:
        if issubclass(other, HasNames):
            cls = other if issubclass(other, cls) else cls
        elif other is not Tensor and other.__torch_function__ is not no_torch_function:
            return _hand_over(func, args, kwargs)
    operation = _traced_operation(func) if is_dynamo_compiling() else OPERATIONS.get(func)
    with subclasses_disabled():
        if operation is None:
            return _run_without_rule(cls, func, args, kwargs)
        if operation.is_subscript and isinstance(args[1], dict):
            args = (args[0], subscript(operand_names(args[0]), args[1]), *args[2:])
        if native.AVAILABLE and not is_dynamo_compiling():
            args = converted(args, lambda tensor: _from_native(cls, tensor))
        return run(cls, operation, func, args, kwargs, plan(operation, args, kwargs))


def subscript(names: Names, by_name: dict[str, object]) -> tuple[object, ...]:
    chosen = {position(names, name): item for name, item in by_name.items()}
    return tuple([chosen.get(i, slice(None)) for i in range(len(names))])


_TRACED: dict[str, Operation] = {str(id(known)): known for known in OPERATIONS.values()}


def _traced_operation(func: Any) -> Operation | None:
    """Looks up by string, since Dynamo cannot guard a dict keyed by Python functions."""
    key = _prepare_tracing(func)
    return _TRACED[key] if key else None


@run_while_tracing
def _prepare_tracing(func: Any) -> str:
    classes: list[type] = [HasNames]
    for known in classes:
        classes.extend(known.__subclasses__())
    allow_in_compiled_graphs(classes)
    if getattr(func, "__module__", None) == "_operator":  # As strict export hands over `x * 2`.
        func = getattr(Tensor, f"__{func.__name__.rstrip('_')}__", None)
    if func not in OPERATIONS:  # Dynamo may hand over a method without its decorator.
        func = getattr(Tensor, getattr(func, "__name__", ""), None) if is_method(func) else None
    return str(id(OPERATIONS[func])) if func in OPERATIONS else ""


def is_method(func: Any) -> bool:
    return str(getattr(func, "__qualname__", "")).startswith(("Tensor.", "TensorBase."))


def plan(operation: Operation, args: Args, kwargs: Kwargs) -> Plan:
    """Call with subclasses disabled."""
    dims = _dims(operation, args, kwargs) if operation.dim_keywords else None
    if dims is not None:
        args, kwargs = dims.applied(args, kwargs)
    answer = infer(operation, args, kwargs)
    answer = answer if operation.keeps_marks else without_marks(answer)
    is_whole = type(answer) is tuple and not (answer and answer[-1] is Ellipsis)
    is_usual = is_whole and not operation.in_place and kwargs.get("out") is None
    return Plan(dims, answer, without_repeats(answer) if is_usual else None)


def run(
    cls: type[HasNames], operation: Operation, func: Any, args: Args, kwargs: Kwargs, plan: Plan
) -> Any:
    """Call with subclasses disabled."""
    if plan.dims is not None:
        args, kwargs = plan.dims.applied(args, kwargs)
    names = plan.answer
    out = kwargs.get("out")
    if out is not None:
        return _run_into(cls, out, names, func, args, kwargs)
    if operation.in_place:
        return _run_in_place(cls, names, func, args, kwargs)
    if is_dynamo_compiling():
        # Dynamo would dispatch again from within a function that is written in Python.
        plain_args, plain_kwargs = _without_names(args, kwargs)
        result = func(*plain_args, **plain_kwargs)
    else:
        result = func(*args, **kwargs)
    if isinstance(names, str) and names == PLAIN:
        return result
    return named_result(cls, result, names, tensors_in(args, kwargs))


def resolved(operation: Operation, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments with each dimension's name replaced by its position."""
    dims = _dims(operation, args, kwargs)
    return (args, kwargs) if dims is None else dims.applied(args, kwargs)


def _dims(operation: Operation, args: Args, kwargs: Kwargs) -> Dims | None:
    subject = args[0] if args else kwargs.get("input", kwargs.get("tensors"))
    places = [
        i for i, arg in enumerate(args) if i in operation.dim_positions and mentions_name(arg)
    ]
    keys = [
        k for k, value in kwargs.items() if k in operation.dim_keywords and mentions_name(value)
    ]
    if not (places or keys):
        return None
    by_place = tuple([(i, _positions(subject, args[i])) for i in places])
    return Dims(by_place, {key: _positions(subject, kwargs[key]) for key in keys})


def mentions_name(dim: Any) -> bool:
    if isinstance(dim, (tuple, list)):
        return any(isinstance(item, str) for item in dim)
    return isinstance(dim, str)


def _positions(subject: Any, dim: Any) -> Any:
    if not isinstance(dim, str):
        return tuple([_positions(subject, item) if isinstance(item, str) else item for item in dim])
    all_names = [
        operand_names(t) for t in (subject if isinstance(subject, (tuple, list)) else [subject])
    ]
    holders = [names for names in all_names if dim in visible(names)]
    return position((holders or all_names)[0], dim)


def apply_rule(operation: Operation, args: Args, kwargs: Kwargs) -> Any:
    keywords = {}
    for key, value in kwargs.items():
        ours = _NUMPY_KEYWORDS.get(key, key)
        keywords[key if args and ours == "input" else ours] = value
    keywords.pop("out", None)
    return operation.rule(*args, **keywords)


def infer(operation: Operation, args: Args, kwargs: Kwargs) -> Any:
    try:
        return apply_rule(operation, args, kwargs)
    except NamingError:
        raise
    except (
        TypeError,
        ValueError,
        LookupError,
        AttributeError,
        RuntimeError,
        StopIteration,
        ZeroDivisionError,
    ):
        return None


def _fitted(names: Any, ndim: int) -> Names:
    if names is None:
        return blank(ndim)
    if names and names[-1] is Ellipsis:
        names = names[:-1] + blank(ndim - len(names) + 1)
    return without_repeats(names) if len(names) == ndim else blank(ndim)


def _for_output(names: Any, index: int) -> Any:
    if isinstance(names, list):
        return names[index] if index < len(names) else None
    return names


def names_of_output(answer: Any, index: int, ndim: int) -> Names:
    """Return what a rule's answer says of one of the tensors that the operation returns."""
    return _fitted(_for_output(answer, index), ndim)


def named_result(cls: type[HasNames], result: Any, names: Any, inputs: list[Tensor]) -> Any:
    if isinstance(result, Tensor):
        fitted = names_of_output(names, 0, result.ndim)
        for tensor in inputs:
            if result is tensor:
                if isinstance(tensor, HasNames) and operand_names(tensor) == fitted:
                    return tensor
                return as_named(cls, result, fitted)
        return adopt(cls, result, fitted) if is_adoptable(result) else result
    if isinstance(result, (tuple, list)) and not isinstance(result, torch.Size):
        items = [
            named_result(cls, item, _for_output(names, i), inputs) for i, item in enumerate(result)
        ]
        return type(result)(items)
    return result


def _run_in_place(cls: type[HasNames], names: Any, func: Any, args: Args, kwargs: Kwargs) -> Any:
    target = args[0] if args else kwargs["input"]
    if is_dynamo_compiling() and len(tensors_in(args, kwargs)) > 1:
        args, kwargs = _without_names(args, kwargs)  # Dynamo loses track of the target otherwise.
    result = func(*args, **kwargs)
    is_tensor = isinstance(result, Tensor)
    if is_tensor or isinstance(target, HasNames):
        _name_target(cls, target, _fitted(names, (result if is_tensor else target).ndim))
    return target if is_tensor else result


def _name_target(cls: type[HasNames], target: Tensor, names: Names) -> None:
    if isinstance(target, HasNames):
        target._names = names
    elif Native.is_imitated and any(firm(names)) and not is_dynamo_compiling():
        if type(target) is torch.nn.Parameter:
            vars(target)[PARAMETER_FLAG] = True
        adopt(cls, target, names)


def _run_into(
    cls: type[HasNames], out: Any, names: Any, func: Any, args: Args, kwargs: Kwargs
) -> Any:
    targets = list(out) if isinstance(out, (tuple, list)) else [out]
    for i, target in enumerate(targets):
        incoming = _for_output(names, i)
        if incoming and incoming[-1] is not Ellipsis and len(incoming) == target.ndim:
            unified(operand_names(target), incoming)
    result = func(*args, **kwargs)
    for i, target in enumerate(targets):
        _name_target(cls, target, names_of_output(names, i, target.ndim))
    return out if isinstance(out, Tensor) else result


def _run_without_rule(cls: type[HasNames], func: Any, args: Args, kwargs: Kwargs) -> Any:
    if kwargs.get("out") is not None:
        return _run_into(cls, kwargs["out"], None, func, args, kwargs)
    result = func(*args, **kwargs)
    name = getattr(func, "__name__", "")
    if not is_dynamo_compiling():
        if is_export_input_query(func) and not is_fake(args[0]):
            exporting.watch(args[0])
        if changes_geometry(func) and isinstance(args[0], HasNames):
            args[0]._names = blank(args[0].ndim)
    if name == "__get__" or name == "tolist":  # Such as .shape, or .grad, which stays plain.
        return result
    # Only torch's C functions are known not to return a tensor that someone else holds.
    fresh = is_dynamo_compiling() or type(func) in (type(torch.add), type(Tensor.add))
    return _nameless(cls, result, tensors_in(args, kwargs), adopt if fresh else as_named)


def _nameless(cls: type[HasNames], result: Any, inputs: list[Tensor], wrap: Any) -> Any:
    if isinstance(result, Tensor):
        for tensor in inputs:
            if result is tensor:
                return tensor
        return wrap(cls, result, blank(result.ndim)) if is_adoptable(result) else result
    if isinstance(result, (tuple, list)) and any(isinstance(item, Tensor) for item in result):
        items = [_nameless(cls, item, inputs, wrap) for item in result]
        return type(result)(*items) if hasattr(result, "_make") else type(result)(items)
    return result


def tensors_in(args: Args, kwargs: Kwargs) -> list[Tensor]:
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found.extend([item for item in value if isinstance(item, Tensor)])
    return found


def converted(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return convert(value)
    if type(value) is tuple or type(value) is list:
        items = [converted(item, convert) for item in value]
        return items if type(value) is list else tuple(items)
    if type(value) is dict:
        return {key: converted(item, convert) for key, item in value.items()}
    return value


def _without_names(args: Args, kwargs: Kwargs) -> Any:
    return converted((args, kwargs), lambda t: alias(t) if isinstance(t, HasNames) else t)


def _from_native(cls: type[HasNames], tensor: Tensor) -> Any:
    if native.has_names(tensor):
        return as_named(cls, native.stripped(tensor), native.names(tensor))
    return tensor


def _hand_over(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Let another library's type run the operation on plain tensors. Its result stays its own."""
    operation = OPERATIONS.get(func)
    with subclasses_disabled():
        if operation is not None and operation.dim_keywords:
            args, kwargs = resolved(operation, args, kwargs)
        plain_args, plain_kwargs = _without_names(args, kwargs)
    result = func(*plain_args, **plain_kwargs)
    return args[0] if operation is not None and operation.in_place and args else result
