import cv2
import numpy as np
import pytest

from namedloader import NamedDataLoader


def threads_after_blurring(_=None):
    assert (cv2.GaussianBlur(np.ones((800, 800, 3), np.uint8), (7, 7), 2) == 1).all()
    return cv2.getNumThreads()


def in_worker(**options):
    loader = NamedDataLoader([0], num_workers=1, collate_fn=threads_after_blurring, **options)
    return next(iter(loader))


@pytest.fixture(autouse=True)
def _default_threads():
    before = cv2.getNumThreads()
    cv2.setNumThreads(-1)
    yield
    cv2.setNumThreads(before)


def test_a_worker_has_one_thread(forks):
    before = threads_after_blurring()
    assert in_worker(timeout=60) == 1
    assert cv2.getNumThreads() == before


def test_a_number_that_the_user_has_chosen_stays(forks, monkeypatch):
    assert in_worker(worker_init_fn=lambda _: cv2.setNumThreads(2)) == 2
    with monkeypatch.context() as patch:
        patch.setenv("OPENCV_FOR_THREADS_NUM", str(cv2.getNumThreads()))
        assert in_worker() == cv2.getNumThreads()
    cv2.setNumThreads(chosen := cv2.getNumberOfCPUs() + 1)
    assert in_worker() == chosen
