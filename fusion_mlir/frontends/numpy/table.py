"""The tables from NumPy's functions and ufuncs to their recordings."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import attrs
import numpy as np

from fusion_mlir.errors import TraceError
from fusion_mlir.ir.values import Value

Recording = TypeVar("Recording", bound=Callable[..., Any])


class Aliasing(enum.Enum):
    """Where NumPy keeps the result of a function."""

    FRESH = "a new array, or a scalar at rank 0"
    ARRAY = "a new array, even at rank 0"
    VIEW = "a view of an argument, if it is made of nothing but views"
    VIEWS = "a view of each argument"
    READ_ONLY = "a read-only view of the first argument"
    RESHAPED = "a view of the first argument if its strides allow, else a copy"
    RAVELLED = "a view of the first argument if it is contiguous, else a copy"
    UNKNOWN = "a view of an argument or a copy"
    IN_PLACE = "written into the first argument"


class Order(enum.Enum):
    """How NumPy lays out a new result."""

    ROWS = "row-major"
    KEPT = "row-major if every operand is"
    UNKNOWN = "as its algorithm happens to"


@attrs.frozen
class Placed:
    """What a recording gives when the arguments decide where NumPy keeps the result."""

    value: Value
    memory: Aliasing = Aliasing.ARRAY


@attrs.frozen
class FunctionEntry:
    """One of NumPy's functions. `record` takes its arguments, with the spec of `out` for `out`."""

    name: str
    record: Callable[..., Any]
    memory: Aliasing
    order: Order
    # Whether each element of the result follows from the operands' at the same place.
    elementwise: bool
    parameters: tuple[str, ...]


_SIZED_BY_DATA = ("unique", "union1d", "intersect1d", "setdiff1d", "setxor1d", "trim_zeros")

FUNCTIONS: dict[Callable[..., Any], FunctionEntry] = {}
# By name. Each takes values that already have the dtypes of NumPy's loop.
UFUNCS: dict[str, Callable[..., Any]] = {}


def implements(
    *names: str,
    memory: Aliasing = Aliasing.FRESH,
    order: Order = Order.KEPT,
    elementwise: bool = False,
) -> Callable[[Recording], Recording]:
    """Enters a recording under dotted names within `numpy`, where this version has them."""

    def enter(record: Recording) -> Recording:
        positional = record.__code__.co_varnames[: record.__code__.co_argcount]
        for name in names:
            target: Any = np
            for part in name.split("."):
                target = getattr(target, part, None)
            if target is not None:
                entry = FunctionEntry(f"np.{name}", record, memory, order, elementwise, positional)
                FUNCTIONS.setdefault(target, entry)
        return record

    return enter


def refusal(what: str, advice: str = "") -> TraceError:
    advice = advice or "compute it outside the jitted function, or on `t.numpy()`"
    return TraceError(f"{what} is not supported; {advice}")


def find_function(function: Callable[..., Any]) -> FunctionEntry:
    entry = FUNCTIONS.get(function)
    if entry is None:
        module = str(getattr(function, "__module__", "np")).replace("numpy", "np", 1)
        sized_by_data = function.__name__.startswith(_SIZED_BY_DATA)
        why = ", whose size depends on the data," if sized_by_data else ""
        raise refusal(f"{module}.{function.__name__}{why}")
    return entry


def ufunc_name(ufunc: np.ufunc) -> str:
    """The name to show for a ufunc. Another library's is not taken for ours of the same name."""
    name = ufunc.__name__
    if name == "clip" or getattr(np, name, None) is ufunc:
        return f"np.{name}"
    if getattr(sys.modules.get("scipy.special"), name, None) is ufunc:
        return f"scipy.special.{name}"
    raise refusal(f"the ufunc {name}")
