"""Objects that `np.asarray` reads by a protocol, such as a pandas Series."""

from __future__ import annotations

import types
from typing import Any

import numpy as np

from fusion_mlir.ir import pytree
from fusion_mlir.tensor.masked import Masked
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import context, numbers, opaque
from fusion_mlir.tracing.apparent_types import apparent_type
from fusion_mlir.tracing.attempts import NotCompiled
from fusion_mlir.tracing.context import StandIn, is_a
from fusion_mlir.tracing.sequences import Indices


def read(convert: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The arguments of `np.array` or its like, with tensors in place of such objects."""
    source, *rest = args
    dtype = rest[0] if rest else kwargs.get("dtype")
    keeps_class = kwargs.get("subok", convert is np.asanyarray)
    if _converts_itself(source):
        source, kwargs = _own_array(convert, source, dtype, kwargs)
    elif not (keeps_class and issubclass(apparent_type(source), np.ndarray)):
        copy = kwargs.get("copy") if type(source) is opaque.Opaque else None
        source = pytree.map_leaves(lambda x, _: _read_array_like(x, dtype, copy), source)
    return (source, *rest), kwargs


def _read_array_like(value: Any, dtype: Any, copy: bool | None) -> Any:
    """`np.asarray(value)` as a tensor, if `value` has its own way to give an array."""
    trace = context.current()
    if type(value) is opaque.Opaque and opaque.is_array_like(real := context.origin(value).real):
        if isinstance(real, np.ndarray) and real.dtype.kind not in "biufc":
            return value
        expression, array = opaque.read_call(np.asarray, (value, dtype), {"copy": copy})
        label = context.origin(value).label
        if array.dtype.kind in "OUSMm":
            raise NotCompiled(f"{label} gives an array of {array.dtype}", "ask for a numeric dtype")
        return trace.read(trace.program.evaluate(expression, array), array, label, argument=True)
    return _own_array(np.asarray, value, dtype, {})[0] if _converts_itself(value) else value


def _converts_itself(value: Any) -> bool:
    ours = Tensor | Masked | numbers.Traced | Indices | np.ndarray | np.generic | StandIn
    return not is_a(value, ours) and hasattr(type(value), "__array__")


def _own_array(convert: Any, value: Any, dtype: Any, options: Any) -> tuple[Any, Any]:
    """What the user's `__array__` gives when NumPy calls it, and the options still to be met."""
    given, blank = [], np.empty(1, dtype)

    def method(*args: Any, **kwargs: Any) -> Any:
        given.append(value.__array__(*args, **kwargs))
        return blank

    asked = {"copy": options["copy"]} if "copy" in options else {}
    is_taken = convert(types.SimpleNamespace(__array__=method), dtype, **asked) is blank
    # NumPy trusts a method that accepts `copy=True` to have made the copy.
    has_copied = is_taken and options.get("copy", convert is np.array)
    return given[-1], options | {"copy": None} if has_copied else options
