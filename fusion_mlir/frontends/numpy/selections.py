"""`x[mask]`, whose length depends on the data, represented as all of `x` plus the mask.

That is enough for element-wise work, for reductions, and for writing back under the same mask.
Anything else compacts it, which binds its length.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from fusion_mlir.errors import ShapeError
from fusion_mlir.frontends.numpy import arguments, validation
from fusion_mlir.ir import build, data_sizes
from fusion_mlir.ir.dtypes import INT64
from fusion_mlir.ir.equivalence import same_value
from fusion_mlir.ir.values import Value, constant
from fusion_mlir.ops.common import along


@attrs.frozen(eq=False)
class Selection:
    """The elements along `axis` of `values` where the vector `keep` holds."""

    values: Value
    keep: Value
    axis: int

    @property
    def mask(self) -> Value:
        """`keep`, ready to broadcast against `values`."""
        return along(self.keep, self.axis, self.values.ndim)

    @property
    def trailing(self) -> int:
        """The position of the selected axis as broadcasting counts it, from the end."""
        return self.values.ndim - self.axis


def selection_of(x: Any) -> Selection | None:
    if isinstance(x, Selection):
        return x
    return x.__fusion_selection__() if hasattr(type(x), "__fusion_selection__") else None


def _plain(mask: Value) -> Value:
    """The mask, without the views that only spell its sizes as those of the array it selects."""
    while (op := mask.defining_op) is not None and op.name in ("reshape", "broadcast"):
        if op.name == "broadcast" and any(
            old == 1 != new for old, new in zip(op.inputs[0].shape, mask.shape, strict=True)
        ):
            break
        [mask] = op.inputs
    return mask


def _ranks(keep: Value) -> Value:
    return build.scan(keep.astype(INT64), 0, "sum") - 1


def _count(keep: Value) -> Value:
    return build.reduce(keep.astype(INT64), [0], "sum", keepdims=False)


def _positions(mask: Value) -> Value:
    keep = arguments.flattened(mask)
    known = arguments.importer.get().elements_of(count := _count(keep))
    found = build.nonzero(keep, 0)
    length = data_sizes.bind(count, keep.size) if known is None else int(known)
    return build.narrow(found, 0, 0, length)


def positions(mask: Value) -> Value:
    """As `flatnonzero`. Equal masks give one result, and so share its length."""
    return data_sizes.once(_positions, _plain(mask))


def compacted(selection: Selection) -> Value:
    """Only the selected elements."""
    values, op = selection.values, selection.values.defining_op
    if op is not None and op.name == "select" and values.ndim == 1:
        is_masking = same_value(_plain(op.inputs[0]), _plain(selection.keep))
        values = op.inputs[1] if is_masking else values
    return build.take(values, positions(selection.keep), selection.axis, checked=False)


def as_value(x: Any) -> Any:
    return compacted(x) if isinstance(x, Selection) else x


def spread(x: Any, like: Selection) -> Any:
    """`unmasked`, also for an array with an element for each place that `like` selects."""
    if (aligned := unmasked(x, like)) is not None:
        return aligned
    value = arguments.array(as_value(x))
    if value.ndim < like.trailing:
        return value
    axis = value.ndim - like.trailing
    length = constant(value.shape[axis], INT64)
    fits = length.equals(1) | length.equals(_count(like.keep))
    message = "the number of values does not match that of the places which the mask selects"
    if (known := arguments.importer.get().elements_of(fits)) is not None and not known:
        raise ShapeError(message)
    stride = build.check(length.differs(1).astype(INT64), fits, "ValueError", message)
    return build.take(value, _ranks(like.keep) * stride, axis, checked=False)


def unmasked(x: Any, like: Selection) -> Any:
    """`x` aligned with `like.values`, or None if aligning it needs the selection's length."""
    if (other := selection_of(x)) is not None:
        matches = other.trailing == like.trailing and same_value(
            _plain(other.keep), _plain(like.keep)
        )
        return other.values if matches else None
    x = arguments.operand(x)
    if isinstance(x, Value) and x.ndim >= like.trailing and x.shape[-like.trailing] != 1:
        return None
    return x


def elementwise(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Applies `function` to selections and plain operands; None if they do not align."""
    like = next((found for x in inputs if (found := selection_of(x))), None)
    if like is None:
        return None
    operands = [x if x is None else unmasked(x, like) for x in inputs]
    if any(full is None and x is not None for full, x in zip(operands, inputs, strict=True)):
        return None

    def selected(values: Value) -> Selection:
        return Selection(values, like.keep, values.ndim - like.trailing)

    with validation.only_where(like.mask):
        results = function(*operands)
    return tuple(map(selected, results)) if isinstance(results, tuple) else selected(results)
