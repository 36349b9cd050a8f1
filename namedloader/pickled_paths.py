"""Lets pickles from earlier releases find their classes in modules that have since moved."""

import sys

from .collate import collator
from .sources import shared_list, timing

_MODULES = {
    "collate.functions": collator,  # Release 0.1.0 pickled NamedCollate from here.
    # Release 0.3.0 pickled SharedList and the entries of Stats.slowest from these. Python imports
    # the parent of a module first, so each parent needs an entry too.
    "data": shared_list,
    "data.shared_list": shared_list,
    "read": timing,
    "read.records": timing,
}
sys.modules.update({f"{__package__}.{path}": module for path, module in _MODULES.items()})
