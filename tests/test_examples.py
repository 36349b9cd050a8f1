"""The digits example is trained in `install`, and the language model in `frameworks`."""

import os
import re
import signal
import subprocess
import sys

import pytest
import torch
from PIL import Image
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from support import ROOT, environment, run_python, torchrun

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"


def percentages(output):
    return [float(number) for number in re.findall(r": ([\d.]+)%", output)]


def test_point_sets():
    assert percentages(run_python(EXAMPLES / "point_sets.py"))[0] >= 90


def test_image_tars():
    output = run_python(EXAMPLES / "image_tars.py")
    assert int(re.search(r"classes in the first batch: (\d+)", output)[1]) >= 8
    assert percentages(output)[0] >= 95


def test_mri(tmp_path):
    zero_filled, reconstructed = percentages(run_python(EXAMPLES / "mri.py", cwd=tmp_path))
    assert reconstructed < zero_filled / 4
    with Image.open(tmp_path / "mri.png") as image:
        assert image.getextrema() == (0, 255)


def test_distributed(tmp_path):
    def command(ranks, name):
        launcher = torchrun(ranks, "sklearn.datasets, torch._dynamo, torch.distributed.checkpoint")
        return [*launcher, EXAMPLES / "distributed.py", "--checkpoints", tmp_path / name]

    def last_weights(name):
        dcp_to_torch_save(max((tmp_path / name).iterdir()), tmp_path / "whole.pt")
        return torch.load(tmp_path / "whole.pt", weights_only=False)["model"]

    with subprocess.Popen(
        [sys.executable, *map(str, command(4, "broken"))],
        env=environment(),
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as job:
        try:
            assert "saved update 15\n" in job.stdout
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    resumed, unbroken = run_python(*command(2, "broken")), run_python(*command(1, "unbroken"))
    assert re.search(r"resuming after update \d+, with 4 batches a rank", resumed)
    assert unbroken.count("each sample once: True") == 3
    (last,) = re.findall("epoch 2.*", resumed)
    assert last in unbroken
    assert percentages(last)[0] >= 80
    torch.testing.assert_close(last_weights("broken"), last_weights("unbroken"))
