"""`fm.ops`: each operation of the registry, taking Tensors or ndarrays and giving Tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from fusion_mlir.errors import DTypeError
from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.values import Value
from fusion_mlir.runtime.devices import get_device
from fusion_mlir.tensor import dispatch
from fusion_mlir.tensor.isolation import isolated
from fusion_mlir.tracing import numbers


def _option(x: Any, *, symbolic: bool) -> Any:
    """An argument that is not a tensor. Traced numbers are fixed, unless they may stay sizes."""
    if isinstance(x, slice):
        start, stop = _option((x.start, x.stop), symbolic=symbolic)
        return slice(start, stop, _option(x.step, symbolic=False))
    if isinstance(x, list) or type(x) is tuple:
        return type(x)(_option(item, symbolic=symbolic) for item in x)
    if symbolic and isinstance(x, numbers.TracedSize):
        return x.expr
    return numbers.concrete(x)


def _operand(x: Any, dtype: DType) -> Any:
    """A tensor or a number. One that is traced stays a run-time argument."""
    if (
        x is None
        or isinstance(x, bool | int | float)
        or (arguments.is_data(x) and not hasattr(x, "__len__"))
    ):
        return x
    if not isinstance(x, numbers.Traced):
        return arguments.array(x)
    if dtype not in dtypes.FLOATS and arguments.weak_type(x) is float:
        return x.concrete()  # The operation decides what a fraction means for integers.
    return arguments.array(x, dtype)


def _converted(annotation: str, x: Any, dtype: DType) -> Any:
    if "Operand" in annotation:
        return _operand(x, dtype)
    if annotation == "Sequence[Value]":
        return [arguments.array(item) for item in x]
    if "Value" in annotation:
        return None if x is None and "None" in annotation else arguments.array(x)
    return _option(x, symbolic="Size" in annotation or "Any" in annotation)


def public(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)
    annotations = {p.name: str(p.annotation) for p in signature.parameters.values()}
    takes_device = not any("Value" in annotation for annotation in annotations.values())

    @isolated
    def operation(*args: Any, **kwargs: Any) -> Any:
        device = kwargs.pop("device", None) if takes_device else None
        target = dispatch.device_of((*args, *kwargs.values())) or get_device(device)
        with dispatch.DispatchContext(f"fm.ops.{name}", target) as call:
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise DTypeError(str(error)) from None
            given, dtype = bound.arguments, None
            for role, x in given.items():
                x = numbers.exponent(x) if name.startswith("pow") else x
                fallback = dtypes.INT64 if arguments.weak_type(x) is int else dtypes.FLOAT64
                given[role] = _converted(annotations[role], x, fallback if dtype is None else dtype)
                if dtype is None and isinstance(given[role], Value):
                    dtype = given[role].dtype
            return call.fresh(function(*bound.args, **bound.kwargs), scalar=False)

    shown = [
        p.replace(annotation=_for_users(annotations[p.name])) for p in signature.parameters.values()
    ]
    if takes_device:
        shown.append(inspect.Parameter("device", inspect.Parameter.KEYWORD_ONLY, default=None))
    operation.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=shown, return_annotation=_for_users(str(signature.return_annotation))
    )
    operation.__name__ = operation.__qualname__ = name
    operation.__module__, operation.__doc__ = "fusion_mlir.ops", function.__doc__
    return operation


def _for_users(annotation: str) -> str:
    return (
        annotation.replace("Value", "Tensor")
        .replace("Operand", "Tensor | float")
        .replace("Size", "int")
    )
