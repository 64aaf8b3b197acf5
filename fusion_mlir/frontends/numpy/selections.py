"""`x[mask]`, whose length depends on the data, represented as all of `x` plus the mask.

That is enough for element-wise work, for reductions, and for writing back under the same mask.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from fusion_mlir.frontends.numpy import arguments, validation
from fusion_mlir.ir.equivalence import same_value
from fusion_mlir.ir.values import Value


@attrs.frozen(eq=False)
class Selection:
    """The elements along `axis` of `values` where the vector `keep` holds."""

    values: Value
    keep: Value
    axis: int

    @property
    def mask(self) -> Value:
        """`keep`, ready to broadcast against `values`."""
        return arguments.along_axis(self.keep, self.axis, self.values.ndim)

    @property
    def trailing(self) -> int:
        """The position of the selected axis as broadcasting counts it, from the end."""
        return self.values.ndim - self.axis


def selection_of(x: Any) -> Selection | None:
    if isinstance(x, Selection):
        return x
    return x.__fusion_selection__() if hasattr(type(x), "__fusion_selection__") else None


def unmasked(x: Any, like: Selection) -> Any:
    """`x` aligned with `like.values`, or None if aligning it needs the selection's length."""
    if (other := selection_of(x)) is not None:
        matches = other.trailing == like.trailing and same_value(other.keep, like.keep)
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
