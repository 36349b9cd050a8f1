"""A faster drop-in DataLoader that keeps dimension names from dataset to GPU."""

from . import compat
from .collate.functions import NamedCollate, named_collate
from .collate.job import CollateError
from .collate.options import Check, Concat, Pad
from .loader import NamedDataLoader
from .serialization import dumps, load, loads, save
from .tensor.carriers import named, names_of, unnamed
from .tensor.describe import describe
from .tensor.named_tensor import NamedTensor

__all__ = [
    "Check",
    "CollateError",
    "Concat",
    "NamedCollate",
    "NamedDataLoader",
    "NamedTensor",
    "Pad",
    "compat",
    "describe",
    "dumps",
    "load",
    "loads",
    "named",
    "named_collate",
    "names_of",
    "save",
    "unnamed",
]
