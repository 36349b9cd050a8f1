"""Every snippet runs: most here, some pages in `frameworks`, the README's setup in `install`."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import snippets
from namedloader import NamedDataLoader
from support import ROOT, environment, free_port, run_python

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.rst", *sorted(DOCS.glob("*.rst"))]
WITH_PYTHON = [page for page in PAGES if snippets.blocks(page, "python", "pycon")]


def start_shell(command, cwd=ROOT, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.Popen(
        ["sh", "-c", command],
        cwd=cwd,
        env=environment(PATH=path, **variables),
        stdout=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in WITH_PYTHON
        if page.stem not in ("frameworks", "images", "recipes", "tutorial")
    ],
    ids=lambda page: page.stem,
)
def test_python_snippets(page, tmp_path):
    output = run_python(snippets.__file__, page, cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path))
    assert output == "0 failures\n"


def test_no_snippet_is_in_a_form_that_would_be_missed():
    for page in PAGES:
        text = page.read_text()
        assert text.count("code-block::") == len(snippets.blocks(page, "python", "pycon", "sh"))
        assert not [line for line in text.splitlines() if line.endswith("::") and line[:3] != ".. "]
    with_shell = {page.stem for page in PAGES if snippets.blocks(page, "sh")}
    assert with_shell == {"README", "ranks", "performance", "records", "survey", "tutorial"}


def test_the_table_of_options_has_each_option_with_its_default():
    listed = re.findall(r"^``(\w+)`` +(\S+)", (DOCS / "options.rst").read_text(), re.MULTILINE)
    parameters = inspect.signature(NamedDataLoader).parameters.values()
    assert listed == [
        (each.name, "required" if each.default is each.empty else f"``{each.default!r}``")
        for each in parameters
    ]


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    page = DOCS / "tutorial.rst"
    for name, source in zip(("make_data", "train"), snippets.blocks(page, "python"), strict=True):
        (tmp_path / f"{name}.py").write_text(source)
    surveyed, stopped, resumed = (
        start_shell(command, tmp_path).communicate(timeout=200)[0]
        for command in snippets.blocks(page, "sh")
    )
    assert re.search(r"is record 42 of .*fine\.jsonl", surveyed)
    for output in (stopped, resumed):
        assert f"``{output.strip()}``" in page.read_text()
    (tmp_path / "session.rst").write_text(page.read_text().replace(":: python", ":: text"))
    assert run_python(snippets.__file__, "session.rst", cwd=tmp_path) == "0 failures\n"


@pytest.mark.slow
def test_the_command_that_surveys(tmp_path):
    (command,) = snippets.blocks(DOCS / "survey.rst", "sh")
    (tmp_path / "web").mkdir()
    (tmp_path / "web" / "0.jsonl").write_text("1\n2\n")
    assert "No findings" in start_shell(command, tmp_path).communicate()[0]
    assert "No findings" in (tmp_path / "survey.html").read_text()


def test_ci_runs_the_readme_test_command():
    assert snippets.blocks(ROOT / "README.rst", "sh")[1] in (ROOT / ".ci" / "run").read_text()


@pytest.mark.slow
def test_the_command_for_two_machines_on_loopback():
    (command,) = snippets.blocks(DOCS / "ranks.rst", "sh")
    shared = {"DEVICES": "1", "FIRST_MACHINE": "127.0.0.1", "PORT": str(free_port())}
    nodes = [start_shell(command, NODE=node, **shared) for node in "01"]
    try:
        outputs = [node.communicate(timeout=300)[0] for node in nodes]
    finally:
        for node in nodes:
            node.kill()
    assert [node.returncode for node in nodes] == [0, 0]
    assert outputs[0].count("each sample once: True") == 3


@pytest.mark.slow
def test_the_command_that_indexes(tmp_path):
    (command,) = snippets.blocks(DOCS / "records.rst", "sh")
    (tmp_path / "web").mkdir()
    (tmp_path / "web" / "0.jsonl").write_text("1\n2\n")
    output = start_shell(command, tmp_path, XDG_CACHE_HOME=str(tmp_path)).communicate()[0]
    assert output == "2 records are indexed.\n"


@pytest.mark.slow
def test_the_benchmark_command_in_brief(tmp_path):
    (command,) = snippets.blocks(DOCS / "performance.rst", "sh")
    brief = (
        "loader everyday padding records device --workloads tokens padded --rounds 1 --seconds 0"
    )
    brief += f" --chart {tmp_path}/c.png"
    output = start_shell(f"{command} {brief}").communicate()[0]
    assert "Batches a second, over stock's" in output
    assert "JPEGs decoded" in output
    assert "Onto the device" in output or "a second onto" in output
    assert (tmp_path / "c.png").stat().st_size > 0
