"""The scan schedule. Vectors run along the scanned axis, or across adjacent scans."""

from __future__ import annotations

import attrs

from fusion_mlir.codegen import vectors
from fusion_mlir.codegen.combiners import combine
from fusion_mlir.codegen.cpu import reductions
from fusion_mlir.codegen.cpu.tiling import GRAIN, Tiling, emit_masked_tail, fitted_width
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import choice, nests, splitting, unfolding
from fusion_mlir.kernels.indices import count, extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import Scan
from fusion_mlir.targets import Target

# With fewer rows than this, a long scan is done in chunks, which costs a second read.
_FEW_ROWS = 4


def scan_launches(kernel: Kernel, target: Target) -> list[Launch]:
    kernel, variable = nests.merge(kernel, kernel.reduction_axes)
    kernel = nests.coalesce(kernel)
    vector_axis = choice.vector_axis(kernel, target)
    is_long = not sizes.is_less(extent(variable), 16 * GRAIN)
    # Partial products could overflow where the running product does not.
    is_reassociable = not _is_float_product(_scan(kernel))
    if not (
        is_long
        and is_reassociable
        and vector_axis == variable
        and sizes.is_less(count(kernel.parallel_axes), _FEW_ROWS)
    ):
        return [_launch(kernel, vector_axis, target)]
    totals, running, chunks = splitting.split_scan(kernel, GRAIN)
    return [
        reductions.reduction_launch(totals, totals.reduction_axes[0], target),
        _launch(running, running.reduction_axes[0], target),
        _launch(chunks, chunks.reduction_axes[0], target),
    ]


def _scan(kernel: Kernel) -> Scan:
    return next(term for term in kernel.terms if isinstance(term, Scan))


def _is_float_product(scan: Scan) -> bool:
    return scan.kind == "prod" and scan.dtype in dtypes.FLOATS


def _launch(kernel: Kernel, vector_axis: Symbol, target: Target) -> Launch:
    [variable], scan = kernel.reduction_axes, _scan(kernel)
    native = choice.native_width(kernel, vector_axis, target)
    weight = splitting.max_extent(extent(variable), kernel)
    if vector_axis == variable:
        width = (
            1 if _is_float_product(scan) else fitted_width(min(native, 16), 1, extent(vector_axis))
        )
        tiling = Tiling(kernel.parallel_axes, weight=weight)
    else:
        width = 1
        tiling = Tiling(
            kernel.parallel_axes[:-1],
            vector_axis,
            fitted_width(native, 8, extent(vector_axis)),
            weight,
        )

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        tiling.visit(emitter, workgroup, _Scanner(emitter, kernel, scan, variable, width).emit)

    return Launch.of(kernel, tiling.workgroup_count, emit)


@attrs.frozen
class _Scanner:
    """Scans one row, `stride` elements at a time."""

    emitter: KernelEmitter
    kernel: Kernel
    scan: Scan
    variable: Symbol
    stride: int

    def emit(self, point: Point) -> None:
        emitter, variable, stride = self.emitter, self.variable, self.stride
        start = emitter.splat(
            emitter.evaluate(self.scan.operands[1], point), max(stride, point.width)
        )

        def numbered(number: Size, state: State) -> State:
            if stride == 1:
                return self._step(point.at({variable: number}), state)
            return self._step(point.along(variable, number * stride, stride), state)

        state = emitter.loops.for_loop(
            0, point.resolve(extent(variable)) // stride, [start], numbered
        )
        if stride > 1:
            emit_masked_tail(emitter, point, variable, stride, state, self._step)

    def _step(self, point: Point, state: State) -> State:
        emitter, kind = self.emitter, self.scan.kind
        local = self._within_vector(emitter.vector(self.scan.operands[0], point))
        point.known[self.scan] = running = combine(emitter, kind, state[0], local)
        for store in self.kernel.stores:
            emitter.store(store, point)
        if self.stride == 1:
            return [running]
        # Combining again keeps the shuffle off the loop's critical path.
        last = vectors.shuffle(local, local, [self.stride - 1] * self.stride)
        return [combine(emitter, kind, state[0], last)]

    def _within_vector(self, x: VectorValue) -> VectorValue:
        """A Sklansky scan: in each round, a run takes in the last lane of the run before it."""
        emitter, kind, width = self.emitter, self.scan.kind, self.stride
        run = 1
        while run < width:
            identity = emitter.splat(
                emitter.evaluate(unfolding.neutral(kind, x.dtype), Point()), width
            )
            mask = [i - i % run - 1 if i & run else width + i for i in range(width)]
            x = combine(emitter, kind, vectors.shuffle(x, identity, mask), x)
            run *= 2
        return x
