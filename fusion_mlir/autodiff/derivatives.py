"""Reverse-mode differentiation: one rule per primitive, which records more primitives.

A rule takes `g`, the gradient with respect to the step's result, then that result `r`, then the
step's operands and attributes. It gives the gradient for each operand, or None.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from fusion_mlir.ir import build, dtypes, sizes
from fusion_mlir.ir.build import select
from fusion_mlir.ir.graph import toposort
from fusion_mlir.ir.locations import AtLocation, Location
from fusion_mlir.ir.shape_rules import dilated, replace
from fusion_mlir.ir.sizes import Shape, Size
from fusion_mlir.ir.values import Step, Value, elementwise, record

Gradients: TypeAlias = Sequence[Value | None]
Rule: TypeAlias = Callable[..., Gradients]

_MAX_OVERLAPS = 16  # Windows that overlap more often are scattered, not shifted and added.


def variable(x: Value) -> Value:
    """A copy of `x` to differentiate by. Other uses of `x` then count as constants."""
    return record("reshape", x, shape=x.shape)


def gradients(total: Value, variables: Sequence[Value]) -> list[Value]:
    """The gradient of `total`, of rank 0, with respect to each result of `variable`."""
    active = {x.step for x in variables}
    steps = []
    for step in toposort([total], variables)[0]:
        if step.results[0].dtype in dtypes.FLOATS and any(x.step in active for x in step.inputs):
            active.add(step)
            steps.append(step)
    # Only a step's first result can hold floats, so the step can stand for it.
    found: dict[Step | None, Value] = {total.step: build.full((), 1, total.dtype)}
    for step in reversed(steps):
        if step not in found:
            continue
        with AtLocation(
            Location(f"grad of {step.location.operation}", step.location.file, step.location.line)
        ):
            result = Value(step.results[0], step)
            parts = RULES[step.name](found.pop(step), result, *step.inputs, **step.attributes)
            for x, part in zip(step.inputs, parts, strict=False):
                if part is not None and x.step in active and x.index == 0:
                    part = build.conform(part, x.shape)
                    found[x.step] = found[x.step] + part if x.step in found else part
    return [found[x.step] if x.step in found else _zeros(x) for x in variables]


def _zeros(like: Value) -> Value:
    return build.full(like.shape, 0, like.dtype)


def _of(name: str, *operands: Any) -> Value:
    return elementwise(name, *operands)


def _flip(x: Value, *axes: int) -> Value:
    for axis in axes:
        x = build.narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def _swap(x: Value, first: int, second: int) -> Value:
    axes = list(range(x.ndim))
    axes[first], axes[second] = axes[second], axes[first]
    return x.permute(axes)


def _positions(like: Value, axis: int) -> Value:
    along = build.iota(like.shape[axis]).reshape(replace((1,) * like.ndim, axis, like.shape[axis]))
    return along.broadcast_to(like.shape)


def _pow(g: Value, r: Value, x: Value, y: Value) -> Gradients:
    by_base = select(y.equals(0), 0, y * _of("pow", x, y - 1))
    return g * by_base, g * select(x.equals(0) & (y >= 0), 0, r * _of("log", x))


def _extremum(g: Value, r: Value, x: Value, y: Value) -> Gradients:
    """A tie shares the gradient."""
    share = select(x.equals(y), g * 0.5, g)
    return select(x.equals(r), share, 0), select(y.equals(r), share, 0)


def _broadcast(g: Value, r: Value, x: Value, *, shape: Shape) -> Gradients:
    repeated = [axis for axis, size in enumerate(x.shape) if size == 1 and shape[axis] != 1]
    return [build.reduce(g, repeated, "sum") if repeated else g]


def _slice(
    g: Value, r: Value, x: Value, *, starts: Shape, shape: Shape, steps: tuple[int, ...]
) -> Gradients:
    if 0 in shape:
        return [None]
    low = [s if k > 0 else s + (n - 1) * k for s, n, k in zip(starts, shape, steps, strict=True)]
    high = [x.shape[a] - low[a] - (shape[a] - 1) * abs(k) - 1 for a, k in enumerate(steps)]
    forward = _flip(g, *(axis for axis, step in enumerate(steps) if step < 0))
    return [build.pad(forward, low, high, 0, [abs(step) - 1 for step in steps])]


def _pad(
    g: Value, r: Value, x: Value, fill: Value, *, low: Shape, high: Shape, interior: tuple[int, ...]
) -> Gradients:
    steps = [gap + 1 for gap in interior]
    around = build.update_slice(g, _zeros(x), low, steps)
    total = build.reduce(around, range(g.ndim), "sum", keepdims=False)
    return build.slice_(g, low, x.shape, steps), total


def _window(
    g: Value, r: Value, x: Value, *, axis: int, size: Size, step: int, dilation: int
) -> Gradients:
    """Cuts each window into pieces of `step` elements, since those do not overlap."""
    if 0 in g.shape:
        return [None]
    count, length, span = g.shape[axis], x.shape[axis], dilated(size, dilation)
    inner = axis + 1
    g = g.permute([*range(inner), x.ndim, *range(inner, x.ndim)])
    if not isinstance(span, int) or span > _MAX_OVERLAPS * step:
        indices = (build.iota(count) * step).reshape((count, 1)) + build.iota(size) * dilation
        return [build.put(_zeros(x), indices, g, axis, "sum", checked=False)]
    none = (0,) * g.ndim
    gaps = [dilation - 1 if each == inner else 0 for each in range(g.ndim)]
    g = build.pad(g, none, replace(none, inner, -span % step), 0, gaps)
    parts = []
    for start in range(0, span, step):
        piece = build.narrow(g, inner, start, step).reshape(replace(x.shape, axis, count * step))
        kept = sizes.minimum(count * step, length - start)
        before, after = (
            replace(none[1:], axis, start),
            replace(none[1:], axis, length - start - kept),
        )
        parts.append(build.pad(build.narrow(piece, axis, 0, kept), before, after))
    return [functools.reduce(operator.add, parts)]


def _concat(g: Value, r: Value, x: Value, y: Value, *, axis: int) -> Gradients:
    split = x.shape[axis]
    return build.narrow(g, axis, 0, split), build.narrow(g, axis, split, y.shape[axis])


def _update_slice(
    g: Value, r: Value, x: Value, update: Value, *, starts: Shape, steps: tuple[int, ...]
) -> Gradients:
    outside = build.update_slice(g, _zeros(update), starts, steps)
    return outside, build.slice_(g, starts, update.shape, steps)


def _scatter(
    g: Value, r: Value, x: Value, indices: Value, updates: Value, *, axis: int, kind: str, **_: bool
) -> Gradients:
    def gathered(values: Value) -> Value:
        return build.gather(values, indices, axis, checked=False)

    def combined(start: Value, values: Value, how: str) -> Value:
        return build.scatter(start, indices, values, axis, how, checked=False)

    if kind == "sum":
        return g, None, gathered(g)
    if kind == "assign":
        order = _positions(updates, axis)
        last = combined(build.full(x.shape, -1, order.dtype), order, "assign")
        return select(last < 0, g, 0), None, select(gathered(last).equals(order), gathered(g), 0)
    if kind == "prod":
        zeros = combined(_is_zero(x), _is_zero(updates), "sum")
        rest = g * combined(_without_zeros(x), _without_zeros(updates), "prod")
        return (
            _by_factor(x, rest, zeros),
            None,
            _by_factor(updates, gathered(rest), gathered(zeros)),
        )
    kept, is_extremum = x.equals(r), updates.equals(gathered(r))
    share = g / combined(kept.astype(g.dtype), is_extremum.astype(g.dtype), "sum")
    return select(kept, share, 0), None, select(is_extremum, gathered(share), 0)


def _is_zero(x: Value) -> Value:
    return x.equals(0).astype(dtypes.INT32)


def _without_zeros(x: Value) -> Value:
    return select(x.equals(0), 1, x)


def _by_factor(x: Value, product: Value, zeros: Value) -> Value:
    """The product of the other factors, given that of the non-zero ones and the count of zeros."""
    return select(zeros.equals(_is_zero(x)), product / _without_zeros(x), 0)


def _reduce(g: Value, r: Value, x: Value, *, axes: tuple[int, ...], kind: str) -> Gradients:
    if kind == "sum":
        return [g.broadcast_to(x.shape)]
    if kind == "prod":
        rest = g * build.reduce(_without_zeros(x), axes, "prod")
        return [_by_factor(x, rest, build.reduce(_is_zero(x), axes, "sum"))]
    is_extremum = x.equals(r)
    return [select(is_extremum, g / build.reduce(is_extremum.astype(g.dtype), axes, "sum"), 0)]


def _scan(g: Value, r: Value, x: Value, *, axis: int, kind: str) -> Gradients:
    def suffix_sums(values: Value) -> Value:
        return _flip(build.scan(_flip(values, axis), axis, "sum"), axis)

    if kind == "sum":
        return [suffix_sums(g)]
    if kind == "prod":
        first_zero = x.equals(0) & build.scan(_is_zero(x), axis, "sum").equals(1)
        skipping = build.scan(select(first_zero, 1, x), axis, "prod")
        return [
            select(first_zero, suffix_sums(g * skipping), suffix_sums(g * r) / _without_zeros(x))
        ]
    argument = build.scan(select(x.equals(r), _positions(x, axis), 0), axis, "max")
    return [build.scatter(_zeros(x), argument, g, axis, "sum", checked=False)]


def _sort(g: Value, r: Value, x: Value, *, axis: int, descending: bool) -> Gradients:
    assert r.step is not None
    indices = Value(r.step.results[1], r.step, 1)
    return [build.scatter(_zeros(x), indices, g, axis, "assign", checked=False)]


def _conv(
    g: Value,
    r: Value,
    x: Value,
    weight: Value,
    *,
    strides: tuple[int, ...],
    low: Shape,
    high: Shape,
    dilations: tuple[int, ...],
    input_dilations: tuple[int, ...],
    groups: int,
    channels_last: bool,
) -> Gradients:
    def channels_first(value: Value) -> Value:
        return value.permute([0, x.ndim - 1, *range(1, x.ndim - 1)]) if channels_last else value

    def spans(value: Value, spacing: Sequence[int]) -> list[Size]:
        return [dilated(size, gap) for size, gap in zip(value.shape[2:], spacing, strict=True)]

    image, output_grad = channels_first(x), channels_first(g)
    batch, outputs, inputs = x.shape[0], weight.shape[0], weight.shape[1]
    kernel_spans, input_spans, output_spans = (
        spans(weight, dilations),
        spans(image, input_dilations),
        spans(output_grad, strides),
    )
    space = range(len(strides))

    grouped = weight.reshape((groups, outputs // groups, *weight.shape[1:]))
    transposed = _swap(grouped, 1, 2).reshape(
        (groups * inputs, outputs // groups, *weight.shape[2:])
    )
    by_input = build.conv(
        g,
        _flip(transposed, *range(2, x.ndim)),
        strides=input_dilations,
        low=[kernel_spans[a] - 1 - low[a] for a in space],
        high=[input_spans[a] + low[a] - output_spans[a] for a in space],
        dilations=dilations,
        input_dilations=strides,
        groups=groups,
        channels_last=channels_last,
    )
    # The batch becomes the channels that are summed over, and `g` the kernel.
    split = image.reshape((batch, groups, inputs, *image.shape[2:]))
    by_weight = build.conv(
        _swap(split, 0, 2).reshape((inputs, groups * batch, *image.shape[2:])),
        _swap(output_grad, 0, 1),
        strides=dilations,
        low=low,
        high=[output_spans[a] + kernel_spans[a] - 1 - input_spans[a] - low[a] for a in space],
        dilations=strides,
        input_dilations=input_dilations,
        groups=groups,
    )
    return by_input, _swap(by_weight, 0, 1)


# The derivative of each function of one operand, from its result and the operand.
_UNARY_DERIVATIVES: dict[str, Callable[[Value, Value], Any]] = {
    "abs": lambda r, x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    "sqrt": lambda r, x: 0.5 / r,
    "cbrt": lambda r, x: 1 / (3 * r * r),
    "exp": lambda r, x: r,
    "exp2": lambda r, x: r * math.log(2),
    "expm1": lambda r, x: _of("exp", x),
    "log": lambda r, x: 1 / x,
    "log2": lambda r, x: (1 / math.log(2)) / x,
    "log10": lambda r, x: (1 / math.log(10)) / x,
    "log1p": lambda r, x: 1 / (1 + x),
    "erf": lambda r, x: 2 / math.sqrt(math.pi) * _of("exp", -(x * x)),
    "sin": lambda r, x: _of("cos", x),
    "cos": lambda r, x: -_of("sin", x),
    "tan": lambda r, x: 1 + r * r,
    "asin": lambda r, x: 1 / _of("sqrt", (1 - x) * (1 + x)),
    "acos": lambda r, x: -1 / _of("sqrt", (1 - x) * (1 + x)),
    "atan": lambda r, x: 1 / (1 + x * x),
    "sinh": lambda r, x: _of("cosh", x),
    "cosh": lambda r, x: _of("sinh", x),
    "tanh": lambda r, x: (1 - r) * (1 + r),
    "asinh": lambda r, x: 1 / _of("hypot", x, 1),
    "acosh": lambda r, x: 1 / _of("sqrt", (x - 1) * (x + 1)),
    "atanh": lambda r, x: 1 / ((1 - x) * (1 + x)),
}


def _chain(derivative: Callable[[Value, Value], Any]) -> Rule:
    return lambda g, r, x: [g * derivative(r, x)]


RULES: dict[str, Rule] = {
    **{name: _chain(derivative) for name, derivative in _UNARY_DERIVATIVES.items()},
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "bitcast"), lambda *_, **__: []),
    "neg": lambda g, r, x: [-g],
    "add": lambda g, r, x, y: [g, g],
    "sub": lambda g, r, x, y: [g, -g],
    "mul": lambda g, r, x, y: [g * y, g * x],
    "div": lambda g, r, x, y: [g / y, -(g / y) * r],
    "rem": lambda g, r, x, y: [g, -g * _of("trunc", x / y)],
    "pow": _pow,
    "atan2": lambda g, r, x, y: [g * y / (x * x + y * y), -g * x / (x * x + y * y)],
    "hypot": lambda g, r, x, y: [g * x / r, g * y / r],
    "max": _extremum,
    "min": _extremum,
    "select": lambda g, r, condition, x, y: [
        None,
        select(condition, g, 0),
        select(condition, 0, g),
    ],
    "cast": lambda g, r, x, dtype: [g.astype(x.dtype)],
    "reshape": lambda g, r, x, shape: [g.reshape(x.shape)],
    "permute": lambda g, r, x, axes: [g.permute([axes.index(n) for n in range(x.ndim)])],
    "broadcast": _broadcast,
    "slice": _slice,
    "pad": _pad,
    "window": _window,
    "concat": _concat,
    "update_slice": _update_slice,
    "gather": lambda g, r, x, indices, axis, checked: [
        build.scatter(_zeros(x), indices, g, axis, "sum", checked=checked)
    ],
    "scatter": _scatter,
    "reduce": _reduce,
    "scan": _scan,
    "sort": _sort,
    "matmul": lambda g, r, x, y: [
        build.matmul(g, _swap(y, -1, -2)),
        build.matmul(_swap(x, -1, -2), g),
    ],
    "conv": _conv,
}
