"""The digits example is trained in `install`, and the language model in `frameworks`."""

import re

import pytest
from PIL import Image

from support import ROOT, run_python, torchrun

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"


def percentages(output):
    return [float(number) for number in re.findall(r": ([\d.]+)%", output)]


def test_point_sets():
    assert percentages(run_python(EXAMPLES / "point_sets.py"))[0] >= 90


def test_mri(tmp_path):
    zero_filled, reconstructed = percentages(run_python(EXAMPLES / "mri.py", cwd=tmp_path))
    assert reconstructed < zero_filled / 4
    with Image.open(tmp_path / "mri.png") as image:
        assert image.getextrema() == (0, 255)


def test_distributed(tmp_path):
    command = EXAMPLES / "distributed.py", "--checkpoint", tmp_path / "run.pt"
    output = run_python(*torchrun(), *command, "--stop-after", 45)
    output += run_python(*torchrun(), *command, "--compare")
    assert "names: ('batch', 'height', 'width')" in output
    assert "resuming after step 40" in output
    assert output.count("each sample once: True") == 6
    assert "same weights as an unbroken run on plain tensors: True" in output
