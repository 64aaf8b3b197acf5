"""Rules that move a permute after the operation that reads it, so that a layout carries on."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.graph import sizes
from fusion_mlir.graph.primitives import PRIMITIVES, Family, Kind
from fusion_mlir.graph.values import Step, Value
from fusion_mlir.passes import view_rules
from fusion_mlir.passes.rewriting import Rewriter, Rule, made_by


def permuted(rewriter: Rewriter, x: Value, axes: Sequence[int]) -> Value:
    return x if list(axes) == sorted(axes) else rewriter.make("permute", x, axes=tuple(axes))


def _inverse(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def _axes(x: Value) -> tuple[int, ...] | None:
    step = made_by(x, "permute")
    return None if step is None else tuple(step.attributes["axes"])


def _is_repeated(x: Value) -> bool:
    """Whether `x` is a number or a broadcast, which reads as well in any order."""
    return not x.shape or made_by(x, "broadcast") is not None


def _sink(rewriter: Rewriter, step: Step) -> Value | None:
    """For a primitive that keeps the rank, and whose attributes name axes or have one per axis."""
    orders = {_axes(x) for x in step.inputs if not _is_repeated(x)}
    if len(orders) != 1 or (axes := orders.pop()) is None:
        return None
    back, given = _inverse(axes), dict(step.attributes)
    for name, kind in PRIMITIVES[step.name].attributes.items():
        if name == "axis":
            given[name] = axes[given[name]]
        elif name == "axes":
            moved = [axes[axis] for axis in given[name]]
            if given["kind"].startswith("arg") and moved != sorted(moved):
                return None
            given[name] = tuple(sorted(moved))
        elif kind in (Kind.INTS, Kind.SIZES):
            given[name] = tuple(given[name][axis] for axis in back)
    inputs = [permuted(rewriter, x, back) if x.shape else x for x in step.inputs]
    result = rewriter.make(step.name, *inputs, **given)
    return permuted(rewriter, result, (*axes, *range(len(axes), result.ndim)))


def _sink_through_squeeze(rewriter: Rewriter, step: Step) -> Value | None:
    """For a reshape that only drops trailing axes of size 1, as after a reduction of windows."""
    [x], shape = step.inputs, step.attributes["shape"]
    axes, rank = _axes(x), len(shape)
    if axes is None or x.shape[:rank] != shape or sizes.product(x.shape[rank:]) != 1:
        return None
    order = [sorted(axes[:rank]).index(axis) for axis in axes[:rank]]
    source = permuted(rewriter, x, _inverse(axes))
    squeezed = rewriter.reshape(source, tuple(shape[axis] for axis in _inverse(order)))
    return permuted(rewriter, squeezed, order)


def sinking_rules(step: Step) -> Sequence[Rule]:
    if step.name == "permute":
        return (
            view_rules.drop_identity_view,
            view_rules.merge_permutes,
            view_rules.permute_before_broadcast,
        )
    if step.name == "reshape":
        return (_sink_through_squeeze,)
    moves = step.name in ("pad", "slice", "window", "concat", "reduce")
    is_elementwise = step.name in PRIMITIVES and PRIMITIVES[step.name].family is Family.ELEMENTWISE
    return (_sink,) if moves or is_elementwise else ()
