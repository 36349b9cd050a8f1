"""Two real ranks are killed with SIGKILL, and resumed."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.utils.data import DistributedSampler

from namedloader import NamedDataLoader
from support import Calls, environment, run_python, torchrun


def augmented(index):
    return torch.randn(4) + index, torch.tensor([index % 3.0])


def train(folder, last_step):
    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    dataset = Calls(augmented, 24)
    sampler = DistributedSampler(dataset)
    loader = NamedDataLoader(dataset, 2, sampler=sampler, seed=1, num_workers=1 + bool(last_step))
    path, first, step = folder / f"{distributed.get_rank()}.pt", 0, 0
    if path.exists():
        weights, state, first, step = torch.load(path, weights_only=True)
        model.load_state_dict(weights)
        loader.load_state_dict(state)
    for epoch in range(first, 3):
        sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            optimizer.step()
            step += 1
            torch.save([model.state_dict(), loader.state_dict(), epoch, step], path)
            if step == last_step:
                distributed.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    distributed.destroy_process_group()


@pytest.mark.slow
def test_the_weights_are_those_of_an_unbroken_run(tmp_path):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    unbroken.mkdir(), broken.mkdir()
    run_python(*torchrun(), __file__, unbroken, 0)
    for last_step in (8, 12):  # Within an epoch, and at its last batch.
        command = [sys.executable, *map(str, [*torchrun(), __file__, broken, last_step])]
        assert b"SIGKILL" in subprocess.run(command, env=environment(), capture_output=True).stderr
    run_python(*torchrun(), __file__, broken, 0)
    ours, expected = (torch.load(folder / "0.pt") for folder in (broken, unbroken))
    assert ours[3] == expected[3] == 18
    torch.testing.assert_close(ours[0], expected[0], rtol=0, atol=0)


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2]))
