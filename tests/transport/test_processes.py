"""Limits and signals, each in an interpreter of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from support import START_METHODS, environment, run_python, write_script

PRELUDE = """
import os, resource, time
import torch
from namedloader import NamedDataLoader
from namedloader.transport import memory
from support import LARGE, Calls, filled, identity
memory.new_source = memory.{source}
"""


@pytest.fixture
def script(tmp_path, source):
    prelude = PRELUDE.format(source=source)
    return lambda body: write_script(tmp_path, prelude + textwrap.dedent(body))


def names_left_by(pid):
    return [name for name in os.listdir("/dev/shm") if name.startswith(f"nl{pid:x}")]


@pytest.mark.long
def test_few_descriptors_are_needed(script):
    output = run_python(script("""
        if __name__ == "__main__":
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
            dataset = Calls(lambda i: filled(i) if i % 20 == 0 else torch.tensor([i]), 20_000)
            kept = list(NamedDataLoader(dataset, num_workers=2))
            print(sum(batch[0, -1].item() == i for i, batch in enumerate(kept)))
            wide = Calls(lambda _: [filled(i) for i in range(1000)], 3)
            for batch in list(NamedDataLoader(wide, num_workers=2)):
                print(sum(field[0, -1].item() == i for i, field in enumerate(batch)))
    """))  # fmt: skip
    assert output.split() == ["20000", "1000", "1000", "1000"]


def test_running_out_of_descriptors_is_an_error(script):
    output = run_python(script("""
        if __name__ == "__main__":
            batches = iter(NamedDataLoader(Calls(filled, 4), num_workers=1))
            time.sleep(0.5)  # So that the second batch is read along with the first.
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            try:
                next(batches)
            except RuntimeError as error:
                print("ulimit -n" in str(error))
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            print([batch[0, 0].item() for batch in batches])
    """))  # fmt: skip
    assert output.splitlines() == ["True", "[1.0, 2.0, 3.0]"]


@pytest.mark.long
def test_too_many_descriptors_in_transit(script):
    output = run_python(script("""
        def restrict(worker):
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
            if os.geteuid() == 0:  # The limit does not bind root.
                os.setuid(65534)

        if __name__ == "__main__":
            dataset = Calls(lambda i: [filled(i) for _ in range(20)], 12)
            options = {"num_workers": 1, "prefetch_factor": 12, "worker_init_fn": restrict}
            batches = iter(NamedDataLoader(dataset, **options))
            time.sleep(1)
            print([int(batch[-1][0, 0]) for batch in batches] == list(range(12)))
    """))  # fmt: skip
    assert output.strip() == "True"


@pytest.mark.long
def test_a_small_dev_shm(script, source):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    container = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run(["env", *container, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a private /dev/shm here")
    path = script("""
        if __name__ == "__main__":
            dataset = Calls(lambda i: torch.full((10**7,), i), 4)
            loader = NamedDataLoader(dataset, 2, num_workers=2)
            try:
                print([batch[-1, -1].item() for batch in loader])
            except RuntimeError as error:
                print(error)
            print(os.listdir("/dev/shm"))
    """)
    output = run_python(path, prefix=container)
    expected = "[1, 3]" if source == "AnonymousSource" else "bytes of shared memory for a batch"
    assert expected in output
    assert output.endswith("[]\n")


@pytest.mark.long
def test_memory_that_cannot_be_had_is_an_error(script):
    output = run_python(script("""
        def restrict(worker):
            resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))

        if __name__ == "__main__":
            dataset = Calls(lambda i: torch.ones(10**6 if i == 0 else LARGE), 2)
            batches = iter(NamedDataLoader(dataset, num_workers=1, worker_init_fn=restrict))
            try:
                next(batches)
            except RuntimeError as error:
                print(str(error).rpartition("Error: ")[2])
            print(next(batches).shape)
    """))  # fmt: skip
    assert "cannot get 4,194,304 bytes of shared memory" in output
    assert "Lower batch_size" in output
    assert output.endswith("torch.Size([1, 40000])\n")


ENDLESS = """
    def sample(index):
        return filled(index), "x" * 10**6, os.getpid()

    if __name__ == "__main__":
        loader = NamedDataLoader(
            Calls(sample, 10**6), num_workers=2, multiprocessing_context={method!r}
        )
        try:
            batches = iter(loader)
            print(next(batches)[2].item(), next(batches)[2].item(), flush=True)
            {then}
        except KeyboardInterrupt:
            pass
"""


def started(path):
    process = subprocess.Popen(
        [sys.executable, path],
        env=environment(PYTHONWARNINGS="ignore"),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background job inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    workers = process.stdout.readline().split()
    assert len(workers) == 2, process.communicate()[1]
    return process


def assert_ends_quietly(process):
    try:
        # Workers hold the same pipes, so this returns only once they too have exited.
        assert process.communicate(timeout=60) == ("", "")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert names_left_by(process.pid) == []


@pytest.mark.long
@pytest.mark.parametrize("method", START_METHODS)
def test_workers_exit_when_their_parent_is_killed(script, method):
    process = started(script(ENDLESS.format(method=method, then="time.sleep(600)")))
    process.kill()
    assert_ends_quietly(process)


@pytest.mark.long
@pytest.mark.parametrize("then", ["time.sleep(600)", "for batch in batches: pass"])
def test_ctrl_c(script, then):
    process = started(script(ENDLESS.format(method="fork", then=then)))
    os.killpg(process.pid, signal.SIGINT)
    assert_ends_quietly(process)
    assert process.returncode == 0


def test_exit_in_the_middle_of_an_epoch(script):
    process = started(script(ENDLESS.format(method="fork", then="time.sleep(0.3)")))
    assert_ends_quietly(process)
    assert process.returncode == 0


@pytest.mark.long
def test_a_script_with_no_main_guard(script):
    path = script("""
        loader = NamedDataLoader(["x" * 10**7], num_workers=1, multiprocessing_context="spawn")
        list(loader)
    """)
    result = subprocess.run(
        [sys.executable, path], env=environment(), capture_output=True, timeout=200
    )
    assert b"DataLoader worker (pid" in result.stderr


@pytest.mark.huge
def test_a_batch_over_two_gigabytes(script):
    output = run_python(script("""
        if __name__ == "__main__":
            dataset = Calls(lambda i: torch.full((1_200_000_000,), i + 1, dtype=torch.uint8), 2)
            for options in ({}, {"collate_fn": torch.stack}):
                (batch,) = NamedDataLoader(dataset, 2, num_workers=1, **options)
                print(batch.nbytes, batch.amin(1).tolist(), batch.amax(1).tolist())
    """))  # fmt: skip
    assert output.splitlines() == ["2400000000 [1, 2] [1, 2]"] * 2
