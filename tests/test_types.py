"""User code under both type checkers, and the stub that they read."""

import importlib.util
import re
import runpy
import shutil
import subprocess
import sys

import pytest

import snippets
from support import ROOT

USES = """
import torch
from namedloader import NamedDataLoader, NamedTensor, checking, contract, named

x = named(torch.ones(2, 3), "batch", "time")
names: tuple[str | None, ...] = (x * 2).square().mean("time").names
kept: list[NamedTensor] = [x[0], x[{"time": 0}], x.T, 1 - x]
kept += [x.max("time").values, *x.unbind("time")]
with checking("strict"):
    size: int = contract(x, x, "time").sizes["batch"]
x.sum("time").no_such_method()  # wrong
x.sum(1.5)  # wrong
NamedDataLoader([x], num_wrokers=2)  # wrong
NamedDataLoader([x], worker_method="fibre")  # wrong
"""
CHECKERS = {
    "mypy": [
        "mypy",
        "--config-file=",
        "--check-untyped-defs",
        "--ignore-missing-imports",
        "--follow-imports=silent",
    ],
    "pyright": ["pyright", "--pythonpath", sys.executable],
}


def test_the_stub_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "write_stub.py"))
    assert tool["STUB"].read_text() == tool["stub"]()


@pytest.mark.slow
@pytest.mark.parametrize("checker", CHECKERS)
def test_user_code(checker, tmp_path):
    if importlib.util.find_spec(checker) is None:
        pytest.skip(f"{checker} is not installed")
    shutil.copytree(ROOT / "namedloader", tmp_path / "namedloader")
    (tmp_path / "uses.py").write_text(USES)
    (tmp_path / "readme.py").write_text(snippets.blocks(ROOT / "README.rst", "python")[0])
    examples = [shutil.copy(path, tmp_path) for path in (ROOT / "examples").glob("*.py")]
    command = [sys.executable, "-m", *CHECKERS[checker], "uses.py", "readme.py", *examples]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    errors = re.findall(r"(\w+)\.py:(\d+)\S* (?:- )?error(?!: Import)", output)
    wrong = [("uses", str(i)) for i, line in enumerate(USES.splitlines(), 1) if "# wrong" in line]
    assert sorted(set(errors)) == sorted(wrong), output
