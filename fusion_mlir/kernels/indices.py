"""Index arithmetic: loop nests, row-major addresses, and where movement primitives read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import attrs

from fusion_mlir.ir import bounds, sizes
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.sizes import Shape, Size, Symbol
from fusion_mlir.ir.values import Operation

Index: TypeAlias = tuple[Size, ...]


def estimate(size: Size) -> int:
    """The value of `size` that cost models assume."""
    return size if isinstance(size, int) else max(1, bounds.typical(size))


def extent(variable: Symbol) -> Size:
    assert variable.extent is not None
    return variable.extent


def count(variables: Sequence[Symbol]) -> Size:
    """How many points a loop nest over `variables` has."""
    return sizes.product(map(extent, variables))


def variables_for(shape: Shape, first: int = 0) -> tuple[Symbol, ...]:
    """An induction variable for each axis of `shape`, numbered from `first`."""
    return tuple(Symbol(f"#{axis}", size) for axis, size in enumerate(shape, first))


def index_of(variables: Sequence[Symbol]) -> Index:
    return tuple(0 if variable.extent == 1 else variable.expr for variable in variables)


def flatten(index: Index, shape: Shape) -> Size:
    address: Size = 0
    for position, size in zip(index, shape, strict=True):
        address = address * size + position
    return address


def unflatten(address: Size, shape: Shape) -> Index:
    index: list[Size] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(axes[1:]):
        address, index[axis] = address // shape[axis], address % shape[axis]
    if axes:
        index[axes[0]] = address
    return tuple(index)


def position(variables: Sequence[Symbol]) -> Size:
    """The row-major position of the current point of a loop nest."""
    return flatten(index_of(variables), tuple(map(extent, variables)))


def in_terms_of(old: Sequence[Symbol], new: Sequence[Symbol]) -> dict[Symbol, Size]:
    """Maps the axes `old` to expressions in `new`, at the same row-major position."""
    return dict(zip(old, unflatten(position(new), tuple(map(extent, old))), strict=True))


def layout(index: Index, shape: Shape) -> tuple[Symbol, ...] | None:
    """The loop nest, outermost first, under which `index` visits each element once and in order."""
    address = flatten(index, shape)
    variables = [symbol for symbol in sizes.symbols_of(address) if symbol.extent is not None]
    by_stride = {
        parts[0]: symbol for symbol in variables if (parts := sizes.linear_in(address, symbol))
    }
    order: list[Symbol] = []
    while (variable := by_stride.pop(count(order), None)) is not None:
        order.insert(0, variable)
    exact = count(order) == sizes.product(shape) and position(order) == address
    return tuple(order) if exact and unflatten(address, shape) == index else None


def spread(index: Index, shape: Shape, axes: Sequence[int], variables: Sequence[Symbol]) -> Index:
    """`index`, with its `axes` replaced by the row-major position of a nest over `variables`."""
    within = dict(
        zip(axes, unflatten(position(variables), tuple(shape[a] for a in axes)), strict=True)
    )
    return tuple(within.get(axis, at) for axis, at in enumerate(index))


def sliced(index: Index, starts: Sequence[Size], steps: Sequence[int]) -> Index:
    return tuple(start + i * step for i, start, step in zip(index, starts, steps, strict=True))


def factor_indices(index: Index, depth: Size) -> tuple[Index, Index]:
    """Where a matmul reads its operands for one term of the element at `index`."""
    *batch, row, column = index
    return (*batch, row, depth), (*batch, depth, column)


@attrs.frozen
class Source:
    """An operand and the index at which it is read. It applies where no margin is negative."""

    operand: int
    index: Index
    margins: tuple[Size, ...] = ()


def sources(op: Operation, index: Index) -> list[Source]:
    """Where a movement other than gather reads its element. The first source that applies wins."""
    found = []
    for source in _candidates(op, index):
        shape = op.inputs[source.operand].shape
        margins = tuple(margin for margin in source.margins if not sizes.is_nonnegative(margin))
        if any(sizes.is_less(margin, 0) for margin in margins):
            continue
        at = tuple(0 if size == 1 else i for i, size in zip(source.index, shape, strict=True))
        found.append(Source(source.operand, at, margins))
        if not margins:
            break
    return found


def _candidates(op: Operation, index: Index) -> list[Source]:
    given, shape = op.attributes, op.inputs[0].shape
    match op.name:
        case "reshape":
            return [Source(0, _reshaped(index, op.outputs[0].shape, shape))]
        case "permute":
            return [Source(0, tuple(index[given["axes"].index(a)] for a in range(len(index))))]
        case "broadcast":
            return [Source(0, index)]
        case "slice":
            return [Source(0, sliced(index, given["starts"], given["steps"]))]
        case "window":
            first = index[given["axis"]] * given["step"]
            return [
                Source(0, replace(index[:-1], given["axis"], first + index[-1] * given["dilation"]))
            ]
        case "pad":
            steps_ = [gap + 1 for gap in given["interior"]]
            return [_inserted(op, 0, index, given["low"], steps_), Source(1, ())]
        case "update_slice":
            return [_inserted(op, 1, index, given["starts"], given["steps"]), Source(0, index)]
        case "concat":
            axis = given["axis"]
            beyond = index[axis] - shape[axis]
            return [Source(0, index, (-1 - beyond,)), Source(1, replace(index, axis, beyond))]
    raise AssertionError(op.name)


def _reshaped(index: Index, shape: Shape, source: Shape) -> Index:
    """Axes that a reshape preserves keep their index, which may be out of range under a pad."""
    if not shape or not source:
        return (0,) * len(source)
    if shape[-1] == source[-1]:
        return (*_reshaped(index[:-1], shape[:-1], source[:-1]), index[-1])
    if shape[0] == source[0]:
        return (index[0], *_reshaped(index[1:], shape[1:], source[1:]))
    return unflatten(flatten(index, shape), source)


def _inserted(
    op: Operation, operand: int, index: Index, starts: Sequence[Size], steps: Sequence[int]
) -> Source:
    """The source for an operand that is inserted in the result at `starts`, with `steps`."""
    at, margins = [], []
    shapes = op.inputs[operand].shape, op.outputs[0].shape
    for i, start, step, size, whole in zip(index, starts, steps, *shapes, strict=True):
        distance = i - start if step > 0 else start - i
        at.append(distance // abs(step))
        if (start, step, size) != (0, 1, whole):
            margins += [distance, (size - 1) * abs(step) - distance, -(distance % abs(step))]
    return Source(operand, tuple(at), tuple(margins))
