"""What the runtime asks of the operating system."""

import ctypes
import sys

import pytest

import fusion_mlir as fm
from fusion_mlir.runtime import cuda


@pytest.mark.parametrize(("platform", "name"), [("win32", "nvcuda.dll"), ("linux", "libcuda.so.1")])
def test_a_missing_cuda_library_is_a_device_error(monkeypatch, platform, name):
    def absent(library):
        raise OSError(f"{library} was not found")

    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(ctypes, "CDLL", absent)
    with pytest.raises(fm.DeviceError, match=name):
        cuda._driver.__wrapped__()
