"""Calls a ufunc as NumPy does: finds its loop, casts the operands, and honours `out`, `where`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusion_mlir.errors import DTypeError, ShapeError
from fusion_mlir.frontends.numpy import arguments, complexes, powers, validation
from fusion_mlir.frontends.numpy.table import UFUNCS, refusal, ufunc_name
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.values import Value, broadcast_shapes

_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_LOGICAL = (np.logical_and, np.logical_or, np.logical_xor)


def call(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Sequence[Value | None] | None = None,
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
    order: Any = "K",
    subok: bool = True,
    **core_options: Any,
) -> tuple[Value, ...]:
    """The ufunc's results. For an entry of `out`, that is the array's new contents."""
    name = ufunc_name(ufunc)
    if name not in UFUNCS:
        raise refusal(name)
    if core_options and (ufunc.signature is None or core_options.keys() - {"axis", "keepdims"}):
        raise refusal(f"{name} with {', '.join(core_options)}", "leave it out")
    operands = [arguments.operand(x) for x in inputs]
    wanted = None if dtype is None else dtypes.as_dtype(dtype)
    if where is True:
        results = _compute(ufunc, name, operands, wanted, casting, core_options)
        if out is None:
            return results
    else:
        where = condition(where)
        with validation.only_where(where):
            results = _compute(ufunc, name, operands, wanted, casting, core_options)
    targets = out or [None] * len(results)
    return tuple(stored(x, old, where, casting) for x, old in zip(results, targets, strict=True))


def apply(ufunc: np.ufunc, *inputs: Any) -> Value:
    """A plain call of a ufunc with one result."""
    return call(ufunc, *inputs)[0]


def _compute(
    ufunc: np.ufunc,
    name: str,
    operands: list[Any],
    dtype: DType | None,
    casting: str,
    core_options: dict[str, Any],
) -> tuple[Value, ...]:
    if ufunc in _COMPARISONS:
        if (verdict := _constant_comparison(ufunc, operands)) is not None:
            return (verdict,)
        operands = _exact_integers(operands)
    elif ufunc in _LOGICAL:
        operands = [arguments.cast(x, dtypes.BOOL) for x in operands]
    loop = _find_loop(ufunc, dtype, casting, *map(arguments.kind_of, operands))
    if ufunc is np.power or ufunc is np.float_power:
        exponent = arguments.literal(operands[1])
        if exponent is not None:
            arguments.cast(exponent, loop[1])  # It must fit, even if it is not used.
            return (powers.constant_power(arguments.cast(operands[0], loop[0]), exponent),)
    record = UFUNCS[name]
    if loop[0] in dtypes.COMPLEX:
        if not name.startswith("np."):
            raise refusal(f"{name} of complex numbers")
        record = complexes.UFUNCS.get(ufunc, record)
    results = record(*map(arguments.cast, operands, loop), **core_options)
    return results if isinstance(results, tuple) else (results,)


@functools.lru_cache(4096, typed=True)
def _find_loop(
    ufunc: np.ufunc, dtype: DType | None, casting: str, *kinds: Any
) -> tuple[DType, ...]:
    """The input dtypes of the inner loop that NumPy selects."""
    if all(isinstance(kind, type) for kind in kinds) and dtype is None:
        kinds = tuple(map(np.dtype, kinds))
    known = [dtypes.BOOL if kind is bool else kind for kind in kinds]
    options: dict[str, Any] = {"casting": casting}
    if dtype is not None:
        options["signature"] = (None,) * ufunc.nin + (dtype,) * ufunc.nout
    loop = arguments.checked(ufunc.resolve_dtypes, (*known, *[None] * ufunc.nout), **options)
    return tuple(map(dtypes.as_dtype, loop[: ufunc.nin]))


def _constant_comparison(ufunc: np.ufunc, operands: list[Any]) -> Value | None:
    """Folds a comparison of integers with a Python integer outside their dtype's range."""
    for x, number in (operands, operands[::-1]):
        if type(number) is not int or not isinstance(x, Value) or x.dtype not in dtypes.INTEGERS:
            continue
        if not int(dtypes.lowest(x.dtype)) <= number <= int(dtypes.highest(x.dtype)):
            signs = [0 if each is x else 1 if number > 0 else -1 for each in operands]
            return build.full(x.shape, ufunc(*signs), dtypes.BOOL)
    return None


def _exact_integers(operands: list[Any]) -> list[Any]:
    """Makes a traced Python integer an int64, since it may not fit the other operand's dtype."""
    if not any(isinstance(x, Value) and x.dtype in dtypes.INTEGERS for x in operands):
        return operands
    return [
        arguments.array(x) if type(x) is not int and arguments.weak_type(x) is int else x
        for x in operands
    ]


def condition(where: Any) -> Value:
    """The `where` argument of a ufunc or a reduction."""
    mask = arguments.array(where, dtypes.BOOL if isinstance(where, list | tuple | int) else None)
    if mask.dtype != dtypes.BOOL:
        raise DTypeError(f"`where` must hold bool, not {mask.dtype}")
    return mask


def stored(result: Value, old: Value | None, where: Any, casting: str) -> Value:
    """`old` after a masked store of `result`. Without `old`, masked-out elements are 0."""
    if old is not None:
        arguments.check_cast(result.dtype, old.dtype, casting)
        result = arguments.converted(result, old.dtype)
    if where is not True:
        result = build.select(condition(where), result, 0 if old is None else old)
    if old is None or result.shape == old.shape:
        return result
    message = f"an output of shape {old.shape} cannot hold a result of shape {result.shape}"
    try:
        broadcast_shapes(result.shape, old.shape)
        return result.broadcast_to(old.shape)
    except ShapeError:
        raise ShapeError(message) from None


def outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> tuple[Value, ...]:
    x, y = arguments.array(a), arguments.array(b)
    return call(ufunc, x.reshape((*x.shape, *[1] * y.ndim)), y, **options)
