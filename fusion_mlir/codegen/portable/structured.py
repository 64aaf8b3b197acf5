"""A reduction in the form that IREE knows how to tile: dense operands and reduction iterators.

IREE's schedules for it are the fastest and the most fragile, so only plain kernels take this form.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import attrs
from iree.compiler import ir
from iree.compiler.dialects import arith, linalg

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.emitter import KernelEmitter
from fusion_mlir.codegen.host.frames import Frame
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.portable.generics import group_by_layout
from fusion_mlir.codegen.portable.regions import (
    DispatchRegion,
    GenericOperand,
    dense_axes,
    is_static,
    point_with,
)
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.sizes import Symbol
from fusion_mlir.kernels import terms
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import Apply, Constant, Load, Reduce, Term
from fusion_mlir.targets import Target

# The ops that IREE recognises as combiners, for floats and for signed integers.
_COMBINERS = {
    "sum": (arith.addf, arith.addi),
    "max": (arith.maximumf, arith.maxsi),
    "min": (arith.minimumf, arith.minsi),
}
_ACCUMULATORS = (dtypes.FLOAT32, dtypes.FLOAT64, dtypes.INT32, dtypes.INT64)
_BRANCHING = ("sin", "cos", "tan", "rem", "pow")


def is_plain(found: Iterable[Term], nest: Sequence[Symbol]) -> bool:
    """Whether the terms are straight-line arithmetic on dense operands."""

    def plain(term: Term) -> bool:
        if isinstance(term, Load):
            return term.buffer.space == "scalar" or dense_axes(term, nest) is not None
        return (
            term.name not in _BRANCHING if isinstance(term, Apply) else isinstance(term, Constant)
        )

    return all(map(plain, found))


def has_combiner(reduction: Reduce) -> bool:
    return reduction.kind in _COMBINERS and reduction.dtype in _ACCUMULATORS


def fits(kernel: Kernel) -> bool:
    """Whether the kernel's reduction, apart from its epilogue, can take this form."""
    nest = kernel.parallel_axes + kernel.reduction_axes
    if (
        len(kernel.reductions) != 1
        or not kernel.parallel_axes
        or not is_static(nest)
        or kernel.points == 0
    ):
        return False
    [reduction] = kernel.reductions
    # `linalg` takes each loop's extent from an operand.
    spans_loops = reduction.operands[0].variables == set(nest)
    return spans_loops and has_combiner(reduction) and is_plain(_summand(kernel), nest)


def has_plain_epilogue(kernel: Kernel) -> bool:
    return len(group_by_layout(kernel.stores)) == 1 and is_plain(
        _epilogue(kernel), kernel.parallel_axes
    )


def _summand(kernel: Kernel) -> list[Term]:
    return terms.walk(kernel.reductions[0].operands)


def _epilogue(kernel: Kernel) -> list[Term]:
    return terms.walk(kernel.values, kernel.reductions)


def _loads(found: Iterable[Term]) -> list[Load]:
    return [term for term in found if isinstance(term, Load)]


@attrs.frozen
class StructuredReduction:
    """A `linalg.fill`, the reduction, and a map for the epilogue."""

    kernel: Kernel

    def dispatch(self, frame: Frame, target: Target) -> None:
        kernel, region = self.kernel, DispatchRegion(frame, target, {})
        [reduction], [parallel_axes] = kernel.reductions, group_by_layout(kernel.stores)
        inputs = region.operands(
            _loads(_summand(kernel)), parallel_axes + kernel.reduction_axes, {}
        )
        epilogue_inputs = region.operands(_loads(_epilogue(kernel)), parallel_axes, {})

        def step(emitter: KernelEmitter, elements: list[VectorValue]) -> list[VectorValue]:
            point, [operand] = point_with(inputs, elements), reduction.operands
            if reduction.kind == "sum" and isinstance(operand, Apply) and operand.name == "mul":
                left, right = (emitter.evaluate(factor, point) for factor in operand.operands)
                return [elements[-1] + left * right]
            combiner = _COMBINERS[reduction.kind][reduction.dtype not in dtypes.FLOATS]
            return [elements[-1].map(combiner, emitter.evaluate(operand, point))]

        def epilogue(emitter: KernelEmitter, elements: list[VectorValue]) -> list[VectorValue]:
            point = point_with(epilogue_inputs, elements)
            point.known[reduction] = elements[-1]
            return [emitter.evaluate(store.value, point) for store in kernel.stores]

        with region.writing(kernel.writes, parallel_axes) as results:
            start = _filled(region.empty(reduction.dtype, parallel_axes), reduction.kind)
            totals = region.generic(
                parallel_axes, kernel.reduction_axes, list(inputs.values()), [start], step
            )
            if kernel.values != [reduction]:
                totals = region.generic(
                    parallel_axes, (), [*epilogue_inputs.values(), *totals], results, epilogue
                )
            results[:] = totals


def _filled(empty: GenericOperand, kind: str) -> GenericOperand:
    identity = lanes.constant(dtypes.identity(kind, empty.dtype), empty.dtype, 1)
    value: ir.Value = linalg.fill(identity.value, outs=[empty.value])
    return attrs.evolve(empty, value=value)
