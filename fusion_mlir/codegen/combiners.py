"""How reductions, scans and scatters combine values. A reduction has an accumulator per lane."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from fusion_mlir.codegen import lanes, vectors
from fusion_mlir.codegen.dot_products import add_dots
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import dtypes
from fusion_mlir.kernels.dot_products import DOT
from fusion_mlir.kernels.kernel import Store
from fusion_mlir.kernels.terms import COMBINERS, Apply, Reduce

# Merges a state with those of the other threads of its row, by the given function.
Exchange: TypeAlias = Callable[[State, Callable[[State, State], State]], State]


def combine(emitter: KernelEmitter, kind: str, old: VectorValue, new: VectorValue) -> VectorValue:
    return emitter.apply(COMBINERS[kind], new, old)


def update(emitter: KernelEmitter, store: Store, point: Point) -> None:
    """Combines one update of a scatter into its place."""
    value = emitter.evaluate(store.value, point)
    if store.kind not in (None, "assign"):
        value = combine(emitter, store.kind, emitter.evaluate(store.target, point), value)
    emitter.write(store.target, value, point)


def update_if_valid(emitter: KernelEmitter, store: Store, point: Point) -> None:
    assert store.condition is not None
    is_valid = emitter.evaluate(store.condition, point)
    emitter.loops.when(is_valid.value, lambda: update(emitter, store, point))


class Combiner:
    """A reduction whose state is a single accumulator."""

    def __init__(self, emitter: KernelEmitter, reduction: Reduce, width: int) -> None:
        self._emitter, self._reduction, self._width = emitter, reduction, width
        self._operand = reduction.operands[0]

    def start(self) -> State:
        dtype = self._operand.dtype
        return [
            self._emitter.constant(dtypes.identity(self._reduction.kind, dtype), dtype, self._width)
        ]

    def step(self, state: State, point: Point) -> State:
        """Accumulates the element at `point`."""
        emitter, operand, kind = self._emitter, self._operand, self._reduction.kind
        if kind == "sum" and isinstance(operand, Apply) and operand.name in ("mul", DOT):
            left, right = (emitter.vector(factor, point) for factor in operand.operands)
            if operand.name == DOT:
                return [add_dots(emitter.target, left, right, state[0])]
            return [emitter.arithmetic.multiply_add(left, right, state[0]), *state[1:]]
        return [combine(emitter, kind, state[0], emitter.vector(operand, point)), *state[1:]]

    def flush(self, state: State) -> State:
        """Ends a block of steps. Only a compensated sum does anything here."""
        return state

    def _finalize(self, state: State) -> State:
        return state

    def _merge(self, first: State, second: State) -> State:
        return [combine(self._emitter, self._reduction.kind, first[0], second[0])]

    def finish(
        self, state: State, *, across_lanes: bool, across_threads: Exchange | None = None
    ) -> VectorValue:
        """The result, after reducing across lanes and then across threads, if asked to."""
        state = self._finalize(state)
        while across_lanes and (width := state[0].width) > 1:
            halves = range(width // 2), range(width // 2, width)
            state = self._merge(*([vectors.shuffle(x, x, half) for x in state] for half in halves))
        return (state if across_threads is None else across_threads(state, self._merge))[-1]


class _CompensatedSum(Combiner):
    """Adds each block's sum to a total, and accumulates that addition's rounding error."""

    def start(self) -> State:
        return [*super().start()] * 3

    def flush(self, state: State) -> State:
        block, total, error = state
        pin = self._emitter.arithmetic.machine.pin
        rounded = pin(total + block)
        taken = pin(rounded - total)
        lost = pin(total - pin(rounded - taken)) + pin(block - taken)
        return [super().start()[0], rounded, error + lost]

    def _finalize(self, state: State) -> State:
        _, total, error = self.flush(state)
        # Once the total has overflowed, its error is NaN.
        return [lanes.select(error.is_nan(), total, total + error)]


class _ArgExtremum(Combiner):
    """Argmax or argmin: the best value so far and its index. The first NaN wins."""

    def start(self) -> State:
        return [*super().start(), self._emitter.constant(0, self._reduction.dtype, self._width)]

    def _beats(self, new: VectorValue, old: VectorValue) -> VectorValue:
        no_better = new <= old if self._reduction.kind == "argmax" else new >= old
        return ~no_better & ~old.is_nan() if new.dtype in dtypes.FLOATS else ~no_better

    def step(self, state: State, point: Point) -> State:
        new = [self._emitter.vector(operand, point) for operand in self._reduction.operands]
        return lanes.select_all(self._beats(new[0], state[0]), new, state)

    def _merge(self, first: State, second: State) -> State:
        tied_and_earlier = ~self._beats(first[0], second[0]) & (second[1] < first[1])
        return lanes.select_all(self._beats(second[0], first[0]) | tied_and_earlier, second, first)


def is_float_sum(reduction: Reduce) -> bool:
    return reduction.kind == "sum" and reduction.dtype in dtypes.FLOATS


class Combiners:
    """Several reductions in one loop, with their states concatenated."""

    def __init__(
        self, emitter: KernelEmitter, reductions: Sequence[Reduce], width: int, *, compensated: bool
    ) -> None:
        def kind(reduction: Reduce) -> type[Combiner]:
            if reduction.kind.startswith("arg"):
                return _ArgExtremum
            return _CompensatedSum if compensated and is_float_sum(reduction) else Combiner

        self._emitter = emitter
        self._combiners = [kind(reduction)(emitter, reduction, width) for reduction in reductions]
        starts = [combiner.start() for combiner in self._combiners]
        self._lengths = [len(start) for start in starts]
        self.start: State = [x for start in starts for x in start]

    def _parts(self, state: State) -> list[tuple[Combiner, State]]:
        left = iter(state)
        lengths = zip(self._combiners, self._lengths, strict=True)
        return [(combiner, [next(left) for _ in range(length)]) for combiner, length in lengths]

    def _map(self, state: State, change: Callable[[Combiner, State], State]) -> State:
        return [x for combiner, part in self._parts(state) for x in change(combiner, part)]

    def step(self, state: State, point: Point, *, masked: bool) -> State:
        """Accumulates the element at `point`. With `masked`, inactive lanes keep their state."""
        stepped = self._map(state, lambda combiner, part: combiner.step(part, point))
        if not masked or point.count is None:
            return stepped
        return lanes.select_all(
            self._emitter.indices.prefix_mask(point.count, point.width), stepped, state
        )

    def flush(self, state: State) -> State:
        return self._map(state, lambda combiner, part: combiner.flush(part))

    def finish(
        self, state: State, *, across_lanes: bool, across_threads: Exchange | None = None
    ) -> list[VectorValue]:
        results = [
            each.finish(part, across_lanes=across_lanes, across_threads=across_threads)
            for each, part in self._parts(state)
        ]
        return self._emitter.loops.mark_defined_here(results)
