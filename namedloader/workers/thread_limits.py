"""Keeps BLAS and OpenCV to one thread in a worker process, as torch is kept.

Each library starts a thread for every core, and several workers then fight over the cores. A number
of threads that the user has chosen stays.
"""

from __future__ import annotations

import functools
import os
import sys

from threadpoolctl import LibController, ThreadpoolController

from ..cpus import allowed_cpus

_BLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS", "OMP_NUM_THREADS")
_OPENCV_VARIABLE = "OPENCV_FOR_THREADS_NUM"
# The OpenBLAS in NumPy's and SciPy's wheels starts at most this many threads.
_MOST_BLAS_THREADS = 64


def blas_libraries() -> list[LibController]:
    """Return the loaded libraries that need a limit.

    The search takes milliseconds, so its result is kept until another module has been imported. If
    the main process calls this before it forks, the workers inherit the result.
    """
    return [] if any(map(os.environ.get, _BLAS_VARIABLES)) else _found(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _found(module_count: int) -> list[LibController]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def limit_library_threads() -> None:
    cores = allowed_cpus()
    for library in blas_libraries():
        if library.num_threads in (cores, min(cores, _MOST_BLAS_THREADS)):
            library.set_num_threads(1)
            # That call starts the threads which OpenBLAS lost in the fork, and they would spin.
            getattr(library.dynlib, "blas_thread_shutdown_", tuple)()
    # A library that is loaded later reads its variable.
    if not any(map(os.environ.get, _BLAS_VARIABLES)):
        os.environ[_BLAS_VARIABLES[0]] = "1"
    if not os.environ.get(_OPENCV_VARIABLE):
        os.environ[_OPENCV_VARIABLE] = "1"
        cv2 = sys.modules.get("cv2")
        if cv2 is not None and cv2.getNumThreads() == cv2.getNumberOfCPUs():
            cv2.setNumThreads(0)  # With 1, OpenCV would wait for threads that the fork left behind.
