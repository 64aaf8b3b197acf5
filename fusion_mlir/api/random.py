"""Random numbers. They are fresh on every call, inside `jit` and artifacts too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusion_mlir.errors import ArgumentError
from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.frontends.numpy.validation import require
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.values import Value, broadcast_shapes
from fusion_mlir.ops import random as draws
from fusion_mlir.runtime.devices import get_device
from fusion_mlir.runtime.random import seed
from fusion_mlir.tensor import dispatch, stream
from fusion_mlir.tensor.isolation import isolated
from fusion_mlir.tensor.tensor import Tensor

__all__ = ["bernoulli", "integers", "normal", "seed", "uniform"]


def _checked_scale(scale: Any) -> Any:
    message = "the scale must not be negative"
    if isinstance(scale, Value):
        return require(~(scale < 0), scale, message)
    if scale < 0:
        raise ArgumentError(message)
    return scale


@isolated
def _draw(
    distribution: Callable[..., Value], size: Any, dtype: Any, device: str | None, *parameters: Any
) -> Tensor:
    target = get_device(device) if device else dispatch.device_of(parameters) or get_device(None)
    with dispatch.DispatchContext(f"fm.random.{distribution.__name__}", target):
        known = [x if type(x) in (bool, int, float) else arguments.array(x) for x in parameters]
        if distribution is draws.normal:
            known[1] = _checked_scale(known[1])
        shapes = [x.shape for x in known if isinstance(x, Value)]
        shape = broadcast_shapes((), *shapes) if size is None else arguments.shape(size)
        fitted = [x.broadcast_to(shape) if isinstance(x, Value) and x.ndim else x for x in known]
        value = distribution(stream.random_key(), shape, dtypes.as_dtype(dtype), *fitted)
        return Tensor._of(value, target, scalar=size is None)


def uniform(
    low: Any = 0, high: Any = 1, size: Any = None, *, dtype: Any = float, device: str | None = None
) -> Tensor:
    """Floats spread evenly from `low` up to, but not including, `high`."""
    return _draw(draws.uniform, size, dtype, device, low, high)


def normal(
    loc: Any = 0, scale: Any = 1, size: Any = None, *, dtype: Any = float, device: str | None = None
) -> Tensor:
    """Normally distributed floats with mean `loc` and standard deviation `scale`."""
    return _draw(draws.normal, size, dtype, device, loc, scale)


def integers(
    low: Any, high: Any = None, size: Any = None, dtype: Any = int, *, device: str | None = None
) -> Tensor:
    """Integers from `low` up to, but not including, `high`; or from 0 up to `low`."""
    return _draw(draws.integers, size, dtype, device, *((0, low) if high is None else (low, high)))


def bernoulli(p: Any, size: Any = None, *, dtype: Any = bool, device: str | None = None) -> Tensor:
    """True, or 1, with probability `p`."""
    return _draw(draws.bernoulli, size, dtype, device, p)
