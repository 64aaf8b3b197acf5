"""Devices by name."""

from __future__ import annotations

import contextlib
import contextvars
import copyreg
import re

from fusion_mlir import settings
from fusion_mlir.errors import DeviceError
from fusion_mlir.runtime import forks, gpu
from fusion_mlir.runtime.cpu import Cpu
from fusion_mlir.runtime.cuda import Cuda
from fusion_mlir.runtime.device import Device
from fusion_mlir.runtime.vulkan import Vulkan

__all__ = ["Device", "devices", "get_device"]

_opened: dict[str, Device] = {}
_lock = forks.Lock()
# While a function is traced, the default device is the one that it will run on.
traced: contextvars.ContextVar[Device | None] = contextvars.ContextVar("device", default=None)


def get_device(name: str | Device | None = None) -> Device:
    """The device of that name, or the default one. It stays open for the life of the process."""
    if isinstance(name, Device):
        return name
    if name is None:
        if (device := traced.get()) is not None:
            return device
        name = settings.default_device()
    if isinstance(name, str) and name in _opened:
        return _opened[name]
    match = isinstance(name, str) and re.fullmatch(r"(cpu)(?::0)?|(cuda|vulkan)(?::(\d+))?", name)
    if not match:
        raise DeviceError(f"{name!r} is not a device; use cpu, cuda, vulkan, or one like cuda:1")
    kind, number = match[1] or match[2], int(match[3] or 0)
    canonical = f"{kind}:{number}" if number else kind
    with _lock:
        if canonical not in _opened:
            _opened[canonical] = _open(kind, number)
        return _opened.setdefault(name, _opened[canonical])


def opened_devices() -> list[Device]:
    """The open devices that are usable: a GPU does not survive a fork."""
    return [device for device in dict.fromkeys(_opened.copy().values()) if not device.is_lost]


def _open(kind: str, number: int) -> Device:
    if kind == "cpu":
        return Cpu()
    return Cuda(number) if kind == "cuda" else Vulkan(number)


for _kind in (Cpu, Cuda, Vulkan):
    copyreg.pickle(_kind, lambda device: (get_device, (device.name,)))


def devices() -> list[str]:
    """The names of the devices that are present."""
    names = ["cpu"]
    for kind in ("cuda", "vulkan"):
        with contextlib.suppress(DeviceError):
            count = len(gpu.discover(kind)[1])
            names += [f"{kind}:{number}" if number else kind for number in range(count)]
    return names
