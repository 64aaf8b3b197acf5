"""Sizes that depend on data, such as the length of `x[mask]`, while they are being recorded.

Such a size is a symbol from the moment that it is bound. When the enclosing function or region
ends, all that was recorded since then becomes the region of a `bind_size`.
"""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from typing import NamedTuple

from fusion_mlir.errors import TraceError
from fusion_mlir.ir import checks, control, locations, sizes, values
from fusion_mlir.ir.graph import toposort
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.sizes import LoopIndex, Size
from fusion_mlir.ir.updates import BIJECTIVE_VIEWS, UPDATES, base_of
from fusion_mlir.ir.values import BIND_SIZE, Value


class _Binding(NamedTuple):
    start: int  # The serial before that of the first operation that may use it.
    number: Value
    index: LoopIndex
    location: Location


class SizeScope:
    """The sizes that one function or region binds. It is the current scope until it is left."""

    def __init__(self) -> None:
        self.parent, self.bindings = current.get(), list[_Binding]()
        current.set(self)

    def leave(self) -> None:
        current.set(self.parent)

    def close(
        self, finals: Sequence[Value], effects: Sequence[Value] = ()
    ) -> tuple[list[Value], list[Value]]:
        """The finals and the effects, as values that use none of this scope's sizes."""
        finals, effects = list(finals), list(effects)
        for binding in reversed(self.bindings):
            finals, effects = _enclosed(binding, finals, effects)
        return finals, effects


current: contextvars.ContextVar[SizeScope | None] = contextvars.ContextVar("sizes", default=None)


def bind(number: Value, bound: Size) -> Size:
    """An int64 of rank 0, clamped to `[0, bound]`, as a size."""
    scope, index = current.get(), control.new_index(bound + 1)
    assert scope is not None
    where = locations.current(BIND_SIZE)
    scope.bindings.append(_Binding(values.next_serial(), number, index, where))
    return index.expr


def _enclosed(
    binding: _Binding, finals: list[Value], effects: list[Value]
) -> tuple[list[Value], list[Value]]:
    def is_inside(value: Value) -> bool:
        op = value.defining_op
        return op is not None and op.serial > binding.start and op.name != "scalar"

    def initial(final: Value) -> Value | None:
        """The earlier array of which `final` is an update."""
        value = final
        while is_inside(value) and (op := value.defining_op) is not None:
            if not (op.is_control or op.name in (*UPDATES, *BIJECTIVE_VIEWS)):
                return None
            value = op.inputs[value.index] if op.is_control else base_of(op)
        return value if value.spec == final.spec and value.shape else None

    inner = list(dict.fromkeys(filter(is_inside, finals)))
    if any(binding.index in sizes.symbols_of(*value.shape) for value in inner):
        raise TraceError(
            "an array whose size depends on the data outlives its loop step or branch"
            f"\n  in {binding.location}"
        )
    needed = toposort([*inner, *effects])[0]
    later = [op for op in needed if op.serial > binding.start]
    if not any(binding.index in op.symbols for op in later):
        return finals, effects
    checked = [op.outputs[0] for op in later if checks.checks_in(op)]
    inner = inner or [values.constant(False, binding.number.dtype)]  # It is there for its checks.
    bases = list(map(initial, inner))
    pairs = list(zip(bases, inner, strict=True))
    parameters = [Value(final.spec) if base is None else base for base, final in pairs]
    operands = [control.unset(final.spec) if base is None else base for base, final in pairs]
    arm = control.Arm(binding.start, parameters, inner, checked)
    results = control.close(
        BIND_SIZE, operands, [arm], index=binding.index, selector=binding.number,
        location=binding.location,
    )  # fmt: skip
    replaced = dict(zip(inner, results, strict=True))
    earlier = (op for op in needed if op.serial < binding.start and checks.checks_in(op))
    kept = [op.outputs[0] for op in earlier]
    return [replaced.get(value, value) for value in finals], [*kept, results[0]]
