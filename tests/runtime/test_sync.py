"""`fm.sync()` covers work that no lazy stream knows of."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.runtime.devices import get_device
from tests.runtime.helpers import require

pytestmark = pytest.mark.parametrize(
    "device", [pytest.param("vulkan", marks=pytest.mark.thorough), "cuda"]
)


def in_a_new_thread(function):
    """It has no streams."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def runners(function, device, *examples):
    require(device)
    return fm.jit(function), fm.compile(fm.record(function, *examples), device).to(device)


def test_sync_waits_for_jitted_functions_and_artifacts(device):
    array = np.ones((512, 512) if device == "vulkan" else (4096, 4096), np.float32)
    for run in runners(lambda x: x @ x, device, array):
        x, gpu = fm.asarray(array, device=device), get_device(device)
        run(x)

        def work(run=run, x=x, gpu=gpu):
            for _ in range(3):
                run(x)
            fm.sync()
            return gpu._timeline.query()

        assert in_a_new_thread(work) == gpu._time


def test_sync_reports_an_error_once_though_the_result_is_gone(device):
    values, indices = np.arange(8, dtype=np.float32), np.int32([1, 8])
    for run in runners(lambda x, i: x[i], device, values, indices):

        def work(run=run):
            with pytest.raises(IndexError, match=r"test_sync\.py"):
                run(fm.asarray(values, device=device), fm.asarray(indices, device=device))
                fm.sync()
            fm.sync()

        in_a_new_thread(work)
