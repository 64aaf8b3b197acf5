"""The loss of connectionist temporal classification, and its gradient."""

from __future__ import annotations

import functools
import math

from fusion_mlir.autodiff import derivatives
from fusion_mlir.ir import build, control, guards
from fusion_mlir.ir.dtypes import FLOATS, INT64
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, elementwise
from fusion_mlir.ops import checks
from fusion_mlir.ops.common import along, pad_axis, widened
from fusion_mlir.ops.registry import operation


@operation(FLOATS)
def ctc_loss(
    log_probs: Value, targets: Value, input_lengths: Value, target_lengths: Value, blank: int = 0
) -> Value:
    """For each sequence of `[steps, batch, classes]`, the negative log-likelihood of its labels.

    `targets` is `[batch, labels]`. Labels that cannot fit into the steps give infinity.
    """
    checks.rank(log_probs, 3, "log_probs")
    checks.rank(checks.indices(targets), 2, "targets")
    (steps, batch, classes), blank = log_probs.shape, checks.whole(blank, "blank")
    guards.require(blank + 1, "<=", classes, f"blank {blank} is not one of {classes} classes")
    targets = checks.shaped(targets, (batch, targets.shape[1]), "targets").astype(INT64)
    durations = _lengths(input_lengths, batch, steps, "input_lengths")
    ends = 2 * _lengths(target_lengths, batch, targets.shape[1], "target_lengths")

    # The states are the labels, with a blank before, between and after them.
    states = 2 * targets.shape[1] + 1
    state = along(build.iota(states), 1, 2)
    spaced = build.update_slice(build.full((batch, states), blank, INT64), targets, (0, 1), (1, 2))
    labels = build.select(state <= ends, spaced, blank)
    may_skip = labels.differs(blank) & labels.differs(_shifted(labels, 2, blank))
    emitted = build.gather(widened(log_probs), labels.broadcast_to((steps, batch, states)), 2)

    def advance(step: Size, alpha: Value) -> list[Value]:
        skipped = build.select(may_skip, _shifted(alpha, 2, -math.inf), -math.inf)
        arrived = _log_sum(alpha, _shifted(alpha, 1, -math.inf), skipped)
        now = build.narrow(emitted, 0, step, 1).reshape(alpha.shape)
        return [build.select(durations > step, arrived + now, alpha)]

    start = build.select(state.equals(0), build.full((batch, states), 0, emitted.dtype), -math.inf)
    [alpha] = control.for_loop(steps, [start], advance) if steps != 0 else [start]
    last = [build.gather(x, ends, 1, checked=False) for x in (alpha, _shifted(alpha, 1, -math.inf))]
    return (-_log_sum(*last)).reshape((batch,)).astype(log_probs.dtype)


@operation(FLOATS)
def ctc_loss_backward(
    log_probs: Value,
    targets: Value,
    input_lengths: Value,
    target_lengths: Value,
    grad_loss: Value,
    blank: int = 0,
) -> Value:
    """The gradient of `ctc_loss` for the logits behind `log_probs`; 0 for an infinite loss."""
    checks.same_dtype(log_probs, grad_loss)
    variable = derivatives.variable(widened(log_probs))
    loss = ctc_loss(variable, targets, input_lengths, target_lengths, blank)
    total = build.reduce(loss, [0], "sum", keepdims=False)
    [slope] = derivatives.gradients(total, [variable])
    scale = along(widened(checks.shaped(grad_loss, loss.shape, "grad_loss")), 1, 3)
    step = along(build.iota(log_probs.shape[0]), 0, 3)
    counts = (step < along(input_lengths.astype(INT64), 1, 3)) & along(loss.differs(math.inf), 1, 3)
    gradient = (elementwise("exp", variable) + slope) * scale
    return build.select(counts, gradient, 0).astype(log_probs.dtype)


def _lengths(lengths: Value, batch: Size, limit: Size, role: str) -> Value:
    """A column of lengths, which are checked against their limit when the graph runs."""
    column = checks.shaped(checks.indices(lengths), (batch,), role).astype(INT64)
    fits = (column >= 0) & (column <= limit)
    return build.check(column, fits, "IndexError", f"{role} is out of range").reshape((batch, 1))


def _shifted(x: Value, places: int, fill: float) -> Value:
    return build.narrow(pad_axis(x, 1, places, 0, fill), 1, 0, x.shape[1])


def _log_sum(*terms: Value) -> Value:
    """`log(sum(exp(term)))`, whose value and derivatives have no NaN where every term is -inf."""
    peak = functools.reduce(functools.partial(elementwise, "max"), terms)
    is_empty = peak.equals(-math.inf)
    shift = build.select(is_empty, 0, peak)
    total = functools.reduce(Value.__add__, [elementwise("exp", term - shift) for term in terms])
    logarithm = elementwise("log", build.select(is_empty, 1, total))
    return build.select(is_empty, -math.inf, logarithm + shift)
