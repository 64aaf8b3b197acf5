"""Sums of cotangents to which a read of a few elements adds in place.

In a loop, padding the cotangent of `x[i]` to the shape of `x` would cost the whole array at each
step. So it is kept as a *patch*, a function that adds it to the rest of the sum once that is known.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import attrs

from fusion_mlir.autodiff.cotangents import Cotangent
from fusion_mlir.autodiff.rules import RULES
from fusion_mlir.ir import bounds, build, dtypes
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.values import Operation, Value, record

Patch: TypeAlias = Callable[[Cotangent], Cotangent]

# A slice that covers more of its array is padded, which fuses with the other terms of a stencil.
_MAX_PATCHED_SHARE = 0.75


def zero(like: Value, *, with_mask: bool) -> Cotangent:
    live = build.full(like.shape, False, dtypes.BOOL) if with_mask else None
    return Cotangent(build.full(like.shape, 0, like.dtype), live)


@attrs.define
class Accumulator:
    dense: Cotangent | None = None
    patches: list[Patch] = attrs.Factory(list)

    def add(self, part: Cotangent | Patch) -> None:
        if not isinstance(part, Cotangent):
            self.patches.append(part)
        else:
            self.dense = part if self.dense is None else self.dense + part

    def total(self, like: Value, *, with_mask: bool) -> Cotangent:
        return self.patched(self.dense or zero(like, with_mask=with_mask))

    def patched(self, base: Cotangent) -> Cotangent:
        for patch in self.patches:
            base = patch(base)
        return base

    def added_to(self, base: Cotangent) -> Cotangent:
        return self.patched(base if self.dense is None else base + self.dense)


def is_small_slice(op: Operation) -> bool:
    part, whole = (bounds.typical(value.size) for value in (op.outputs[0], op.inputs[0]))
    return op.name == "slice" and part <= _MAX_PATCHED_SHARE * whole


def through_view(op: Operation, patch: Patch) -> Patch:
    """A patch of a slice, a reshape or a permute, as one of its operand."""
    given = op.attributes

    def view(whole: Value) -> Value:
        return record(op.name, whole, **given)

    def put_back(whole: Value, part: Value) -> Value:
        if op.name == "slice":
            return build.update_slice(whole, part, given["starts"], given["steps"])
        [inverse] = RULES[op.name](part, part, whole, **given)
        assert inverse is not None
        return inverse

    def patched(base: Cotangent) -> Cotangent:
        with AtLocation(op.location.of_gradient()):
            part = patch(
                Cotangent(view(base.value), None if base.live is None else view(base.live))
            )
            live = None if base.live is None else put_back(base.live, part.mask)
            return Cotangent(put_back(base.value, part.value), live, base.explicit or part.explicit)

    return patched


def through_gather(op: Operation, part: Cotangent) -> Patch:
    indices, axis, checked = op.inputs[1], op.attributes["axis"], op.attributes["checked"]

    def patched(base: Cotangent) -> Cotangent:
        with AtLocation(op.location.of_gradient()):
            value = build.scatter(base.value, indices, part.value, axis, "sum", checked=checked)
            if base.live is None:
                return Cotangent(value)
            live = build.scatter(base.live, indices, part.mask, axis, "max", checked=False)
            return Cotangent(value, live, base.explicit or part.explicit)

    return patched
