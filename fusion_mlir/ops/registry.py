"""The registry of public operations, and the decorator that registers one."""

from __future__ import annotations

import functools
import keyword
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import attrs

from fusion_mlir.errors import DTypeError, ShapeError
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.values import Value

P = ParamSpec("P")
R = TypeVar("R")

DTYPE_GROUPS: dict[tuple[DType, ...], str] = {
    dtypes.ALL: "any dtype",
    dtypes.NUMBERS: "integers or floats",
    dtypes.FLOATS: "floats",
    dtypes.INTEGERS: "integers",
    dtypes.BITS: "bool or integers",
    (dtypes.BOOL,): "bool",
}


@attrs.frozen
class OpEntry:
    name: str
    function: Callable[..., Any]
    dtypes: tuple[DType, ...]
    aliases: tuple[str, ...]


ENTRIES: dict[str, OpEntry] = {}
# Each function under its name and its aliases.
REGISTRY: dict[str, Callable[..., Any]] = {}


def operation(
    allowed: tuple[DType, ...], name: str = "", *aliases: str, ranks: Sequence[int] = ()
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Makes a function public, with a check that its first tensor has an `allowed` dtype.

    With `ranks`, the names hold a `{}`, and there is one operation for each number of spatial
    axes. The function is returned unwrapped, so that operations compose without these checks.
    """

    def register(function: Callable[P, R]) -> Callable[P, R]:
        own = function.__name__
        pattern = name or (own if keyword.iskeyword(own.rstrip("_")) else own.rstrip("_"))
        for rank in ranks or [0]:
            public, *others = (each.format(rank) for each in (pattern, *aliases))
            checked = _checked(function, public, allowed, rank)
            ENTRIES[public] = OpEntry(public, checked, allowed, tuple(others))
            REGISTRY.update(dict.fromkeys((public, *others), checked))
        return function

    return register


def _checked(
    function: Callable[P, R], name: str, allowed: tuple[DType, ...], rank: int
) -> Callable[P, R]:
    role = function.__code__.co_varnames[0]

    @functools.wraps(function)
    def checked(*arguments: P.args, **options: P.kwargs) -> R:
        first = arguments[0] if arguments else options.get(role)
        if isinstance(first, Value):
            if first.dtype not in allowed:
                raise DTypeError(f"{name} takes {DTYPE_GROUPS[allowed]}, not {first.dtype}")
            if rank and first.ndim != rank + 2:
                raise ShapeError(
                    f"{name} needs {role} of rank {rank + 2} (batch, channels, space), "
                    f"got shape {first.shape}"
                )
        return function(*arguments, **options)

    checked.__name__ = checked.__qualname__ = name
    return checked
