from pathlib import Path

import pytest

import fakeaccel
from support import ROOT, run_python


@pytest.mark.long
@pytest.mark.skipif(fakeaccel.obstacle() is not None, reason=str(fakeaccel.obstacle()))
def test_pinning_and_transfer_on_the_fake_accelerator():
    folder = Path(__file__).parent
    output = run_python("-m", "pytest", "-q", folder, cwd=ROOT, NAMEDLOADER_FAKE_ACCELERATOR="1")
    assert " passed" in output
