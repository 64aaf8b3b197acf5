"""The threads of a workgroup: how they divide work, and how they pass values to each other."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import attrs
from iree.compiler.dialects import gpu, llvm

from fusion_mlir.codegen import lanes, vectors
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import ptx
from fusion_mlir.codegen.gpu.memory import ACCESS_BYTES, gpu_memory, is_aligned_run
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

Join: TypeAlias = Callable[[VectorValue, VectorValue], VectorValue]
Merge: TypeAlias = Callable[[State, State], State]

# How many partners a thread reads in one exchange through shared memory.
_FAN_IN = 8


def most_threads(target: Target) -> int:
    """Vulkan promises no more than this, and CUDA gains nothing from more."""
    return 256 if target.kind == "cuda" else 128


def shared_bytes(target: Target) -> int:
    """What a workgroup may share on every device of the target's kind."""
    return (48 if target.kind == "cuda" else 16) << 10


def power_of_two(size: Size, most: int) -> int:
    """The first power of two that reaches `size`, but no more than `most`."""
    return min(most, 1 << (max(estimate(size), 1) - 1).bit_length())


def access_width(roots: Iterable[Term], variable: Symbol, target: Target) -> int:
    """How many elements along `variable` a thread takes at once: more than one if that aligns."""
    everything = [term for term in terms.walk(roots) if variable in term.variables]
    accesses = [term for term in everything if isinstance(term, Load)]
    # IREE's SPIR-V is invalid where it takes a vector from a buffer of scalars.
    if target.kind != "cuda" or not accesses:
        return 1
    width = ACCESS_BYTES // max(2, *(each.dtype.itemsize for each in accesses))
    moved = {variable: Symbol("#vector").expr * width + vectors.lane(width)}
    largest = max(estimate(each.buffer.size) for each in accesses)

    def suits(access: Load) -> bool:
        address = sizes.substitute(access.address, moved)
        is_cached = 16 * estimate(access.buffer.size) <= largest
        is_direct = all(variable not in lookup.term.variables for lookup in access.lookups)
        return is_cached or (is_direct and is_aligned_run(address, width))

    return width if all(map(suits, accesses)) else 1


def exact_width(roots: Iterable[Term], variable: Symbol, target: Target) -> int:
    """`access_width`, if that leaves nothing over."""
    width = access_width(roots, variable, target)
    return width if sizes.exact_quotient(extent(variable), width) is not None else 1


def clamped(emitter: KernelEmitter, position: Size, count: Size) -> Size:
    """`position`, or if that is too far the last of `count`, which must be positive.

    A spare thread repeats another's loads, so that no branch stands between loads.
    """
    if sizes.is_less(position, count):
        return position
    return emitter.loops.name(emitter.loops.index(sizes.minimum(position, count - 1)), count)


def load_ahead(emitter: KernelEmitter, roots: Iterable[Term], points: Sequence[Point]) -> None:
    """Starts the loads of all points before any is used, so that their waits overlap."""
    loads = [term for term in terms.walk(roots, points[0].known) if isinstance(term, Load)]
    for load in loads:
        for point in points:
            emitter.evaluate(load, point)


def store_if(
    emitter: KernelEmitter, margins: Sequence[Size], stores: Sequence[Store], point: Point
) -> None:
    """Stores where all `margins` are positive. The values are computed in any case."""
    values = [emitter.evaluate(store.value, point) for store in stores]

    def write() -> None:
        for store, value in zip(stores, values, strict=True):
            emitter.write(store.target, value, point)

    if stores:
        emitter.loops.when_positive(functools.reduce(sizes.minimum, margins), write)


def apart(x: VectorValue) -> list[VectorValue]:
    return [x] if x.width == 1 else [vectors.shuffle(x, x, [lane]) for lane in range(x.width)]


def barrier(emitter: KernelEmitter) -> None:
    if emitter.arithmetic.machine.is_vulkan:
        gpu.barrier()
    else:  # IREE drops a `gpu.barrier` that only guards accesses through pointers.
        number = emitter.constant(0, dtypes.INT32, 1).value
        llvm.call_intrinsic(None, "llvm.nvvm.barrier.cta.sync.aligned.all", [number], [], [])


def thread_number(emitter: KernelEmitter, count: int) -> Size:
    return 0 if count == 1 else emitter.loops.name(gpu.thread_id(gpu.Dimension.x), count)


def carrier(dtype: DType) -> DType:
    """The type, of 4 bytes or more, in which a value goes from thread to thread."""
    if dtype.itemsize >= 4:
        return dtype
    return dtypes.FLOAT32 if dtype in dtypes.HALVES else dtypes.INT32


def carried(x: VectorValue, dtype: DType) -> VectorValue:
    """`x` as its carrier, or a carrier as the `dtype` that it stands for."""
    return x.differs(0) if dtype == dtypes.BOOL else x.convert(dtype)


@attrs.frozen
class Shared:
    """An array that the threads of a workgroup share."""

    emitter: KernelEmitter
    dtype: DType
    buffer: MemRef

    @staticmethod
    def of(emitter: KernelEmitter, dtype: DType, size: int) -> Shared:
        return Shared(emitter, dtype, emitter.memory.allocate("shared", carrier(dtype), size))

    def get(self, address: Size, width: int = 1, step: int = 1) -> VectorValue:
        memory, run = gpu_memory(self.emitter.memory), address + vectors.lane(width) * step
        if width > 1 and is_aligned_run(run, width):
            found = memory.load_shared(self.buffer, address, width)
        else:
            found = memory.load(self.buffer, run, width)
        return carried(found, self.dtype)

    def put(self, address: Size, x: VectorValue) -> None:
        value = carried(x, self.buffer.dtype)
        self.emitter.memory.store(self.buffer, address + vectors.lane(x.width), value, x.width)


@attrs.frozen
class Teams:
    """A workgroup as `count` teams of `size` threads, each team with a row of its own.

    Neighbouring threads are in the same team if `adjacent`, and else in neighbouring teams.
    """

    size: int
    count: int
    adjacent: bool

    @property
    def threads(self) -> int:
        return self.size * self.count

    @property
    def stride(self) -> int:
        return 1 if self.adjacent else self.count


class Member:
    """One thread's view of its team. All threads of the workgroup must make the same exchanges."""

    def __init__(self, emitter: KernelEmitter, teams: Teams, target: Target) -> None:
        self._emitter, self._teams = emitter, teams
        self._thread = thread_number(emitter, teams.threads)
        self._warp = min(ptx.WARP, teams.threads) if target.kind == "cuda" else 1
        self._slots: dict[tuple[DType, int], Shared] = {}
        self._runs: Shared | None = None
        self.rank = self._thread // teams.stride % teams.size
        self.team = self._thread // teams.size if teams.adjacent else self._thread % teams.count

    def _publish(self, state: State) -> Callable[[Size], State]:
        """Offers `state` to the workgroup, and gives a way to read that of any thread."""
        slots = []
        for number, x in enumerate(state):
            if (key := (carrier(x.dtype), number)) not in self._slots:
                self._slots[key] = Shared.of(self._emitter, key[0], self._teams.threads)
            slots.append(attrs.evolve(self._slots[key], dtype=x.dtype))
        barrier(self._emitter)  # The last exchange may still be read.
        for slot, x in zip(slots, state, strict=True):
            slot.put(self._thread, x)
        barrier(self._emitter)
        return lambda thread: [slot.get(thread) for slot in slots]

    def _shuffled(self, x: VectorValue, mode: str, operand: Size) -> VectorValue:
        word = self._emitter.indices.integers(operand, 1, dtypes.INT32)
        moved = ptx.shuffle(carried(x, carrier(x.dtype)), mode, word, self._warp)
        return carried(moved, x.dtype)

    def reduce(self, state: State, merge: Merge) -> State:
        """Gives every member the merged state of all."""
        step, end = self._teams.stride, self._teams.stride * self._teams.size
        while step < min(end, self._warp):
            state = merge(state, [self._shuffled(x, "bfly", step) for x in state])
            step *= 2
        while step < end:
            fan, read = min(_FAN_IN, end // step), self._publish(state)
            first = self._thread - self._thread // step % fan * step
            state = functools.reduce(merge, (read(first + n * step) for n in range(fan)))
            step *= fan
        return state

    def places(self, count: int, *, in_runs: bool) -> list[Size]:
        """Its `count` of the team's elements: a run of them, or one for each member in turn."""
        size, rank = self._teams.size, self.rank
        return [rank * count + n if in_runs else n * size + rank for n in range(count)]

    def redealt(self, values: State, *, into_runs: bool) -> State:
        """The team's elements, from one for each member in turn to a run for each, or back.

        The two directions must alternate. A member then writes only where it last read, which
        needs no barrier.
        """
        teams, run, dtype = self._teams, len(values), values[0].dtype
        if self._runs is None:
            self._runs = Shared.of(self._emitter, dtype, teams.threads * (run + 1))
        first = self.team * teams.size * (run + 1)
        # The gap after each run keeps the members in different banks.
        old, new = (
            [first + place + place // run for place in self.places(run, in_runs=in_runs)]
            for in_runs in (not into_runs, into_runs)
        )
        for slot, x in zip(old, values, strict=True):
            self._runs.put(slot, x)
        barrier(self._emitter)
        return [self._runs.get(slot) for slot in new]

    def _from_rank(self, x: VectorValue, rank: Size) -> VectorValue:
        teams = self._teams
        thread = self._thread + (rank - self.rank) * teams.stride
        if teams.stride * teams.size <= self._warp:
            return self._shuffled(x, "idx", thread)
        return self._publish([x])(thread)[0]

    def scan(
        self, x: VectorValue, neutral: VectorValue, join: Join
    ) -> tuple[VectorValue, VectorValue]:
        """The join of `x` over the members before this one, and over all members."""

        def earlier(x: VectorValue, distance: int) -> VectorValue:
            exists = self._emitter.indices.nonnegative(self.rank - distance, 1)
            found = self._from_rank(x, sizes.maximum(self.rank - distance, 0))
            return lanes.select(exists, found, neutral)

        if (size := self._teams.size) == 1:
            return neutral, x
        for level in range(size.bit_length() - 1):
            x = join(earlier(x, 1 << level), x)
        return earlier(x, 1), self._from_rank(x, size - 1)
