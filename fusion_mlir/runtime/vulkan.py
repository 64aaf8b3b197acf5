"""What only Vulkan devices have: limits and optional dtypes, and a driver that may fail at exit."""

from __future__ import annotations

import ctypes
import functools
import re
import struct
import sys
from collections.abc import Mapping
from typing import Any

import attrs

from fusion_mlir import targets
from fusion_mlir.errors import DeviceError
from fusion_mlir.runtime.gpu import Gpu
from fusion_mlir.runtime.pool import MemoryBlock
from fusion_mlir.targets import Target

_LOADERS = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}
_VERSION_1_3 = 1 << 22 | 3 << 12
# The tags of Vulkan's structures.
_APPLICATION, _INSTANCE, _FEATURES, _NARROW_FEATURES = 0, 1, 1000059000, 1000082000
_ALL_PROPERTIES, _SUBGROUPS, _SUBGROUP_SIZES = 1000059001, 1000094000, 1000225000
_COMPUTE_STAGE, _SHUFFLES = 0x20, 0x10
_PROPERTIES_BYTES, _FEATURES_BYTES = 824, 240
# Of VkPhysicalDeviceProperties: the type, the name, and two of the limits.
_PROPERTIES = struct.Struct("16x I 256s 48x I 44x I")
_PROCESSOR = 4

# A SPIR-V module starts with five words, and then lists the capabilities that it needs.
_MODULE = re.compile(rb"\x03\x02\x23\x07.{16}((?:\x11\x00\x02\x00.{4})+)", re.DOTALL)
_CAPABILITIES = {9: "float16", 10: "float64", 11: "int64", 22: "int16", 39: "int8"}


@attrs.frozen
class Features:
    """A device's missing dtypes and its limits. The defaults are what artifacts assume."""

    lacking: frozenset[str] = frozenset()
    max_bindings: int = targets.VULKAN.max_bindings
    max_bytes: int = targets.VULKAN_REACH
    subgroup_size: int = targets.VULKAN.subgroup_size


def _structure(layout: str, *fields: int) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(struct.pack(layout, *fields))


def _subgroup_size(loader: ctypes.CDLL, device: ctypes.c_void_p) -> int:
    """The fewest threads in a subgroup, or 1 if kernels cannot shuffle."""
    limits = _structure("I P 16x", _SUBGROUP_SIZES, 0)
    subgroups = _structure("I P 16x", _SUBGROUPS, ctypes.addressof(limits))
    core = _structure(f"I P {_PROPERTIES_BYTES}x", _ALL_PROPERTIES, ctypes.addressof(subgroups))
    loader.vkGetPhysicalDeviceProperties2(device, core)
    stages, operations = struct.unpack_from("20x 2I", subgroups)
    [fewest] = struct.unpack_from("16x I", limits)
    return max(fewest, 1) if stages & _COMPUTE_STAGE and operations & _SHUFFLES else 1


def _describe(loader: ctypes.CDLL, device: ctypes.c_void_p) -> tuple[str, Features]:
    properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
    loader.vkGetPhysicalDeviceProperties(device, properties)
    kind, name, max_bytes, max_bindings = _PROPERTIES.unpack_from(properties)
    narrow = _structure("I P 8x", _NARROW_FEATURES, 0)
    core = _structure(f"I P {_FEATURES_BYTES}x", _FEATURES, ctypes.addressof(narrow))
    loader.vkGetPhysicalDeviceFeatures2(device, core)
    present = struct.unpack_from("16x 2I", narrow) + struct.unpack_from("172x 3I", core)
    optional = zip(("float16", "int8", "float64", "int64", "int16"), present, strict=True)
    return name.partition(b"\0")[0].decode(errors="replace"), Features(
        frozenset(dtype for dtype, is_present in optional if not is_present),
        min(max_bindings, targets.VULKAN.max_bindings),
        # Lavapipe states the least range that Vulkan allows, and reads any.
        targets.VULKAN_REACH if kind == _PROCESSOR else min(max_bytes, targets.VULKAN_REACH),
        _subgroup_size(loader, device),
    )


@functools.cache
def features_by_name() -> Mapping[str, Features]:
    try:
        loader = ctypes.CDLL(_LOADERS.get(sys.platform, "libvulkan.so.1"))
    except OSError as error:
        raise DeviceError(f"no vulkan driver is usable here: {error}") from None
    application = _structure("I 40x I", _APPLICATION, _VERSION_1_3)
    request = _structure("I 20x P 32x", _INSTANCE, ctypes.addressof(application))
    instance, count = ctypes.c_void_p(), ctypes.c_uint32()
    if status := loader.vkCreateInstance(request, None, ctypes.byref(instance)):
        raise DeviceError(f"no vulkan driver is usable here: error {status}")
    try:
        loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), None)
        found = (ctypes.c_void_p * count.value)()
        loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), found)
        return dict(_describe(loader, ctypes.c_void_p(each)) for each in found[: count.value])
    finally:
        loader.vkDestroyInstance(instance, None)


def _dtypes_in(code: bytes) -> set[str]:
    listed = b"".join(_MODULE.findall(code))
    return {_CAPABILITIES[n] for _, n in struct.iter_unpack("<II", listed) if n in _CAPABILITIES}


def _skip_library_teardown() -> None:
    """Ends the process, with its own status, as soon as Python has finished and C has flushed.

    NVIDIA's Vulkan driver would otherwise unload while a thread of IREE's waits in it, and crash.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)


class Vulkan(Gpu):
    def __init__(self, number: int) -> None:
        self._last_waiter = 0  # The timeline value of the last submission with a wait fence.
        super().__init__("vulkan", number)

    @functools.cached_property
    def features(self) -> Features:
        """IREE's description of a device starts with its name."""
        known = features_by_name()
        name = max(filter(self.description.startswith, known), key=len, default="")
        return known.get(name, Features())

    def _find_target(self) -> Target:
        return attrs.evolve(
            targets.VULKAN,
            max_bindings=self.features.max_bindings,
            subgroup_size=self.features.subgroup_size,
            has_float64=self.features.lacking.isdisjoint({"float64", "int64"}),
        )

    def _stays_in_order(self, submits_once: bool) -> bool:
        """Work without a wait fence is submitted at once, and ends in a barrier.

        A fence costs more than a small kernel, so one is used only while earlier work has one.
        """
        if submits_once and self._last_waiter and self._timeline.query() >= self._last_waiter:
            self._last_waiter = 0
        if submits_once and not self._last_waiter:
            return True
        self._last_waiter = self._time + 1
        return False

    def _close(self) -> None:
        super()._close()
        if "NVIDIA" in self.description and not self.is_lost:
            _skip_library_teardown()

    def _allocate(self, capacity: int) -> MemoryBlock:
        if capacity > (limit := self.features.max_bytes):
            raise DeviceError(
                f"{self} could not allocate {capacity:,} bytes: its limit is {limit:,}"
            )
        return super()._allocate(capacity)

    def entry_point(self, function: Any, code: bytes) -> Any:
        """Checks the code's dtypes against the device, which a driver need not do."""
        if self.features.lacking and (lacking := sorted(self.features.lacking & _dtypes_in(code))):
            raise DeviceError(
                f"{self} ({self.description}) lacks {' and '.join(lacking)}, which this code uses"
            )
        return super().entry_point(function, code)
