"""Operators whose results have as many elements as the data select."""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes

from fusion_mlir.errors import DTypeError
from fusion_mlir.frontends.numpy import arguments, joining, keys, selections, sets
from fusion_mlir.frontends.numpy.selections import Selection, compacted
from fusion_mlir.frontends.onnx import known
from fusion_mlir.frontends.onnx.table import operator
from fusion_mlir.ir import build, control, dtypes, sizes
from fusion_mlir.ir.dtypes import BOOL, INT64
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, constant, elementwise
from fusion_mlir.ops import checks


@operator("NonZero")
def non_zero(x: Value) -> Value:
    """As in ONNX Runtime, a scalar counts as a vector."""
    mask = x.astype(BOOL).reshape(x.shape or (1,))
    return joining.stack([compacted(each) for each in keys.nonzero(mask)])


@operator("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    checks.rank(checks.mask(condition), 1, "the condition")
    x, axis = arguments.array_and_axis(x, axis)
    shared = sizes.minimum(x.shape[axis], condition.size)
    return build.take(
        x, selections.positions(build.narrow(condition, 0, 0, shared)), axis, checked=False
    )


@operator("Unique")
def unique(x: Value, *, sorted: bool, outputs: int, axis: int | None = None) -> tuple[Value, ...]:
    x, axis = arguments.array_and_axis(x, axis)
    values, indices, inverse, counts = sets.distinct(x, axis, equal_nan=True)
    if not sorted:  # Then they come in the order in which they first occur.

        def placed(each: Value, places: Value) -> Value:
            zeros = build.full(each.shape, 0, each.dtype)
            return build.put(zeros, places, each, 0, "assign", checked=False)

        order, places = indices.values, build.iota(x.shape[axis])
        keep, counted = placed(indices.keep, order), placed(counts.values, order)
        ranks = build.scan(keep.astype(INT64), 0, "sum") - 1
        renumbered = placed(ranks, build.select(keep, inverse, -1))
        inverse = build.take(renumbered, inverse, 0, checked=False)
        values, indices = Selection(x, keep, axis), Selection(places, keep, 0)
        counts = Selection(counted, keep, 0)
    return tuple(map(selections.as_value, (values, indices, inverse, counts)[:outputs]))


def _corners(boxes: Value, *, centred: bool) -> list[Value]:
    """The two low coordinates, the two high ones and the area, each as `[batch, 1, box]`."""
    batch, count, _ = boxes.shape
    a, b, c, d = (build.narrow(boxes, 2, n, 1).reshape((batch, 1, count)) for n in range(4))
    if centred:
        return [a - c / 2, b - d / 2, a + c / 2, b + d / 2, c * d]
    ends = [elementwise(end, *pair) for end in ("min", "max") for pair in ((a, c), (b, d))]
    return [*ends, (ends[2] - ends[0]) * (ends[3] - ends[1])]


def _overlaps(boxes: Sequence[Value], chosen: Sequence[Value], threshold: Value) -> Value:
    """Whether the intersection over the union is above the threshold."""
    height, width = (
        elementwise("min", boxes[n + 2], chosen[n + 2]) - elementwise("max", boxes[n], chosen[n])
        for n in range(2)
    )
    shared = height * width
    union = boxes[4] + chosen[4] - shared
    are_proper = (height > 0) & (width > 0) & (boxes[4] > 0) & (chosen[4] > 0) & (union > 0)
    return are_proper & (shared / union > threshold)


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: bool,
) -> Value:
    """Each step of a loop keeps the best remaining box of every class, and drops its overlaps."""
    checks.rank(scores, 3, "the scores")
    checks.same_dtype(boxes, scores, iou_threshold, score_threshold)
    batch, classes, count = scores.shape
    if scores.dtype not in dtypes.FLOATS:
        raise DTypeError(f"the scores must be floats, not {scores.dtype}")
    boxes = checks.shaped(boxes, (batch, count, 4), "the boxes")
    limit = constant(0, INT64) if most is None else known.scalar(most, "the number of boxes")
    overlap = constant(0, scores.dtype)
    if iou_threshold is not None:
        overlap = known.scalar(iou_threshold, "iou_threshold")
        is_valid = (overlap >= 0) & (overlap <= 1)
        if not known.constant_value(is_valid):
            overlap = build.check(
                overlap, is_valid, "ValueError", "iou_threshold must be in [0, 1]"
            )
    remaining = build.full(scores.shape, True, BOOL)
    if score_threshold is not None:
        remaining = scores > known.scalar(score_threshold, "score_threshold")

    def padded(x: Value) -> Value:
        """A last box that never remains gives `argmax` an element."""
        return build.pad(x, [0, 0, 0], [0, 0, 1])

    shape, lowest = (batch, classes, count + 1), -math.inf
    corners = [padded(each) for each in _corners(boxes, centred=center_point_box)]
    ranks = padded(elementwise("max", scores, float(-ml_dtypes.finfo(scores.dtype).max)))

    def step(index: Size, _: Value, remaining: Value, kept: Value) -> list[Value]:
        best = build.reduce(build.select(remaining, ranks, lowest), [2], "argmax")
        is_found = build.gather(remaining, best, 2, checked=False)
        chosen = [build.gather(x.broadcast_to(shape), best, 2, checked=False) for x in corners]
        dropped = _overlaps(corners, chosen, overlap) | build.iota(count + 1).equals(best)
        kept = build.update_slice(kept, build.select(is_found, best, -1), [0, 0, index])
        any_found = build.reduce(is_found.astype(INT64), [0, 1, 2], "sum", keepdims=False) > 0
        return [any_found & (limit > index + 1), remaining & ~dropped, kept]

    fixed = known.size_or_value(limit, "the number of boxes")
    steps = count
    if isinstance(fixed, int) and fixed < known.NO_LIMIT:
        steps = sizes.minimum(count, max(fixed, 0))
    if steps == 0:
        return build.full((0, 3), 0, INT64)
    initial = [limit > 0, padded(remaining), build.full((batch, classes, steps), -1, INT64)]
    kept = control.while_loop(initial, step, steps)[2]
    images, labels, _ = keys.nonzero(kept >= 0)
    columns = images, labels, Selection(arguments.flattened(kept), images.keep, 0)
    return joining.stack([compacted(each) for each in columns], 1)
