"""A newcomer's three ways in, from a fresh clone of the last commit."""

import os
import re
import shutil
import subprocess

import pytest

from snippets import ROOT, blocks

pytestmark = pytest.mark.timeout(1800)


def shell(command, cwd, **variables):
    result = subprocess.run(
        command, shell=True, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def accuracy(output):
    return float(re.search(r"accuracy: ([\d.]+)%", output)[1])


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A clone in which the README's example command has run, and that command's output."""
    folder = tmp_path_factory.mktemp("install")
    shell(f"git clone --quiet '{ROOT}' clone", folder)
    (folder / "pins.txt").write_text("torch==2.13.0\n")
    command = blocks(ROOT / "README.rst", "sh")[0]
    yield (
        folder / "clone",
        shell(command, folder / "clone", PIP_CONSTRAINT=str(folder / "pins.txt")),
    )
    shutil.rmtree(folder)


def test_the_readme_command(clone):
    assert accuracy(clone[1]) >= 95


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_readmes_script_runs_outside_the_checkout(clone, way, tmp_path):
    folder = clone[0]
    python = f"'{folder}/.venv/bin/python'"
    shell(f"{python} -m pip uninstall --yes namedloader", tmp_path)
    if way == "wheel":
        shell(
            f"{python} -m pip wheel --no-deps '{folder}' && {python} -m pip install *.whl", tmp_path
        )
    else:
        shell(f"{python} -m pip install 'git+{folder.as_uri()}'", tmp_path)
    (tmp_path / "first.py").write_text(blocks(ROOT / "README.rst", "python")[0])
    shell(f"{python} first.py", tmp_path)
    (package,) = folder.glob(".venv/lib/*/site-packages/namedloader")
    assert (package / "py.typed").exists()
    assert (package / "tensor" / "signatures.pyi").exists()
