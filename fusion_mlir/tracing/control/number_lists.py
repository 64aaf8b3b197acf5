"""Lets a loop take a long list of Python's numbers, or of tuples of them, from arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusion_mlir.errors import TraceError
from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.ir.sizes import Size
from fusion_mlir.tensor.tensor import Tensor, public_size
from fusion_mlir.tracing import containers, context, host, library, numbers

_LARGEST = (1 << 63) - 1


def item_reader(sequence: Sequence[Any]) -> Callable[[Size], Any] | None:
    """Gives the item at a symbolic step. None if the items are of other or of mixed kinds."""
    items = list(sequence)
    has_tuples = all(type(item) is tuple and len(item) == len(items[0]) for item in items)
    columns = [
        _as_array(column) for column in (zip(*items, strict=True) if has_tuples else [items])
    ]
    if any(column is None for column in columns):
        return None

    def item(step: Size) -> Any:
        now = list(sequence)
        if len(now) != len(items) or any(map(operator.is_not, now, items)):
            raise TraceError("it changes the list that it takes its items from")
        if isinstance(step, int):
            return items[step]
        parts = tuple(element(column, step) for column in columns if column is not None)
        return parts if has_tuples else parts[0]

    return item


def looked_up(table: Any, key: Any) -> Any:
    """`table[key]`, where the data may choose an item of a list of numbers or of tuples of them."""
    is_traced = numbers.is_graph_only(key) or (type(key) is Tensor and key._scalar)
    is_listed = containers.real_type(table) in (list, tuple) and not containers.is_buffered(table)
    if not (is_traced and is_listed and context.current().options.choices):
        return table[key]
    is_integer = key.dtype.kind in "iu" if type(key) is Tensor else key.python_type is int
    items = list(table)
    has_tuples = all(type(item) is tuple and len(item) == len(items[0]) for item in items)
    columns = list(zip(*items, strict=True)) if has_tuples else [items]
    is_uniform = all({*map(arguments.weak_type, x)} in ({int}, {float}) for x in columns)
    if not (is_integer and columns and is_uniform):
        return table[key]
    parts = tuple(numbers.of_element(library.call(np.array, [list(x)], {})[key]) for x in columns)
    return parts if has_tuples else parts[0]


def element(array: Tensor, step: Size) -> Any:
    return numbers.of_element(array[public_size(step)])


def _as_array(column: Sequence[Any]) -> Tensor | None:
    """An input that each call makes from the numbers."""
    kinds = set(map(arguments.weak_type, column))
    if kinds not in ({int}, {float}) or {*map(type, column)} - {int, float, numbers.HostNumber}:
        return None
    trace, [kind] = context.current(), kinds
    program = trace.program

    def leaf(x: Any) -> tuple[str, Any]:
        return (
            (x.variable, x.example) if type(x) is numbers.HostNumber else (program.constant(x), x)
        )

    text, examples = host.spell(tuple(column), leaf)
    variable = program.let(text, examples)
    if kind is int:
        if max(map(abs, examples)) > _LARGEST:
            return None
        program.guard(f"max(map(abs, {variable})) <= {_LARGEST}", "a list holds a huge integer")
    expression = program.call(np.array, variable, program.constant(kind))
    array: Tensor = trace.read(expression, np.array(examples, kind), "a list of numbers")
    return array
