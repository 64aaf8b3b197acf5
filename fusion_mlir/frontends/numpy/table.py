"""The registry that maps NumPy's functions and ufuncs to their implementations on graph values."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import attrs
import numpy as np

from fusion_mlir.errors import TraceError
from fusion_mlir.ir.values import Value

Implementation = TypeVar("Implementation", bound=Callable[..., Any])


class Aliasing(enum.Enum):
    """Whether the result of a NumPy function shares memory with its arguments."""

    FRESH = "a new array, or a scalar at rank 0"
    ARRAY = "a new array, even at rank 0"
    VIEW = "a view of an argument, if only view primitives produce it"
    VIEWS = "a view of each argument"
    READ_ONLY = "a read-only view of the first argument"
    RESHAPED = "a view of the first argument if its strides allow, else a copy"
    RAVELLED = "a view of the first argument if it is contiguous, else a copy"
    UNKNOWN = "a view of an argument or a copy"
    IN_PLACE = "written into the first argument"


class Order(enum.Enum):
    """The memory layout that NumPy gives a new result."""

    ROWS = "row-major"
    KEPT = "row-major if every operand is"
    UNKNOWN = "unspecified"


@attrs.frozen
class AliasedResult:
    """A result whose aliasing depends on the arguments, and overrides the registered one."""

    value: Value
    aliasing: Aliasing = Aliasing.ARRAY


@attrs.frozen
class FunctionEntry:
    """One of NumPy's functions. `record` has its signature, with a graph value for `out`."""

    name: str
    record: Callable[..., Any]
    aliasing: Aliasing
    order: Order
    # Whether each element of the result depends only on the operands at the same index.
    elementwise: bool
    parameters: tuple[str, ...]


FUNCTIONS: dict[Callable[..., Any], FunctionEntry] = {}
# By name. Each takes values that already have the dtypes of NumPy's loop.
UFUNCS: dict[str, Callable[..., Any]] = {}
# By dotted name, as SciPy is never imported here. They have no protocol, so only a trace sees them.
SCIPY_FUNCTIONS: dict[str, FunctionEntry] = {}


def implements(
    *names: str,
    aliasing: Aliasing = Aliasing.FRESH,
    order: Order = Order.KEPT,
    elementwise: bool = False,
) -> Callable[[Implementation], Implementation]:
    """Registers an implementation under dotted names in `numpy`, if this version has them.

    A name that starts with `scipy.` is one of that library's.
    """

    def register(record: Implementation) -> Implementation:
        positional = record.__code__.co_varnames[: record.__code__.co_argcount]
        for name in names:
            if name.startswith("scipy."):
                entry = FunctionEntry(name, record, aliasing, order, elementwise, positional)
                SCIPY_FUNCTIONS[name] = entry
                continue
            target: Any = np
            for part in name.split("."):
                target = getattr(target, part, None)
            if target is not None:
                entry = FunctionEntry(
                    f"np.{name}", record, aliasing, order, elementwise, positional
                )
                FUNCTIONS.setdefault(target, entry)
        return record

    return register


def refusal(what: str, advice: str = "") -> TraceError:
    advice = advice or "compute it on ndarrays, outside any jitted function"
    return TraceError(f"{what} is not supported; {advice}")


def find_function(function: Callable[..., Any]) -> FunctionEntry:
    entry = FUNCTIONS.get(function)
    if entry is None:
        module = str(getattr(function, "__module__", "np")).replace("numpy", "np", 1)
        raise refusal(f"{module}.{function.__name__}")
    return entry


def find_scipy_function(function: Callable[..., Any]) -> FunctionEntry | None:
    for name, entry in SCIPY_FUNCTIONS.items():
        module, _, member = name.rpartition(".")
        if getattr(sys.modules.get(module), member, None) is function:
            return entry
    return None


def ufunc_name(ufunc: np.ufunc) -> str:
    """A ufunc's qualified name. It is matched by identity, as libraries share ufunc names."""
    name = ufunc.__name__
    if name == "clip" or getattr(np, name, None) is ufunc:
        return f"np.{name}"
    if getattr(sys.modules.get("scipy.special"), name, None) is ufunc:
        return f"scipy.special.{name}"
    raise refusal(f"the ufunc {name}")
