"""Small operations on names, beside release 0.1.0 from the repository's history."""

import importlib
import io
import subprocess
import sys
import tempfile
import timeit
import zipfile
from pathlib import Path

import torch

import namedloader

from . import measure
from .operations import SMALL

_RELEASE_0_1 = "461da7b"
_CALLS = 20


def release_at(commit, name, folder):
    """Import the package as it was at a commit, under another name."""
    command = ["git", "archive", "--format=zip", f"--prefix={name}/", f"{commit}:namedloader"]
    archive = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True)
    if archive.returncode:
        return None
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    sys.path.append(folder)
    return importlib.import_module(name)


def run(options):
    with tempfile.TemporaryDirectory() as folder:
        first = release_at(_RELEASE_0_1, "first", folder)
    if first is None:
        return print("\nComparing with 0.1.0 needs a clone with its whole history.")
    x, y = torch.randn(2, 8, 8)
    operands = [[each.named(t, "row", "column") for t in (x, y)] for each in (first, namedloader)]
    rows = []
    for label, operation in SMALL.items():
        timers = [
            timeit.Timer(lambda f=operation, a=a, b=b: f(a, b, "column")) for a, b in operands
        ]
        # The differences are smaller than the noise, which the best of many short runs is free of.
        runs = [[timer.timeit(_CALLS) for timer in timers] for _ in range(300 * options.rounds)]
        then, now = (1e6 * min(each) / _CALLS for each in zip(*runs, strict=True))
        rows.append([label, then, now, now / then])
    header = ["8 x 8", "0.1.0 us", "now us", "ratio (at most 1)"]
    measure.print_table("Small operations beside 0.1.0", header, rows)
