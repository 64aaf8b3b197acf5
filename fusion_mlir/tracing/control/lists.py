"""Lists that loops append to. Their items are rows of buffers, which the loops carry."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from fusion_mlir.errors import TraceError
from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.ir import build, data_sizes, dtypes, guards, sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value
from fusion_mlir.tensor.tensor import Tensor, public_size
from fusion_mlir.tracing import containers, context, numbers, opaque
from fusion_mlir.tracing.containers import Run
from fusion_mlir.tracing.control import kinds
from fusion_mlir.tracing.control.regions import Unrollable

_MAX_EXPANDED = 1024  # The items that Python code may see one by one.


def _rows(item: kinds.Kind, buffers: Sequence[Tensor], take: Callable[[Value], Value]) -> Any:
    leaves = []
    for leaf, buffer in zip(item.leaves, buffers, strict=True):
        row = take(buffer._value).reshape(leaf.spec.shape)
        leaves.append(
            kinds.derived(row, buffer) if isinstance(leaf, kinds.Array) else leaf.wrap(row)
        )
    return item.join(iter(leaves))


def item_at(run: Run, position: Size) -> Any:
    return _rows(run.item, run.buffers, lambda buffer: build.narrow(buffer, 0, position, 1))


def _number(count: Any) -> Any:
    return count if isinstance(count, numbers.GraphNumber) else public_size(count)


def _mirror(found: Any) -> containers.ListMirror:
    [mirror] = containers.list_mirrors(found)
    if not mirror.complete:
        raise TraceError(f"{mirror.label} is read after a loop has appended to it")
    return mirror


def length(found: Any) -> Size:
    """That of a list with a run, as a size."""
    run = _mirror(found).run
    assert run is not None
    return _size(run)


def _size(run: Run) -> Size:
    if not run.is_counted:
        size: Size = run.count
        return size
    return data_sizes.bind(_fitting(run, run.count.value), run.capacity)


def _fitting(run: Run, count: Value) -> Value:
    """Where nothing bounds the list, a call that needs more room starts again with that."""
    return count if run.bound is not None else data_sizes.within(count, run.capacity)


class RunOperations:
    """What `containers` needs of a list that has a run."""

    @staticmethod
    def appended(run: Run, item: Any) -> Run:
        unifier = kinds.Unifier(lambda _: True)
        try:
            run = kinds.converted(run, unifier.item_kind([kinds.example_of(run.item), item]))
        except Unrollable as cause:
            raise TraceError(f"a loop has filled this list, but {cause}") from None
        capacity, buffers = run.capacity, []
        if run.bound is not None and not sizes.is_less(run.bound, capacity):
            capacity = sizes.maximum(run.bound + 1, capacity)
        if run.is_counted:
            position = (_fitting(run, run.count.value + 1) - 1).reshape([1])
        for leaf, buffer, part in zip(
            run.item.leaves, run.buffers, run.item.split(item), strict=True
        ):
            rows, row = kinds.padded(buffer, capacity)._value, leaf.value_of(part)
            row = row.reshape((1, *row.shape))
            if run.is_counted:
                rows = build.put(rows, position, row, 0, "assign", checked=False)
            else:
                rows = build.update_slice(rows, row, (run.count, *[0] * (row.ndim - 1)))
            buffers.append(kinds.derived(rows, buffer, part))
        bound = None if run.bound is None else run.bound + 1
        return Run(run.count + 1, bound, run.item, buffers, capacity)

    @staticmethod
    def length(run: Run) -> Any:
        return _number(run.count)

    @staticmethod
    def item(run: Run, key: Any, *, is_whole: bool) -> Any:
        """`is_whole` is false where the caller's own items come before the run."""
        is_integer = arguments.weak_type(key) is int or (type(key) is Tensor and key._scalar)
        if not is_integer and not isinstance(key, np.integer):
            return context.ABSENT
        if type(key) in (int, numbers.TracedSize) and not run.is_counted:
            position = arguments.size(key)
            if guards.decide(position, "<=", -1) and guards.decide(0, "<=", position + run.count):
                return item_at(run, position + run.count)
            if (
                is_whole
                and guards.decide(0, "<=", position)
                and guards.decide(position + 1, "<=", run.count)
            ):
                return item_at(run, position)
        if not is_whole:
            return context.ABSENT
        count, given = (numbers.as_python_int(x) for x in (_number(run.count), key))
        count, index = (arguments.cast(x, dtypes.INT64) for x in (count, given))
        count = _fitting(run, count)
        index = build.select(index < 0, index + count, index)
        index = build.check(
            index, (index >= 0) & (index < count), "IndexError", "list index out of range"
        )
        return _rows(run.item, run.buffers, lambda x: build.take(x, index, 0, checked=False))

    @staticmethod
    def items(run: Run) -> list[Any]:
        count = None if run.is_counted else guards.fixed(run.count)
        if count is None or count > _MAX_EXPANDED or context.current().flow.regions:
            needed = run.buffers[0]._value if run.buffers else None
            raise numbers.NeededValue(
                "this needs each item of a list that a loop has filled; make it an array first",
                needed,
            )
        return [item_at(run, position) for position in range(count)]

    @staticmethod
    def as_array(run: Run) -> Tensor | None:
        """`np.array` of the list, if its items are numbers, arrays or sequences of those."""

        def stacked(kind: kinds.Kind, axis: int = 1) -> Any:
            if isinstance(kind, kinds.FullList):
                return stacked(kind.stack.item, axis + 1)
            if isinstance(kind, kinds.Tree) and issubclass(kind.type, tuple | list) and kind.parts:
                parts = [stacked(part, axis) for part in kind.parts]
                return None if any(x is None for x in parts) else np.stack(parts, axis)
            return next(buffers) if isinstance(kind, kinds.Scalar | kinds.Array) else None

        buffers = iter(RunOperations.trimmed(run))
        array: Tensor | None = stacked(run.item)
        return array

    @staticmethod
    def trimmed(run: Run) -> list[Tensor]:
        count, device = _size(run), context.current().arrays.device
        return [Tensor._of(build.narrow(each._value, 0, 0, count), device) for each in run.buffers]

    @staticmethod
    def unstacker(run: Run) -> Callable[..., list[Any]]:
        """The function that makes the list's items at each call, from the trimmed buffers."""
        if not run.item.leaves:
            RunOperations.items(run)
        return _Unstacker(_for_caller(run.item))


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


containers.runs = RunOperations
