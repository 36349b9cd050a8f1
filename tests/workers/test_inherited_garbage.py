"""A forked worker leaves the garbage of the main process alone."""

import gc

import pytest

from namedloader import NamedDataLoader
from support import Calls, run_python

pytestmark = pytest.mark.usefixtures("forks")

# A fork hook cannot be removed, so this runs in an interpreter of its own.
SCRIPT = """
import os
from namedloader import NamedDataLoader

main = os.getpid()

class OwnsThreads:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        if os.getpid() != main:
            os._exit(1)

# The child allocates enough to start a collection before any code of the worker runs.
os.register_at_fork(before=OwnsThreads, after_in_child=lambda: [[] for _ in range(200_000)])
loader = NamedDataLoader(range(4), 2, num_workers=2, multiprocessing_context="fork")
print([batch.tolist() for batch in loader])
"""


def test_a_starting_worker_runs_no_destructor_of_the_main_process():
    assert run_python("-c", SCRIPT).strip() == "[[0, 1], [2, 3]]"


@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_worker_collects_its_own_garbage_and_the_main_process_keeps_its_setting(is_enabled):
    loader = NamedDataLoader(Calls(lambda _: gc.isenabled(), 2), None, num_workers=1)
    try:
        (gc.enable if is_enabled else gc.disable)()
        assert list(loader) == [True, True]
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
