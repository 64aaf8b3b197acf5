"""Functions that give another view of an array, or a plain copy of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import numpy.lib.stride_tricks

from fusion_mlir.autodiff.axes import swap
from fusion_mlir.errors import ArgumentError, AxisError, DTypeError, ShapeError
from fusion_mlir.frontends.numpy import arguments, extents
from fusion_mlir.frontends.numpy.arguments import array
from fusion_mlir.frontends.numpy.indexing import index, section
from fusion_mlir.frontends.numpy.table import AliasedResult, Aliasing, implements, refusal
from fusion_mlir.ir import bounds, build, dtypes, guards, sizes
from fusion_mlir.ir.sizes import Shape, Size
from fusion_mlir.ir.values import Value, broadcast_shapes, record


def need_rank(x: Value, least: int) -> Value:
    if x.ndim < least:
        raise ShapeError(f"the array must have at least {least} dimension(s), not shape {x.shape}")
    return x


def _bound_sizes(given: list[Size | Value], total: Size) -> list[Size]:
    """Binds the sizes that come from the data, one of which may turn out to be negative."""
    numbers = [extents.as_int64(n) if isinstance(n, Value) else n for n in given]
    if not any(isinstance(number, Value) for number in numbers):
        return cast("list[Size]", numbers)
    found = extents.reshaped([arguments.array(n, dtypes.INT64) for n in numbers], total)
    return [
        extents.as_size(new) if isinstance(old, Value) else old
        for old, new in zip(numbers, found, strict=True)
    ]


def _infer_shape(shape: Any, x: Value) -> Shape:
    """`shape` with its -1 resolved from the size of `x`."""
    given = [arguments.size_or_value(each) for each in arguments.listed(shape)]
    wanted = _bound_sizes(given, x.size)
    unknown = [axis for axis, size in enumerate(wanted) if isinstance(size, int) and size < 0]
    if len(unknown) > 1:
        raise ShapeError("can only specify one unknown dimension")
    for axis in unknown:
        known = sizes.product(size for each, size in enumerate(wanted) if each != axis)
        message = f"cannot reshape {x.shape} into {tuple(wanted)}"
        guards.require(1, "<=", known, message)
        wanted[axis] = x.size // known
        guards.require(wanted[axis] * known, "==", x.size, message)
    return tuple(wanted)


def _reshaped(x: Value, shape: Shape, order: Any) -> Value:
    if (order := arguments.memory_order(order)) == "F":
        return transpose(transpose(x).reshape(shape[::-1]))
    if order in ("A", "K") and x.ndim > 1:
        raise refusal(f"order={order!r}", "say 'C' or 'F'")
    return x.reshape(shape)


@implements("reshape", aliasing=Aliasing.RESHAPED)
def reshape(a: Any, shape: Any, order: Any = "C", *, copy: Any = None) -> Value | AliasedResult:
    x = array(a)
    result = _reshaped(x, _infer_shape(shape, x), order)
    return AliasedResult(result) if copy else result


@implements("ravel", aliasing=Aliasing.RAVELLED)
def ravel(a: Any, order: Any = "C") -> Value:
    x = array(a)
    return _reshaped(x, (x.size,), order)


@implements("transpose", aliasing=Aliasing.VIEW)
def transpose(a: Any, axes: Any = None) -> Value:
    x = array(a)
    order = arguments.axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise ArgumentError(f"axes {axes} do not match shape {x.shape}")
    return x.permute(order[::-1] if axes is None else order)


@implements("swapaxes", aliasing=Aliasing.VIEW)
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Value:
    x = array(a)
    return swap(x, arguments.axis(axis1, x.ndim), arguments.axis(axis2, x.ndim))


@implements("matrix_transpose", "linalg.matrix_transpose", aliasing=Aliasing.VIEW)
def matrix_transpose(x: Any) -> Value:
    return swapaxes(need_rank(array(x), 2), -1, -2)


@implements("moveaxis", aliasing=Aliasing.VIEW)
def moveaxis(a: Any, source: Any, destination: Any) -> Value:
    x = array(a)
    sources, targets = arguments.axes(source, x.ndim), arguments.axes(destination, x.ndim)
    if len(sources) != len(targets):
        raise ArgumentError("source and destination must have the same number of axes")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, axis)
    return x.permute(order)


@implements("rollaxis", aliasing=Aliasing.VIEW)
def rollaxis(a: Any, axis: Any, start: Any = 0) -> Value:
    x = array(a)
    axis, start = arguments.axis(axis, x.ndim), arguments.integer(start)
    if not -x.ndim <= start <= x.ndim:
        raise AxisError(f"start {start} is out of bounds for shape {x.shape}")
    start += x.ndim * (start < 0)
    return moveaxis(x, axis, start - (axis < start))


@implements("expand_dims", aliasing=Aliasing.VIEW)
def expand_dims(a: Any, axis: Any) -> Value:
    x = array(a)
    ndim = x.ndim + len(arguments.listed(axis))
    new, old = arguments.axes(axis, ndim), iter(x.shape)
    return x.reshape([1 if each in new else next(old) for each in range(ndim)])


@implements("squeeze", aliasing=Aliasing.VIEW)
def squeeze(a: Any, axis: Any = None) -> Value:
    x = array(a)
    axes = arguments.axes(axis, x.ndim)
    if axis is None:
        if bounds.from_data(*x.shape):
            raise refusal("np.squeeze of a size that depends on the data", "give the axis")
        axes = tuple(each for each in axes if guards.decide(x.shape[each], "==", 1))
    for each in axes:
        guards.require(x.shape[each], "==", 1, f"cannot squeeze axis {each} of shape {x.shape}")
    return x.reshape([size for each, size in enumerate(x.shape) if each not in axes])


def at_least(x: Value, ndim: int) -> Value:
    return x.reshape((1,) * (ndim - x.ndim) + x.shape)


def at_least_3d(x: Value) -> Value:
    return x if x.ndim >= 3 else x.reshape((*at_least(x, 2).shape, 1))


def _register_at_least(name: str, widen: Callable[[Value], Value]) -> None:
    @implements(name, aliasing=Aliasing.VIEWS)
    def widened(*arys: Any) -> Value | tuple[Value, ...]:
        results = tuple(widen(array(x)) for x in arys)
        return results[0] if len(results) == 1 else results


_register_at_least("atleast_1d", lambda x: at_least(x, 1))
_register_at_least("atleast_2d", lambda x: at_least(x, 2))
_register_at_least("atleast_3d", at_least_3d)


@implements("broadcast_to", aliasing=Aliasing.READ_ONLY)
def broadcast_to(array: Any, shape: Any, subok: Any = False) -> Value:
    return arguments.array(array).broadcast_to(arguments.shape(shape))


@implements("broadcast_arrays", aliasing=Aliasing.VIEWS)
def broadcast_arrays(*args: Any, subok: Any = False) -> tuple[Value, ...]:
    values = [array(x) for x in args]
    shape = broadcast_shapes((), *(x.shape for x in values))
    return tuple(x.broadcast_to(shape) for x in values)


@implements("flip", aliasing=Aliasing.VIEW)
def flip(m: Any, axis: Any = None) -> Value:
    x = array(m)
    for each in arguments.axes(axis, x.ndim):
        x = section(x, each, None, None, -1)
    return x


@implements("flipud", aliasing=Aliasing.VIEW)
def flipud(m: Any) -> Value:
    return flip(need_rank(array(m), 1), 0)


@implements("fliplr", aliasing=Aliasing.VIEW)
def fliplr(m: Any) -> Value:
    return flip(need_rank(array(m), 2), 1)


@implements("rot90", aliasing=Aliasing.VIEW)
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Value:
    x = array(m)
    plane = arguments.axes(axes, x.ndim)
    if len(plane) != 2:
        raise ArgumentError("axes must name two axes")
    for _ in range(arguments.integer(k) % 4):
        x = swapaxes(flip(x, plane[1]), *plane)
    return x


@implements("lib.stride_tricks.sliding_window_view", aliasing=Aliasing.READ_ONLY)
def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: Any = False, writeable: Any = False
) -> Value:
    if writeable:
        raise refusal("a writeable window view", "write through slices")
    value, window = array(x), arguments.shape(window_shape)
    listed = range(value.ndim) if axis is None else arguments.listed(axis)
    axes = [arguments.axis(each, value.ndim) for each in listed]
    if len(axes) != len(window):
        raise ArgumentError(f"the window has {len(window)} sizes for {len(axes)} axes")
    for each, size in zip(axes, window, strict=True):
        message = "window shape cannot be larger than input array shape"
        guards.require(size, "<=", value.shape[each], message)
        value = build.window(value, each, size)
    return value


@implements("diagonal", aliasing=Aliasing.READ_ONLY)
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Value:
    x = need_rank(array(a), 2)
    x = arguments.move_axes(x, arguments.axes((axis1, axis2), x.ndim), x.ndim - 2)
    shift, (rows, columns) = arguments.integer(offset), x.shape[-2:]
    row, column = max(-shift, 0), max(shift, 0)
    count = guards.larger(guards.smaller(rows - row, columns - column), 0)
    flat, start = x.reshape((*x.shape[:-2], rows * columns)), row * columns + column
    if isinstance(columns, int):
        return build.narrow(flat, flat.ndim - 1, start if count != 0 else 0, count, columns + 1)
    places = build.iota(count) * (columns + 1) + start
    return build.take(flat, places, flat.ndim - 1, checked=False)


@implements("linalg.diagonal", aliasing=Aliasing.READ_ONLY)
def last_diagonal(x: Any, *, offset: Any = 0) -> Value:
    return diagonal(x, offset, -2, -1)


def _split_points(length: Size, sections: Any, *, even: bool) -> list[Any]:
    if arguments.is_sequence(sections):
        return [0, *sections, None]
    count = arguments.integer(sections)
    if count <= 0:
        raise ArgumentError("the number of sections must be larger than 0")
    each, extra = length // count, length % count
    if even:
        guards.require(extra, "==", 0, "array split does not result in an equal division")
        extra = 0
    return [part * each + guards.smaller(part, extra) for part in range(count + 1)]


def _split(x: Value, sections: Any, axis: Any, *, even: bool) -> list[Value]:
    axis = arguments.axis(axis, x.ndim)
    cuts = _split_points(x.shape[axis], sections, even=even)
    return [section(x, axis, cuts[part], cuts[part + 1]) for part in range(len(cuts) - 1)]


@implements("split", aliasing=Aliasing.VIEW)
def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Value]:
    return _split(array(ary), indices_or_sections, axis, even=True)


@implements("array_split", aliasing=Aliasing.VIEW)
def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Value]:
    return _split(array(ary), indices_or_sections, axis, even=False)


def _register_split(name: str, least_rank: int, axis: int) -> None:
    @implements(name, aliasing=Aliasing.VIEW)
    def split_axis(ary: Any, indices_or_sections: Any) -> list[Value]:
        x = need_rank(array(ary), least_rank)
        return split(x, indices_or_sections, min(axis, x.ndim - 1))


_register_split("vsplit", 2, 0)
_register_split("hsplit", 1, 1)
_register_split("dsplit", 3, 2)


@implements("unstack", aliasing=Aliasing.VIEW)
def unstack(x: Any, *, axis: Any = 0) -> tuple[Value, ...]:
    value = moveaxis(need_rank(array(x), 1), axis, 0)
    return tuple(
        index(value, row) for row in range(arguments.static_size(value.shape[0], "unstack"))
    )


@implements("copy", aliasing=Aliasing.ARRAY, elementwise=True)
def copy(a: Any, order: Any = "K", subok: Any = False) -> Value:
    return array(a)


@implements("astype", aliasing=Aliasing.VIEW, elementwise=True)
def astype(x: Any, dtype: Any, *, copy: Any = True, device: Any = None) -> Value | AliasedResult:
    value = arguments.converted(x, dtype if dtype is not None else float)
    return AliasedResult(value) if copy else value


def reinterpret(a: Any, dtype: Any = None) -> Value:
    """`ndarray.view`."""
    x = array(a)
    wanted = x.dtype if dtype is None else dtypes.as_dtype(dtype)
    if wanted != x.dtype and (x.is_complex or wanted in dtypes.COMPLEX):
        return _reinterpret_complex(x, wanted)
    if wanted != x.dtype and (
        wanted.itemsize != x.dtype.itemsize or dtypes.BOOL in (wanted, x.dtype)
    ):
        raise refusal(f"a view of {x.dtype} as {wanted}", "use numbers of one width, or astype")
    return x.bitcast(wanted)


def _reinterpret_complex(x: Value, dtype: dtypes.DType) -> Value:
    """The last axis doubles or halves."""
    part = dtypes.real_of(dtype)
    if x.is_complex == (dtype != part) or x.real.dtype.itemsize != part.itemsize:
        raise refusal(f"a view of {x.dtype} as {dtype}", "use parts of one width, or astype")
    if x.ndim == 0:
        raise ArgumentError("a view of an array of rank 0 cannot change the size of its element")
    *rest, last = x.shape
    if x.is_complex:
        return record("as_real", x).reshape((*rest, 2 * last)).bitcast(dtype)
    guards.require(last % 2, "==", 0, f"a view as {dtype} needs a last axis of even length")
    return record("as_complex", x.bitcast(part).reshape((*rest, last // 2, 2)))


@implements("shape")
def shape_of(a: Any) -> Shape:
    return array(a).shape


@implements("ndim")
def ndim_of(a: Any) -> int:
    return array(a).ndim


@implements("size")
def size_of(a: Any, axis: Any = None) -> Size:
    x = array(a)
    return sizes.product(x.shape[each] for each in arguments.axes(axis, x.ndim))


def _as_dtype_or_number(x: Any) -> Any:
    if kind := arguments.weak_type(x):
        return kind()
    return x if isinstance(x, type | str | np.dtype) else array(x).dtype


@implements("result_type")
def result_type(*arrays_and_dtypes: Any) -> Any:
    return arguments.checked(np.result_type, *map(_as_dtype_or_number, arrays_and_dtypes))


@implements("can_cast")
def can_cast(from_: Any, to: Any, casting: Any = "safe") -> Any:
    if arguments.weak_type(from_):
        raise DTypeError("can_cast does not take Python numbers")
    return arguments.checked(np.can_cast, _as_dtype_or_number(from_), to, casting)


@implements("iscomplexobj")
def iscomplexobj(x: Any) -> bool:
    return array(x).is_complex


@implements("isrealobj")
def isrealobj(x: Any) -> bool:
    return not array(x).is_complex
