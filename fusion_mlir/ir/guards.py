"""Relations between sizes that cannot be proved while recording, and are checked at the call."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Protocol

import attrs

from fusion_mlir.errors import FusionError, ShapeError, TraceError
from fusion_mlir.ir import bounds, locations, sizes
from fusion_mlir.ir.sizes import Size

if TYPE_CHECKING:
    from fusion_mlir.ir.values import Value


@attrs.frozen(cache_hash=True)
class Guard:
    """`left == right` or `left <= right`."""

    left: Size
    relation: str = attrs.field(validator=attrs.validators.in_(("==", "<=")))
    right: Size
    # For the error at a call: the node of a model that needs it, and what its failure means.
    origin: str = attrs.field(default="", eq=False, repr=False)

    def verdict(self) -> bool | None:
        """True or False if that can be proved for all values of the symbols; otherwise None."""
        left, right = self.left, self.right
        if self.relation == "<=":
            if sizes.is_nonnegative(right - left):
                return True
            return False if sizes.is_less(right, left) else None
        if left == right:
            return True
        return False if sizes.is_less(left, right) or sizes.is_less(right, left) else None

    @property
    def varies(self) -> bool:
        """Whether it depends on the step of a loop."""
        return bool(bounds.loop_indices(self.left, self.right))

    def at_every_step(self) -> list[Guard]:
        """Guards without a loop index that imply this one."""
        if not self.varies:
            return [self]
        margin = self.right - self.left
        margins = (margin, -margin) if self.relation == "==" else (margin,)
        unproved = (each for each in margins if not sizes.is_nonnegative(each))
        found = (Guard(0, "<=", bounds.lower_bound(each), self.origin) for each in unproved)
        return [guard for guard in found if not guard.verdict()]

    def holds(self, values: Mapping[str, int]) -> bool:
        left, right = sizes.evaluate(self.left, values), sizes.evaluate(self.right, values)
        return left == right if self.relation == "==" else left <= right

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


@attrs.define
class Assumptions:
    """The guards collected during a trace. Under the JIT, `examples` has each symbol's value."""

    examples: Mapping[str, int] | None = None
    guards: dict[Guard, None] = attrs.Factory(dict)

    def admit(self, guard: Guard) -> bool:
        """Adds the guard, unless the examples break it."""
        needed = guard.at_every_step()
        if any(bounds.from_data(each.left, each.right) for each in needed):
            return False  # A capacity may have any value.
        if self.examples is not None and not all(each.holds(self.examples) for each in needed):
            return False
        self.guards.update(dict.fromkeys(needed))
        return True


_assumptions: contextvars.ContextVar[Assumptions | None] = contextvars.ContextVar(
    "assumptions", default=None
)


class DataScope(Protocol):
    """Records what sizes from data need in place of guards. See `data_sizes`."""

    def check(self, guard: Guard, message: str, error: str) -> None:
        """Raises the built-in `error` at run time unless the relation holds."""

    def note_unproved(self, guard: Guard) -> None:
        """Is told of a relation that a primitive needs, before the recording fails for it."""

    def common_size(self, first: Size, second: Size) -> Size:
        """What the two broadcast to."""

    def stretched(self, x: Value, axis: int, size: Size) -> Value:
        """`x`, broadcast along one axis, with a check that it can be."""


data_scope: contextvars.ContextVar[DataScope | None] = contextvars.ContextVar("sizes", default=None)


def scope_for(*found: Size) -> DataScope | None:
    """The scope that is being recorded, if any of these sizes depends on the data."""
    scope = data_scope.get()
    return scope if scope is not None and bounds.from_data(*found) else None


@contextlib.contextmanager
def assuming(examples: Mapping[str, int] | None = None) -> Iterator[Assumptions]:
    """Collects the guards of `require` and `decide`."""
    assumptions = Assumptions(examples)
    token = _assumptions.set(assumptions)
    try:
        yield assumptions
    finally:
        _assumptions.reset(token)


def _with_origin(guard: Guard, message: str) -> Guard:
    if (node := locations.current_node()) is None:
        return guard
    return attrs.evolve(guard, origin=f"in {node}: {bounds.without_data_names(message)}")


def require(
    left: Size, relation: str, right: Size, message: str, error: type[FusionError] = ShapeError
) -> None:
    """Raises `error` if the relation is false, and adds a guard if it cannot be proved.

    On sizes from data it adds a run-time check instead.
    """
    guard = Guard(left, relation, right)
    verdict = guard.verdict()
    guard = _with_origin(guard, message) if verdict is None else guard
    if verdict is None and (scope := scope_for(left, right)) is not None:
        if not holds(left, relation, right):
            scope.check(guard, message, error.__bases__[-1].__name__)
    elif verdict is None and (assumptions := _assumptions.get()) is not None:
        verdict = assumptions.admit(guard)
    if verdict is False:
        raise error(message)


def require_always(left: Size, relation: str, right: Size, message: str) -> None:
    """`require`, for a primitive: it runs even after a failed check, so no data may break this."""
    guard = Guard(left, relation, right)
    if guard.verdict() is not None or (scope := scope_for(left, right)) is None:
        return require(left, relation, right, message)
    assumptions = _assumptions.get() or Assumptions()
    guard = _with_origin(guard, message)
    needed = guard.at_every_step() if assumptions.examples is None else []
    is_likely = all(bounds.typical(each.right - each.left) >= 0 for each in needed)
    if not (is_likely and assumptions.admit(guard)):
        scope.note_unproved(guard)
        need = bounds.without_data_names(message).partition(", got ")[0]
        raise TraceError(
            "this is not supported on an array whose size depends on the data, since this cannot "
            f"be proved for all data: {need}; keep the full shape with np.where"
        )


def holds(left: Size, relation: str, right: Size) -> bool:
    """Whether the relation is proved, or can be guarded on the example sizes, which it then is."""
    guard, assumptions = Guard(left, relation, right), _assumptions.get()
    if (verdict := guard.verdict()) is not None:
        return verdict
    if assumptions is None or assumptions.examples is None:
        return not guard.at_every_step()
    return assumptions.admit(guard)


def is_assumed(left: Size, right: Size) -> bool:
    """Whether `left <= right` is one of the guards so far, or one of them with more slack."""
    assumed = (_assumptions.get() or Assumptions()).guards
    slacks = (right - left - (each.right - each.left) for each in assumed)
    return any(isinstance(slack, int) and slack >= 0 for slack in slacks)


def decide(left: Size, relation: str, right: Size) -> bool | None:
    """Whether the relation holds: proved, or else guarded on the example sizes; else None.

    In a loop the answer must be the same at every step.
    """
    guard = Guard(left, relation, right)
    verdict = guard.verdict()
    assumptions = _assumptions.get()
    if verdict is not None or assumptions is None or assumptions.examples is None:
        return verdict
    if assumptions.admit(guard):
        return True
    below = relation == "==" and assumptions.admit(Guard(left + 1, "<=", right))
    return False if below or assumptions.admit(Guard(right + 1, "<=", left)) else None


def decided(size: Size) -> Size:
    """`size`, with each min and max resolved by the example sizes, under a guard."""

    def atom(each: sizes.Atom) -> Size:
        if isinstance(each, sizes.Symbol):
            return each.expr
        function = (sizes.FUNCTIONS | {"min": smaller, "max": larger})[each.function]
        return function(decided(each.left), decided(each.right))

    terms = sizes.terms_of(size)
    return sizes.total(scale * sizes.product(map(atom, atoms)) for atoms, scale in terms)


def smaller(left: Size, right: Size) -> Size:
    """`sizes.minimum`, resolved under a guard if there are example sizes."""
    verdict = decide(left, "<=", right)
    return sizes.minimum(left, right) if verdict is None else left if verdict else right


def larger(left: Size, right: Size) -> Size:
    """`sizes.maximum`, resolved under a guard if there are example sizes."""
    verdict = decide(right, "<=", left)
    return sizes.maximum(left, right) if verdict is None else left if verdict else right


def fixed(size: Size) -> int | None:
    """`size` as an int, specialised to its example under a guard if need be; else None."""
    if isinstance(size, int):
        return size
    assumptions = _assumptions.get()
    is_open = bounds.loop_indices(size) or bounds.from_data(size)
    if assumptions is None or assumptions.examples is None or is_open:
        return None
    example = sizes.evaluate(size, assumptions.examples)
    assumptions.guards[Guard(size, "==", example)] = None
    return example
