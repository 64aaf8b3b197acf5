"""Stores whose elements alternate in memory, as shuffles and contiguous stores."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from fusion_mlir.codegen import vectors
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Symbol
from fusion_mlir.kernels.kernel import Store, stride_of


def store_all(emitter: KernelEmitter, stores: Sequence[Store], axis: Symbol, point: Point) -> None:
    """Emits the stores of one vector along `axis`."""
    groups = _alternating(stores, axis) if point.width > 1 else {}
    grouped = {store for group in groups.values() for store in group}
    for store in stores:
        if store in groups:
            _store_group(emitter, groups[store], point)
        elif store not in grouped:
            emitter.store(store, point)


def _alternating(stores: Sequence[Store], axis: Symbol) -> dict[Store, list[Store]]:
    """Each set of `n` stores with stride `n` that leaves no gap, by its first member."""
    runs = collections.defaultdict[object, dict[int, Store]](dict)
    for store in stores:
        stride, address = stride_of(store.target, axis), store.target.address
        if store.condition is None and isinstance(stride, int) and stride > 1:
            place = sum(scale for atoms, scale in sizes.terms_of(address) if not atoms) % stride
            runs[store.target.buffer, stride, address - place][place] = store
    groups = ([run[place] for place in sorted(run)] for run in runs.values())
    return {group[0]: group for group in groups if len(group) == stride_of(group[0].target, axis)}


def _store_group(emitter: KernelEmitter, group: Sequence[Store], point: Point) -> None:
    width, target = point.width, group[0].target
    start = emitter.indices.split(emitter.address(target, point))[0] + vectors.lane(width)
    for number, row in enumerate(_interleaved([emitter.vector(x.value, point) for x in group])):
        count = None if point.count is None else point.count * len(group) - number * width
        emitter.memory.store(target.buffer, start + number * width, row, width, count)


def _interleaved(rows: Sequence[VectorValue]) -> list[VectorValue]:
    """The first lane of every row, then the second of every row and so on, in as many vectors."""
    count, width = len(rows), rows[0].width
    if count % 2 == 0 and count > 2:
        halves = zip(_interleaved(rows[::2]), _interleaved(rows[1::2]), strict=True)
        return [row for pair in halves for row in _interleaved(pair)]
    results = []
    for start in range(0, count * width, width):
        sources = [divmod(position, count) for position in range(start, start + width)]
        result, kept = rows[sources[0][1]], [lane for lane, _ in sources]
        for other in list(dict.fromkeys(row for _, row in sources))[1:]:
            pairs = zip(sources, kept, strict=True)
            mask = [width + lane if row == other else old for (lane, row), old in pairs]
            result, kept = vectors.shuffle(result, rows[other], mask), list(range(width))
        results.append(result)
    return results
