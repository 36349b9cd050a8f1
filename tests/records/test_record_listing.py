import os
import shutil
from pathlib import Path

import pytest
from record_files import write

from namedloader import Records


@pytest.fixture(autouse=True)
def _files(_own_folders):
    for name in ("00", "01", "deep/02"):
        write(f"data/{name}.txt", name[-2:].encode())
    for name in ("_SUCCESS", ".00.txt.crc", "_temporary/00.part"):
        write(f"data/{name}", b"not data")


@pytest.mark.parametrize(
    "files",
    [
        "data",
        "./data/",
        Path("data"),
        "data/*",
        "data/**",
        "data/**/*.txt",
        "data/{{00..01},deep/02}.txt",
        ["data/deep", Path("data/01.txt"), "data/0[0].txt"],
    ],
    ids=str,
)
def test_ways_to_name_the_same_files(files):
    assert list(Records(files)) == ["00", "01", "02"]


def test_a_generator_a_file_url_and_the_home_folder():
    assert list(Records(Path("data").glob("*.txt"))) == ["00", "01"]
    assert list(Records(f"file://{os.getcwd()}/data/deep")) == ["02"]
    write(Path.home() / "a.txt", b"home")
    assert list(Records("~/*.txt")) == ["home"]


def test_names_that_look_like_patterns_or_hidden():
    assert list(Records(write("_odd/a[1]{2,3}.txt", b"a"))) == ["a"]
    write("_odd/_b.txt", b"b")
    assert list(Records("_odd")) == ["a"]
    assert list(Records("_odd/*.txt")) == ["b", "a"]


def test_the_cache_may_lie_among_the_data():
    assert [len(Records("data", cache="data/index")) for _ in range(2)] == [3, 3]


@pytest.mark.parametrize(
    "other", ["data/00.txt", "./data/deep/../00.txt", "soft.txt", "via/00.txt"]
)
def test_one_file_under_two_spellings(other):
    os.symlink("data/00.txt", "soft.txt")
    os.symlink("data", "via")
    with pytest.raises(ValueError, match="are the same file"):
        Records(["data", other])


def test_a_hard_link_is_the_same_file():
    os.link("data/00.txt", "data/03.txt")
    with pytest.raises(ValueError, match="are the same file"):
        Records("data")


@pytest.mark.parametrize(
    ("files", "error", "message"),
    [
        ("data/*.jsonl", FileNotFoundError, "working directory"),
        ("data/{00..02}.txt", FileNotFoundError, "data/02.txt"),
        ("data/{0..99999999999}.txt", ValueError, "100,000,000,000 files"),
        ("data/{00..01.txt", ValueError, "braces"),
        ([], ValueError, "empty"),
        (7, TypeError, "strings or paths"),
        (os.devnull, ValueError, "regular file"),
    ],
)
def test_bad_files(files, error, message):
    with pytest.raises(error, match=message):
        Records(files)


def test_the_digest_follows_the_records_and_not_the_folder():
    before = Records("data")._digest()
    shutil.copytree("data", "elsewhere/copy")
    assert Records(os.path.abspath("elsewhere/copy"))._digest() == before
    digests = {before}
    for data in (b"000", b"0\n0"):  # Another size, and then another count.
        write("data/00.txt", data)
        digests.add(Records("data")._digest())
    os.rename("data/00.txt", "data/0.txt")
    assert len(digests | {Records("data")._digest()}) == 4
