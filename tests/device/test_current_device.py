"""The current device belongs to a thread, and each rank has its own."""

import pytest
import torch

from namedloader import NamedDataLoader
from namedloader.run import lockstep
from support import Calls, ids


def current(_):
    return torch.accelerator.current_device_index()


class Awaited(Calls):
    async def __getitem__(self, index):
        return self.function(index)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (Calls, {"concurrent_reads": 2}),
        (Awaited, {"concurrent_reads": 2}),
        (Calls, {"num_workers": 1, "worker_method": "thread"}),
        (Calls, {"num_workers": 1, "worker_method": "thread", "concurrent_reads": 2}),
    ],
)
def test_reading_threads_have_the_loops_device(accelerator, cls, options):
    for index in (0, accelerator.index):
        torch.accelerator.set_device_index(index)
        assert ids(NamedDataLoader(cls(current, 2), 2, **options)) == [[index, index]]


def test_another_ranks_batch_arrives_on_this_ranks_device(accelerator):
    if accelerator.type == "fake":
        pytest.skip("torch.save cannot copy a storage of the fake accelerator")
    sent = lockstep.pickled({"x": torch.ones(2).to(accelerator.type), "id": torch.arange(2)})
    torch.accelerator.set_device_index(accelerator.index)
    batch = lockstep.unpickled_here(sent)
    assert (batch["x"].device, batch["x"].tolist(), batch["id"].is_cpu) == (
        accelerator,
        [1, 1],
        True,
    )
