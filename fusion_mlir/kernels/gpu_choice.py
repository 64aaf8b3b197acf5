"""Chooses a kernel's schedule on a GPU, where consecutive threads play the part of SIMD lanes."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import choice, splitting, stacks, terms
from fusion_mlir.kernels.attention import Attention
from fusion_mlir.kernels.contractions import Contraction, as_contraction
from fusion_mlir.kernels.gpu_model import WorkgroupCost, assumed, model_of
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.kernel import Kernel, Store, stride_of
from fusion_mlir.kernels.online_softmax import OnlineAttention, as_online_attention
from fusion_mlir.kernels.terms import Apply, Load, Term
from fusion_mlir.targets import Target

# Some drivers abort a thread's loops after 65,535 iterations in total. No schedule runs more than
# this many in one pass over its data.
MAX_LOOP_TRIPS = 4096
# The 16-bit elements in one `cp.async` copy into a tensor-core tile.
CHUNK = 8

# With fewer rows, a tiled contraction has too little reuse to beat a reduction.
_MIN_ROWS = 4
# On CUDA, products of up to this many rows and at least this depth have a schedule of their own.
SKINNY_ROWS, _MIN_SKINNY_DEPTH = 16, 32
_MAX_STAGED_TERMS = 4
# Threads whose addresses are this many elements apart share no memory transaction.
_UNCOALESCED_STRIDE = 8
# Attention keeps a query and its output in registers: of one thread, or on tensor cores of four.
_THREAD_HEAD_BYTES = 640
_MAX_TENSOR_CORE_HEAD = 128
# Three launches pass over the scores about this often, given how well they coalesce.
_PASSES_OVER_SCORES = 6
_MAX_KEY_PARTS = 64


def schedule_of(kernel: Kernel, target: Target) -> str:
    """The name of a schedule, or `choice.PORTABLE` if none of them fits."""
    length = count(kernel.reduction_axes)
    if (store := kernel.stores[0]).kind is not None:
        fits = is_short(length) or store.kind == "assign" or has_atomic(store, target)
        return "scatter" if fits else choice.PORTABLE
    if kernel.sorts:
        return "sort"
    if kernel.scans:
        return "scan" if kernel.scans[0].is_reassociable or is_short(length) else choice.PORTABLE
    if as_tiled_contraction(kernel, target) is not None:
        return "contraction"
    kernel = stacks.map_loops(kernel)
    if not kernel.reductions:
        return "map" if choice.transposed_axis(kernel, target) is None else "transpose"
    if not kernel.parallel_axes:
        return "whole_reduction"
    return "row_reduction" if coalesces_along_rows(kernel) else "column_reduction"


def is_short(length: Size) -> bool:
    """Whether one thread may loop over this many elements."""
    return sizes.is_nonnegative(MAX_LOOP_TRIPS - length)


def has_atomic(store: Store, target: Target) -> bool:
    """Whether the target has an atomic instruction for this scatter's combiner and dtype."""
    dtype = store.value.dtype
    if dtype.itemsize not in ((4, 8) if target.kind == "cuda" else (4,)):
        return False
    if dtype in dtypes.FLOATS:
        return store.kind == "sum" and target.kind == "cuda"
    return store.kind in ("sum", "max", "min")


def as_tiled_contraction(kernel: Kernel, target: Target) -> Contraction | None:
    """The kernel as a contraction, if it is one that gains from tiles in shared memory."""
    found = as_contraction(kernel, target)
    if found is None or (estimate(extent(found.row)) < _MIN_ROWS and not is_skinny(found, target)):
        return None
    staged = len(found.operand_terms(found.row)) + len(found.operand_terms(found.column))
    return found if staged <= _MAX_STAGED_TERMS else None


def may_be_skinny(contraction: Contraction, target: Target) -> bool:
    """Whether few enough rows would make it so. Each element on the right must be read once."""
    found = contraction.factors
    if target.kind != "cuda" or not found or contraction.reduction.dtype.itemsize < 4:
        return False
    depths = contraction.kernel.reduction_axes
    matrix = estimate(count([*depths, contraction.column]))
    loads = terms.loads(found[1:])
    # Up to four elements may be packed in a byte.
    is_streamed = any(4 * estimate(x.buffer.size) * x.dtype.itemsize >= matrix for x in loads)
    depth = splitting.max_extent(count(depths), contraction.kernel)
    return is_streamed and assumed(depth) >= _MIN_SKINNY_DEPTH


def is_skinny(contraction: Contraction, target: Target) -> bool:
    rows, found = extent(contraction.row), contraction.factors
    if not found or not sizes.is_nonnegative(SKINNY_ROWS - rows):
        return False
    # Without tensor cores or narrow weights, tiles in shared memory soon win.
    is_wide = isinstance(found[1], Load) and isinstance(rows, int)
    return may_be_skinny(contraction, target) and not (
        is_wide and estimate(rows) * found[1].dtype.itemsize > 32
    )


def narrow_factors(contraction: Contraction) -> tuple[Term, Term] | None:
    """The factors before they were widened, if tensor cores can multiply those."""
    match contraction.factors:
        case (Apply(name="cast", operands=(left,)), Apply(name="cast", operands=(right,))):
            total = contraction.reduction.dtype
            if total == dtypes.FLOAT32:
                fits = left.dtype == right.dtype and left.dtype in dtypes.HALVES
            else:
                are_bytes = left.dtype in dtypes.BYTES and right.dtype in dtypes.BYTES
                fits = are_bytes and total in (dtypes.INT32, dtypes.UINT32)
            return (left, right) if fits else None
    return None


def as_fused_attention(attention: Attention, target: Target) -> OnlineAttention | None:
    """The attention in online form, if one launch is possible and faster than three."""
    if (online := as_online_attention(attention)) is None:
        return None
    fits_registers = sum(online.head_sizes) * online.dtype.itemsize <= _THREAD_HEAD_BYTES
    if not fits_registers and not half_operands(online, target):
        return None
    fused = fused_attention_time(online, attention_height(online, target), target)
    return online if fused < _unfused_attention_time(attention, online, target) else None


def attention_height(online: OnlineAttention, target: Target) -> int:
    """The queries of one workgroup."""
    return min((128, 64), key=lambda height: fused_attention_time(online, height, target))


def attention_workgroups(online: OnlineAttention, height: int) -> Size:
    return count(online.qk.batch) * sizes.ceildiv(extent(online.qk.row), height)


def key_parts(online: OnlineAttention, height: int, target: Target) -> Size:
    """Among how many workgroups the keys are divided, where the queries leave the device idle."""
    is_fast, keys = bool(half_operands(online, target)), extent(online.qk.column)
    # The keys that take about as long as the launch which merges the parts, and a part's fewest.
    worthwhile, fewest = (448, 128) if is_fast else (32, 32)
    # One workgroup keeps tensor cores busy, unless its queries are so few that it waits for memory.
    has_few = 1 - sizes.is_above(extent(online.qk.row), SKINNY_ROWS) if is_fast else 1
    room = model_of(target).multiprocessors * (1 + has_few * (256 // height - 1))
    spare = room // sizes.maximum(attention_workgroups(online, height), 1)
    most = sizes.minimum(sizes.ceildiv(keys, fewest), _MAX_KEY_PARTS)
    return sizes.maximum(sizes.minimum(spare, most * sizes.is_above(keys, worthwhile)), 1)


def _cache_bytes(online: OnlineAttention, target: Target) -> int:
    """Of the keys and values, if each head has its own."""
    itemsize = 2 if half_operands(online, target) else online.dtype.itemsize
    return assumed(count([*online.qk.batch, online.qk.column])) * sum(online.head_sizes) * itemsize


def fused_attention_time(online: OnlineAttention, height: int, target: Target) -> float:
    qk, head, model = online.qk, sum(online.head_sizes), model_of(target)
    if half_operands(online, target):
        busy, latency = (height + 16) * (8 + head / 64), 1200 + 4 * head
        cost = WorkgroupCost(2 * height, 128, (height + 320) * head, busy, latency, 1000, 4000)
    else:
        words = head * online.dtype.itemsize // 4
        busy, latency = (height + 4) * (words + 16) * 1.2, 128 * (words + 16)
        cost = WorkgroupCost(height, min(255, 40 + words), 128 * words, busy, latency, 0, 4000)
    parts = assumed(key_parts(online, height, target))
    workgroups = parts * assumed(attention_workgroups(online, height))
    steps = -(-assumed(extent(qk.column)) // (64 * parts))
    merging = model.launch_us if parts > 1 else 0
    return merging + model.launch_time(cost, workgroups, steps, _cache_bytes(online, target))


def _unfused_attention_time(attention: Attention, online: OnlineAttention, target: Target) -> float:
    model, scores = model_of(target), assumed(attention.scores.size)
    per_cycle = 2000 if half_operands(online, target) else 320 // online.dtype.itemsize
    cycles = scores * sum(online.head_sizes) / (per_cycle * model.multiprocessors)
    moved = _PASSES_OVER_SCORES * scores * attention.scores.dtype.itemsize
    moved += _cache_bytes(online, target)
    # Each launch also takes about as long again to fill and to drain.
    return 5 * model.launch_us + moved / model.bytes_per_us + cycles / model.cycles_per_us


def half_operands(online: OnlineAttention, target: Target) -> list[Term]:
    """The 16-bit queries, keys and values, if CUDA's tensor cores can take them."""
    wide = online.query, online.key, online.value
    halves = [x.operands[0] for x in wide if isinstance(x, Apply) and x.name == "cast"]
    if target.kind != "cuda" or len(halves) < len(wide) or online.dtype != dtypes.FLOAT32:
        return []
    # Tensor cores round the softmax weights to this type too, which a wider result would show.
    dtype, results = halves[0].dtype, {buffer.dtype for buffer in online.pv.kernel.writes}
    is_rounded = online.weights_dtype == dtype or results == {dtype}
    fits = dtype in dtypes.HALVES and max(online.head_sizes) <= _MAX_TENSOR_CORE_HEAD
    return halves if fits and is_rounded and all(x.dtype == dtype for x in halves) else []


def _coalescing_cost(access: Load, variable: Symbol) -> int:
    """The relative memory traffic of `access` when consecutive threads step along `variable`."""
    if variable not in access.variables:
        return 0
    stride = stride_of(access, variable)
    return (
        _UNCOALESCED_STRIDE if stride is None else min(abs(estimate(stride)), _UNCOALESCED_STRIDE)
    )


def coalesces_along_depth(operand: Term, variable: Symbol, depths: Sequence[Symbol]) -> bool:
    """Whether a contraction's operand loads better along its depth than along `variable`."""
    loads = terms.loads([operand])
    along, across = (sum(_coalescing_cost(x, v) for x in loads) for v in (depths[-1], variable))
    return along <= across


def coalesces_along_rows(kernel: Kernel) -> bool:
    """Whether consecutive threads should step along the reduction axis, and not across rows."""
    if not kernel.parallel_axes:
        return True
    in_row = [
        access
        for access in kernel.accesses
        if not access.variables.isdisjoint(kernel.reduction_axes)
    ]

    def traffic(variable: Symbol) -> int:
        return sum(
            _coalescing_cost(access, variable) * estimate(access.buffer.size) for access in in_row
        )

    return traffic(kernel.reduction_axes[-1]) <= traffic(kernel.parallel_axes[-1])
