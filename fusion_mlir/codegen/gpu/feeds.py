"""The operands of the tensor cores, which go from memory to their tiles without registers."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.codegen import lanes, vectors
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import ptx
from fusion_mlir.codegen.gpu.fragments import CHUNK, LINE, SwizzledTile
from fusion_mlir.codegen.gpu.memory import ACCESS_BYTES, gpu_memory, is_aligned_run
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import INT32, INT64
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import terms
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel, scratch
from fusion_mlir.kernels.terms import Apply, Constant, Inside, Load, Term, TermRewriter


def half_factors(contraction: Contraction) -> tuple[Term, Term] | None:
    """The factors for rows and for columns, if the summand is a product of 16-bit floats."""
    summand = contraction.reduction.operands[0]
    sides = [*contraction.side(contraction.row), *contraction.side(contraction.column)]
    if not isinstance(summand, Apply) or summand.name != "mul" or set(sides) != {*summand.operands}:
        return None
    match sides:
        case [Apply(name="cast", operands=(left,)), Apply(name="cast", operands=(right,))]:
            is_half = left.dtype == right.dtype and left.dtype in dtypes.HALVES
            return (left, right) if is_half and summand.dtype == dtypes.FLOAT32 else None
    return None


@attrs.frozen
class Feed:
    """A factor that is `load` where no margin is negative and zero elsewhere, in whole chunks."""

    load: Load
    margins: tuple[Size, ...]
    variable: Symbol
    depth: Symbol
    along_depth: bool

    def tile(self, start: Size) -> SwizzledTile:
        return SwizzledTile(start, self.along_depth)

    def copy(
        self,
        emitter: KernelEmitter,
        point: Point,
        start: Size,
        corner: tuple[Size, Size],
        length: int,
        thread: Size,
        threads: int,
    ) -> None:
        """Starts to fill a tile of `length` rows or columns, from a place and layer on."""
        tile, memory, per_line = self.tile(start), gpu_memory(emitter.memory), LINE // CHUNK
        margins = [*self.margins, *(extent(v) - 1 - v.expr for v in (self.variable, self.depth))]
        for first in range(0, length, threads // per_line):
            line, chunk = first + thread // per_line, thread % per_line
            place, layer = tile.place_and_layer(line, chunk)
            at = point.at({self.variable: corner[0] + place, self.depth: corner[1] + layer})
            real = _all_nonnegative(emitter, [at.resolve(margin) for margin in margins])
            source = memory.byte_address(self.load.buffer, at.resolve(self.load.address))
            # Bytes that are not read become zeros.
            read = lanes.select(real, emitter.constant(ACCESS_BYTES, INT32, 1), 0)
            ptx.assembly(
                f"cp.async.cg.shared.global [$0], [$1], {ACCESS_BYTES}, $2;",
                [
                    tile.address(emitter, line, chunk),
                    emitter.indices.integers(source, 1, INT64).value,
                    read.value,
                ],
            )


def _all_nonnegative(emitter: KernelEmitter, margins: Sequence[Size]) -> VectorValue:
    """In 32 bits where that is safe: a convolution's many margins would hold up the products."""
    holds = emitter.constant(True, dtypes.BOOL, 1)
    for margin in margins:
        if not sizes.is_nonnegative(margin):
            holds &= emitter.indices.integers(margin, 1) >= 0
    return holds


def end_copies() -> None:
    """Closes a batch of copies."""
    ptx.assembly("cp.async.commit_group;")


def await_copies(pending: int) -> None:
    """Waits for all but the last `pending` of this thread's batches."""
    ptx.assembly(f"cp.async.wait_group {pending};")


def feed_for(
    factor: Term, batch: Sequence[Symbol], variable: Symbol, depth: Symbol
) -> tuple[list[Kernel], Feed]:
    """A map that lays the factor out, unless it can be copied from where it is; and its feed."""
    for along_depth in (True, False):
        if (found := _direct(factor, variable, depth, along_depth)) is not None:
            return [], found
    # Only the last chunk of a split sum is shorter than the first.
    longest = sizes.substitute(extent(depth), dict.fromkeys(batch, 0))
    padded = Symbol("#padded", sizes.ceildiv(longest, CHUNK) * CHUNK)
    value = TermRewriter({depth: padded.expr}, maybe_out_of_bounds=padded.extent != extent(depth))(
        factor
    )
    real = terms.inside([extent(depth) - 1 - padded.expr])
    value = terms.apply("select", real, value, terms.constant(0, factor.dtype))
    nest = (*(each for each in batch if each in value.variables), variable, padded)
    store, packed = scratch("packed", value, nest)
    load = terms.load(packed.buffer, sizes.substitute(packed.address, {padded: depth.expr}))
    return [Kernel(nest, (), (store,))], Feed(load, (), variable, depth, True)


def _by_chunks(index: Size, variable: Symbol) -> Size:
    return sizes.substitute(index, {variable: Symbol("#chunk").expr * CHUNK + vectors.lane(CHUNK)})


def is_in_chunks(access: Load, variable: Symbol) -> bool:
    """Whether `variable` takes the access through whole, aligned chunks."""
    is_whole = sizes.exact_quotient(extent(variable), CHUNK) is not None
    return is_whole and is_aligned_run(_by_chunks(access.address, variable), CHUNK)


def _direct(factor: Term, variable: Symbol, depth: Symbol, along_depth: bool) -> Feed | None:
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
    fast = depth if along_depth else variable
    lane = sizes.symbols_of(vectors.lane(CHUNK))
    is_copyable = (
        not any(term.lookups for term in terms.walk([factor]))
        and is_in_chunks(load, fast)
        and lane.isdisjoint(sizes.symbols_of(*(_by_chunks(margin, fast) for margin in margins)))
    )
    return Feed(load, margins, variable, depth, along_depth) if is_copyable else None
