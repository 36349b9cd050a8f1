import os
import sys

import pytest

from support import run_python, write_script

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs OpenBLAS and 2 cores"
)
UNSET = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS"], "")


def test_openblas_has_one_thread_in_a_worker_unless_the_user_has_chosen(tmp_path):
    script = """
        import os, threadpoolctl
        from namedloader import NamedDataLoader

        def counts(_=None):
            import scipy.linalg
            found = threadpoolctl.threadpool_info()
            return {each["num_threads"] for each in found if each["internal_api"] == "openblas"}

        def in_worker(**options):
            options |= {"num_workers": 1, "collate_fn": counts, "multiprocessing_context": "fork"}
            return next(iter(NamedDataLoader([0], **options)))

        assert in_worker() == {1}  # The worker is the first to import SciPy.
        before = counts()
        assert min(before) > 1 and in_worker() == {1} and counts() == before
        assert in_worker(worker_init_fn=lambda _: threadpoolctl.threadpool_limits(2)) == {2}
        os.environ["OMP_NUM_THREADS"] = "2"
        assert in_worker() == before
        del os.environ["OMP_NUM_THREADS"]
        threadpoolctl.threadpool_limits(chosen := 4 if before == {3} else 3)
        assert in_worker() == {chosen}
        print("done")
    """
    assert run_python(write_script(tmp_path, script), **UNSET) == "done\n"
