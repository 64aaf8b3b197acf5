"""The built-ins of traced code. Most are Python's own; these few would see through a stand-in."""

from __future__ import annotations

import builtins
import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.ir import guards, pytree
from fusion_mlir.tensor.masked import Masked
from fusion_mlir.tensor.tensor import Tensor, public_size
from fusion_mlir.tracing import bytecode, classes, containers, context, numbers, opaque
from fusion_mlir.tracing.apparent_types import (
    apparent_type,
    class_stand_in,
    is_instance,
    is_subclass,
)
from fusion_mlir.tracing.attempts import NotCompiled
from fusion_mlir.tracing.context import ABSENT, Origin, is_a
from fusion_mlir.tracing.control import heap, iterables, statements
from fusion_mlir.tracing.control.conditions import selected, truth
from fusion_mlir.tracing.control.loops import Loop
from fusion_mlir.tracing.control.rewriting import STATEMENTS
from fusion_mlir.tracing.sequences import Indices

# What has the attributes of its apparent type, whatever attributes the stand-in has.
_VALUES = (Tensor, Masked, numbers.Traced, Indices)
_SUMMANDS = (int, float, numbers.HostNumber, numbers.Deferred)
_ADDRESS_HASHES = (object.__hash__, None)


class Builtins(dict[str, Any]):
    def __init__(self) -> None:
        super().__init__(__import__=_import, __build_class__=_build_class)
        self[STATEMENTS] = statements

    def __missing__(self, name: str) -> Any:
        trace = context.current()
        held = trace.program.let(trace.program.constant(vars(builtins)), vars(builtins))
        return containers.namespace(trace, Origin(vars(builtins), held, "builtins"), "")[name]


def _import(name: str, scope: Any = None, *args: Any, **kwargs: Any) -> Any:
    trace, mirrors = context.current(), context.mirrors_of(scope)
    module = trace.outside(__import__, name, mirrors[0].real if mirrors else scope, *args, **kwargs)
    # NumPy's C code, too, imports its helpers through the built-ins of the running frame.
    is_statement = bytecode.running(sys._getframe(1)).opname == "IMPORT_NAME"
    return trace.adopt(module, module.__name__) if is_statement else module


def _build_class(*args: Any, **kwargs: Any) -> Any:
    made = builtins.__build_class__(*args, **kwargs)
    context.current().made_classes.append(made)
    return made


def _length(value: Any) -> Any:
    if is_a(value, Indices):
        return value.length()
    if type(value) is containers.LAZY[list]:
        return containers.mirror_of(value).length()
    return value.shape[0] if type(value) in (Tensor, Masked) and value.ndim else len(value)


def _fold(items: Any, combine: Callable[[Any, Any], Any], start: Any = ABSENT) -> Any:
    """`functools.reduce` as a loop of the graph, or ABSENT if the items are few or not counted."""
    steps = iterables.steps_of(items) if context.current().options.control else None
    if steps is None or steps.is_short:
        return ABSENT
    if start is ABSENT:
        if steps.holds:
            return ABSENT
        numbers.require(public_size(steps.length) > 0, ValueError, "the iterable is empty")
        start = items[0]
    frame, result = bytecode.caller(), heap.variable(types.CellType(start))
    place = frame.f_code.co_filename, frame.f_lineno, -frame.f_lasti
    for item in Loop(place, list, {result: "fm.result"}, iterable=items).run():
        result.set(combine(result.get(), item))
    return result.get()


def _extreme(builtin: Any, beats: Any, /, *args: Any, **options: Any) -> Any:
    """`max` or `min`, where which item wins may be known only to the graph."""
    if options or not args:
        return builtin(*args, **options)

    def better(best: Any, item: Any) -> Any:
        kinds = {type(best), type(item)}
        if kinds <= {int, numbers.TracedSize} and any(map(numbers.is_step_dependent, (best, item))):
            choose = guards.larger if builtin is max else guards.smaller
            return public_size(choose(arguments.size(best), arguments.size(item)))
        wins = beats(item, best)
        is_traced = numbers.is_graph_only(wins) or (type(wins) is Tensor and wins._scalar)
        return selected(truth(wins), item, best) if is_traced else item if wins else best

    is_counted = len(args) == 1 and (type(args[0]) is Tensor or containers.is_buffered(args[0]))
    if is_counted and (found := _fold(args[0], better)) is not ABSENT:
        return found
    items = list(args[0] if len(args) == 1 else args)
    is_later = numbers.Deferred in map(type, items) and not context.current().is_in_region
    is_later &= not any(type(item) is Tensor or numbers.is_step_dependent(item) for item in items)
    if is_later and len(items) > 1 and len({*map(apparent_type, items)}) == 1:
        result = numbers.apply(builtin, *items)
        result.recipe = lambda: functools.reduce(better, map(numbers.in_graph, items))
        return result
    return functools.reduce(better, items) if items else builtin(items)


def _has_attribute(value: Any, name: str) -> bool:
    if is_a(value, _VALUES):
        return hasattr(apparent_type(value), name)
    if type(value) is opaque.Opaque and hasattr(apparent_type(value), name):
        return True
    return hasattr(value, name)


def _get_attribute(value: Any, name: str, default: Any = ABSENT) -> Any:
    if name == "__class__":
        return class_stand_in(apparent_type(value))
    if default is ABSENT or is_a(value, _VALUES):
        is_absent = default is not ABSENT and not _has_attribute(value, name)
        return default if is_absent else getattr(value, name)
    return getattr(value, name, default)


def _is_callable(value: Any) -> bool:
    origin = context.current().origins.get(id(value))
    return callable(value if origin is None else origin.real)


def _identity(value: Any) -> Any:
    trace = context.current()
    if (origin := trace.origins.get(id(value))) is None:
        return id(value)
    return trace.read(f"id({origin.variable})", id(origin.real), f"id({origin.label})")


def _hash(value: Any) -> int:
    """Frozen dataclasses call this. A copy's address is not that of the real object."""
    for leaf in pytree.leaves(value):
        kind = apparent_type(leaf)
        is_constant = opaque.is_constant(leaf) or classes.is_plain_enum(kind)
        if context.real_class(kind).__hash__ in _ADDRESS_HASHES and not is_constant:
            raise NotCompiled(f"it hashes the address of a {kind.__name__}")
    return hash(value)


def _sum(iterable: Any, /, start: Any = 0) -> Any:
    """From Python 3.12 a sum of floats is compensated, which adding stand-ins would not be."""
    if (total := _fold(iterable, operator.add, start)) is not ABSENT:
        return total
    if type(start) not in _SUMMANDS:
        return sum(iterable, start)
    items, rest = [start], iter(iterable)
    for item in rest:
        items.append(item)
        if type(item) not in _SUMMANDS:
            return sum(itertools.chain(items[1:], rest), start)
    total = sum(items[1:], start)
    if apparent_type(total) is not float:
        return total
    compensated = numbers.apply(_sum_of, *items) if is_a(total, numbers.Traced) else total
    if type(compensated) is numbers.Deferred:
        compensated.value = total.value
    return compensated


def _sum_of(start: Any, *items: Any) -> Any:
    return sum(items, start)


def _power(base: Any, exp: Any, mod: Any = None) -> Any:
    return base**exp if mod is None else pow(*numbers.concrete((base, exp, mod)))


REPLACEMENTS: dict[Any, Any] = {
    callable: _is_callable,
    getattr: _get_attribute,
    hasattr: _has_attribute,
    hash: _hash,
    id: _identity,
    isinstance: is_instance,
    issubclass: is_subclass,
    len: _length,
    max: functools.partial(_extreme, max, operator.gt),
    min: functools.partial(_extreme, min, operator.lt),
    pow: _power,
    sum: _sum,
}
