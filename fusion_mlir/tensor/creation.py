"""Making Tensors, and waiting for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusion_mlir.errors import DTypeError
from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.runtime import dlpack
from fusion_mlir.runtime.buffers import Buffer
from fusion_mlir.runtime.cuda import Cuda
from fusion_mlir.runtime.devices import get_device
from fusion_mlir.tensor import dispatch, stream
from fusion_mlir.tensor.isolation import isolated
from fusion_mlir.tensor.tensor import Tensor, as_tensor


@isolated
def asarray(data: Any, dtype: Any = None, device: str | None = None) -> Tensor:
    """A Tensor with the value that `data` has now; `data` itself if it is one and fits."""
    tensor = as_tensor(data)
    if tensor is not None:
        tensor = tensor if device is None else tensor.to(device)
        return tensor if dtype is None else tensor.astype(dtype, copy=False)
    target = get_device(device) if device else dispatch.device_of([data]) or get_device(None)
    with dispatch.DispatchContext("fm.asarray", target):
        if dtype is not None and isinstance(data, np.ndarray):
            data = arguments.data(data, dtypes.as_dtype(dtype))
        return Tensor._of(arguments.array(data, dtype), target, scalar=False)


def _made(function: Callable[..., Any], device: str | None, *args: Any) -> Tensor:
    tensor: Tensor = dispatch.call_function(function, args, {}, get_device(device))
    return tensor if device is None else tensor.to(device)


def zeros(shape: Any, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """As `np.zeros`."""
    return _made(np.zeros, device, shape, dtype)


def ones(shape: Any, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """As `np.ones`."""
    return _made(np.ones, device, shape, dtype)


def empty(shape: Any, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """As `np.empty`."""
    return _made(np.empty, device, shape, dtype)


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """As `np.full`."""
    return _made(np.full, device, shape, fill_value, dtype)


def arange(
    start: Any = None,
    stop: Any = None,
    step: Any = None,
    dtype: Any = None,
    *,
    device: str | None = None,
) -> Tensor:
    """As `np.arange`."""
    return _made(np.arange, device, start, stop, step, dtype)


@isolated
def from_dlpack(x: Any) -> Tensor:
    """A Tensor on the CPU or CUDA memory of another library's array, read when the work runs.

    Writes to the Tensor do not reach that memory.
    """
    if isinstance(x, Tensor):
        return x
    with AtLocation("fm.from_dlpack"):
        if not hasattr(x, "__dlpack__"):
            raise DTypeError(f"a {type(x).__name__} does not support DLPack")
        if hasattr(x, "is_neg") and x.is_neg():  # PyTorch would export it with the wrong sign.
            raise DTypeError("this tensor's negation is pending; pass x.resolve_neg()")
        buffer = _borrow(x)
        tensor = Tensor._of(stream.leaf(buffer), buffer.device, scalar=False)
        buffer.is_borrowed = True  # From here on, another Tensor of this value takes a copy.
        return tensor


def _borrow(x: Any) -> Buffer:
    kind, number = x.__dlpack_device__() if hasattr(x, "__dlpack_device__") else dlpack.HOST
    if kind == dlpack.CUDA and isinstance(gpu := get_device(f"cuda:{number}"), Cuda):
        return gpu.borrow(x)
    try:
        array = x if isinstance(x, np.ndarray) else dlpack.to_array(x)
    except (BufferError, RuntimeError) as error:
        raise DTypeError(f"cannot share this array's memory: {error}") from None
    return Buffer.sharing(array, get_device("cpu"))


def sync(*tensors: Tensor) -> None:
    """Runs what is pending for `tensors`, or for all if none is named, and waits for it."""
    found = [as_tensor(x) for x in tensors]
    if any(x is None for x in found):
        raise DTypeError("fm.sync takes Tensors")
    stream.sync([x._cell for x in found if x is not None] if tensors else None)
