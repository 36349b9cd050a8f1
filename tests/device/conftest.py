"""Tests that take `accelerator` use a real one. `test_fake.py` runs them again on the fake one."""

import os

import pytest
import torch

import fakeaccel

IS_FAKE = "NAMEDLOADER_FAKE_ACCELERATOR" in os.environ
if IS_FAKE:
    fakeaccel.install()


def _has_accelerator():
    return (
        torch.accelerator.is_available() and torch.accelerator.current_accelerator().type != "mps"
    )


def pytest_collection_modifyitems(config, items):
    # Each test runs in the one process that suits it, instead of showing as skipped in the other.
    def belongs(item):
        if "fake" in item.fixturenames:
            return IS_FAKE
        return _has_accelerator() if "accelerator" in item.fixturenames else not IS_FAKE

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


@pytest.fixture
def accelerator():
    """The last device, which is not the current one if there are several."""
    kind = torch.accelerator.current_accelerator().type
    torch.accelerator.set_device_index(0)
    if IS_FAKE:
        fakeaccel.take_log()
    return torch.device(kind, torch.accelerator.device_count() - 1)


@pytest.fixture
def fake(accelerator):
    """For tests that read the fake accelerator's log, or need its lazy streams."""
    return fakeaccel
