"""Sizes that depend on data, such as the length of `x[mask]`, while they are being recorded.

Such a size is a symbol from the moment that it is bound. When the enclosing function or region
ends, what uses it becomes the region of a `bind_size`. Every primitive must be valid at each value
up to its bound, so a relation that cannot be proved is checked on the data, beside operations that
are harmless where it fails.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from fusion_mlir.errors import TraceError
from fusion_mlir.ir import bounds, build, guards, locations, size_regions, sizes
from fusion_mlir.ir.dtypes import INT64
from fusion_mlir.ir.equivalence import same_value
from fusion_mlir.ir.graph import ancestors, toposort
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.padding import CAPACITY_ERROR, Padding
from fusion_mlir.ir.size_regions import SizeBinding
from fusion_mlir.ir.sizes import LoopIndex, Size, Symbol
from fusion_mlir.ir.substitution import substitute_guard
from fusion_mlir.ir.values import BIND_SIZE, Operation, Value, constant, elementwise, next_serial

_RECENT = 32  # How many bindings are searched for one of the same number.
_LARGE_SIZE = 4096  # What a symbolic size is taken to be when memory is at stake.
_FEW_ELEMENTS = 1 << 20
_MAX_MINIMUM = 1 << 14


class Finished(NamedTuple):
    """What `collect` takes of a function."""

    results: dict[str, Value]
    writes: dict[str, Value]
    effects: list[Value]
    padding: Padding


@attrs.define
class Minimums:
    """Lower bounds of sizes from data, by the order in which the sizes are bound.

    A convolution, for one, is not valid at every size from 0. When recording fails for that, a
    bound is raised here. The next recording checks it, and binds only the excess over it.
    """

    least: dict[int, int] = attrs.Factory(dict)
    were_raised: bool = False

    def raise_by(self, position: int, amount: int) -> None:
        if not self.were_raised:  # The sizes that follow may be others next time.
            earlier = {n: least for n, least in self.least.items() if n < position}
            self.least = earlier | {position: self.least.get(position, 0) + amount}
            self.were_raised = True


class SizeScope:
    """The sizes that one function or region binds. It is the current scope until it is left."""

    def __init__(self, minimums: Minimums | None = None) -> None:
        self.parent, self.start = current(), next_serial()
        self.minimums: Minimums | None = minimums if self.parent is None else self.parent.minimums
        self.every_size: list[Symbol] = [] if self.parent is None else self.parent.every_size
        self.own: list[tuple[Value, Size, Size]] = []  # What `bind` took, and what it gave.
        self.bindings: list[SizeBinding] = []
        self.checks: list[Value] = []  # Of relations between sizes. Nothing reads them.
        self._needs: dict[str, Value] = {}  # How large each capacity has to be.
        self._capacities: Iterator[int] = itertools.count()
        if self.parent is not None:
            self._capacities = self.parent._capacities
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
        self._limit_products([*finals, *effects])
        return self._enclosed(finals, effects)

    def _enclosed(
        self, finals: Sequence[Value], effects: Sequence[Value]
    ) -> tuple[list[Value], list[Value]]:
        effects = [*effects, *self.checks]
        if not self.bindings:
            return list(finals), effects
        return size_regions.enclose(self.start, self.bindings, finals, effects, self._anchors)

    def _limit_products(self, roots: Sequence[Value]) -> dict[Symbol, Size]:
        """Gives a capacity to each size whose bound would waste memory, as in `s[:, None] - s`.

        It returns each size in terms of the new bounds.
        """
        limited: dict[Symbol, Size] = {}
        wasteful = _wasteful(ancestors(roots, self.start)) if self.bindings else ()
        for position, binding in enumerate(self.bindings):
            bound = sizes.substitute(binding.index.count - 1, limited)
            if binding.index in wasteful and not bounds.from_data(bounds.capacity(bound)):
                start, capacity = next_serial(), self.new_capacity()
                with AtLocation(binding.location):
                    needed = elementwise("min", binding.number, binding.index.count - 1)
                    number = self.within(needed, capacity)
                self._anchor(number, binding.serial - 1, start)
                bound = sizes.minimum(bound, capacity)
                count = sizes.minimum(binding.index.count - 1, capacity) + 1
                limit = attrs.evolve(binding.index, count=count)
                self.bindings[position] = attrs.evolve(binding, number=number, limit=limit)
            limited[binding.index] = attrs.evolve(binding.index, count=bound + 1).expr
        return limited

    def new_capacity(self) -> Size:
        return sizes.symbol(f"{bounds.CAPACITY}{next(self._capacities)}")

    def within(self, needed: Value, capacity: Size) -> Value:
        symbol = sizes.as_symbol(capacity)
        assert symbol is not None
        if self.parent is None:
            self._needs[symbol.name] = needed
        self.checks.append(build.check(needed, needed <= capacity, CAPACITY_ERROR, symbol.name))
        return self.checks[-1]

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
        limited = self._limit_products([*outputs.values(), *writes.values(), *effects])
        for name, value in outputs.items():
            axes = [axis for axis, size in enumerate(value.shape) if bounds.from_data(size)]
            if not axes or (op := value.defining_op) is None:
                continue
            greatest = [bounds.capacity(sizes.substitute(size, limited)) for size in value.shape]
            start, results[name] = next_serial(), _padded(value, greatest)
            for axis in axes:
                if (size := value.shape[axis]) not in counts:
                    counts[size] = next(names)
                    results[counts[size]] = constant(size, INT64)
                    self._anchor(results[counts[size]], op.serial, start)
                lengths.append((name, axis, counts[size]))
            self._anchor(results[name], op.serial, start)
        needs = {capacity: next(names) for capacity in self._needs}
        results |= {name: self._needs[capacity] for capacity, name in needs.items()}
        finals, effects = self._enclosed([*results.values(), *writes.values()], effects)
        return Finished(
            dict(zip(results, finals, strict=False)),
            dict(zip(writes, finals[len(results) :], strict=True)),
            effects,
            Padding(tuple(lengths), tuple(needs.items())),
        )

    def _anchor(self, made: Value, serial: int, start: int) -> None:
        """What was recorded for `made` since `start` moves up, to follow that serial."""
        self._anchors |= dict.fromkeys(ancestors([made], start), serial)

    def check(self, guard: Guard, message: str, error: str) -> None:
        left, right = constant(guard.left, INT64), constant(guard.right, INT64)
        holds = left.equals(right) if guard.relation == "==" else left <= right
        self.checks.append(build.check(holds, holds, error, bounds.without_data_names(message)))

    def note_unproved(self, guard: Guard) -> None:
        """Raises the minimum of a size of this scope, past the values that surely break `guard`."""
        if self.minimums is None:
            return
        used = sizes.symbols_of(guard.left, guard.right) & {each.index for each in self.bindings}
        for position, symbol in enumerate(self.every_size):
            if symbol in used:
                tried = (substitute_guard(guard, {symbol: n}) for n in range(_MAX_MINIMUM))
                if amount := next((n for n, g in enumerate(tried) if g.verdict() is not False), 0):
                    self.minimums.raise_by(position, amount)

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


def _wasteful(operations: Collection[Operation]) -> set[Symbol]:
    """The sizes of the arrays that at their bounds are far larger than any of a known size."""
    inner = (each for op in operations for region in op.regions for each in region.walk())
    found = {value.size for op in (*operations, *inner) for value in (*op.inputs, *op.outputs)}

    def elements(size: Size) -> int:
        size = bounds.capacity(size)
        return sizes.evaluate(size, {each.name: _LARGE_SIZE for each in sizes.symbols_of(size)})

    largest = max((elements(size) for size in found if not bounds.from_data(size)), default=0)
    most = max(16 * largest, _FEW_ELEMENTS)
    return set(sizes.symbols_of(*(size for size in found if elements(size) > most)))


def _padded(x: Value, shape: Sequence[Size]) -> Value:
    room = sizes.product(shape)
    elements = x.reshape([x.size])
    if not sizes.is_nonnegative(room - x.size):  # It is so, but the primitives need a proof.
        elements = build.narrow(elements, 0, 0, sizes.maximum(sizes.minimum(x.size, room), 0))
    # With the result's own shape, the zeros are what the region carries and updates in place.
    zeros = build.full(shape, 0, x.dtype).reshape([room])
    return build.update_slice(zeros, elements, [0]).reshape(shape)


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
    for earlier, earlier_bound, size in reversed(scope.own[-_RECENT:]):
        if same_value(earlier, number) and guards.holds(earlier_bound, "==", bound):
            return size
    least = 0 if scope.minimums is None else scope.minimums.least.get(len(scope.every_size), 0)
    excess = number
    if least:
        message = f"a size that depends on the data must be at least {least}, for a later operation"
        excess = build.check(number, number >= least, "ValueError", message) - least
    count = sizes.maximum(bound - least, 0) + 1 if least else bound + 1
    index = LoopIndex(f"{bounds.DATA_SIZE}{(serial := next_serial())}", count=count)
    scope.bindings.append(SizeBinding(serial, excess, index, locations.current(BIND_SIZE)))
    scope.own.append((number, bound, index.expr + least))
    scope.every_size.append(index)
    return index.expr + least


def numbers_behind(values: Iterable[Value]) -> list[Value]:
    """What was bound to give the sizes that these values use."""
    used = set[Symbol]().union(*(op.symbols for op in toposort(values)[0]))
    numbers, scope = [], current()
    while scope is not None:
        numbers += [each.number for each in scope.bindings if each.index in used]
        scope = scope.parent
    return numbers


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
    return _scope().new_capacity()


def within(needed: Value, capacity: Size) -> Value:
    """`needed`, an int64 of rank 0. If it is above the capacity, the call starts again with more.

    Outside loops and branches one more try is enough. Inside, the capacity grows by a factor.
    """
    return _scope().within(needed, capacity)


def unbounded(number: Value) -> Size:
    """`bind`, for a number that has no bound."""
    for checked, _, size in reversed(_scope().own[-_RECENT:]):
        if (earlier := _checked_need(checked)) is not None and same_value(earlier, number):
            return size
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
