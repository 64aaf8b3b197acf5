"""What the runtime asks of the operating system."""

import ctypes
import os
import sys

import proclimits
import pytest

import fusion_mlir as fm
from fusion_mlir import settings
from fusion_mlir.runtime import cuda


@pytest.mark.parametrize(("platform", "name"), [("win32", "nvcuda.dll"), ("linux", "libcuda.so.1")])
def test_a_missing_cuda_library_is_a_device_error(monkeypatch, platform, name):
    def absent(library):
        raise OSError(f"{library} was not found")

    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(ctypes, "CDLL", absent)
    with pytest.raises(fm.DeviceError, match=name):
        cuda._driver.__wrapped__()


@pytest.mark.parametrize(("quota", "workers"), [(None, 8), (0.5, 1), (2.5, 3), (20, 8)])
def test_workers_follow_the_affinity_and_the_quota(monkeypatch, quota, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(proclimits, "get_cpu_limit", lambda: quota)
    assert settings._usable_cores.__wrapped__() == workers
