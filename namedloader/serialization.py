"""Bytes and files that keep names and attributes."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import secrets
import shutil
import struct
import sys
import types
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import torch

from . import _torch_private
from .tensor import vmap
from .tensor.containers import is_tensor
from .tensor.named_tensor import NamedTensor
from .tensor.pickling import FormatError, needs_our_reducer, reduce_tensor
from .tensor.pickling import restore_tensor as restore_tensor  # Stored data looks for it here.

File = str | os.PathLike[str] | IO[bytes]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # NamedTensor's own reducer would make a scalar plain, as it does for torch.save.
        if type(value) is NamedTensor or (is_tensor(value) and needs_our_reducer(value)):
            return reduce_tensor(value)
        return NotImplemented


@contextlib.contextmanager
def _pickler_for(value: Any) -> Iterator[type[pickle.Pickler]]:
    if not _torch_private.inside_transform():
        yield _Pickler
        return
    levels = vmap.vmap_levels(value)

    class UnwrappingPickler(_Pickler):
        def reducer_override(self, value: Any) -> Any:
            if is_tensor(value) and vmap.is_wrapped(value):
                return vmap.reduce_wrapped(value, levels)
            return super().reducer_override(value)

    with _torch_private.transforms_suspended():
        yield UnwrappingPickler


def dumps(obj: Any, protocol: int | None = None) -> bytes:
    """Return ``pickle.dumps(obj)``, keeping names, native ones too, and tensor attributes."""
    buffer = io.BytesIO()
    with _pickler_for(obj) as pickler:
        pickler(buffer, protocol).dump(obj)
    return buffer.getvalue()


def loads(data: bytes) -> Any:
    """Read what :func:`dumps` returned. Like ``pickle.loads``, it is for trusted data only."""
    return pickle.loads(data)


def save(obj: Any, f: File) -> None:
    """Write `obj` in ``torch.save``'s format, keeping names and tensor attributes.

    If saving to a path fails, an existing file stays whole. Inside ``torch.vmap``, the whole batch
    is stored, with the mapped dimensions first and named ``vmap0``, ``vmap1`` and so on.
    """
    with _pickler_for(obj) as pickler, _replacing(f) as file:
        module = types.ModuleType("pickle")
        vars(module)["Pickler"] = pickler
        torch.save(obj, file, pickle_module=module)


@contextlib.contextmanager
def _replacing(f: File) -> Iterator[IO[bytes]]:
    if not isinstance(f, (str, os.PathLike)):
        yield f
        return
    if os.path.exists(f) and not os.path.isfile(f):  # A pipe or device must not be replaced.
        with open(f, "wb") as file:
            yield file
        return
    target = os.path.realpath(f)
    draft = os.path.join(os.path.dirname(target), f".{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            if os.path.exists(target):
                with contextlib.suppress(OSError):  # An object store has no modes.
                    shutil.copymode(target, draft)
            yield file
            _flush_to_disk(file)
    except BaseException as error:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
        if isinstance(error, OSError) and error.filename == draft:
            error.filename = os.fspath(f)
        raise
    try:
        os.replace(draft, target)
    except OSError:  # As onto a file that is a mount point, or on a mount that cannot rename.
        _copy_over(draft, target)


def _flush_to_disk(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _copy_over(draft: str, target: str) -> None:
    """The draft stays until the target is whole, so that one of the two always is."""
    try:
        with open(draft, "rb") as source, open(target, "wb") as file:
            shutil.copyfileobj(source, file)
            _flush_to_disk(file)
    except OSError as error:
        text = f"{error.strerror}. The data is whole in {draft}: move it to a safe place"
        raise OSError(error.errno, text, target) from error
    os.unlink(draft)


def load(f: File, map_location: Any = None, *, weights_only: bool = True, **options: Any) -> Any:
    """Read what :func:`save` or ``torch.save`` wrote. Other options go to ``torch.load``.

    Native names come back as :class:`NamedTensor` on a torch that has none. Pass
    ``weights_only=False`` only for a file you trust.
    """
    start = None if isinstance(f, (str, os.PathLike)) else f.tell()
    try:
        with torch.serialization.safe_globals(_torchvision_types() if weights_only else []):
            return torch.load(f, map_location, weights_only=weights_only, **options)
    except (FileNotFoundError, IsADirectoryError, PermissionError, FormatError):
        raise
    except (
        RuntimeError,
        OSError,
        EOFError,
        LookupError,
        ValueError,
        struct.error,
        pickle.PickleError,
    ) as error:
        if not _is_damaged(f, start, error):
            raise
        name = os.fspath(f) if isinstance(f, (str, os.PathLike)) else getattr(f, "name", "the data")
        raise RuntimeError(
            f"cannot load {name}: it is truncated, corrupt or not a torch file. "
            "Copy or save it again."
        ) from error


def _torchvision_types() -> list[Any]:
    """Return those that are not yet allowed. They hold only data, and MONAI allows its own."""
    module, allowed = (
        sys.modules.get("torchvision.tv_tensors"),
        torch.serialization.get_safe_globals(),
    )
    names = ("Image", "Video", "Mask", "BoundingBoxes", "BoundingBoxFormat", "KeyPoints")
    found = [getattr(module, name) for name in names if hasattr(module, name)]
    return [cls for cls in found if cls not in allowed]


def _is_damaged(f: File, start: int | None, error: Exception) -> bool:
    with open(f, "rb") if isinstance(f, (str, os.PathLike)) else contextlib.nullcontext(f) as file:
        file.seek(start or 0)
        if file.read(1) != pickle.PROTO:
            return not zipfile.is_zipfile(file)
    # Files of torch before 1.6 are bare pickles, whose readers notice an early end themselves.
    says_so = "EOF" in str(error) or "truncated" in str(error)
    return says_so or isinstance(error, (EOFError, IndexError, struct.error))
