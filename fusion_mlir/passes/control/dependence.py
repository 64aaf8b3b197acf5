"""Dependence analysis: proves that no step of a loop touches an element that another writes."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from fusion_mlir.ir import sizes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.primitives import VIEWS
from fusion_mlir.ir.sizes import LoopIndex, Size, Symbol
from fusion_mlir.ir.updates import UPDATES, base_of, versions_of
from fusion_mlir.ir.values import Value
from fusion_mlir.kernels import indices
from fusion_mlir.kernels.indices import Index

_MAX_PAIRS = 2000


class _Access(NamedTuple):
    element: Index  # Any one element, in terms of loop indices and of variables with extents.
    is_write: bool


def has_independent_steps(region: Graph, index: LoopIndex) -> bool:
    """`region` has flat updates, as `inline_flat` gives them."""
    inner = {op.index for op in region.walk() if op.index is not None}
    gap = LoopIndex(f"{index.name}'gap", count=index.count - index.expr - 1)
    for position in range(len(region.writes)):
        accesses = list(dict.fromkeys(_accesses(region, position)))
        if sum(each.is_write for each in accesses) * len(accesses) > _MAX_PAIRS:
            return False
        later = [_at_step(each, index, index.expr + 1 + gap.expr, inner) for each in accesses]
        for first, second in itertools.product(accesses, later):
            pairs = zip(first.element, second.element, strict=True)
            if (first.is_write or second.is_write) and not any(
                sizes.is_less(a, b) or sizes.is_less(b, a) for a, b in pairs
            ):
                return False
    return True


def _anywhere(value: Value) -> Index:
    return indices.index_of(indices.variables_for(value.shape))


def _accesses(region: Graph, position: int) -> Iterator[_Access]:
    """Those to one parameter of the region, in its loops and branches too."""
    array, finals = region.arguments[position], region.returned
    chain = versions_of(finals[position], array) if position < len(finals) else []
    if chain is None or any(v.defining_op and v.defining_op.name == "permute" for v in chain):
        yield _Access(_anywhere(array), is_write=True)
        return
    versions, views = set(chain), {array, *chain}

    def located(view: Value, index: Index) -> Index:
        while (op := view.defining_op) is not None:
            if op.name in VIEWS:
                view, index = op.inputs[0], indices.sources(op, index)[0].index
            else:
                view = op.inputs[view.index] if op.is_control else base_of(op)
        return index

    for op in region.operations:
        for number, operand in enumerate(op.inputs):
            if operand not in views:
                continue
            if op.name in VIEWS:
                views.add(op.outputs[0])
            elif op.is_control and (number >= len(op.outputs) or op.outputs[number] in versions):
                for index, is_write in (x for each in op.regions for x in _accesses(each, number)):
                    yield _Access(located(operand, index), is_write)
                if number == len(op.outputs) and operand.size == 1:  # It may be the selector.
                    yield _Access(located(operand, _anywhere(operand)), is_write=False)
            elif op.name in UPDATES and op.outputs[0] in versions and operand is base_of(op):
                given, index = op.attributes, _anywhere(operand)
                if "starts" in given:
                    index = indices.sliced(_anywhere(op.inputs[1]), given["starts"], given["steps"])
                yield _Access(located(operand, index), is_write=True)
            else:
                is_write = not versions.isdisjoint(op.outputs) and op.name == "bitcast"
                yield _Access(located(operand, _anywhere(operand)), is_write)
    for number, final in enumerate(finals):
        if final in views and number != position:
            yield _Access(located(final, _anywhere(final)), is_write=False)


def _at_step(access: _Access, index: LoopIndex, step: Size, inner: Collection[Symbol]) -> _Access:
    """The same access in another step, with variables of its own."""
    values: dict[Symbol, Size] = {index: step}

    def moved(size: Size) -> Size:
        for symbol in sizes.symbols_of(size).difference(values):
            if symbol.limit is not None and (symbol.extent is not None or symbol in inner):
                values[symbol] = Symbol(f"{symbol.name}'", moved(symbol.limit)).expr
        return sizes.substitute(size, values)

    return _Access(tuple(map(moved, access.element)), access.is_write)
