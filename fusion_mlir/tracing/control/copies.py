"""Notices a change to a container that is also an item of a list which a loop has filled.

Such a list holds its items by value, so the change would not reach it. The loop is then unrolled.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusion_mlir.ir.values import Value
from fusion_mlir.tracing import context, numbers
from fusion_mlir.tracing.container_mirrors import BufferedItems
from fusion_mlir.tracing.control import heap, kinds


class Copies:
    def __init__(self) -> None:
        self.watched: list[tuple[Any, dict[Any, Any], Value | None]] = []
        self._ever: dict[int, Any] = {}

    def watch(self, item: Any, buffered: BufferedItems) -> Any:
        """Gives back the item, which has been taken from the buffers or put in them."""
        if item is not context.ABSENT:
            self._watch(
                item, buffered.item, buffered.buffers[0]._value if buffered.buffers else None
            )
        return item

    def follow(self, found: Sequence[Any], joined: Any, kind: kinds.Kind, source: Value) -> None:
        """`joined` is what a slot holds after a region, in place of one of `found`."""
        if isinstance(kind, kinds.Stack):
            for item in (x for each in found if isinstance(each, heap.Items) for x in each):
                self._watch(item, kind.item, source)
        elif any(id(each) in self._ever for each in found):
            self._watch(joined, kind, source)
        elif isinstance(kind, kinds.Tree) and isinstance(joined, tuple):
            listed = [x for x in found if x is not context.ABSENT]
            for part, held, *earlier in zip(kind.parts, joined, *listed, strict=True):
                self.follow(earlier, held, part, source)

    def _watch(self, found: Any, kind: kinds.Kind, source: Value | None) -> None:
        if isinstance(kind, kinds.Tree | kinds.FullList):
            self._ever[id(found)] = found
        if isinstance(kind, kinds.Tree):
            for part, part_kind in zip(kinds.parts_of(found).values(), kind.parts, strict=False):
                self._watch(part, part_kind, source)
            if not issubclass(kind.type, tuple | list | dict):
                found = vars(found)
        if isinstance(kind, kinds.Tree | kinds.FullList) and not context.is_a(found, tuple):
            self.watched.append((found, heap.contents(found), source))

    def check(self, first: int = 0) -> None:
        """Checks those that have been watched since there were `first`, and lets go of them."""
        for found, before, source in self.watched[first:]:
            now = heap.contents(found)
            if now.keys() != before.keys() or not all(heap.is_same(before[x], now[x]) for x in now):
                raise numbers.NeededValue("it changes an item of a list that a loop fills", source)
        del self.watched[first:]
