"""Real servers, on loopback."""

import gzip
import http.server
import os
import re
import socket
import subprocess
import sys
import threading
import time
import zlib

import fsspec
import pytest
from record_files import entries, every_format, write
from torch.utils.data import DataLoader

from namedloader import NamedDataLoader, Records, Shards
from namedloader.sources.files import remote
from support import free_port

FILES, EXPECTED = every_format()
WAYS = {
    "forked": {"num_workers": 2, "multiprocessing_context": "fork"},
    "concurrent": {"concurrent_reads": 4},
    "both": {"num_workers": 2, "multiprocessing_context": "fork", "concurrent_reads": 4},
    "spawned": {"num_workers": 1, "multiprocessing_context": "spawn"},
}
SLOW_SPAWN = [pytest.param(way, marks=[pytest.mark.slow] * (way == "spawned")) for way in WAYS]


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        server, (name, _, query) = self.server, self.path[1:].partition("?")
        if name == "":
            page = "".join(f'<a href="{each}">x</a>' for each in server.files).encode()
            return self.answer(200, page, {"Content-Type": "text/html"})
        if name not in server.files or query != server.query:
            return self.answer(404 if name not in server.files else 403)
        data, span = server.files[name], self.headers["Range"]
        headers = {"ETag": f'"{zlib.crc32(data)}"'} if server.has_etags else {}
        # Every other time that a request is made, it meets the fault.
        server.requests.append(request := (self.command, name, span))
        fault = server.fault if server.requests.count(request) % 2 or server.is_down else None
        if fault == "busy":
            return self.answer(503)
        if span is None or not server.has_ranges:
            return self.answer(200, data, headers)
        first, last = map(int, re.findall(r"\d+", span))
        part = data[first : last + (fault != "short")]
        return self.answer(206, part, headers, is_cut=fault == "cut")

    do_HEAD = do_GET

    def answer(self, status, data=b"", headers=(), is_cut=False):
        self.send_response(status)
        for header in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        self.close_connection = is_cut
        if self.command == "GET":
            self.wfile.write(data[: len(data) // 2] if is_cut else data)

    def log_message(self, *args):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64
    fault, is_down, has_ranges, has_etags, query = None, False, True, True, ""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.requests = dict(FILES), []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pattern = f"{self.url}/{{{','.join(FILES)}}}"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0, 0, 0))
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def loaded(records, loader=NamedDataLoader, **options):
    return [record for batch in loader(records, 4, collate_fn=list, **options) for record in batch]


@pytest.mark.parametrize("way", SLOW_SPAWN)
def test_a_server_that_cuts_responses(server, way):
    server.fault = "cut"
    records = Records(server.pattern)
    assert records[0] == EXPECTED[0]  # So the workers inherit a connection.
    assert loaded(records, **WAYS[way]) == EXPECTED
    assert records[1] == EXPECTED[1]


def test_shards_stream_from_a_server_that_cuts_responses(server):
    server.fault = "cut"
    records = loaded(Shards(server.pattern), shuffle=True, num_workers=2)
    assert sorted(map(str, records)) == sorted(map(str, EXPECTED))


@pytest.mark.parametrize("fault", ["short", "busy"])
def test_other_passing_faults(server, fault):
    server.fault = fault
    records = Records(server.pattern)
    assert loaded(records, DataLoader, **WAYS["forked"]) == EXPECTED


def test_a_fault_that_stays(server):
    records = Records(f"{server.url}/a.jsonl")
    server.fault, server.is_down = "cut", True
    with pytest.raises(ConnectionError, match=r"a\.jsonl could not be read in 4 tries"):
        records[0]
    with pytest.raises(ConnectionError, match=r"b\.jsonl\.gz could not be read"):
        Records(f"{server.url}/b.jsonl.gz")


def test_a_record_takes_one_request_or_none(server):
    records = Records(server.pattern)
    server.requests.clear()
    assert [records[at] for at in (1, 15, 25, 30)] == [EXPECTED[at] for at in (1, 15, 25, 30)]
    assert server.requests == [("GET", "a.jsonl", "bytes=9-17"), ("GET", "d.tar", "bytes=512-1536")]


@pytest.mark.parametrize("pattern", ["/", "/*"])
def test_a_page_of_links_is_a_folder(server, pattern):
    server.files["_SUCCESS"] = b""
    assert list(Records(server.url + pattern)) == EXPECTED


def test_a_url_that_is_signed_again(server):
    seen = []
    for server.query in ("X-Amz-Signature=a%2Fb", "X-Amz-Signature=c%2Fd"):
        records = Records(f"{server.pattern}?{server.query}", cache="cache")
        assert list(records) == EXPECTED
        seen.append((records._digest(), records._locate(0), entries()))
    assert seen[0] == seen[1]
    assert seen[0][:2] == (
        Records([write(*each) for each in FILES.items()])._digest(),
        (f"{server.url}/a.jsonl", 0),
    )
    server.query = "expired"
    with pytest.raises(PermissionError, match=r"a\.jsonl was denied"):
        records[0]


@pytest.mark.parametrize("has_etags", [True, False])
def test_a_changed_file_of_the_same_size(server, has_etags):
    server.has_etags = has_etags
    for word in ("old", "new"):
        server.files["f.txt.gz"] = gzip.compress(word.encode())
        assert list(Records(f"{server.url}/f.txt.gz")) == [word]


def test_a_server_without_ranges_and_a_missing_file(server):
    server.has_ranges = False
    with pytest.raises(ConnectionError, match="ignores requests for a range"):
        Records(f"{server.url}/a.jsonl")[1]
    with pytest.raises(FileNotFoundError, match=r"z\.jsonl does not exist"):
        Records(f"{server.url}/z.jsonl")


def test_read_gets_the_url(server):
    def read(url):
        with fsspec.open(url) as file:
            return file.read().split()

    assert list(Records(f"{server.url}/e.txt", read)) == [b"one", b"two"]


@pytest.fixture(scope="module")
def s3():
    for module in ("moto", "s3fs"):
        pytest.importorskip(module, reason="the test-s3 extra is not installed")
    port = free_port()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for variable in variables.items():
            patch.setenv(*variable)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": variables["AWS_ENDPOINT_URL"]})
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as moto:
            try:
                while not is_listening(port):
                    assert moto.poll() is None
                    time.sleep(0.05)
                system = fsspec.filesystem("s3", skip_instance_cache=True)
                system.mkdir("bucket")
                system.pipe({f"bucket/data/{name}": data for name, data in FILES.items()})
                system.pipe("bucket/data/_SUCCESS", b"")
                yield system
            finally:
                moto.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_s3(s3, way):
    records = Records("s3://bucket/data")
    assert loaded(records, **WAYS[way]) == EXPECTED
    assert (records[0], records._locate(0)) == (EXPECTED[0], ("s3://bucket/data/a.jsonl", 0))


@pytest.mark.slow
def test_s3_patterns_and_signed_urls(s3):
    assert list(Records("s3://bucket/data/*")) == EXPECTED
    assert list(Records("s3://bucket/*/{a,b}.json*")) == EXPECTED[:20]
    signed = Records([s3.url(f"bucket/data/{name}") for name in FILES])
    assert (list(signed), signed._digest()) == (EXPECTED, Records("s3://bucket/data/")._digest())
    with pytest.raises(FileNotFoundError, match="s3://bucket/nothing"):
        Records("s3://bucket/nothing")


@pytest.mark.slow
def test_a_changed_object_in_s3(s3):
    for word in ("old", "new"):
        s3.pipe("bucket/changing/a.txt.gz", gzip.compress(word.encode()))
        assert list(Records("s3://bucket/changing/")) == [word]
