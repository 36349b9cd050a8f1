"""What the formats raise."""

from __future__ import annotations

import importlib
from types import ModuleType


class BadFile(ValueError):
    """Says what is wrong with a file and how to mend it. The caller puts the file's name first."""


def from_extra(module: str) -> ModuleType:
    """Import a package that the `files` extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"these files need {module.partition('.')[0]}: pip install 'namedloader[files]'"
        ) from error
