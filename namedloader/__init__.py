"""A faster drop-in DataLoader that keeps dimension names from dataset to GPU."""

from . import compat, integrations, pickled_paths  # noqa: F401
from .collate.budget import Budget
from .collate.collator import NamedCollate, named_collate
from .collate.context import CollateError
from .collate.options import Check, Concat, Pad
from .collate.pack import Pack
from .collate.uncollate import uncollate
from .loader import NamedDataLoader
from .run.stats import Stats
from .serialization import dumps, load, loads, save
from .sources.cached import Cached
from .sources.mix import Mix
from .sources.records import Records
from .sources.shards import Shards
from .sources.shared_list import SharedList
from .surveys.run import survey
from .tensor.carriers import named, names_of, unnamed
from .tensor.contraction import contract
from .tensor.describe import describe
from .tensor.named_tensor import NamedTensor
from .tensor.names import NamingError
from .tensor.strictness import checking

__version__ = "0.4.0"

__all__ = [
    "Budget",
    "Cached",
    "Check",
    "CollateError",
    "Concat",
    "Mix",
    "NamedCollate",
    "NamedDataLoader",
    "NamedTensor",
    "NamingError",
    "Pack",
    "Pad",
    "Records",
    "Shards",
    "SharedList",
    "Stats",
    "__version__",
    "checking",
    "compat",
    "contract",
    "describe",
    "dumps",
    "integrations",
    "load",
    "loads",
    "named",
    "named_collate",
    "names_of",
    "save",
    "survey",
    "uncollate",
    "unnamed",
]
