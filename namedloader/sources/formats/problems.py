"""What the formats raise."""

from __future__ import annotations

import importlib
from types import ModuleType


class BadFile(ValueError):
    """Says what is wrong with a file and how to mend it. The caller puts the file's name first."""


def with_name(error: Exception, name: str) -> ValueError | None:
    """Return an error that names the file, if a format has raised this about its contents."""
    if isinstance(error, BadFile):
        return ValueError(f"{name} {error}")
    is_from_system = isinstance(error, OSError) and error.errno is not None
    if is_from_system or isinstance(error, (ImportError, ConnectionError, MemoryError)):
        return None
    named = ValueError(
        f"{name} is truncated, damaged or not what its extension says ({error}). Copy it again, or "
        "leave it out."
    )
    named.__cause__ = error
    return named


def from_extra(module: str) -> ModuleType:
    """Import a package that the `files` extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"these files need {module.partition('.')[0]}: pip install 'namedloader[files]'"
        ) from error
