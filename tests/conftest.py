import gc
import multiprocessing

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if "forkserver" in multiprocessing.get_all_start_methods():
    multiprocessing.set_forkserver_preload(
        ["torch", "namedloader", "pytest", "hypothesis", "xarray"]
    )


@pytest.fixture(autouse=True, scope="module")
def _frozen():
    """Many tests collect garbage, which need not walk all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[0, 2], ids=["no-workers", "workers"])
def workers(request):
    return request.param


@pytest.fixture
def forks():
    """For workers that must inherit something which cannot be sent to them."""
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("this system cannot fork")
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)
