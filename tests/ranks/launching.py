"""Real gloo ranks on loopback. A launch runs many scenarios, since each rank must import torch."""

import datetime
import faulthandler
import sys
import time

from torch import distributed

from support import free_port, run_python

# Far below the group's timeout, so that a wait which only the timeout would end is a failure.
PATIENCE_SECONDS = 40


def torchrun(count):
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return ["-m", "torch.distributed.run", "--nproc-per-node", count, *meeting]


def launch(script, count, *arguments):
    output = run_python(*torchrun(count), script, *arguments)
    assert output.count("all passed") == count


def run_scenarios(scenarios, *arguments):
    distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=300))
    for scenario in scenarios:
        faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
        start = time.perf_counter()
        scenario(*arguments)
        distributed.barrier()
        print(f"{scenario.__name__}: {time.perf_counter() - start:.1f} s", file=sys.stderr)
    distributed.destroy_process_group()
    print("all passed", flush=True)


def gathered(value, group=None):
    values = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(values, value, group)
    return values
