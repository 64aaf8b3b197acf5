"""Sizes that depend on data, such as the length of `x[mask]`, while they are being recorded.

Such a size is a symbol from the moment that it is bound. When the enclosing function or region
ends, what uses it becomes the region of a `bind_size`. Every primitive must be valid at each value
up to its bound, so a relation that cannot be proved is checked on the data, beside operations that
are harmless where it fails.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fusion_mlir.errors import TraceError
from fusion_mlir.ir import bounds, build, guards, locations, size_regions, sizes
from fusion_mlir.ir.dtypes import INT64
from fusion_mlir.ir.equivalence import same_value
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.padding import CAPACITY_ERROR, Padding
from fusion_mlir.ir.size_regions import SizeBinding
from fusion_mlir.ir.sizes import LoopIndex, Size
from fusion_mlir.ir.values import BIND_SIZE, Operation, Value, constant, next_serial

_RECENT = 32  # How many bindings are searched for one of the same number.


class Finished(NamedTuple):
    """What `collect` takes of a function."""

    results: dict[str, Value]
    writes: dict[str, Value]
    effects: list[Value]
    padding: Padding


class SizeScope:
    """The sizes that one function or region binds. It is the current scope until it is left."""

    def __init__(self) -> None:
        self.parent, self._start = current(), next_serial()
        self.bindings: list[SizeBinding] = []
        self.checks: list[Value] = []  # Of relations between sizes. Nothing reads them.
        self.needs: dict[str, Value] = {}  # How large each capacity has to be.
        self.capacities: Iterator[int] = itertools.count()
        if self.parent is not None:
            self.capacities = self.parent.capacities
        self.made: list[tuple[object, Value, Value]] = []  # What `once` has given, for what.
        self._anchors: dict[Operation, int] = {}
        guards.data_scope.set(self)

    def leave(self) -> None:
        guards.data_scope.set(self.parent)

    def __enter__(self) -> SizeScope:
        return self

    def __exit__(self, *_: object) -> None:
        self.leave()

    def close(
        self, finals: Sequence[Value], effects: Sequence[Value] = ()
    ) -> tuple[list[Value], list[Value]]:
        """The finals and the effects, as values that use none of this scope's sizes."""
        effects = [*effects, *self.checks]
        if not self.bindings:
            return list(finals), effects
        return size_regions.enclose(self._start, self.bindings, finals, effects, self._anchors)

    def finish(
        self,
        outputs: Mapping[str, Value],
        writes: Mapping[str, Value],
        effects: Sequence[Value] = (),
        taken: Sequence[str] = (),
    ) -> Finished:
        """`close`, for a function. It pads the outputs; their lengths get names not `taken`."""
        names = (x for n in itertools.count() if (x := f"length{n}") not in (*outputs, *taken))
        results, lengths, counts = dict(outputs), [], dict[Size, str]()
        for name, value in outputs.items():
            axes = [axis for axis, size in enumerate(value.shape) if bounds.from_data(size)]
            if not axes:
                continue
            start, results[name] = next_serial(), _padded(value)
            for axis in axes:
                if (size := value.shape[axis]) not in counts:
                    counts[size] = next(names)
                    results[counts[size]] = constant(size, INT64)
                    self._anchor(results[counts[size]], value, start)
                lengths.append((name, axis, counts[size]))
            self._anchor(results[name], value, start)
        needs = {capacity: next(names) for capacity in self.needs}
        results |= {name: self.needs[capacity] for capacity, name in needs.items()}
        finals, effects = self.close([*results.values(), *writes.values()], effects)
        return Finished(
            dict(zip(results, finals, strict=False)),
            dict(zip(writes, finals[len(results) :], strict=True)),
            effects,
            Padding(tuple(lengths), tuple(needs.items())),
        )

    def _anchor(self, made: Value, source: Value, start: int) -> None:
        """What was recorded since `start` follows `source` at once, which keeps regions short."""
        assert source.defining_op is not None
        pending = [made]
        while pending:
            if (op := pending.pop().defining_op) is not None and op.serial > start:
                self._anchors[op] = source.defining_op.serial
                pending += op.inputs

    def check(self, guard: Guard, message: str, error: str) -> None:
        left, right = constant(guard.left, INT64), constant(guard.right, INT64)
        holds = left.equals(right) if guard.relation == "==" else left <= right
        self.checks.append(build.check(holds, holds, error, bounds.without_data_names(message)))

    def common_size(self, first: Size, second: Size) -> Size:
        if not bounds.from_data(second):
            return second
        if not bounds.from_data(first) or guards.holds(first, "==", second):
            return first
        one, other = constant(first, INT64), constant(second, INT64)
        return bind(build.select(one.equals(1), other, one), sizes.maximum(first, second))

    def stretched(self, x: Value, axis: int, size: Size) -> Value:
        if guards.holds(x.shape[axis], "==", size):
            return x
        found = constant(x.shape[axis], INT64)
        fits = found.equals(1) | found.equals(constant(size, INT64))
        message = "operands whose sizes depend on the data could not be broadcast together"
        stride = build.check(found.differs(1).astype(INT64), fits, "ValueError", message)
        return build.take(x, build.iota(size) * stride, axis, checked=False)


def _padded(x: Value) -> Value:
    shape = tuple(map(bounds.capacity, x.shape))
    room = sizes.product(shape)
    elements = x.reshape([x.size])
    if not sizes.is_nonnegative(room - x.size):  # It is so, but the primitives need a proof.
        elements = build.narrow(elements, 0, 0, sizes.maximum(sizes.minimum(x.size, room), 0))
    return build.update_slice(build.full([room], 0, x.dtype), elements, [0]).reshape(shape)


def current() -> SizeScope | None:
    scope = guards.data_scope.get()
    assert scope is None or isinstance(scope, SizeScope)
    return scope


def _scope() -> SizeScope:
    if (scope := current()) is None:
        raise TraceError("a size that depends on the data can only be recorded in a function")
    return scope


def bind(number: Value, bound: Size) -> Size:
    """An int64 of rank 0, clamped to `[0, bound]`, as a size. Equal ones share their symbol."""
    if bound == 0:
        return 0
    # A loop may carry what an outer binding was made of, so only this scope's are shared.
    scope = _scope()
    for each in reversed(scope.bindings[-_RECENT:]):
        if same_value(each.number, number) and guards.holds(each.index.count, "==", bound + 1):
            return each.index.expr
    index = LoopIndex(f"{bounds.DATA_SIZE}{(serial := next_serial())}", count=bound + 1)
    scope.bindings.append(SizeBinding(serial, number, index, locations.current(BIND_SIZE)))
    return index.expr


def once(function: Callable[[Value], Value], x: Value) -> Value:
    """`function(x)`, or its earlier result. The passes find no common work across regions."""
    if (scope := current()) is None:
        return function(x)
    for earlier, operand, result in reversed(scope.made[-_RECENT:]):
        if earlier is function and same_value(operand, x):
            return result
    scope.made.append((function, x, result := function(x)))
    return result


def new_capacity() -> Size:
    """A size that the runtime chooses, and raises until `within` finds it large enough."""
    return sizes.symbol(f"{bounds.CAPACITY}{next(_scope().capacities)}")


def within(needed: Value, capacity: Size) -> Value:
    """`needed`, an int64 of rank 0. If it is above the capacity, the call starts again with more.

    Outside loops and branches one more try is enough. Inside, the capacity grows by a factor.
    """
    scope, symbol = _scope(), sizes.as_symbol(capacity)
    assert symbol is not None
    if scope.parent is None:
        scope.needs[symbol.name] = needed
    scope.checks.append(build.check(needed, needed <= capacity, CAPACITY_ERROR, symbol.name))
    return scope.checks[-1]


def unbounded(number: Value) -> Size:
    """`bind`, for a number that has no bound."""
    for each in reversed(_scope().bindings[-_RECENT:]):
        if (earlier := _checked_need(each.number)) is not None and same_value(earlier, number):
            return each.index.expr
    capacity = new_capacity()
    return bind(within(number, capacity), capacity)


def _checked_need(number: Value) -> Value | None:
    """What `within` was given, if this is its result."""
    for name in ("reshape", "check", "reshape"):
        if (op := number.defining_op) is None or op.name != name:
            return None
        if name == "check" and op.attributes["error"] != CAPACITY_ERROR:
            return None
        number = op.inputs[0]
    return number
