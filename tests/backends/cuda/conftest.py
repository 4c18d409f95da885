"""These tests run on the simulated GPU, or with NUMFUSE_TEST_BACKEND=cuda on a real one."""

import os

import pytest
import simulated_gpu

from numfuse.backends import CUDA

IS_REAL = os.environ.get("NUMFUSE_TEST_BACKEND") == "cuda"


@pytest.fixture
def device():
    """The simulated device, for a test that looks inside it."""
    if IS_REAL:
        pytest.skip("a process has either the real driver or the simulated one")
    device = simulated_gpu.device()
    device.faults.clear()
    device.calls.clear()
    yield device
    assert not device.faults


@pytest.fixture
def make_gpu(request):
    if IS_REAL:
        return CUDA
    request.getfixturevalue("device")
    return simulated_gpu.Assembled


@pytest.fixture
def gpu(make_gpu):
    return make_gpu()
