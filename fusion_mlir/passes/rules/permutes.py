"""Layout propagation: rules that sink a permute below the operations that read it."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.ir import sizes
from fusion_mlir.ir.primitives import PRIMITIVES, Family, Kind
from fusion_mlir.ir.shape_rules import inverse_permutation
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.passes.rules import views
from fusion_mlir.passes.rules.rewriter import Rewriter, Rule, defined_by

_PERMUTE_RULES = (
    views.drop_identity_view,
    views.merge_permutes,
    views.permute_before_broadcast,
)
# Their attributes name axes, or have an entry for each.
_ALONG_AXES = ("pad", "slice", "window", "concat", "reduce")


def _is_scalar_or_broadcast(x: Value) -> bool:
    """Whether `x` is a number or a broadcast, whose layout does not matter."""
    return not x.shape or defined_by(x, "broadcast") is not None


class LayoutPropagation:
    """Sinks the permutes that a layout choice introduced. The user's own stay where they are."""

    def __init__(self) -> None:
        self._sinking: dict[Value, tuple[int, ...]] = {}

    def sinking_permute(self, rewriter: Rewriter, x: Value, axes: Sequence[int]) -> Value:
        """`x` permuted, and marked so that the permute sinks below its consumers."""
        result = rewriter.permute(x, axes)
        if op := defined_by(result, "permute"):
            self._sinking[result] = op.attributes["axes"]
        return result

    def rules_for(self, op: Operation) -> Sequence[Rule]:
        if op.name == "permute":
            return _PERMUTE_RULES
        if op.name == "reshape":
            return (self._sink_through_squeeze,)
        return (self._sink,) if op.name in _ALONG_AXES or op.family is Family.ELEMENTWISE else ()

    def _sink(self, rewriter: Rewriter, op: Operation) -> Value | None:
        orders = {self._sinking.get(x) for x in op.inputs if not _is_scalar_or_broadcast(x)}
        if len(orders) != 1 or (axes := orders.pop()) is None:
            return None
        inverse, attributes = inverse_permutation(axes), dict(op.attributes)
        for name, kind in PRIMITIVES[op.name].attributes.items():
            if name == "axis":
                attributes[name] = axes[attributes[name]]
            elif name == "axes":
                moved = [axes[axis] for axis in attributes[name]]
                if attributes["kind"].startswith("arg") and moved != sorted(moved):
                    return None
                attributes[name] = tuple(sorted(moved))
            elif kind in (Kind.INTS, Kind.SIZES):
                attributes[name] = tuple(attributes[name][axis] for axis in inverse)
        inputs = [rewriter.permute(x, inverse) if x.shape else x for x in op.inputs]
        result = rewriter.make(op.name, *inputs, **attributes)
        return self.sinking_permute(rewriter, result, (*axes, *range(len(axes), result.ndim)))

    def _sink_through_squeeze(self, rewriter: Rewriter, op: Operation) -> Value | None:
        """For a reshape that only drops trailing axes of size 1, as after pooling."""
        [x], shape = op.inputs, op.attributes["shape"]
        axes, rank = self._sinking.get(x), len(shape)
        if axes is None or x.shape[:rank] != shape or sizes.product(x.shape[rank:]) != 1:
            return None
        order = [sorted(axes[:rank]).index(axis) for axis in axes[:rank]]
        source = rewriter.permute(x, inverse_permutation(axes))
        squeezed = rewriter.reshape(
            source, tuple(shape[axis] for axis in inverse_permutation(order))
        )
        return self.sinking_permute(rewriter, squeezed, order)
