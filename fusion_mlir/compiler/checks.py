"""Run-time errors. Kernels mask a bad index and ignore a `check`; status results report both."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence

import attrs

from fusion_mlir.ir import bounds, control, dtypes, sizes
from fusion_mlir.ir.checks import checks_in, error_of, failure, is_checked
from fusion_mlir.ir.graph import Graph, ancestors
from fusion_mlir.ir.locations import AtLocation, Location
from fusion_mlir.ir.module import inline_calls
from fusion_mlir.ir.padding import CAPACITY_ERROR
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.runtime.buffers import STATUS_BITS


def checked_operations(graph: Graph) -> list[Operation]:
    return list(filter(is_checked, inline_calls(graph).walk()))


def error_message(op: Operation, location: Location | None = None) -> str:
    error, message = error_of(op)
    return f"{error}: " * (op.name == "check") + f"{message}\n  in {location or op.location}"


def error_messages(graph: Graph, *, folders: bool = True) -> list[str]:
    """The message for each checked operation, which names this graph's source lines.

    For the node of a model, which shows no source, it names the inputs that the check depends on.
    """
    graph = inline_calls(graph)
    checked = checked_operations(graph)
    messages = [
        error_message(op, None if folders else op.location.without_folder()) for op in checked
    ]
    if any(op.location.is_node for op in checked):
        sources = _sources(graph, {value: frozenset([name]) for name, value in graph.parameters})
        for n, (op, names) in enumerate(zip(checked, sources, strict=True)):
            if op.location.is_node and names:
                listed = ", ".join(repr(name) for name in graph.inputs if name in names)
                messages[n] += f", from the input{'s' * (len(names) > 1)} {listed}"
    return messages


def _sources(
    graph: Graph, names: dict[Value, frozenset[str]], of_sizes: frozenset[str] = frozenset()
) -> Iterator[frozenset[str]]:
    """For each checked operation, the inputs that its indices or its condition may depend on."""
    none = frozenset[str]()
    for op in graph.operations:
        read = [names.get(value, none) for value in op.inputs]
        every = none.union(
            *read, of_sizes if bounds.loop_indices(*(s.expr for s in op.symbols)) else none
        )
        if is_checked(op):
            yield read[1]
        for region in op.regions if op.is_control else ():
            # What is carried may come from any operand, and the rest is passed by position.
            count = len(op.result_types)
            passed = [every] * count + read[count:]
            inner = dict(zip(region.arguments, passed, strict=True))
            selector = control.selector(op)
            yield from _sources(
                region, inner, of_sizes | (none if selector is None else names.get(selector, none))
            )
        names.update(dict.fromkeys(op.outputs, every))


def dependencies(graph: Graph, *, guard_writes: bool) -> tuple[tuple[int, int], ...]:
    """For each output and write, two bit masks: the inputs and the checks that it depends on."""
    graph = inline_calls(graph)
    inputs = {value: 1 << n for n, (_, value) in enumerate(graph.parameters)}
    checks, count = dict[Value, int](), 0
    for op in graph.operations:
        outputs, own = op.outputs, len(checks_in(op))
        for bits, added in ((inputs, 0), (checks, ((1 << own) - 1) << count)):
            read = functools.reduce(operator.or_, [bits.get(x, 0) for x in op.inputs], added)
            bits.update(dict.fromkeys(outputs, read))
        count += own
    counts = graph.padding.counts
    given = [value for name, value in graph.results if name not in counts]
    given += [value for _, value in graph.writes]
    # Any check may prevent a write. One that nothing depends on is there for its error alone.
    needed = functools.reduce(operator.or_, [checks.get(v, 0) for v in given], 0)
    everywhere = ((1 << count) - 1) & ~(0 if guard_writes and graph.writes else needed)
    return tuple((inputs.get(v, 0), checks.get(v, 0) | everywhere) for v in given)


def capacities(graph: Graph) -> tuple[tuple[int, str], ...]:
    """The number of each check that a capacity is large enough, and that capacity's name."""
    given = sizes.symbols_of(*(size for _, value in graph.parameters for size in value.shape))
    free = {symbol.name for symbol in graph.symbols if symbol not in given}
    errors = enumerate(map(error_of, checked_operations(graph)))
    return tuple(
        (n, name) for n, (error, name) in errors if error == CAPACITY_ERROR and name in free
    )


def with_status(graph: Graph) -> Graph:
    """The graph with int32 results added, in which each checked operation has a bit."""
    words: dict[str, Value] = {}
    prefix = "status"
    while any(name.startswith(prefix) for name, _ in graph.results):
        prefix += "_"
    for number, op in enumerate(_checked_in_caller(graph.operations)):
        word, bit = divmod(number, STATUS_BITS)
        with AtLocation(op.location):
            flag, name = failure(op).astype(dtypes.INT32) << bit, f"{prefix}{word}"
            words[name] = words[name] | flag if bit else flag
    if not words:
        return graph
    return attrs.evolve(graph.extended(words.values()), results=(*graph.results, *words.items()))


def with_conditions(graph: Graph) -> tuple[Graph, list[Operation]]:
    """The graph with a result added for whether each `check` passes, and those operations."""
    found = [op for op in graph.operations if op.name == "check" and is_checked(op)]
    conditions = []
    for op in found:
        with AtLocation(op.location):
            is_reduced = op.inputs[1].shape == (1,)
            conditions.append(op.inputs[1] if is_reduced else (~failure(op)).reshape([1]))
    results = (*graph.results, *((f"check{n}", value) for n, value in enumerate(conditions)))
    return attrs.evolve(graph.extended(conditions), results=results), found


def with_checks_restored(graph: Graph, found: Sequence[Operation]) -> Graph:
    """Undoes `with_conditions` after the passes, so that `fused` text still has the checks."""
    count = len(graph.results) - len(found)
    restored = [
        attrs.evolve(op, inputs=(passed, passed), result_types=(passed.spec,))
        for op, (_, passed) in zip(found, graph.results[count:], strict=True)
    ]
    return attrs.evolve(
        graph, operations=(*graph.operations, *restored), results=graph.results[:count]
    )


def _checked_in_caller(operations: Iterable[Operation]) -> Iterator[Operation]:
    """The checked operations. One inside a kernel is repeated on the operands of its call."""
    for op in operations:
        if is_checked(op):
            yield op
        for kernel in () if op.is_control else op.regions:
            if checked_operations(kernel):
                repeated = ancestors(kernel.inline(op.inputs).values(), inputs=op.inputs)
                yield from _checked_in_caller(repeated)
