import gc
import os
import re
import sys

import psutil
import pytest
from torch.multiprocessing.reductions import shared_cache

from namedloader.transport import memory

collect_ignore_glob = [] if sys.platform == "linux" else ["*"]  # These tests read /proc.


def _leftovers():
    gc.collect()
    shared_cache.free_dead_references()  # On torch 2.8 these keep a storage's attributes.
    children = psutil.Process().children()
    with open("/proc/self/maps") as maps:
        blocks = [
            line for line in maps if re.search("memfd:(namedloader|nl-)|/dev/shm/n[lb]", line)
        ]
    return {
        "workers": {child.pid for child in children if child.name().startswith("pt_data")},
        "mappings": set(blocks),
        "names": {
            name for name in os.listdir("/dev/shm") if re.match(f"n[lb]{os.getpid():x}", name)
        },
    }


@pytest.fixture(params=["AnonymousSource", "NamedSource"])
def source(request, monkeypatch):
    """Runs a test on each source of shared memory, and fails it if it leaves anything behind."""
    monkeypatch.setattr(memory, "new_source", getattr(memory, request.param))
    before = _leftovers()
    yield request.param
    assert {
        key: found - before[key] for key, found in _leftovers().items() if found - before[key]
    } == {}
