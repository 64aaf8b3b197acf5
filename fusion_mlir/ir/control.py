"""Loops and branches: operations that run a region, and how one is recorded.

All four have one form. The operands are the carried values, then the captured ones, and the results
are the carried values at the end. A region takes every operand as a parameter, and `writes` the
carried ones. So it is a function that updates its arguments, which every pass already handles.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from fusion_mlir.errors import DTypeError, FormatError, ShapeError
from fusion_mlir.ir import build, dtypes, locations, values
from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.graph import Graph, ancestors, copy_operations
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.sizes import Expr, LoopIndex, Size, Symbol
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.substitution import substitute_sizes
from fusion_mlir.ir.values import BIND_SIZE, FOR, IF, WHILE, Operation, Value, constant

SUMMARIES = {
    FOR: "Runs its region for each `index` from 0 up to `count`. If `parallel`, in any order. "
    "With a `function`, it applies the function of that name to each entry of its captured stacks; "
    "a `while` in it may then be run for further steps, which must change no result.",
    WHILE: "As `for`, but only while the first carried value, a bool, holds.",
    IF: "Runs the first region if the first captured value, a bool, holds; else the second.",
    BIND_SIZE: "Runs its region once. `index` is the first captured value, an int64, clamped to "
    "`[0, count)`.",
}
ENDLESS = 1 << 62  # The count of a `while` that has no other limit.
MAX_NESTING = 24

_FLAG, _NUMBER = TensorSpec((), dtypes.BOOL), TensorSpec((), dtypes.INT64)


def carried(op: Operation) -> tuple[Value, ...]:
    return op.inputs[: len(op.result_types)]


def selector(op: Operation) -> Value | None:
    """The operand that decides what runs, unless it is carried."""
    return op.inputs[len(op.result_types)] if op.name in (IF, BIND_SIZE) else None


def has_control(graph: Graph) -> bool:
    return any(op.is_control for op in graph.operations)


def may_not_end(op: Operation) -> bool:
    """Whether it is or holds a `while` without a limit, and so must not be run speculatively."""
    inner = (each for region in op.regions for each in region.walk())
    return any(each.name == WHILE and each.attributes["count"] == ENDLESS for each in (op, *inner))


class Arm(NamedTuple):
    """One region as it was recorded, among the operations of the enclosing block."""

    start: int  # The serial before that of its first operation.
    parameters: Sequence[Value]  # What stood for the carried values.
    finals: Sequence[Value]
    effects: Sequence[Value] = ()  # Values that are needed only for their checks.


def close(
    name: str,
    initial: Sequence[Value],
    arms: Sequence[Arm],
    *,
    index: LoopIndex | None = None,
    selector: Value | None = None,
    location: Location | None = None,
    parallel: bool = False,
) -> tuple[Value, ...]:
    """Moves what each arm recorded into a region, and returns the results of the operation."""
    bodies = [_operations_of(arm) for arm in arms]
    captured = dict.fromkeys(() if selector is None else (selector,))
    for arm, body in zip(arms, bodies, strict=True):
        own = {*arm.parameters, *(value for op in body for value in op.outputs)}
        read = (*(value for op in body for value in op.inputs), *arm.finals)
        captured.update(dict.fromkeys(value for value in read if value not in own))
    operands = (*initial, *captured)
    regions = []
    for arm, body in zip(arms, bodies, strict=True):
        parameters = [Value(value.spec) for value in operands]
        pairs = list(zip((*arm.parameters, *captured), parameters, strict=True))
        mapping = dict(reversed(pairs))  # A value that is there twice means the first.
        copies = copy_operations(body, mapping)
        regions.append(region_of(parameters, copies, [mapping[value] for value in arm.finals]))
    given: dict[str, Any] = {} if index is None else {"index": index.name, "count": index.count}
    attributes = Attributes(given | ({"parallel": True} if parallel else {}))
    types = tuple(value.spec for value in initial)
    where = location or locations.current(name)
    return Operation(name, operands, types, attributes, where, tuple(regions)).outputs


def region_of(
    parameters: Sequence[Value], operations: Iterable[Operation], finals: Sequence[Value]
) -> Graph:
    def named(listed: Sequence[Value]) -> tuple[tuple[str, Value], ...]:
        return tuple((f"in{n}", value) for n, value in enumerate(listed))

    return Graph(named(parameters), (), tuple(operations), (), writes=named(finals))


def _operations_of(arm: Arm) -> list[Operation]:
    """Scalars stay outside, where the call supplies them."""
    found = ancestors([*arm.finals, *arm.effects], arm.start, arm.parameters)
    return [op for op in found if op.name != "scalar"]


def recorded_since(start: int, needed: Sequence[Value]) -> list[Operation]:
    """The operations after the serial `start` on which the values depend."""
    return _operations_of(Arm(start, (), needed))


def trace_arm(initial: Sequence[Value], body: Callable[..., Sequence[Value]]) -> Arm:
    """Records `body(*carried)`, which may also read any value from outside."""
    start, parameters = values.next_serial(), [Value(value.spec) for value in initial]
    pairs = list(zip(body(*parameters), initial, strict=True))
    for final, first in pairs:
        if final.dtype != first.dtype:
            raise DTypeError(f"a carried value changes from {first.dtype} to {final.dtype}")
    return Arm(start, parameters, [build.conform(final, first.shape) for final, first in pairs])


def arm_of(
    start: int, region: Graph, arguments: Sequence[Value], mapping: Mapping[Value, Value]
) -> Arm:
    """A region that has been inlined on `arguments` since `start`, with all of its checks."""
    finals = [mapping[value] for value in region.returned]
    return Arm(start, arguments[: len(finals)], finals, list(mapping.values()))


def new_index(count: Size) -> LoopIndex:
    """An index whose name no other has. `with_short_indices` renames it."""
    return LoopIndex(f"i.{values.next_serial()}", count=count)


def for_loop(
    count: Size, initial: Sequence[Value], body: Callable[..., Sequence[Value]]
) -> tuple[Value, ...]:
    """Repeats `carried = body(index, *carried)`. The index is a symbolic size."""
    index = new_index(count)
    return close(FOR, initial, [trace_arm(initial, lambda *x: body(index.expr, *x))], index=index)


def while_loop(
    initial: Sequence[Value], body: Callable[..., Sequence[Value]], count: Size = ENDLESS
) -> tuple[Value, ...]:
    """`for_loop`, which ends early once the first carried value is false."""
    index = new_index(count)
    return close(WHILE, initial, [trace_arm(initial, lambda *x: body(index.expr, *x))], index=index)


def map_stack(
    name: str, function: Callable[..., Sequence[Value]], stacks: Sequence[Value]
) -> tuple[Value, ...]:
    """Stacks the results of `function`, which is given an entry of each stack and reads no more.

    The loop has the function's name, and captures exactly the stacks, in order.
    """
    index, start = new_index(stacks[0].shape[0]), values.next_serial()
    captured = [Value(stack.spec) for stack in stacks]
    found = function(*(build.narrow(x, 0, index.expr, 1).reshape(x.shape[1:]) for x in captured))
    types = tuple(TensorSpec((index.count, *x.shape), x.dtype) for x in found)
    carried = [Value(spec) for spec in types]
    finals = [
        build.update_slice(stack, x.reshape((1, *x.shape)), (index.expr, *[0] * x.ndim))
        for stack, x in zip(carried, found, strict=True)
    ]
    region = region_of([*carried, *captured], ancestors(finals, start), finals)
    attributes = Attributes({"index": index.name, "count": index.count, "function": name})
    operands, where = (*map(unset, types), *stacks), locations.current(FOR)
    return Operation(FOR, operands, types, attributes, where, (region,)).outputs


def if_else(
    predicate: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
) -> tuple[Value, ...]:
    """The results of one function or of the other, which must have the same types."""
    start, first = values.next_serial(), then()
    initial = [unset(value.spec) for value in first]
    arms = [Arm(start, [Value(value.spec) for value in first], first)]
    return close(
        IF, initial, [*arms, trace_arm(initial, lambda *_: otherwise())], selector=predicate
    )


def bind_size(
    number: Value, bound: Size, initial: Sequence[Value], body: Callable[..., Sequence[Value]]
) -> tuple[Value, ...]:
    """`body(size, *initial)`, where the symbolic size is `number`, clamped to `[0, bound]`."""
    index = new_index(bound + 1)
    arm = trace_arm(initial, lambda *x: body(index.expr, *x))
    return close(BIND_SIZE, initial, [arm], index=index, selector=number)


def unset(spec: TensorSpec) -> Value:
    """The initial value of a result that every region overwrites."""
    return constant(0, spec.dtype).broadcast_to(spec.shape)


def reopen(
    op: Operation,
    inputs: Sequence[Value],
    body: Callable[[Graph, list[Value]], Arm],
    **changes: Any,
) -> tuple[Value, ...]:
    """Records the operation again. `body` records a region, given a value for each parameter."""
    count = len(op.result_types)
    arms = [
        body(region, [*(Value(value.spec) for value in inputs[:count]), *inputs[count:]])
        for region in op.regions
    ]
    settings: dict[str, Any] = {
        "name": op.name,
        "initial": inputs[:count],
        "index": op.index,
        "selector": None if selector(op) is None else inputs[count],
        "location": op.location,
        "parallel": "parallel" in op.attributes,
    }
    return close(arms=arms, **(settings | changes))


def with_index_bound(op: Operation) -> Operation:
    """For an operation from a file, where its index was read as a plain symbol."""
    _check_attributes(op)
    if (index := op.index) is None:
        return op
    plain = {Symbol(index.name): index.expr}
    return attrs.evolve(op, regions=tuple(substitute_sizes(each, plain) for each in op.regions))


def _check_attributes(op: Operation) -> None:
    given = dict(op.attributes)
    if op.name == FOR and given.get("parallel") is True:
        del given["parallel"]
    if op.name == FOR and type(given.get("function")) is str:
        del given["function"]
    wanted = [] if op.name == IF else ["count", "index"]
    if sorted(given) != wanted:
        raise FormatError(f"{op.name} takes the attributes {wanted}, not {sorted(given)}")
    if given and not (type(given["index"]) is str and type(given["count"]) in (int, Expr)):
        raise FormatError(f"the index of a {op.name} is a name, and its count is a size")
    if len(op.regions) != (count := 2 if op.name == IF else 1):
        raise FormatError(f"{op.name} has {count} region(s), not {len(op.regions)}")


def infer(op: Operation) -> list[TensorSpec]:
    """Checks the operation against its regions' signatures, and gives the types of its results."""
    operands, count = [value.spec for value in op.inputs], len(op.result_types)
    for region in op.regions:
        if region.weights or region.results or [*region.inputs.values()] != operands:
            raise ShapeError(f"a region of this {op.name} must take its operands, and only write")
        written = [(name, value.spec) for name, value in region.writes]
        if written != [*region.inputs.items()][:count]:
            raise ShapeError(f"a region of this {op.name} must write its first {count} parameters")
    deciding = {WHILE: (0, _FLAG), IF: (count, _FLAG), BIND_SIZE: (count, _NUMBER)}
    position, wanted = deciding.get(op.name, (0, None))
    if not count or (wanted is not None and operands[position : position + 1] != [wanted]):
        raise DTypeError(f"{op.name} carries at least one value, and is decided by {wanted}")
    return operands[:count]
