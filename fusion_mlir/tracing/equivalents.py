"""Library functions that would read their arrays, written again with NumPy that can be recorded.

Each gives NotImplemented for a use that it does not cover.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.tensor import dispatch
from fusion_mlir.tracing import provenance


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What `function` would give for arguments among which are tensors, or NotImplemented."""
    if (owner := getattr(function, "__self__", None)) is np.r_ or owner is np.c_:
        return _joined(*args, as_columns=owner is np.c_)
    name = provenance.package(function), getattr(function, "__name__", "")
    if (equivalent := _EQUIVALENTS.get(name)) is None:
        return NotImplemented
    try:
        inspect.signature(equivalent).bind(*args, **kwargs)
    except TypeError:
        return NotImplemented
    return equivalent(*args, **kwargs)


def _array(x: Any, dtype: Any = None) -> Any:
    return dispatch.call_function(np.asarray, (x, dtype), {})


def _joined(key: Any, *, as_columns: bool) -> Any:
    items = key if type(key) is tuple else (key,)
    if any(type(item) in (str, slice) for item in items):
        return NotImplemented
    items = tuple(item if arguments.weak_type(item) else _array(item) for item in items)
    dtype = np.result_type(*items)
    parts = [np.atleast_1d(_array(item, dtype)) for item in items]
    if not as_columns:
        return np.concatenate(parts)
    return np.concatenate([part[:, None] if part.ndim == 1 else part for part in parts], -1)


def _piecewise(x: Any, condlist: Any, funclist: Any) -> Any:
    x = _array(x)
    if type(condlist) is not list or not condlist or x.ndim == 0:
        return NotImplemented
    conditions = [_array(condition, bool) for condition in condlist]
    if any(condition.shape != x.shape for condition in conditions):
        return NotImplemented
    if len(funclist) == len(conditions) + 1:
        conditions.append(~np.stack(conditions).any(axis=0))
    if len(funclist) != len(conditions):
        return NotImplemented
    result = np.zeros_like(x)
    for condition, piece in zip(conditions, funclist, strict=True):
        result[condition] = piece(x[condition]) if callable(piece) else piece
    return result


def _softmax(x: Any, axis: Any = None) -> Any:
    x = _array(x)
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _log_softmax(x: Any, axis: Any = None) -> Any:
    x = _array(x)
    peak = x.max(axis, keepdims=True)
    shifted = x - np.where(np.isfinite(peak), peak, 0)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = _array(a)
    if a.dtype.kind != "f" or a.ndim == 0 or a.size == 0:
        return NotImplemented
    # The largest terms are kept apart, so that a result near them loses no digits.
    peak = a.max(axis, keepdims=True)
    count = (a == peak).sum(axis, a.dtype, keepdims=True)
    # `powers - 1` is 0 at the peaks, but keeps the second derivative right where several tie.
    powers = np.exp(np.where((a == peak) & np.isinf(peak), 0, a - peak))
    rest = np.where(a == peak, powers - 1, powers).sum(axis, keepdims=True)
    result = np.log1p(rest / count) + np.log(count) + peak
    return result if keepdims else result.squeeze(axis)[()]


_EQUIVALENTS: dict[tuple[str, str], Callable[..., Any]] = {
    ("numpy", "piecewise"): _piecewise,
    ("scipy", "softmax"): _softmax,
    ("scipy", "log_softmax"): _log_softmax,
    ("scipy", "logsumexp"): _logsumexp,
}
