"""Lists that loops append to. Their items are rows of buffers, which the loops carry."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from fusion_mlir.errors import TraceError
from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.ir import build, data_sizes, dtypes, guards, sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import container_mirrors, containers, context, numbers, opaque
from fusion_mlir.tracing.container_mirrors import BufferedItems
from fusion_mlir.tracing.control import kinds
from fusion_mlir.tracing.control.regions import Unrollable
from fusion_mlir.tracing.control.unification import Unifier
from fusion_mlir.tracing.python_arithmetic import COUNTER_BITS, Number

_MAX_EXPANDED = 1024  # The items that Python code may see one by one.


def _rows(item: kinds.Kind, buffers: Sequence[Tensor], take: Callable[[Value], Value]) -> Any:
    leaves = []
    for leaf, buffer in zip(item.leaves, buffers, strict=True):
        row = take(buffer._value).reshape(leaf.spec.shape)
        leaves.append(
            kinds.derived(row, buffer) if isinstance(leaf, kinds.Array) else leaf.wrap(row)
        )
    return item.join(iter(leaves))


def item_at(items: BufferedItems, position: Size) -> Any:
    return _rows(items.item, items.buffers, lambda buffer: build.narrow(buffer, 0, position, 1))


def length(found: Any) -> Size:
    """That of a buffered list, as a size."""
    [mirror] = containers.list_mirrors(found)
    assert mirror.buffered is not None
    if not mirror.complete:
        raise TraceError(f"{mirror.label} is read after a loop has appended to it")
    return _size(mirror.buffered)


def _size(items: BufferedItems) -> Size:
    if not items.is_counted:
        size: Size = items.count
        return size
    return data_sizes.bind(_fitting(items, items.count.value), items.capacity)


def _fitting(items: BufferedItems, count: Value) -> Value:
    """Where nothing bounds the list, a call that needs more room starts again with that."""
    return count if items.bound is not None else data_sizes.within(count, items.capacity)


def appended(items: BufferedItems, item: Any) -> BufferedItems:
    unifier = Unifier(lambda _: True)
    try:
        items = kinds.converted(items, unifier.item_kind([kinds.example_of(items.item), item]))
    except Unrollable as cause:
        raise TraceError(f"a loop has filled this list, but {cause}") from None
    capacity, buffers = items.capacity, []
    if items.bound is not None and not sizes.is_less(items.bound, capacity):
        capacity = sizes.maximum(items.bound + 1, capacity)
    if items.is_counted:
        position = (_fitting(items, items.count.value + 1) - 1).reshape([1])
    for leaf, buffer, part in zip(
        items.item.leaves, items.buffers, items.item.split(item), strict=True
    ):
        rows, row = kinds.padded(buffer, capacity)._value, leaf.value_of(part)
        row = row.reshape((1, *row.shape))
        if items.is_counted:
            rows = build.put(rows, position, row, 0, "assign", checked=False)
        else:
            rows = build.update_slice(rows, row, (items.count, *[0] * (row.ndim - 1)))
        buffers.append(kinds.derived(rows, buffer, part))
    bound = None if items.bound is None else items.bound + 1
    return BufferedItems(items.count + 1, bound, items.item, buffers, capacity)


def indexed(items: BufferedItems, key: Any, *, is_whole: bool) -> Any:
    """`is_whole` is false where the caller's own items come before these."""
    is_integer = arguments.weak_type(key) is int or (type(key) is Tensor and key._scalar)
    if not is_integer and not isinstance(key, np.integer):
        return context.ABSENT
    if type(key) in (int, numbers.TracedSize) and not items.is_counted:
        position = arguments.size(key)
        if guards.decide(position, "<=", -1) and guards.decide(0, "<=", position + items.count):
            return item_at(items, position + items.count)
        if (
            is_whole
            and guards.decide(0, "<=", position)
            and guards.decide(position + 1, "<=", items.count)
        ):
            return item_at(items, position)
    if not is_whole:
        return context.ABSENT
    count, given = (numbers.as_python_int(x) for x in (items.length, key))
    count, index = (arguments.cast(x, dtypes.INT64) for x in (count, given))
    count = _fitting(items, count)
    index = build.select(index < 0, index + count, index)
    index = build.check(
        index, (index >= 0) & (index < count), "IndexError", "list index out of range"
    )
    return _rows(items.item, items.buffers, lambda x: build.take(x, index, 0, checked=False))


def popped(items: BufferedItems) -> tuple[BufferedItems, Any]:
    """The items but the last, and that."""
    last = indexed(items, -1, is_whole=True)
    count = numbers.in_graph(numbers.as_python_int(items.length))
    count = numbers.GraphNumber(Number(arguments.cast(count, dtypes.INT64) - 1, COUNTER_BITS))
    return attrs.evolve(items, count=count), last


def expanded(items: BufferedItems) -> list[Any]:
    count = None if items.is_counted else guards.fixed(items.count)
    if count is None or count > _MAX_EXPANDED or context.current().flow.regions:
        needed = items.buffers[0]._value if items.buffers else None
        raise numbers.NeededValue(
            "this needs each item of a list that a loop has filled; make it an array first, or "
            "keep to append, pop(), indexing and `for`",
            needed,
        )
    return [item_at(items, position) for position in range(count)]


def as_array(found: Any) -> Any:
    """`np.array` of a buffered list of numbers, arrays or sequences of those; else a list."""
    mirror = containers.mirror_of(found)
    if not mirror.complete:
        return list(found)

    def stacked(kind: kinds.Kind, axis: int = 1) -> Any:
        if isinstance(kind, kinds.FullList):
            return stacked(kind.stack.item, axis + 1)
        if isinstance(kind, kinds.Tree) and issubclass(kind.type, tuple | list) and kind.parts:
            parts = [stacked(part, axis) for part in kind.parts]
            return None if any(x is None for x in parts) else np.stack(parts, axis)
        return next(buffers) if isinstance(kind, kinds.Scalar | kinds.Array) else None

    buffers = iter(trimmed(mirror.buffered))
    array = stacked(mirror.buffered.item)
    return list(found) if array is None else array


def trimmed(items: BufferedItems) -> list[Tensor]:
    count, device = _size(items), context.current().arrays.device
    return [Tensor._of(build.narrow(each._value, 0, 0, count), device) for each in items.buffers]


def unstacker(items: BufferedItems) -> Callable[..., list[Any]]:
    """The function that makes the list's items at each call, from the trimmed buffers."""
    if not items.item.leaves:
        expanded(items)
    return _Unstacker(_for_caller(items.item))


def _for_caller(kind: kinds.Kind) -> Any:
    if isinstance(kind, kinds.FullList):
        return _Unstacker(_for_caller(kind.stack.item))
    if isinstance(kind, kinds.Tree):
        parts = tuple(map(_for_caller, kind.parts))
        return kinds.Tree(context.real_class(kind.type), kind.keys, parts)
    if isinstance(kind, kinds.Fixed) and not opaque.is_constant(kind.value):
        raise numbers.NeededValue(
            "a list that a loop has filled holds other objects than numbers", None
        )
    return kind


@attrs.frozen
class _Unstacker:
    """Also the kind of a list within a list, whose leaves are its buffers."""

    item: Any

    @property
    def leaves(self) -> list[None]:
        return [None] * len(self.item.leaves)

    def join(self, leaves: Iterator[Any]) -> list[Any]:
        return self(*(next(leaves) for _ in self.leaves))

    def __call__(self, *buffers: Any) -> list[Any]:
        pairs = zip(self.item.leaves, buffers, strict=True)
        columns = [x.tolist() if getattr(leaf, "is_weak", False) else list(x) for leaf, x in pairs]
        if isinstance(self.item, kinds.Scalar | kinds.Array):
            return columns[0]
        return [self.item.join(iter(row)) for row in zip(*columns, strict=True)]


container_mirrors.buffered_lists = sys.modules[__name__]
