"""Normalises NumPy's arguments: arrays, weak Python numbers, sizes, axes and dtypes."""

from __future__ import annotations

import contextvars
import functools
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusion_mlir.errors import (
    ArgumentError,
    AxisError,
    DTypeError,
    FusionError,
    RangeError,
    ShapeError,
)
from fusion_mlir.frontends.numpy import casts, extents
from fusion_mlir.frontends.numpy.table import refusal
from fusion_mlir.ir import bounds, build, dtypes, guards
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Expr, Shape, Size, product
from fusion_mlir.ir.values import Value, constant

_DEFAULT_DTYPES: dict[type, DType] = {
    bool: dtypes.BOOL, int: dtypes.INT64, float: dtypes.FLOAT64, complex: dtypes.COMPLEX128,
}  # fmt: skip
_CONCRETE_TYPES: dict[type, type] = {**{kind: kind for kind in _DEFAULT_DTYPES}, Expr: int}


class Importer:
    """Converts between arrays and graph values. The dispatcher installs one for Tensors."""

    __slots__ = ()

    def value_of(self, x: Any) -> Value:
        return build.weight(np.array(x))

    def elements_of(self, x: Value) -> NDArray[Any] | None:
        """None if they are known only when the graph runs."""
        return None


importer = contextvars.ContextVar("importer", default=Importer())  # noqa: B039


def given(argument: Any) -> bool:
    """Whether an optional argument was passed: it is neither None nor `np._NoValue`."""
    return argument is not None and argument is not getattr(np, "_NoValue", None)


def weak_type(x: Any) -> type | None:
    """bool, int, float or complex if `x` is a Python number, concrete or traced."""
    kind = type(x)
    if kind in _CONCRETE_TYPES:
        return _CONCRETE_TYPES[kind]
    return x.python_type if hasattr(kind, "__fusion_number__") else None


def is_numpy_scalar(x: Any) -> bool:
    """Concrete or traced. An array of rank 0 is not one."""
    return isinstance(x, np.generic) or getattr(x, "__fusion_scalar__", False)


def is_data(x: Any) -> bool:
    """Whether `x` is concrete, so that its elements can be read at trace time."""
    if isinstance(x, list | tuple):
        return all(map(is_data, x))
    return issubclass(type(x), np.ndarray | np.generic | int | float | complex | str | range)


def operand(x: Any) -> Any:
    """`x` as a graph value, unless it is a Python number, which stays weakly typed."""
    return x if isinstance(x, Value) or weak_type(x) else array(x)


def array(x: Any, dtype: Any = None) -> Value:
    """`np.asarray(x, dtype)` as a value."""
    wanted = None if dtype is None else dtypes.as_dtype(dtype)
    if isinstance(x, Value):
        value = x
    elif kind := weak_type(x):
        if wanted is None:
            wanted = np.asarray(x).dtype if type(x) is int else _DEFAULT_DTYPES[kind]
        return cast(x, dtypes.as_dtype(wanted))
    elif issubclass(type(x), np.generic):
        value = constant(x, dtypes.as_dtype(x.dtype))
    elif isinstance(x, list | tuple):
        value = _from_sequence(x, wanted)
    else:
        value = importer.get().value_of(x)
    return value if wanted is None else casts.astype(value, wanted)


def _from_sequence(items: Sequence[Any], dtype: DType | None) -> Value:
    if is_data(items):
        return importer.get().value_of(data(items, dtype))
    values = promoted(*(array(element(item, dtype), dtype) for item in items))
    shape = values[0].shape
    return build.concat([build.conform(x, shape).reshape((1, *shape)) for x in values], 0)


def converted(x: Any, dtype: Any) -> Value:
    """`array`, for a cast that the user asks for. It warns if it discards imaginary parts."""
    is_complex = getattr(getattr(x, "dtype", None), "kind", "") == "c"
    if is_complex and dtype is not None and dtypes.as_dtype(dtype) in dtypes.NUMBERS:
        message = "Casting complex values to real discards the imaginary part"
        warnings.warn(message, np.exceptions.ComplexWarning, stacklevel=2)
        x = array(x).real
    return array(x, dtype)


def element(x: Any, dtype: DType | None) -> Any:
    """`x` for storing in an array of `dtype`. A NumPy scalar must fit a signed integer dtype."""
    if dtype is None or dtype not in dtypes.SIGNED:
        return x
    if issubclass(type(x), np.generic):
        return data([x], dtype)[0]
    return casts.scalar_as(array(x), dtype) if is_numpy_scalar(x) else x


def data(x: Any, dtype: Any = None) -> NDArray[Any]:
    """A concrete ndarray, for an argument that determines a result's shape or structure."""
    from_numpy = checked(np.asarray, x, dtype)
    assert isinstance(from_numpy, np.ndarray)
    return from_numpy


def checked(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Calls a NumPy function at trace time, and translates its exceptions to FusionErrors."""
    try:
        return function(*arguments, **keywords)
    except FusionError:
        raise
    except TypeError as error:
        raise DTypeError(str(error)) from None
    except OverflowError as error:
        raise RangeError(str(error)) from None
    except ValueError as error:
        raise ArgumentError(str(error)) from None


def cast(x: Any, dtype: DType) -> Value:
    """A result of `operand`, cast to `dtype`. A Python integer that does not fit is an error."""
    if isinstance(x, Value):
        return casts.astype(x, dtype)
    if type(x) in _CONCRETE_TYPES:
        return constant(x, dtype)
    if dtype in dtypes.COMPLEX and x.python_type is not complex:
        return cast(x, dtypes.real_of(dtype)).astype(dtype)
    holders = {float: dtypes.FLOATS, complex: dtypes.COMPLEX}.get(x.python_type, dtypes.NUMBERS)
    converts = dtype not in holders
    number: Value = x.__fusion_number__(_DEFAULT_DTYPES[x.python_type] if converts else dtype)
    return casts.scalar_as(number, dtype)


def kind_of(x: Any) -> Any:
    """The dtype of a value, or the type of a Python number."""
    return x.dtype if isinstance(x, Value) else weak_type(x)


def result_type(*operands: Any) -> DType:
    """NumPy's promotion of values and Python numbers."""
    return _promote(*dict.fromkeys(map(kind_of, operands)))


@functools.lru_cache(1024, typed=True)
def _promote(*kinds: Any) -> DType:
    samples = (kind() if isinstance(kind, type) else kind for kind in kinds)
    return dtypes.as_dtype(checked(np.result_type, *samples))


def promoted(*arguments: Any) -> list[Value]:
    """The arguments as values of their common dtype."""
    operands = [operand(x) for x in arguments]
    dtype = result_type(*operands)
    return [cast(x, dtype) for x in operands]


def inexact(x: Any) -> Value:
    """`x` if it holds floats or complex numbers, else `x` as float64."""
    value = array(x)
    return value if value.dtype in dtypes.INEXACT else value.astype(dtypes.FLOAT64)


def check_cast(source: DType, target: DType, casting: Any) -> None:
    if source != target and not checked(np.can_cast, source, target, casting):
        raise DTypeError(f"cannot cast {source} to {target} under the rule {casting!r}")


def literal(x: Any) -> Any:
    """The value of `x` if it is a compile-time constant, else None."""
    if not isinstance(x, Value):
        return x if type(x) in _DEFAULT_DTYPES else None
    return extents.literal(x)


def integer(x: Any) -> int:
    whole: int = checked(operator.index, x)
    return whole


def size(x: Any) -> Size:
    """A whole number, which may be symbolic."""
    if type(x) is int or isinstance(x, Expr):
        return x
    if hasattr(type(x), "__fusion_size__"):
        symbolic: Size = x.__fusion_size__()
        return symbolic
    return integer(x)


def size_or_value(x: Any) -> Size | Value:
    """`size`; or an integer of rank 0, if only the graph knows it."""
    if hasattr(type(x), "as_index") and not hasattr(type(x), "__fusion_size__"):
        x = x.as_index()
    if not isinstance(x, Value):
        if weak_type(x) or is_data(x) or not hasattr(type(x), "__array_function__"):
            return size(x)
        x = array(x)
    if x.ndim or x.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"only an integer of rank 0 can serve as a size or a bound, not {x.spec}")
    return x if (known := importer.get().elements_of(x)) is None else int(known)


def extent(x: Any) -> Size:
    """`size`, which may also come from the data, and is then checked not to be negative."""
    number = size_or_value(x)
    return extents.as_size(number) if isinstance(number, Value) else number


def is_sequence(x: Any) -> bool:
    return isinstance(x, list | tuple | range) or (not weak_type(x) and getattr(x, "ndim", 0) > 0)


def listed(x: Any) -> list[Any]:
    """The items of an argument that is one thing or a sequence of them."""
    return list(x) if is_sequence(x) else [x]


def shape(x: Any) -> Shape:
    sizes = tuple(map(extent, listed(x)))
    for each in sizes:
        guards.require(0, "<=", each, "negative dimensions are not allowed")
    return sizes


def static_size(length: Size, what: str) -> int:
    """A size that the graph's structure depends on. Under `jit` a guard specialises on it."""
    example = guards.fixed(length)
    if example is None and bounds.from_data(length):
        raise refusal(f"{what} with a size that depends on the data", "keep the full shape")
    if example is None:
        raise refusal(f"{what} with the symbolic size {length}", "give that axis a fixed size")
    return example


def is_negative(position: Size) -> bool:
    """Whether an index counts from the end. If undecidable, a guard requires that it does not."""
    verdict = guards.decide(position, "<=", -1)
    if verdict is None and bounds.from_data(position):
        raise refusal("a position whose sign depends on the data", "use np.take or a slice")
    if verdict is None:
        guards.require(0, "<=", position, f"{position} must not be negative")
    return bool(verdict)


def axis(x: Any, ndim: int) -> int:
    position = integer(x)
    if not -ndim <= position < ndim:
        raise AxisError(f"axis {position} is out of bounds for array of dimension {ndim}")
    return position % ndim


def axes(x: Any, ndim: int) -> tuple[int, ...]:
    """Distinct axes, in the order given; None stands for all."""
    if x is None:
        return tuple(range(ndim))
    positions = tuple(axis(each, ndim) for each in listed(x))
    if len(set(positions)) != len(positions):
        raise ArgumentError(f"an axis is repeated in {x}")
    return positions


def flattened(x: Value) -> Value:
    return x.reshape((x.size,))


def array_and_axis(a: Any, position: Any) -> tuple[Value, int]:
    """An array and one of its axes; None stands for the only axis of the flattened array."""
    x = array(a)
    if position is None or x.ndim == 0:
        return flattened(x), axis(position or 0, 1)
    return x, axis(position, x.ndim)


def move_axes(x: Value, sources: Iterable[int], first: int) -> Value:
    """`x` transposed so that the axes `sources` are adjacent, starting at axis `first`."""
    sources = list(sources)
    others = [each for each in range(x.ndim) if each not in sources]
    return x.permute([*others[:first], *sources, *others[first:]])


def as_rows(x: Value, merged: Sequence[int]) -> Value:
    """`x` with these axes moved to the end, and joined into one."""
    rows = move_axes(x, merged, last := x.ndim - len(merged))
    return rows.reshape((*rows.shape[:last], product(rows.shape[last:])))


def broadcast_for_assignment(x: Value, target: Shape) -> Value:
    """`x` broadcast as by an assignment, which also drops leading axes of size 1."""
    extra = max(x.ndim - len(target), 0)
    message = f"could not broadcast input array from shape {x.shape} into shape {target}"
    if any(each != 1 for each in x.shape[:extra]):
        raise ShapeError(message)
    try:
        return x.reshape(x.shape[extra:]).broadcast_to(target)
    except ShapeError:
        raise ShapeError(message) from None


def memory_order(order: Any, allowed: str = "CFAK") -> str | None:
    """In upper case. NumPy takes either case, and bytes too."""
    if order is None:
        return None
    letter = order.decode() if isinstance(order, bytes) else order
    if not isinstance(letter, str) or letter.upper() not in tuple(allowed):
        raise ArgumentError(f"order must be one of {', '.join(map(repr, allowed))}, not {order!r}")
    return letter.upper()
