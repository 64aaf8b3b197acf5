"""Cotangents, and how one passes backward through an operation.

A cotangent is exactly zero at an element that the result skips, as `np.where(x > 0, np.log(x), 0)`
skips some of the logarithms. The local derivative there may be infinite or NaN, and zero times
that is NaN. So a cotangent carries a mask of its live elements, and a product with a local
derivative is zeroed outside it. A cotangent that merely happens to be zero masks nothing: zero
times infinity is then indeterminate, and NaN says so.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.autodiff.axes import flip
from fusion_mlir.autodiff.rules import RULES, Gradients, constant_of
from fusion_mlir.ir import build, dtypes, pairs, sizes
from fusion_mlir.ir.primitives import PRIMITIVES, Family
from fusion_mlir.ir.values import Operation, Value

_LINEAR = ("add", "sub", "neg", "cast", "check")
# The primitives that may leave elements of an operand unused.
_SKIPPING = ("max", "min", "slice", "gather")
_SCATTER_PRODUCT, _SCATTER_ASSIGN = ("scatter", "prod"), ("scatter", "assign")


@attrs.frozen
class Cotangent:
    """The gradient of the total with respect to one value."""

    value: Value
    # False where the total does not depend on the element. None stands for true everywhere.
    live: Value | None = None
    # Whether the mask comes from a `select`. The masks of indexing and of maxima are dropped where
    # they would need a reduction, which would slow every softmax loss and every pooling layer.
    explicit: bool = False

    @property
    def mask(self) -> Value:
        return build.full(self.value.shape, True, dtypes.BOOL) if self.live is None else self.live

    def __add__(self, other: Cotangent) -> Cotangent:
        total = self.value + other.value
        if self.live is None or other.live is None:
            return Cotangent(total)
        live = self.live if self.live is other.live else self.live | other.live
        return Cotangent(total, live, self.explicit or other.explicit)

    def masked(self, product: Value) -> Cotangent:
        """`product`, which is this cotangent times a local derivative, as a cotangent."""
        if self.live is None:
            return Cotangent(product)
        live = self.live.broadcast_to(product.shape)
        return Cotangent(build.select(live, product, 0), live, self.explicit)


def scales(op: Operation) -> bool:
    """Whether the backward pass multiplies by a local derivative, and so has use for a mask."""
    if op.name in ("reduce", "scan"):
        return bool(op.attributes["kind"] == "prod")
    is_elementwise = PRIMITIVES[op.name].family is Family.ELEMENTWISE
    return is_elementwise and op.name not in (*_LINEAR, "select", "max", "min")


def mixes(op: Operation) -> bool:
    """Whether every element of an operand counts as live, whatever the result's mask."""
    return op.name in ("matmul", "conv") or (op.name, op.attributes.get("kind")) == _SCATTER_PRODUCT


def pull_back(
    op: Operation, cotangent: Cotangent, *, with_masks: bool
) -> Sequence[Cotangent | None]:
    """The cotangent of each operand of `op`, from that of its result."""
    if op.name == "scan" and scales(op) and cotangent.live is not None:
        op, cotangent = _without_dead_factors(op, cotangent, cotangent.live)
    parts = _apply_rule(op, cotangent.value)
    if scales(op):
        return [None if part is None else cotangent.masked(part) for part in parts]
    masks = _operand_masks(op, cotangent) if with_masks and not mixes(op) else None
    explicit = cotangent.explicit or (op.name == "select" and not _is_rectifier(op))
    return [
        None if part is None else Cotangent(part, masks[n] if masks else None, explicit)
        for n, part in enumerate(parts)
    ]


def _is_rectifier(select: Operation) -> bool:
    """Whether a select chooses a value by its size, as a maximum does."""
    test = select.inputs[0].defining_op
    if test is None or test.name not in ("lt", "le"):
        return False
    return any(x in select.inputs for x in test.inputs if constant_of(x) is None)


def _without_dead_factors(
    scan: Operation, cotangent: Cotangent, live: Value
) -> tuple[Operation, Cotangent]:
    """The running product with ones after its last live element, and the mask of the factors."""
    axis = scan.attributes["axis"]
    needed = flip(build.scan(flip(live, axis), axis, "max"), axis)
    product = build.scan(build.select(needed, scan.inputs[0], 1), axis, "prod")
    assert product.defining_op is not None
    return product.defining_op, attrs.evolve(cotangent, live=needed)


def _apply_rule(op: Operation, g: Value) -> Gradients:
    parts = RULES[op.name](g, op.outputs[0], *op.inputs, **op.attributes)
    pairs = zip(parts, op.inputs, strict=False)
    return [None if part is None else build.conform(part, x.shape) for part, x in pairs]


def _only_adds(op: Operation) -> bool:
    return bool(op.attributes.get("kind", "sum") == "sum")


def _operand_masks(op: Operation, cotangent: Cotangent) -> Gradients | None:
    g, live = cotangent.value, cotangent.live
    if op.name == "select":
        branches = op.inputs[0], ~op.inputs[0]
        return [None, *(taken if live is None else live & taken for taken in branches)]
    if op.name in _LINEAR:
        return [live] * len(op.inputs)
    if op.name in ("as_real", "as_complex"):
        return [None if live is None else _mask_of_parts(op, live)]
    if op.name in ("broadcast", "window") and not cotangent.explicit:
        return None
    if op.name == "update_slice" or (op.name, op.attributes.get("kind")) == _SCATTER_ASSIGN:
        return _apply_rule(op, cotangent.mask)  # As bools, so that a loop updates them in place.
    if live is not None and op.name in ("reshape", "permute", "scatter") and _only_adds(op):
        return _apply_rule(op, live)
    if live is None:
        if op.name not in _SKIPPING and _only_adds(op):
            return None
        live = build.full(g.shape, True, dtypes.BOOL)
    elif op.name == "broadcast" and sizes.is_less(0, live.size):
        shape = op.inputs[0].shape
        repeated = [axis for axis, size in enumerate(shape) if size == 1 and live.shape[axis] != 1]
        return [build.conform(build.reduce(live, repeated, "max") if repeated else live, shape)]
    # The remaining rules only route and add, so they take ones to where the live elements go.
    routed = _apply_rule(op, live.astype(g.dtype))
    return [None if part is None else part.real > 0 for part in routed]


def _mask_of_parts(op: Operation, live: Value) -> Value:
    """A complex number is live where either part is, and both parts are where it is."""
    if op.name == "as_complex":
        return live.reshape((*live.shape, 1)).broadcast_to((*live.shape, 2))
    re, im = pairs.unstacked(live, live.ndim - 1)
    return re | im
