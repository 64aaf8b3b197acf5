"""The vector-Jacobian product of each primitive, as more primitives.

A rule takes `g`, the cotangent of the operation's result, then that result `r`, then the operands
and attributes. It gives the cotangent of each operand, or None. Rules are differentiated again for
higher orders, so a rule's `select` may only replace values where the derivative is singular.

The cotangent of `x + iy` is `dL/dx - i dL/dy`, so a holomorphic function's rule is the real one.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from fusion_mlir.autodiff.axes import flip, inverse, swap
from fusion_mlir.autodiff.composites import Viewed, beneath_views, partials_of
from fusion_mlir.autodiff.convolutions import Convolution
from fusion_mlir.ir import build, dtypes, sizes
from fusion_mlir.ir.build import select
from fusion_mlir.ir.dtypes import Number
from fusion_mlir.ir.shape_rules import dilated, replace
from fusion_mlir.ir.sizes import Shape, Size
from fusion_mlir.ir.values import Value, elementwise, record

Gradients: TypeAlias = Sequence[Value | None]
Rule: TypeAlias = Callable[..., Gradients]

_MAX_OVERLAPS = 16  # Windows that overlap more often are scattered, not shifted and added.


def _zeros(like: Value) -> Value:
    return build.full(like.shape, 0, like.dtype)


def _positions(like: Value, axis: int) -> Value:
    along = build.iota(like.shape[axis]).reshape(replace((1,) * like.ndim, axis, like.shape[axis]))
    return along.broadcast_to(like.shape)


def _abs(g: Value, r: Value, x: Value) -> Gradients:
    """A select, not a product with the sign: the cotangent is infinite where a p-norm is 0."""
    return [select(x > 0, g, select(x < 0, -g, 0))]


def _sqrt(g: Value, r: Value, x: Value) -> Gradients:
    """A norm or a standard deviation has the subgradient 0 at 0, as `abs` has."""
    return [select(r.equals(0), 0, g * 0.5 / r) if _is_sum_of_squares(x) else g * (0.5 / r)]


def _is_sum_of_squares(x: Value) -> bool:
    """Whether `x` adds up squares, some of them perhaps masked out, and scales them."""
    pending, seen = [x], set()
    while pending:
        op = beneath_views(pending.pop()).source.defining_op
        if op is None:
            return False
        if op in seen:
            continue
        seen.add(op)
        match op.name, op.inputs:
            case "mul", (a, b) if _unscaled(a).same_elements(_unscaled(b)):
                pass
            case "mul", (a, b) if constant_of(a) is not None or constant_of(b) is not None:
                pending.append(a if constant_of(a) is None else b)
            case "pow", (_, exponent) if constant_of(exponent) == 2:
                pass
            case "constant", _ if not abs(op.attributes["value"].number) > 0:
                pass
            case ("add", (a, b)) | ("select", (_, a, b)):
                pending += a, b
            case ("cast" | "reshape" | "permute" | "div", (a, *_)):
                pending.append(a)
            case "reduce", (a,) if op.attributes["kind"] == "sum":
                pending.append(a)
            case _:
                return False
    return True


def _unscaled(x: Value) -> Viewed:
    """`x` without a constant factor, so that `2 * a * a` counts as a square."""
    found = beneath_views(x)
    if (op := found.source.defining_op) is not None and op.name == "mul":
        varying = [each for each in op.inputs if constant_of(each) is None]
        if len(varying) == 1:
            return beneath_views(varying[0], found.views)
    return found


def constant_of(x: Value) -> Number | None:
    op = beneath_views(x).source.defining_op
    return op.attributes["value"].number if op is not None and op.name == "constant" else None


def _pow(g: Value, r: Value, x: Value, y: Value) -> Gradients:
    lower = elementwise("pow", x, y - 1)
    by_base = select(y.equals(0) & ~(abs(lower) < math.inf), 0, y * lower)
    by_exponent = select(r.equals(0) | (x.equals(0) & y.equals(0)), 0, r * elementwise("log", x))
    return g * by_base, g * by_exponent


def _over_radius(x: Value, radius: Value) -> Value:
    """`x / radius`, and 0 at the origin."""
    return select(radius.equals(0), 0, x / radius)


def _atan2(g: Value, r: Value, x: Value, y: Value) -> Gradients:
    radius = elementwise("hypot", x, y)  # Its square could overflow or underflow.
    by_x, by_y = (_over_radius(_over_radius(each, radius), radius) for each in (y, -x))
    return g * by_x, g * by_y


@partials_of(lambda x: (magnitude := abs(x)) * magnitude)
def _squared_abs(r: Value, x: Value) -> Gradients:
    return [2 * x]


@partials_of(lambda x: (root := elementwise("sqrt", x)) * root)
def _squared_sqrt(r: Value, x: Value) -> Gradients:
    """So that a squared norm is smooth at 0."""
    return [select(x >= 0, build.full(x.shape, 1, x.dtype), math.nan)]


@partials_of(lambda x, y: (radius := elementwise("hypot", x, y)) * radius)
def _squared_hypot(r: Value, x: Value, y: Value) -> Gradients:
    return 2 * x, 2 * y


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
    forward = flip(g, *(axis for axis, step in enumerate(steps) if step < 0))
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
    inside = build.slice_(g, starts, update.shape, steps)
    return build.update_slice(g, _zeros(inside), starts, steps), inside


def _scatter(
    g: Value, r: Value, x: Value, indices: Value, updates: Value, *, axis: int, kind: str, **_: bool
) -> Gradients:
    def gathered(values: Value) -> Value:
        return build.gather(values, indices, axis, checked=False)

    def combined(start: Value, values: Value, how: str) -> Value:
        return build.scatter(start, indices, values, axis, how, checked=False)

    if kind == "sum":
        return g, None, gathered(g)
    if kind == "assign" and indices.shape[axis] == 1:  # No index repeats.
        inside = gathered(g)
        return combined(g, _zeros(inside), "assign"), None, inside
    if kind == "assign":
        order = _positions(updates, axis)
        last = combined(build.full(x.shape, -1, order.dtype), order, "assign")
        return select(last < 0, g, 0), None, select(gathered(last).equals(order), gathered(g), 0)
    if kind == "prod":
        zeros = combined(_is_zero(x), _is_zero(updates), "sum")
        zero_sum = combined(_only_zeros(x), _only_zeros(updates), "sum")
        totals = g * combined(_without_zeros(x), _without_zeros(updates), "prod"), zeros, zero_sum
        return _other_factors(x, *totals), None, _other_factors(updates, *map(gathered, totals))
    kept, is_extremum = x.equals(r), updates.equals(gathered(r))
    share = g / combined(kept.astype(g.dtype), is_extremum.astype(g.dtype), "sum")
    return select(kept, share, 0), None, select(is_extremum, gathered(share), 0)


def _is_zero(x: Value) -> Value:
    return x.equals(0).astype(dtypes.INT32)


def _without_zeros(x: Value) -> Value:
    return select(x.equals(0), 1, x)


def _only_zeros(x: Value) -> Value:
    """Zero everywhere, but with the derivative of the factors that are zero."""
    return select(x.equals(0), x, 0)


def _other_factors(x: Value, nonzero_product: Value, zeros: Value, zero_sum: Value) -> Value:
    """The product without the factor `x`, given the count and the sum of the zero factors."""
    others, rest = zeros - _is_zero(x), nonzero_product / _without_zeros(x)
    with_one_zero = select(others.equals(1), rest * (zero_sum - _only_zeros(x)), 0)
    return select(others.equals(0), rest, with_one_zero)


def _products_before(x: Value) -> Value:
    """The exclusive scan along the last axis."""
    last = x.ndim - 1
    shifted = build.pad(x, replace((0,) * x.ndim, last, 1), (0,) * x.ndim, 1)
    return build.scan(build.narrow(shifted, last, 0, x.shape[last]), last, "prod")


def _reduce(g: Value, r: Value, x: Value, *, axes: tuple[int, ...], kind: str) -> Gradients:
    if kind == "sum":
        return [g.broadcast_to(x.shape)]
    if kind == "prod":
        # Prefix times suffix, as dividing the product would fail for a zero or an infinity.
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        order, last = [*kept, *axes], len(kept)
        moved = x.permute(order)
        rows = moved.reshape((*moved.shape[:last], sizes.product(moved.shape[last:])))
        others = _products_before(rows) * flip(_products_before(flip(rows, last)), last)
        return [g * others.reshape(moved.shape).permute(inverse(order))]
    is_extremum = x.equals(r)
    return [select(is_extremum, g / build.reduce(is_extremum.astype(g.dtype), axes, "sum"), 0)]


def _scan(g: Value, r: Value, x: Value, *, axis: int, kind: str) -> Gradients:
    def suffix_sums(values: Value) -> Value:
        return flip(build.scan(flip(values, axis), axis, "sum"), axis)

    if kind == "sum":
        return [suffix_sums(g)]
    if kind == "prod":
        gradient = suffix_sums(g * r) / _without_zeros(x)
        # A zero cannot be divided out. Those after the second matter only from the third order on.
        zeros_so_far = build.scan(_is_zero(x), axis, "sum")
        for number in (1, 2):
            skipped = x.equals(0) & zeros_so_far.equals(number)
            without = build.scan(select(skipped, 1, x), axis, "prod")
            gradient = select(skipped, suffix_sums(g * without), gradient)
        return [gradient]
    argument = build.scan(select(x.equals(r), _positions(x, axis), 0), axis, "max")
    return [build.scatter(_zeros(x), argument, g, axis, "sum", checked=False)]


def _sort(g: Value, r: Value, x: Value, *, axis: int, **_: object) -> Gradients:
    assert r.defining_op is not None
    indices = r.defining_op.outputs[1]
    return [build.scatter(_zeros(x), indices, g, axis, "assign", checked=False)]


def _conv(
    g: Value, r: Value, x: Value, weight: Value, *, channels_last: bool, **window: Any
) -> Gradients:
    order = [0, x.ndim - 1, *range(1, x.ndim - 1)] if channels_last else [*range(x.ndim)]
    g, x, convolution = g.permute(order), x.permute(order), Convolution(**window)
    by_input = convolution.input_gradient(g, weight, x.shape).permute(inverse(order))
    return by_input, convolution.weight_gradient(g, x, weight.shape)


# The derivative of each function of one operand, from its result and the operand.
_UNARY_DERIVATIVES: dict[str, Callable[[Value, Value], Any]] = {
    "cbrt": lambda r, x: 1 / (3 * r * r),
    "exp": lambda r, x: r,
    "exp2": lambda r, x: r * math.log(2),
    "expm1": lambda r, x: elementwise("exp", x),
    "log": lambda r, x: 1 / x,
    "log2": lambda r, x: (1 / math.log(2)) / x,
    "log10": lambda r, x: (1 / math.log(10)) / x,
    "log1p": lambda r, x: 1 / (1 + x),
    "erf": lambda r, x: 2 / math.sqrt(math.pi) * elementwise("exp", -(x * x)),
    "sin": lambda r, x: elementwise("cos", x),
    "cos": lambda r, x: -elementwise("sin", x),
    "tan": lambda r, x: 1 + r * r,
    "asin": lambda r, x: 1 / elementwise("sqrt", (1 - x) * (1 + x)),
    "acos": lambda r, x: -1 / elementwise("sqrt", (1 - x) * (1 + x)),
    "atan": lambda r, x: 1 / (1 + x * x),
    "sinh": lambda r, x: elementwise("cosh", x),
    "cosh": lambda r, x: elementwise("sinh", x),
    "tanh": lambda r, x: (1 - r) * (1 + r),
    "asinh": lambda r, x: (
        1 / (elementwise("sqrt", 1 + x * x) if x.is_complex else elementwise("hypot", x, 1))
    ),
    "acosh": lambda r, x: 1 / (elementwise("sqrt", x - 1) * elementwise("sqrt", x + 1)),
    "atanh": lambda r, x: 1 / ((1 - x) * (1 + x)),
}


def _chain(derivative: Callable[[Value, Value], Any]) -> Rule:
    return lambda g, r, x: [g * derivative(r, x)]


RULES: dict[str, Rule] = {
    **{name: _chain(derivative) for name, derivative in _UNARY_DERIVATIVES.items()},
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "bitcast"), lambda *_, **__: []),
    "abs": _abs,
    "sqrt": _sqrt,
    "neg": lambda g, r, x: [-g],
    "add": lambda g, r, x, y: [g, g],
    "sub": lambda g, r, x, y: [g, -g],
    "mul": lambda g, r, x, y: [g * y, g * x],
    "div": lambda g, r, x, y: [g / y, -(g / y) * r],
    "rem": lambda g, r, x, y: [g, -g * elementwise("round", (x - r) / y)],
    "pow": _pow,
    "atan2": _atan2,
    "hypot": lambda g, r, x, y: [g * _over_radius(x, r), g * _over_radius(y, r)],
    "max": _extremum,
    "min": _extremum,
    "select": lambda g, r, condition, x, y: [
        None,
        select(condition, g, 0),
        select(condition, 0, g),
    ],
    "cast": lambda g, r, x, dtype: [(g if x.is_complex else g.real).astype(x.dtype)],
    "as_real": lambda g, r, x: [record("as_complex", g).conj()],
    "as_complex": lambda g, r, x: [record("as_real", g.conj())],
    "reshape": lambda g, r, x, shape: [g.reshape(x.shape)],
    "permute": lambda g, r, x, axes: [g.permute(inverse(axes))],
    "broadcast": _broadcast,
    "slice": _slice,
    "pad": _pad,
    "window": _window,
    "concat": _concat,
    "update_slice": _update_slice,
    "gather": lambda g, r, x, indices, axis, checked: [
        build.scatter(_zeros(x), indices, g, axis, "sum", checked=checked)
    ],
    "check": lambda g, r, x, condition, error, message, checked: [
        build.check(g, condition, error, message) if checked else g
    ],
    "scatter": _scatter,
    "reduce": _reduce,
    "scan": _scan,
    "sort": _sort,
    "partition": _sort,
    "matmul": lambda g, r, x, y: [
        build.matmul(g, swap(y, -1, -2)),
        build.matmul(swap(x, -1, -2), g),
    ],
    "conv": _conv,
}
