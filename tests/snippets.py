"""The code blocks of a reStructuredText page. As a script, runs a page's Python blocks in order."""

import doctest
import re
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
_BLOCK = re.compile(r"^\.\. code-block:: (\w+)\n\n((?:   .*\n|\n)+)", re.MULTILINE)


def blocks(page, *languages):
    found = _BLOCK.findall(Path(page).read_text())
    return [textwrap.dedent(code).strip() for language, code in found if language in languages]


def run(page):
    for source in blocks(page, "python"):
        Path("snippet.py").write_text(source)
        subprocess.run([sys.executable, "snippet.py"], check=True, stdout=subprocess.DEVNULL)
    sessions = "\n\n".join(blocks(page, "pycon"))
    test = doctest.DocTestParser().get_doctest(sessions, {}, page, page, 0)
    return doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(test).failed


if __name__ == "__main__":
    failures = run(sys.argv[1])
    print(f"{failures} failures")
