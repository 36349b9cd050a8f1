"""Keeps OpenBLAS and OpenCV to one thread in a worker process, as torch is.

Each starts a thread for every core. OpenBLAS's wait by spinning, so in several workers they take
far longer than one thread does. A number that the user has chosen stays.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys

_OPENBLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS", "OMP_NUM_THREADS")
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
            with contextlib.suppress(OSError, ValueError):  # It has another BLAS.
                _limit_openblas(ctypes.CDLL(module.__file__))
    if not os.environ.get(_OPENCV_VARIABLE):
        os.environ[_OPENCV_VARIABLE] = "1"
        cv2 = sys.modules.get("cv2")
        if cv2 is not None and cv2.getNumThreads() == cv2.getNumberOfCPUs():
            cv2.setNumThreads(0)  # With 1, it would wait for threads that the fork left behind.


def _limit_openblas(library: ctypes.CDLL) -> None:
    # After a fork, openblas_set_num_threads would first start all the threads again, and they spin.
    used = ctypes.c_int.in_dll(library, "blas_cpu_number")
    started = ctypes.c_int.in_dll(library, "blas_num_threads").value
    if used.value == started <= (os.cpu_count() or 1):
        used.value = 1
