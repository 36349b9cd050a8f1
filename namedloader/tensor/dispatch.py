"""Runs one operation on named tensors: resolve names, apply the rule, call torch, name the result.

Rules run before the operation, so a conflict leaves in-place targets untouched. A rule that cannot
read its arguments gives no names, and leaves any complaint about them to torch. Dynamo traces this
module, so it keeps to plain Python.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch_private import (
    allow_in_compiled_graphs,
    no_torch_function,
    run_while_tracing,
    subclasses_disabled,
)
from . import native
from .base import HasNames, adopt, alias, as_named, operand_names
from .names import Names, NamingError, blank, position, unified, without_repeats
from .rules import OPERATIONS, PLAIN, Operation

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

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
        if native.AVAILABLE and not is_dynamo_compiling():
            args = converted(args, lambda tensor: _from_native(cls, tensor))
        return run(cls, operation, func, args, kwargs)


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
    if func not in OPERATIONS:  # Dynamo may hand over a method without its decorator.
        func = getattr(Tensor, getattr(func, "__name__", ""), None) if is_method(func) else None
    return str(id(OPERATIONS[func])) if func in OPERATIONS else ""


def is_method(func: Any) -> bool:
    return str(getattr(func, "__qualname__", "")).startswith(("Tensor.", "TensorBase."))


def run(cls: type[HasNames], operation: Operation, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Call with subclasses disabled."""
    if operation.dim_keywords:
        args, kwargs = resolved(operation, args, kwargs)
    names = infer(operation, args, kwargs)
    out = kwargs.get("out")
    if out is not None:
        return _run_into(out, names, func, args, kwargs)
    if operation.in_place:
        return _run_in_place(names, func, args, kwargs)
    if is_dynamo_compiling():
        # Dynamo would dispatch again from within a function that is written in Python.
        plain_args, plain_kwargs = _without_names(args, kwargs)
        result = func(*plain_args, **plain_kwargs)
    else:
        result = func(*args, **kwargs)
    if isinstance(names, str) and names == PLAIN:
        return result
    return named_result(cls, result, names, _tensors_in(args, kwargs))


def resolved(operation: Operation, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments with each dimension's name replaced by its position."""
    subject = args[0] if args else kwargs.get("input", kwargs.get("tensors"))
    args = tuple(
        [_positions(subject, a) if i in operation.dim_positions else a for i, a in enumerate(args)]
    )
    keywords = operation.dim_keywords
    return args, {k: _positions(subject, v) if k in keywords else v for k, v in kwargs.items()}


def mentions_name(dim: Any) -> bool:
    if isinstance(dim, (tuple, list)):
        return any(isinstance(item, str) for item in dim)
    return isinstance(dim, str)


def _positions(subject: Any, dim: Any) -> Any:
    if not mentions_name(dim):
        return dim
    names: Names = ()
    for tensor in subject if isinstance(subject, (tuple, list)) else [subject]:
        names = unified(names, operand_names(tensor))
    if isinstance(dim, str):
        return position(names, dim)
    return tuple([position(names, item) if isinstance(item, str) else item for item in dim])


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
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError, StopIteration):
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


def named_result(cls: type[HasNames], result: Any, names: Any, inputs: list[Tensor]) -> Any:
    if isinstance(result, Tensor):
        fitted = _fitted(_for_output(names, 0), result.ndim)
        for tensor in inputs:
            if result is tensor:
                if isinstance(tensor, HasNames) and operand_names(tensor) == fitted:
                    return tensor
                return as_named(cls, result, fitted)
        return adopt(cls, result, fitted) if type(result) is Tensor else result
    if isinstance(result, (tuple, list)) and not isinstance(result, torch.Size):
        items = [
            named_result(cls, item, _for_output(names, i), inputs) for i, item in enumerate(result)
        ]
        return type(result)(items)
    return result


def _run_in_place(names: Any, func: Any, args: Args, kwargs: Kwargs) -> Any:
    target = args[0] if args else kwargs["input"]
    if is_dynamo_compiling() and len(_tensors_in(args, kwargs)) > 1:
        args, kwargs = _without_names(args, kwargs)  # Dynamo loses track of the target otherwise.
    result = func(*args, **kwargs)
    is_tensor = isinstance(result, Tensor)
    if isinstance(target, HasNames):
        target._names = _fitted(names, (result if is_tensor else target).ndim)
    return target if is_tensor else result


def _run_into(out: Any, names: Any, func: Any, args: Args, kwargs: Kwargs) -> Any:
    targets = list(out) if isinstance(out, (tuple, list)) else [out]
    for i, target in enumerate(targets):
        incoming = _for_output(names, i)
        if incoming and incoming[-1] is not Ellipsis and len(incoming) == target.ndim:
            unified(operand_names(target), incoming)
    result = func(*args, **kwargs)
    for i, target in enumerate(targets):
        if isinstance(target, HasNames):
            target._names = _fitted(_for_output(names, i), target.ndim)
    return out if isinstance(out, Tensor) else result


def _run_without_rule(cls: type[HasNames], func: Any, args: Args, kwargs: Kwargs) -> Any:
    if kwargs.get("out") is not None:
        return _run_into(kwargs["out"], None, func, args, kwargs)
    result = func(*args, **kwargs)
    name = getattr(func, "__name__", "")
    if name == "__get__" or name == "tolist":  # Such as .shape, or .grad, which stays plain.
        return result
    # Only torch's C functions are known not to return a tensor that someone else holds.
    fresh = is_dynamo_compiling() or type(func) in (type(torch.add), type(Tensor.add))
    return _nameless(cls, result, _tensors_in(args, kwargs), adopt if fresh else as_named)


def _nameless(cls: type[HasNames], result: Any, inputs: list[Tensor], wrap: Any) -> Any:
    if isinstance(result, Tensor):
        for tensor in inputs:
            if result is tensor:
                return tensor
        return wrap(cls, result, blank(result.ndim)) if type(result) is Tensor else result
    if isinstance(result, (tuple, list)) and any(isinstance(item, Tensor) for item in result):
        items = [_nameless(cls, item, inputs, wrap) for item in result]
        return type(result)(*items) if hasattr(result, "_make") else type(result)(items)
    return result


def _tensors_in(args: Args, kwargs: Kwargs) -> list[Tensor]:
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
