"""Real gloo ranks on loopback. A launch takes seconds, so each runs many scenarios."""

import datetime
import faulthandler
import os
import sys
import time

from torch import distributed

from support import ROOT, run_python, torchrun

# Far below the group's timeout, so that a wait which only the timeout would end is a failure.
PATIENCE_SECONDS = 90
GROUP_TIMEOUT = datetime.timedelta(seconds=300)


def launch(script, count):
    folders = os.pathsep.join(str(ROOT / name) for name in ("", "tests", "tests/ranks"))
    output = run_python(*torchrun(count, "support, torch._dynamo"), script, PYTHONPATH=folders)
    assert output.count("all passed") == count


def run_scenarios(scenarios):
    distributed.init_process_group("gloo", timeout=GROUP_TIMEOUT)
    for scenario in scenarios:
        faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
        start = time.perf_counter()
        scenario()
        distributed.barrier()
        if distributed.get_rank() == 0:
            print(f"{scenario.__name__}: {time.perf_counter() - start:.1f} s", file=sys.stderr)
    faulthandler.cancel_dump_traceback_later()
    distributed.destroy_process_group()
    print("all passed", flush=True)


def gathered(value, group=None):
    values = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(values, value, group)
    return values
