"""Exports a Tensor through DLPack.

The consumer may write the memory, and that changes the exported Tensor and its views alone. So the
Tensor first gets a buffer of its own, and `stream` keeps no lazy reader of an exported buffer.
"""

from __future__ import annotations

from typing import Any

from fusion_mlir.runtime import dlpack
from fusion_mlir.runtime.cuda import Cuda
from fusion_mlir.runtime.device import Array, Device
from fusion_mlir.tensor import stream, views


def device_id(device: Device) -> dlpack.DeviceId:
    """Where a consumer finds the elements. Those on Vulkan are copied to the host."""
    return (dlpack.CUDA, device.number) if isinstance(device, Cuda) else dlpack.HOST


def to_capsule(
    storage: views.Storage,
    chain: views.Chain,
    *,
    writeable: bool,
    max_version: Any,
    dl_device: dlpack.DeviceId | None,
    copy: bool | None,
) -> Any:
    """The view of `storage` that `chain` gives, with the options of `__dlpack__`."""
    device = storage.cell.device
    own = device_id(device)
    target = own if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
    if target not in (own, dlpack.HOST):
        raise BufferError(f"a tensor on {device} cannot be exported to DLPack device {target}")
    stays = target == own and (device.is_host or isinstance(device, Cuda))
    stays = stays and not stream.is_tracing()
    storage.read()  # It fails if the tensor may have been changed through another.

    # Some consumers take only C order, and not all know the read-only flag.
    is_plain = writeable and views.is_view(storage, chain, contiguous=True)
    if stays and not copy and (copy is False or not chain or is_plain):
        with storage.lock:
            shared = views.strided(stream.export(storage.cell), chain)
        if shared is not None and min(shared.strides, default=0) >= 0:
            if not writeable:
                shared.flags.writeable = False
            return dlpack.to_capsule(shared, target, max_version, is_copy=False)
    if copy is False:
        raise BufferError(f"this tensor on {device} cannot be exported without a copy")

    value = views.replay(storage.read(), chain)
    array: Array
    if stays:
        array = stream.export(stream.Cell(value, device))
    else:
        array = stream.read(value, device).copy()
    return dlpack.to_capsule(array, target, max_version, is_copy=True)
