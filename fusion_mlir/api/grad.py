"""`fm.grad` and `fm.value_and_grad`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusion_mlir.api.jit import JitOptions, Jitted
from fusion_mlir.autodiff import derivatives
from fusion_mlir.errors import ArgumentError, DTypeError, ShapeError, TraceError
from fusion_mlir.ir import dtypes, pytree
from fusion_mlir.ir.values import Value
from fusion_mlir.tensor.tensor import Tensor, as_value
from fusion_mlir.tracing import numbers
from fusion_mlir.tracing.apparent_types import apparent_type
from fusion_mlir.tracing.containers import opened
from fusion_mlir.tracing.context import Tracer, active
from fusion_mlir.tracing.stand_ins import Transformed


class Gradient(Transformed):
    """A function under `grad`. Called outside any trace, it compiles itself."""

    def __init__(self, function: Callable[..., Any], argnums: Any, with_value: bool) -> None:
        if not callable(function):
            raise DTypeError(f"grad takes a function, not {type(function).__name__}")
        self.__wrapped__ = function
        self.__name__ = self.__qualname__ = f"grad of {getattr(function, '__name__', 'function')}"
        self._argnums, self._with_value = argnums, with_value

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(Gradient._differentiate, self, function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active.get() is None:
            return self._compiled(*args, **kwargs)
        return self._differentiate(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Gradient, (self.__wrapped__, self._argnums, self._with_value)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        return Jitted(self, JitOptions(has_plain_form=False))

    def _differentiate(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        trace = active.get()
        assert trace is not None
        device, argnums = trace.arrays.device, numbers.concrete(opened(self._argnums))
        positions = _positions(argnums, len(args))
        variables: dict[int, tuple[Tensor, Value]] = {}

        def as_variable(leaf: Any, path: str) -> Tensor:
            value = derivatives.variable(_floats(leaf, f"argument {path}", trace))
            tensor = Tensor._of(value, device)
            variables[id(tensor)] = tensor, value
            return tensor

        given = [
            pytree.map_leaves(as_variable, opened(arg), str(n)) if n in positions else arg
            for n, arg in enumerate(args)
        ]
        layout = pytree.map_leaves(lambda tensor, _: id(tensor), [given[n] for n in positions])
        total = _floats(function(*given, **kwargs), "the result", trace)
        if total.is_complex:
            raise DTypeError(f"grad needs a real result, not {total.dtype}; take abs or a part")
        if total.ndim:
            raise ShapeError(f"grad needs a result of rank 0, not of shape {total.shape}; sum it")
        if any(tensor._value is not value for tensor, value in variables.values()):
            raise TraceError("the function writes to an argument of grad; write to a copy")
        total, found = derivatives.value_and_gradients(total, [x for _, x in variables.values()])
        by_id = dict(zip(variables, found, strict=True))
        nested = pytree.map_leaves(lambda key, _: Tensor._of(by_id[key], device), layout)
        result = nested[0] if isinstance(argnums, int) else tuple(nested)
        return (Tensor._of(total, device), result) if self._with_value else result


def _positions(argnums: Any, count: int) -> list[int]:
    listed = list(argnums) if isinstance(argnums, tuple | list) else [argnums]
    if not all(isinstance(n, int) and -count <= n < count for n in listed):
        raise ArgumentError(f"argnums={argnums!r} does not fit {count} positional argument(s)")
    return [n % count for n in listed]


def _floats(x: Any, role: str, trace: Tracer) -> Value:
    if isinstance(x, numbers.TracedNumber):
        value = x.__fusion_number__(np.dtype(x.python_type))
    elif isinstance(x, int | float | complex | np.generic):
        value = as_value(np.asarray(x), trace.arrays.device)
    elif isinstance(x, Tensor | np.ndarray | numbers.Traced):
        value = as_value(x, trace.arrays.device)
    else:
        raise DTypeError(f"grad needs floats, but {role} is a {apparent_type(x).__name__}")
    if value.dtype not in dtypes.INEXACT:
        raise DTypeError(f"grad needs floats, but {role} has dtype {value.dtype}")
    return value


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The gradient of a function with one float result, nested like the arguments at `argnums`."""
    return Gradient(function, argnums, with_value=False)


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0
) -> Callable[..., Any]:
    """Like `grad`, but gives `(value, gradient)`."""
    return Gradient(function, argnums, with_value=True)
