"""Keeps OpenBLAS and OpenCV to one thread in a worker process, as torch is.

Each starts a thread for every core. OpenBLAS's wait by spinning, so in several workers they take
far longer than one thread does. A number that the user has chosen stays.
"""

from __future__ import annotations

import ctypes
import os
import re
import sys
from importlib.machinery import EXTENSION_SUFFIXES

_OPENBLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS", "OMP_NUM_THREADS")
_OPENBLAS_SPELLINGS = ("scipy_openblas_{}64_", "scipy_openblas_{}", "openblas_{}64_", "openblas_{}")
_OPENCV_VARIABLE = "OPENCV_FOR_THREADS_NUM"
# NumPy 2, NumPy 1 and SciPy each link an OpenBLAS of their own to these.
_LINKED_TO_OPENBLAS = (
    "numpy._core._multiarray_umath",
    "numpy.core._multiarray_umath",
    "scipy.linalg._fblas",
)


def limit_library_threads() -> None:
    """A library that is loaded later reads its variable."""
    if not any(map(os.environ.get, _OPENBLAS_VARIABLES)):
        os.environ[_OPENBLAS_VARIABLES[0]] = "1"
        for module in filter(None, map(sys.modules.get, _LINKED_TO_OPENBLAS)):
            # One of NumPy's two is only an alias, written in Python.
            if (module.__file__ or "").endswith(tuple(EXTENSION_SUFFIXES)):
                _limit_openblas(ctypes.CDLL(module.__file__))
    if not os.environ.get(_OPENCV_VARIABLE):
        os.environ[_OPENCV_VARIABLE] = "1"
        cv2 = sys.modules.get("cv2")
        if cv2 is not None and cv2.getNumThreads() == cv2.getNumberOfCPUs():
            cv2.setNumThreads(0)  # With 1, it would wait for threads that the fork left behind.


def _limit_openblas(library: ctypes.CDLL) -> None:
    for spelling in _OPENBLAS_SPELLINGS:
        if hasattr(library, spelling.format("get_config")):
            config, threads, cores, set_threads = (
                library[spelling.format(name)]
                for name in ("get_config", "get_num_threads", "get_num_procs", "set_num_threads")
            )
            config.restype = ctypes.c_char_p
            default = min([cores(), *map(int, re.findall(rb"MAX_THREADS=(\d+)", config()))])
            if threads() == default > 1:
                set_threads(1)
                # That starts the threads which a fork has lost, and they spin for a while.
                if hasattr(library, "blas_thread_shutdown_"):
                    library.blas_thread_shutdown_()
