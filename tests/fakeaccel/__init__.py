"""An accelerator with two devices, "fake:0" and "fake:1", that needs no GPU.

Torch's real pin thread, pinned allocator, streams and events run on it. Its streams are lazy
queues, so a race goes wrong every time. It models no contexts, page locking or timing, and so says
nothing about speed. `install()` cannot be undone: call it in a process of its own.
"""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
import types
from pathlib import Path
from typing import NamedTuple

import torch

_SOURCE = Path(__file__).with_name("backend.cpp")
_COMPILER = os.environ.get("CXX", "g++")
_OLDEST_TORCH = "2.12"


class Entry(NamedTuple):
    what: str  # pin, host_alloc, set_device, destroy_event, h2d_async, h2d_sync or d2h
    device: int
    stream: int
    nbytes: int
    tracked: bool
    thread: str


def obstacle():
    """Why it cannot be built here, or None."""
    if shutil.which(_COMPILER) is None:
        return f"there is no {_COMPILER} to build the fake accelerator"
    if torch.__version__ < _OLDEST_TORCH:
        return f"the fake accelerator needs the headers of torch {_OLDEST_TORCH} or later"
    return None


def _built():
    root = Path(torch.__file__).parent
    key = hashlib.sha256(_SOURCE.read_bytes() + f"{root}{torch.__version__}".encode()).hexdigest()
    library = _SOURCE.parents[2] / "build" / f"fakeaccel-{key[:12]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            abi = int(torch.compiled_with_cxx11_abi())
            flags = [
                "-std=c++20",
                "-O0",
                "-shared",
                "-fPIC",
                "-w",
                f"-D_GLIBCXX_USE_CXX11_ABI={abi}",
            ]
            linking = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
            draft = Path(folder, library.name)
            command = [_COMPILER, *flags, f"-I{root}/include", _SOURCE, "-o", draft, *linking]
            subprocess.run(command, check=True)
            draft.replace(library)
    return library


@functools.cache
def install():
    library = ctypes.CDLL(str(_built()))
    library.fake_take_log.restype = ctypes.c_char_p
    library.fake_install()
    torch.utils.rename_privateuse1_backend("fake")
    module = types.ModuleType("torch.fake")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 2,
        current_device=torch.accelerator.current_device_index,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.empty(0, dtype=torch.uint8),
        set_rng_state=lambda state, device=None: None,
    )
    torch._register_device_module("fake", module)
    return library


def take_log(what=None):
    """What has happened since the last call."""
    entries = []
    for line in install().fake_take_log().decode().splitlines():
        kind, device, stream, nbytes, tracked, thread = line.split("\t")
        entries.append(Entry(kind, int(device), int(stream), int(nbytes), tracked == "1", thread))
    return [entry for entry in entries if what in (None, entry.what)]
