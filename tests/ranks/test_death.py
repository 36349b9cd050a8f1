"""A rank is killed, or is stuck. There is no torchrun here, since it would end the others."""

import datetime
import multiprocessing
import os
import signal
import sys

import pytest
from launching import GROUP_TIMEOUT, PATIENCE_SECONDS
from torch import distributed
from torch.utils import data

from namedloader import NamedDataLoader
from support import run_python, torchrun, write_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback device")

COUNT = 4


class Numbers(data.IterableDataset):
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        return iter(range(100 * self.rank, 100 * self.rank + 8))


def run_rank(rank, folder, fate, outcomes, is_over):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = distributed.FileStore(str(folder / "store"), COUNT)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=COUNT, timeout=GROUP_TIMEOUT
    )
    # The second epoch's workers inherit the connections, and must not keep them open.
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    distributed.barrier()
    brief = datetime.timedelta(seconds=4)
    group = distributed.new_group(timeout=brief) if fate == "stuck" else "auto"
    loader, steps = NamedDataLoader(Numbers(rank), ranks=group, **options), 0
    try:
        for _ in range(2):
            for _ in loader:
                steps += 1
                if rank == 1 and steps == 11:
                    if fate == "killed":
                        os.kill(os.getpid(), signal.SIGKILL)
                    is_over.wait()
                    os._exit(0)
        outcomes.put("the loop has ended")
    except RuntimeError as error:
        outcomes.put(str(error))
    is_over.wait()  # A rank's exit must not be what tells the next.


@pytest.mark.parametrize("fate", ["killed", pytest.param("stuck", marks=pytest.mark.slow)])
def test_the_other_ranks_get_an_error(fate, tmp_path):
    context = multiprocessing.get_context("forkserver")
    outcomes, is_over = context.Queue(), context.Event()
    shared = tmp_path, fate, outcomes, is_over
    ranks = [context.Process(target=run_rank, args=(rank, *shared)) for rank in range(COUNT)]
    for process in ranks:
        process.start()
    try:
        texts = [outcomes.get(timeout=PATIENCE_SECONDS / 2) for _ in range(COUNT - 1)]
        is_over.set()
        for process in ranks:
            process.join(PATIENCE_SECONDS / 2)
        codes = [process.exitcode for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert ["lost touch with another rank" in text for text in texts] == [True] * (COUNT - 1)
    assert codes == [0, -signal.SIGKILL * (fate == "killed"), 0, 0]


@pytest.mark.slow
def test_a_restart_by_torchrun_finds_no_stale_key(tmp_path):
    script = """
        import os, time, torch
        from torch import distributed
        from namedloader import NamedDataLoader

        class Numbers(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(10 * rank, 10 * rank + 4))

        rank, attempt = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
        store = distributed.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        distributed.init_process_group("gloo")
        distributed.barrier()
        for key in store.list_keys() if rank == 0 else ():  # Torch's own keys go stale too.
            if "namedloader" not in key and "default_pg" in key:
                store.delete_key(key)
        loader = NamedDataLoader(Numbers(), ranks="auto")
        loader.set_epoch(int(attempt))
        if (rank, attempt) == (1, "0"):
            time.sleep(1)
            os._exit(1)
        print(f"steps {len(list(loader))}")  # In one piece, since the ranks share the output.
        distributed.barrier()
    """
    output = run_python(*torchrun(), "--max-restarts=1", write_script(tmp_path, script))
    assert output.count("steps 4") == 2
