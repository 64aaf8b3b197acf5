"""Copies tensor-core operands from global to shared memory with `cp.async`."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.codegen import lanes, vectors
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import ptx, threads
from fusion_mlir.codegen.gpu.fragments import CHUNK, LINE, SwizzledTile
from fusion_mlir.codegen.gpu.memory import ACCESS_BYTES, gpu_memory, is_aligned_vector
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import INT32, INT64
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import terms
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel, scratch
from fusion_mlir.kernels.terms import Apply, Constant, Inside, Load, Term, TermRewriter


@attrs.frozen
class AsyncOperand:
    """An operand that `cp.async` can copy: `load` where no margin is negative, else zero.

    `variable` is its row or column axis. Chunks lie along `depth` if `k_major`, else along
    `variable`.
    """

    load: Load
    margins: tuple[Size, ...]
    variable: Symbol
    depth: Symbol
    k_major: bool

    def tile(self, start: Size) -> SwizzledTile:
        return SwizzledTile(start, self.k_major)

    def copy(
        self,
        emitter: KernelEmitter,
        point: Point,
        start: Size,
        origin: tuple[Size, Size],
        length: int,
        thread: Size,
        threads: int,
    ) -> None:
        """Starts copying `length` rows or columns from `origin` to the tile at `start`."""
        tile, memory, per_line = self.tile(start), gpu_memory(emitter.memory), LINE // CHUNK
        margins = [*self.margins, *(extent(v) - 1 - v.expr for v in (self.variable, self.depth))]
        for first in range(0, length, threads // per_line):
            line, chunk = first + thread // per_line, thread % per_line
            row, k = tile.row_and_k(line, chunk)
            k = origin[1] + k * (2 // self.load.dtype.itemsize)
            at = point.at({self.variable: origin[0] + row, self.depth: k})
            in_bounds = _all_nonnegative(emitter, [at.resolve(margin) for margin in margins])
            source = memory.byte_address(self.load.buffer, at.resolve(self.load.address))
            # `cp.async` fills the bytes that it does not read with zeros.
            source_bytes = lanes.select(in_bounds, emitter.constant(ACCESS_BYTES, INT32, 1), 0)
            ptx.assembly(
                f"cp.async.cg.shared.global [$0], [$1], {ACCESS_BYTES}, $2;",
                [
                    tile.address(emitter, line, chunk),
                    emitter.indices.integers(source, 1, INT64).value,
                    source_bytes.value,
                ],
            )


def _all_nonnegative(emitter: KernelEmitter, margins: Sequence[Size]) -> VectorValue:
    """Compares in 32 bits where safe, or a convolution's many bounds checks stall the MMAs."""
    holds = emitter.constant(True, dtypes.BOOL, 1)
    for margin in margins:
        if not sizes.is_nonnegative(margin):
            holds &= emitter.indices.integers(margin, 1) >= 0
    return holds


def commit_copies() -> None:
    """Closes a group of copies."""
    ptx.assembly("cp.async.commit_group;")


def wait_for_copies(pending: int) -> None:
    """Waits for all but the last `pending` of this thread's groups of copies."""
    ptx.assembly(f"cp.async.wait_group {pending};")


def share_copies(emitter: KernelEmitter, *, with_wgmma: bool) -> None:
    """Makes each thread's finished copies visible to the others' tensor-core instructions."""
    if with_wgmma:
        ptx.assembly("fence.proxy.async.shared::cta;")
    threads.barrier(emitter)


def async_operand(
    factor: Term, batch: Sequence[Symbol], variable: Symbol, depth: Symbol
) -> tuple[list[Kernel], AsyncOperand]:
    """Makes `factor` copyable. Returns a packing kernel, if one is needed, and the operand."""
    chunk = ACCESS_BYTES // factor.dtype.itemsize
    # Only 16-bit elements can be transposed on their way out of shared memory.
    for k_major in (True, False) if chunk == CHUNK else (True,):
        if (found := _as_copyable(factor, variable, depth, k_major)) is not None:
            return [], found
    # In a split-K sum only the last part is shorter than the first.
    longest = sizes.substitute(extent(depth), dict.fromkeys(batch, 0))
    padded = Symbol("#padded", sizes.ceildiv(longest, chunk) * chunk)
    value = TermRewriter({depth: padded.expr}, maybe_out_of_bounds=padded.extent != extent(depth))(
        factor
    )
    in_bounds = terms.inside([extent(depth) - 1 - padded.expr])
    value = terms.apply("select", in_bounds, value, terms.constant(0, factor.dtype))
    nest = (*(each for each in batch if each in value.variables), variable, padded)
    store, packed = scratch("packed", value, nest)
    load = terms.load(packed.buffer, sizes.substitute(packed.address, {padded: depth.expr}))
    return [Kernel(nest, (), (store,))], AsyncOperand(load, (), variable, depth, True)


def _by_chunks(index: Size, variable: Symbol, chunk: int) -> Size:
    return sizes.substitute(index, {variable: Symbol("#chunk").expr * chunk + vectors.lane(chunk)})


def is_chunk_aligned(access: Load, variable: Symbol, chunk: int) -> bool:
    """Whether the access runs along `variable` in whole, aligned chunks of that many elements."""
    is_whole = sizes.exact_quotient(extent(variable), chunk) is not None
    return is_whole and is_aligned_vector(_by_chunks(access.address, variable, chunk), chunk)


def _as_copyable(
    factor: Term, variable: Symbol, depth: Symbol, k_major: bool
) -> AsyncOperand | None:
    match factor:
        case Load(maybe_out_of_bounds=False):
            load, margins = factor, tuple[Size, ...]()
        case Apply(
            name="select", operands=(Inside() as inside, Load() as load, Constant() as fill)
        ):
            if fill.literal.bits != 0:
                return None
            margins = inside.indices
        case _:
            return None
    minor, chunk = depth if k_major else variable, ACCESS_BYTES // load.dtype.itemsize
    lane = sizes.symbols_of(vectors.lane(chunk))
    is_copyable = (
        not any(term.lookups for term in terms.walk([factor]))
        and is_chunk_aligned(load, minor, chunk)
        and lane.isdisjoint(sizes.symbols_of(*(_by_chunks(x, minor, chunk) for x in margins)))
    )
    return AsyncOperand(load, margins, variable, depth, k_major) if is_copyable else None
