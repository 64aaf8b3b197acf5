"""`fm.record`: the Graph of a function, for inspection or for compiling ahead of time."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from fusion_mlir.errors import DTypeError, TraceError
from fusion_mlir.ir import build, checks, guards, pytree, sizes, values
from fusion_mlir.ir.data_sizes import SizeScope
from fusion_mlir.ir.graph import Graph, collect, toposort
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.substitution import with_short_indices
from fusion_mlir.ir.values import Value
from fusion_mlir.runtime.devices import get_device
from fusion_mlir.tensor.masked import Masked
from fusion_mlir.tensor.tensor import Tensor, as_value
from fusion_mlir.tracing import numbers, running
from fusion_mlir.tracing.apparent_types import apparent_type
from fusion_mlir.tracing.attempts import TraceOptions
from fusion_mlir.tracing.containers import opened
from fusion_mlir.tracing.history import ShapeProfile
from fusion_mlir.tracing.trace import Trace


def record(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """Records `function`, jitted or not, on a TensorSpec or an example array for each input.

    Other arguments, and whatever the function captures, become constants.
    """
    if not callable(function):
        raise DTypeError(f"record takes a function, not {type(function).__name__}")
    named = _name_arguments(function, args, kwargs)
    examples: dict[str, Any] = {}
    arguments = [[n, pytree.flatten(value, n, _is_input, examples)] for n, value in named.items()]
    inputs = {name: build.placeholder(TensorSpec(x.shape, x.dtype)) for name, x in examples.items()}

    def run(trace: Trace) -> Graph:
        remaining = iter(inputs.items())

        def stand_in(leaf: Any, path: str) -> Any:
            if not _is_input(leaf):
                return trace.adopt(leaf, path)
            name, value = next(remaining)
            example = leaf if isinstance(leaf, Tensor) else np.empty(0)
            return trace.arrays.add(example, name, name, value)

        with guards.assuming() as assumptions, SizeScope() as scope:
            given = {name: _with_stand_ins(x, name, stand_in) for name, x in named.items()}
            keywords = {name: given[name] for name in kwargs}
            traced = trace.adopt(function, getattr(function, "__name__", type(function).__name__))
            result = opened(traced(*list(given.values())[: len(args)], **keywords))
            writes = _writes(trace, inputs)
            finals = {id(tensor): value for tensor, value in writes.values()}
            results: dict[str, Any] = {}
            returned = pytree.flatten_results(_checked(result, trace), _is_output, results)
            outputs = {name: _as_output(value, trace, finals) for name, value in results.items()}
            taken = [s.name for x in inputs.values() for s in sizes.symbols_of(*x.shape)]
            trace.flow.require_innermost(None)
            recorded = toposort(trace.values)[0]
            effects = [op.outputs[0] for op in recorded if checks.checks_in(op)]
            written = {name: value for name, (_, value) in writes.items()}
            finished = scope.finish(outputs, written, effects, taken=taken)
        if not outputs and not writes:
            raise TraceError(
                "the function returns and writes no array, so there is nothing to record"
            )
        graph = collect(
            inputs,
            finished.results,
            writes=finished.writes,
            effects=finished.effects,
            padding=finished.padding,
            weight_names={slot.initial: slot.label for slot in trace.arrays.slots},
            assumed=assumptions.guards,
            structure={"arguments": arguments, "results": returned},
        )
        return with_short_indices(graph)

    options = TraceOptions(get_device(None), frozen=True)
    trace, graph = running.attempt(function, options, ShapeProfile(), run)
    trace.close()
    if isinstance(graph, BaseException):
        raise running.as_error(graph, "record")
    return attrs.evolve(graph, constants={n: _array(d) for n, d in graph.constants.items()})


def _with_stand_ins(value: Any, path: str, stand_in: Callable[[Any, str], Any]) -> Any:
    """An argument that holds no input is adopted whole, so that the function gets a copy."""
    if not any(map(_is_input, pytree.leaves(value))):
        return stand_in(value, path)
    items = pytree.children(value)
    if items is None:
        return stand_in(value, path)
    made = [_with_stand_ins(item, f"{path}.{key}", stand_in) for key, item in items]
    if isinstance(value, dict):
        return dict(zip(value, made, strict=True))
    return (
        stand_in(type(value), path)._make(made) if hasattr(value, "_fields") else type(value)(made)
    )


def _name_arguments(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The positional arguments first, then the keywords in the order of the parameters."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        signature = inspect.signature(lambda *args, **kwargs: None)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise DTypeError(f"cannot record {getattr(function, '__name__', 'it')}: {error}") from None
    parameters = signature.parameters.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "")
    names += [f"{rest}.{position}" for position in range(len(args) - len(names))]
    in_order = {name: kwargs[name] for name in signature.parameters if name in kwargs}
    return {**dict(zip(names, args, strict=False)), **in_order, **kwargs}


def _is_input(value: Any) -> bool:
    return isinstance(value, TensorSpec | np.ndarray | Tensor | Masked)


def _is_output(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic | Tensor | numbers.Traced)
    return is_array or hasattr(type(value), "__fusion_tensor__")


def _as_output(value: Any, trace: Trace, finals: Mapping[int, Value]) -> Any:
    """`finals` has the final value of each written input, by the id of its stand-in."""
    if id(value) in finals:
        return finals[id(value)]
    if isinstance(value, numbers.TracedNumber):
        return value.__fusion_number__(np.dtype(value.python_type))
    if isinstance(value, np.ndarray | np.generic):
        return build.weight(np.array(value))
    return _distinct(as_value(value, trace.arrays.device), finals.values())


def _distinct(value: Value, finals: Iterable[Value]) -> Value:
    """An output that is the very value of a write is that input, so a copy must differ from it."""
    is_taken = any(value is final for final in finals)
    return values.record("reshape", value, shape=value.shape) if is_taken else value


def _checked(result: Any, trace: Trace) -> Any:
    """`result`, if an artifact can give all of it back."""

    def leaf(value: Any, _: str) -> Any:
        is_text = isinstance(value, str) and len(trace.deferred_text.split(value)) == 1
        if (
            _is_output(value)
            or is_text
            or value is None
            or isinstance(value, int | float | complex)
        ):
            return value
        raise TraceError(
            f"a recorded function cannot return a {apparent_type(value).__name__}; "
            "use arrays, tuples, lists and dicts"
        )

    return pytree.map_leaves(leaf, result)


def _writes(trace: Trace, inputs: Mapping[str, Value]) -> dict[str, tuple[Tensor, Value]]:
    """The stand-in and final value of each written input. Writes to anything else are refused."""
    names = {value: name for name, value in inputs.items()}
    written = [slot for slot in trace.arrays.slots if slot.is_written]
    changed = [slot.label for slot in written if slot.initial not in names]
    for mirror, changes in trace.changes().items():
        stored = pytree.leaves([change[1:] for change in changes])
        changed += [mirror.label] * any(type(value) is Tensor for value in stored)
    if changed:
        raise TraceError(
            f"the function writes to {changed[0]}, which a recorded graph cannot do; "
            "pass that array as an argument, or write to a copy"
        )
    writes: dict[str, tuple[Tensor, Value]] = {}
    for slot in written:
        final = _distinct(slot.tensor._cell.value, (value for _, value in writes.values()))
        writes[names[slot.initial]] = slot.tensor, final
    return writes


def _array(data: Any) -> Any:
    return data if isinstance(data, np.ndarray) else data.snapshot()
