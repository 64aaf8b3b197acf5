"""Differences, integrals and convolutions along an axis."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusion_mlir.errors import ArgumentError, DTypeError, ShapeError
from fusion_mlir.frontends.numpy import arguments, joining, shapes
from fusion_mlir.frontends.numpy.arguments import array, given
from fusion_mlir.frontends.numpy.indexing import section
from fusion_mlir.frontends.numpy.reductions import reduce
from fusion_mlir.frontends.numpy.table import AliasedResult, Aliasing, implements
from fusion_mlir.frontends.numpy.ufuncs import apply
from fusion_mlir.ir import bounds, build, dtypes, guards, sizes
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.values import Value
from fusion_mlir.ops.arithmetic import remainder
from fusion_mlir.ops.common import along


def _differences(x: Value, axis: int) -> Value:
    ufunc = np.not_equal if x.dtype == dtypes.BOOL else np.subtract
    return apply(ufunc, section(x, axis, 1, None), section(x, axis, None, -1))


@implements("diff")
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    x, order = array(a), arguments.integer(n)
    if order == 0:
        return AliasedResult(x, Aliasing.VIEW)
    if order < 0:
        raise ArgumentError(f"order must be non-negative, got {order}")
    axis = arguments.axis(axis, shapes.need_rank(x, 1).ndim)
    parts = [array(part) for part in (prepend, x, append) if given(part)]
    slab = replace(x.shape, axis, 1)
    x = joining.concatenate([p if p.ndim else p.broadcast_to(slab) for p in parts], axis)
    for _ in range(order):
        x = _differences(x, axis)
    return x


@implements("ediff1d")
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Value:
    steps = _differences(arguments.flattened(array(ary)), 0)
    parts = [array(part) for part in (to_begin, steps, to_end) if part is not None]
    return joining.concatenate(parts, None, dtype=steps.dtype)


@implements("gradient")
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    x = arguments.inexact(f)
    axes = arguments.axes(axis, x.ndim)
    spacings = list(varargs) or [1.0]
    if len(spacings) == 1 and not arguments.is_sequence(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise DTypeError("give one spacing, or one for each axis")
    if edge_order not in (1, 2):
        raise ArgumentError("edge_order must be 1 or 2")
    slopes = tuple(
        _finite_differences(x, *pair, edge_order) for pair in zip(axes, spacings, strict=True)
    )
    return slopes[0] if len(slopes) == 1 else slopes


def _finite_differences(x: Value, axis: int, spacing: Any, edge_order: int) -> Value:
    message = "the array is too small for a gradient: it needs edge_order + 1 elements"
    guards.require(edge_order + 1, "<=", x.shape[axis], message)

    def part(start: int | None, stop: int | None, of: Value = x) -> Value:
        return section(of, axis, start, stop)

    def blend(*terms: tuple[Any, Value]) -> Value:
        a, b, c = (apply(np.multiply, *term) for term in terms)
        return a + b + c

    if arguments.is_sequence(spacing):
        coordinates = build.conform(arguments.inexact(spacing), (x.shape[axis],))
        gaps = along(_differences(coordinates, 0), axis, x.ndim)
        g, h = part(None, -1, gaps), part(1, None, gaps)
        inner = blend(
            (-h / (g * (g + h)), part(None, -2)),
            ((h - g) / (g * h), part(1, -1)),
            (g / (h * (g + h)), part(2, None)),
        )
        first, last = part(0, 1, gaps), part(-1, None, gaps)
        second, last_but_one = part(1, 2, gaps), part(-2, -1, gaps)
    else:
        inner = apply(np.divide, part(2, None) - part(None, -2), 2.0 * spacing)
        first = second = last = last_but_one = spacing

    def one_sided(g: Any, h: Any, *points: Value) -> Value:
        weights = -(2.0 * g + h) / (g * (g + h)), (g + h) / (g * h), -g / (h * (g + h))
        return blend(*zip(weights, points, strict=True))

    if edge_order == 1:
        start = apply(np.divide, part(1, 2) - part(0, 1), first)
        end = apply(np.divide, part(-1, None) - part(-2, -1), last)
    else:
        start = one_sided(first, second, part(0, 1), part(1, 2), part(2, 3))
        end = -one_sided(last, last_but_one, part(-1, None), part(-2, -1), part(-3, -2))
    return build.concat([each.astype(x.dtype) for each in (start, inner, end)], axis)


@implements("trapezoid")
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Value:
    heights = array(y)
    position = arguments.axis(axis, heights.ndim)
    if x is not None:
        coordinates = array(x)
        if coordinates.ndim == 1:
            coordinates = along(coordinates, position, heights.ndim)
        dx = _differences(coordinates, arguments.axis(axis, coordinates.ndim))
    sums = apply(np.add, section(heights, position, 1, None), section(heights, position, None, -1))
    return reduce(np.add, apply(np.divide, apply(np.multiply, dx, sums), 2.0), axis)


@implements("unwrap")
def unwrap(p: Any, discont: Any = None, axis: Any = -1, *, period: Any = 2 * math.pi) -> Value:
    phases = array(p)
    x, span = arguments.promoted(phases, period)
    if x.is_complex:
        raise DTypeError("np.unwrap takes real phases")
    axis = arguments.axis(axis, x.ndim)
    steps, half = _differences(phases, axis).astype(x.dtype), span / 2
    short = remainder(steps + half, span) - half
    # An odd period in integers has no step of exactly half of it.
    is_tie = short.equals(-half) & (half + half).equals(span)
    short = build.select(is_tie & (steps > 0), half, short)
    small = apply(np.less, abs(steps), apply(np.divide, span, 2) if discont is None else discont)
    corrections = build.scan(build.select(small, 0, short - steps), axis, "sum")
    return build.concat([section(x, axis, 0, 1), section(x, axis, 1, None) + corrections], axis)


def _signal_and_kernel(a: Any, v: Any) -> tuple[Value, Value, bool]:
    """The longer operand, the shorter one, and whether they were swapped."""
    x, y = (shapes.at_least(each, 1) for each in arguments.promoted(array(a), array(v)))
    if x.ndim != 1 or y.ndim != 1:
        raise ShapeError(f"both arrays must be one-dimensional, not {x.shape} and {y.shape}")
    for each in (x, y):
        guards.require(1, "<=", each.size, "neither array may be empty")
    in_order = guards.decide(y.size, "<=", x.size)
    is_likely_shorter = isinstance(x.size, int) and not bounds.from_data(y.size)
    swapped = is_likely_shorter if in_order is None else not in_order
    return (y, x, True) if swapped else (x, y, False)


def _part_of_full(x: Value, kernel: Value, mode: str, *, is_convolution: bool) -> Value:
    """For operands of which only the data tell which is the longer."""
    short, long = sizes.minimum(x.size, kernel.size), sizes.maximum(x.size, kernel.size)
    first, count = array(short - 1), long - short + 1
    if mode == "same":
        is_reversed = (array(x.size) < array(kernel.size)) & (not is_convolution)
        first, count = (first + is_reversed.astype(dtypes.INT64)) / 2, long
    return build.take(_correlated(x, kernel, "full"), build.iota(count) + first, 0, checked=False)


def _correlated(x: Value, kernel: Value, mode: Any, *, is_convolution: bool = False) -> Value:
    taps = kernel.size
    if not bounds.from_data(x.size, taps):
        guards.require(taps, "<=", x.size, "the second array must not be the longer one")
    elif mode in ("valid", "same") and not guards.holds(taps, "<=", x.size):
        return _part_of_full(x, kernel, mode, is_convolution=is_convolution)
    margins = {"valid": (0, 0), "same": (taps // 2, taps - taps // 2 - 1), "full": (taps - 1,) * 2}
    if mode not in margins:
        raise ArgumentError(f"mode must be 'valid', 'same' or 'full', not {mode!r}")
    if x.dtype == dtypes.BOOL:
        return _correlated(x.astype(dtypes.FLOAT32), kernel.astype(dtypes.FLOAT32), mode) > 0
    low, high = (sizes.maximum(n, 0) if bounds.from_data(n) else n for n in margins[mode])
    accumulator = dtypes.accumulator(x.dtype)
    windows = build.window(build.pad(x.astype(accumulator), [low], [high]), 0, taps)
    # NumPy leaves out the products beyond the ends: zero times an infinity would be NaN.
    inside = build.window(build.pad(build.full(x.shape, True, dtypes.BOOL), [low], [high]), 0, taps)
    terms = windows * kernel.astype(accumulator)
    terms = terms if mode == "valid" else build.select(inside, terms, 0)
    return build.reduce(terms, [1], "sum", keepdims=False).astype(x.dtype)


@implements("correlate")
def correlate(a: Any, v: Any, mode: Any = "valid") -> Value:
    x, kernel, swapped = _signal_and_kernel(a, array(v).conj())
    result = _correlated(x, kernel, mode)
    return shapes.flip(result) if swapped else result


@implements("convolve")
def convolve(a: Any, v: Any, mode: Any = "full") -> Value:
    x, kernel, _ = _signal_and_kernel(a, v)
    return _correlated(x, shapes.flip(kernel), mode, is_convolution=True)
