"""How the threads of a workgroup divide work and exchange values."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import attrs
from iree.compiler import ir
from iree.compiler.dialects import gpu, llvm, vector

from fusion_mlir.codegen import lanes, vectors
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import ptx
from fusion_mlir.codegen.gpu.memory import ACCESS_BYTES, gpu_memory, is_aligned_vector
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import terms
from fusion_mlir.kernels.indices import estimate, extent
from fusion_mlir.kernels.kernel import Store
from fusion_mlir.kernels.terms import Load, MemRef, Term
from fusion_mlir.targets import Target

Combine: TypeAlias = Callable[[VectorValue, VectorValue], VectorValue]
Merge: TypeAlias = Callable[[State, State], State]

# How many threads' values a thread reads in one exchange through shared memory.
_FAN_IN = 8


def max_workgroup_size(target: Target) -> int:
    """Vulkan guarantees no more threads than this, and CUDA gains nothing from more."""
    return 256 if target.kind == "cuda" else 128


def max_shared_bytes(target: Target) -> int:
    """The shared memory that a workgroup has on every device of the target's kind."""
    return (48 if target.kind == "cuda" else 16) << 10


def next_power_of_two(size: Size, limit: int) -> int:
    """`size`, or its estimate, rounded up to a power of two and capped at `limit`."""
    return min(limit, 1 << (max(estimate(size), 1) - 1).bit_length())


def access_width(
    roots: Iterable[Term], variable: Symbol, target: Target, *, divides: Size = 0
) -> int:
    """A thread's widest vector along `variable` for which all large accesses are aligned."""
    varying = [term for term in terms.walk(roots) if variable in term.variables]
    accesses = [term for term in varying if isinstance(term, Load)]
    # IREE's SPIR-V is invalid where it takes a vector from a buffer of scalars.
    if target.kind != "cuda" or not accesses:
        return 1
    width = ACCESS_BYTES // max(2, *(load.dtype.itemsize for load in accesses))
    largest = max(estimate(load.buffer.size) for load in accesses)

    def allows_vector(access: Load) -> bool:
        position = Symbol("#vector").expr * width + vectors.lane(width)
        address = sizes.substitute(access.address, {variable: position})
        is_cached = 16 * estimate(access.buffer.size) <= largest
        is_direct = all(variable not in lookup.term.variables for lookup in access.lookups)
        return is_cached or (is_direct and is_aligned_vector(address, width))

    while width > 1 and (
        sizes.exact_quotient(divides, width) is None or not all(map(allows_vector, accesses))
    ):
        width //= 2
    return width


def exact_width(roots: Iterable[Term], variable: Symbol, target: Target) -> int:
    """An `access_width` that divides the extent of `variable`."""
    return access_width(roots, variable, target, divides=extent(variable))


def clamped(emitter: KernelEmitter, position: Size, count: Size) -> Size:
    """`min(position, count - 1)`, for a positive `count`.

    An out-of-range thread repeats another's loads, so that loads need no branch.
    """
    if sizes.is_less(position, count):
        return position
    return emitter.loops.name(emitter.loops.index(sizes.minimum(position, count - 1)), count)


def issue_loads(emitter: KernelEmitter, roots: Iterable[Term], points: Sequence[Point]) -> None:
    """Emits the loads of all points before any use, so that their latencies overlap."""
    loads = terms.loads(roots, points[0].known)
    for load in loads:
        for point in points:
            emitter.evaluate(load, point)


def store_if(
    emitter: KernelEmitter, remaining: Sequence[Size], stores: Sequence[Store], point: Point
) -> None:
    """Stores only where all of `remaining` are positive. Values are computed unconditionally."""
    values = [emitter.evaluate(store.value, point) for store in stores]

    def write() -> None:
        for store, value in zip(stores, values, strict=True):
            emitter.write(store.target, value, point)

    if stores:
        emitter.loops.when_positive(functools.reduce(sizes.minimum, remaining), write)


def unpack_lanes(x: VectorValue) -> list[VectorValue]:
    return [x] if x.width == 1 else [vectors.shuffle(x, x, [lane]) for lane in range(x.width)]


def pack_lanes(scalars: State) -> VectorValue:
    dtype, width = scalars[0].dtype, len(scalars)
    value = vector.from_elements(lanes.register_type(dtype, width), [x.value for x in scalars])
    return VectorValue(value, dtype, width)


def barrier(emitter: KernelEmitter) -> None:
    if emitter.arithmetic.machine.is_vulkan:
        gpu.barrier()
    else:  # IREE drops a `gpu.barrier` that only guards accesses through pointers.
        number = emitter.constant(0, dtypes.INT32, 1).value
        llvm.call_intrinsic(None, "llvm.nvvm.barrier.cta.sync.aligned.all", [number], [], [])


def thread_id(emitter: KernelEmitter, count: int) -> Size:
    return 0 if count == 1 else emitter.loops.name(gpu.thread_id(gpu.Dimension.x), count)


def exchange_dtype(dtype: DType) -> DType:
    """The type, of 4 bytes or more, in which threads exchange a value of `dtype`."""
    if dtype.itemsize >= 4:
        return dtype
    return dtypes.FLOAT32 if dtype in dtypes.HALVES else dtypes.INT32


def exchange_cast(x: VectorValue, dtype: DType) -> VectorValue:
    """Converts to an exchange type, or back from one."""
    return x.differs(0) if dtype == dtypes.BOOL else x.convert(dtype)


def _subgroup_xor(x: VectorValue, mask: VectorValue) -> VectorValue:
    if x.dtype.itemsize == 8:
        return ptx.by_halves(x, lambda half: _subgroup_xor(half, mask))
    scope = {"execution_scope": ir.Attribute.parse("#spirv.scope<Subgroup>")}
    name, operands = "spirv.GroupNonUniformShuffleXor", [x.value, mask.value]
    return attrs.evolve(x, value=ir.Operation.create(name, [x.value.type], operands, scope).result)


@attrs.frozen
class SharedArray:
    """An array in shared memory, stored in the exchange type of `dtype`."""

    emitter: KernelEmitter
    dtype: DType
    buffer: MemRef

    @staticmethod
    def allocate(emitter: KernelEmitter, dtype: DType, size: int) -> SharedArray:
        return SharedArray(
            emitter, dtype, emitter.memory.allocate("shared", exchange_dtype(dtype), size)
        )

    def load(self, address: Size, width: int = 1, stride: int = 1) -> VectorValue:
        memory, addresses = gpu_memory(self.emitter.memory), address + vectors.lane(width) * stride
        if width > 1 and is_aligned_vector(addresses, width):
            found = memory.load_shared(self.buffer, address, width)
        else:
            found = memory.load(self.buffer, addresses, width)
        return exchange_cast(found, self.dtype)

    def store(self, address: Size, x: VectorValue) -> None:
        value = exchange_cast(x, self.buffer.dtype)
        self.emitter.memory.store(self.buffer, address + vectors.lane(x.width), value, x.width)

    def increment(self, address: Size) -> None:
        """Adds 1 atomically."""
        one = self.emitter.constant(1, self.buffer.dtype, 1)
        gpu_memory(self.emitter.memory).combine_atomically(self.buffer, address, "sum", one)


@attrs.frozen
class TeamLayout:
    """Divides a workgroup into `count` teams of `size` threads. A team works on one row.

    Consecutive threads are in the same team if `along_rows`, and otherwise in consecutive teams.
    """

    size: int
    count: int
    along_rows: bool

    @property
    def threads(self) -> int:
        return self.size * self.count

    @property
    def stride(self) -> int:
        """The difference in thread id between consecutive members of a team."""
        return 1 if self.along_rows else self.count


class TeamMember:
    """One thread's collective operations on its team. The whole workgroup must call each."""

    def __init__(self, emitter: KernelEmitter, teams: TeamLayout) -> None:
        self._emitter, self._teams, target = emitter, teams, emitter.target
        self._thread = thread_id(emitter, teams.threads)
        self._is_cuda, self._warp = target.kind == "cuda", min(target.subgroup_size, teams.threads)
        self._slots: dict[tuple[DType, int], SharedArray] = {}
        self._rearrange_buffer: SharedArray | None = None
        self.rank = self._thread // teams.stride % teams.size
        self.team = self._thread // teams.size if teams.along_rows else self._thread % teams.count

    def _share(self, state: State) -> Callable[[Size], State]:
        """Writes `state` to shared memory. Returns a function that reads any thread's state."""
        slots = []
        for number, x in enumerate(state):
            if (key := (exchange_dtype(x.dtype), number)) not in self._slots:
                self._slots[key] = SharedArray.allocate(self._emitter, key[0], self._teams.threads)
            slots.append(attrs.evolve(self._slots[key], dtype=x.dtype))
        barrier(self._emitter)  # Other threads may still be reading the previous exchange.
        for slot, x in zip(slots, state, strict=True):
            slot.store(self._thread, x)
        barrier(self._emitter)
        return lambda thread: [slot.load(thread) for slot in slots]

    def _shuffled(self, x: VectorValue, bit: int) -> VectorValue:
        """The value of the thread whose id differs in `bit`."""
        mask = self._emitter.constant(bit, dtypes.INT32, 1)
        wide = exchange_cast(x, exchange_dtype(x.dtype))
        moved = ptx.shuffle(wide, bit, self._warp) if self._is_cuda else _subgroup_xor(wide, mask)
        return exchange_cast(moved, x.dtype)

    def reduce(self, state: State, merge: Merge) -> State:
        """An all-reduce: warp shuffles as far as they reach, then shared memory."""
        if state[0].width > 1 and self._teams.size > 1:
            by_lane = [
                self.reduce(lane, merge) for lane in zip(*map(unpack_lanes, state), strict=True)
            ]
            return [pack_lanes([lane[n] for lane in by_lane]) for n in range(len(state))]
        step, end = self._teams.stride, self._teams.stride * self._teams.size
        while step < min(end, self._warp):
            state = merge(state, [self._shuffled(x, step) for x in state])
            step *= 2
        while step < end:
            fan, read = min(_FAN_IN, end // step), self._share(state)
            first = self._thread - self._thread // step % fan * step
            state = functools.reduce(merge, (read(first + n * step) for n in range(fan)))
            step *= fan
        return state

    def sum(self, state: State) -> State:
        """The team's total of each value."""
        return self.reduce(state, lambda first, second: list(map(operator.add, first, second)))

    def prefix_sum(self, x: VectorValue) -> tuple[VectorValue, VectorValue]:
        """The sum over the earlier members, and that over all."""
        return self.scan(x, x.like(0), operator.add)

    def positions(self, count: int, *, blocked: bool) -> list[Size]:
        """This member's `count` elements: consecutive if `blocked`, else striped over the team."""
        size, rank = self._teams.size, self.rank
        return [rank * count + n if blocked else n * size + rank for n in range(count)]

    def rearranged(self, values: State, *, to_blocked: bool) -> State:
        """Converts the team's elements from the striped arrangement to the blocked one, or back.

        The two directions must alternate. A member then writes only where it last read, which needs
        no barrier.
        """
        teams, count, dtype = self._teams, len(values), values[0].dtype
        if self._rearrange_buffer is None:
            self._rearrange_buffer = SharedArray.allocate(
                self._emitter, dtype, teams.threads * (count + 1)
            )
        first = self.team * teams.size * (count + 1)
        # One element of padding after each block avoids bank conflicts.
        old, new = (
            [
                first + position + position // count
                for position in self.positions(count, blocked=blocked)
            ]
            for blocked in (not to_blocked, to_blocked)
        )
        for slot, x in zip(old, values, strict=True):
            self._rearrange_buffer.store(slot, x)
        barrier(self._emitter)
        return [self._rearrange_buffer.load(slot) for slot in new]

    def scan(
        self, x: VectorValue, identity: VectorValue, combine: Combine
    ) -> tuple[VectorValue, VectorValue]:
        """The exclusive prefix of `x` over the team's members, and the team's total.

        It scans ever larger groups: by shuffles as far as they reach, then in shared memory.
        """
        step, end = self._teams.stride, self._teams.stride * self._teams.size
        before = identity
        while step < end:
            fan = 2 if step < self._warp else min(_FAN_IN, end // step)
            own = self._thread // step % fan
            if step < self._warp:
                other = self._shuffled(x, step)
                is_second = self._emitter.indices.nonnegative(own - 1, 1)
                totals = [lanes.select(is_second, other, x), lanes.select(is_second, x, other)]
            else:
                read = self._share([x])
                totals = [read(self._thread + (n - own) * step)[0] for n in range(fan)]
            *prefixes, x = itertools.accumulate(totals, combine)
            earlier = identity
            for n, prefix in enumerate(prefixes, 1):
                earlier = lanes.select(
                    self._emitter.indices.nonnegative(own - n, 1), prefix, earlier
                )
            before, step = combine(earlier, before), step * fan
        return before, x
