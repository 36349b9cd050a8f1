"""The saved page, in a real browser, and the command that writes it."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from namedloader import survey
from namedloader.__main__ import main

MARKUP = "<img src=x onerror=\"document.title='run'\"></table>&amp;"
# This runs once the page has loaded, and leaves what it has measured in the page.
PROBE = """<script>addEventListener("load", () => {
  const all = query => [...document.querySelectorAll(query)];
  const box = node => { const range = document.createRange(); range.selectNodeContents(node);
    return range.getBoundingClientRect(); };
  const gaps = all("tr").flatMap(row => {
    const boxes = [...row.cells].filter(cell => cell.textContent).map(box);
    return boxes.slice(1).map((each, at) => each.left - boxes[at].right); });
  const brightness = image => {
    const pen = Object.assign(document.createElement("canvas"), {width: 1, height:
    1}).getContext("2d"); pen.drawImage(image, 0, 0, 1, 1);
    return pen.getImageData(0, 0, 1, 1).data[0]; };
  document.body.append(Object.assign(document.createElement("output"), {textContent:
  JSON.stringify({
    title: document.title, gap: Math.min(...gaps), names: all("td:first-child").map(c =>
    c.innerText), ranges: all(".range").map(each => [...each.children].map(end => end.innerText)),
    images: all("img").map(image => [image.naturalWidth, brightness(image)]),
    requests: performance.getEntriesByType("resource").length})}));
})</script>"""


def measured_in_a_browser(page, folder):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("there is no chromium on the PATH")
    (folder / "probed.html").write_text(page.read_text("utf-8") + PROBE, "utf-8")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-sync",
        "--dump-dom",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *flags, f"--user-data-dir={folder / 'profile'}", folder / "probed.html"]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True).stdout
    return json.loads(html.unescape(re.search("<output>(.*)</output>", dom)[1]))


@pytest.mark.slow
def test_the_page_in_a_browser(tmp_path):
    rng = np.random.default_rng(0)
    samples = [{"image": rng.random((3, 32, 32)), MARKUP: MARKUP, "y": n % 3} for n in range(90)]
    samples[4]["image"] *= 255
    samples[9]["image"] *= 0
    survey(samples).save(tmp_path / "survey.html")
    page = measured_in_a_browser(tmp_path / "survey.html", tmp_path)
    assert (page["title"], page["requests"]) == ("Survey", 0)
    assert page["gap"] > 16
    assert page["names"][1].startswith("['<img src=x onerror=")
    assert page["ranges"][2] == ["0", "2"]
    widths, (bright, ordinary, black, _) = zip(*page["images"], strict=True)
    assert widths == (96,) * 4
    assert black == 0 < ordinary < 240 < bright


def test_the_command(tmp_path, capsys):
    rows = [json.dumps({"text": "some words here", "label": n % 3}) for n in range(200)]
    rows[150], rows[160] = '{"text": "some words", "label": -1}', "{"
    (tmp_path / "a.jsonl").write_text("\n".join(rows[:100]))
    (tmp_path / "b.jsonl").write_text("\n".join(rows[100:]))
    main(["survey", str(tmp_path / "*.jsonl"), "--html", str(tmp_path / "page.html")])
    printed = capsys.readouterr().out
    assert "sample 150: ['label'] has values down to -1" in printed
    assert f"sample 160 is record 60 of {tmp_path / 'b.jsonl'}" in printed
    assert "sample 150" in (tmp_path / "page.html").read_text()
    for wrong in (["absent.jsonl"], [str(tmp_path / "a.jsonl"), "--limit", "0"]):
        with pytest.raises(SystemExit, match=r"error: .*(absent\.jsonl|limit=)"):
            main(["survey", *wrong])
