"""Passes Tensors to a compiled program, and donates the buffers of those that it writes."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fusion_mlir.runtime.buffers import Buffer
from fusion_mlir.runtime.calls import BoundExecutable
from fusion_mlir.runtime.device import Array
from fusion_mlir.runtime.overlaps import arrays_overlap
from fusion_mlir.tensor import stream, views
from fusion_mlir.tensor.tensor import Tensor


def buffer_of(tensor: Tensor) -> Buffer:
    """The computed contents of a tensor, which may be a view."""
    value, cell = tensor._value, tensor._cell
    return stream.realise(cell if value is cell.value else stream.Cell(value, cell.device))


def is_writable(tensor: Tensor) -> bool:
    return tensor._writeable and not tensor._scalar


def overlap(first: Array | Tensor, second: Array | Tensor) -> bool:
    """Whether a write to one could show in the other."""
    if not isinstance(first, Tensor) and not isinstance(second, Tensor):
        return arrays_overlap(first, second)
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return False
    if first._cell is not second._cell:
        return False
    # Only the addresses of this array are ever used.
    spec: Any = first._cell.value.spec
    strides = np.cumprod([spec.dtype.itemsize, *spec.shape[:0:-1]])[::-1][: spec.ndim]
    base = as_strided(np.empty(1, spec.dtype), spec.shape, strides)
    one, other = (views.strided(base, tensor._chain) for tensor in (first, second))
    return one is None or other is None or np.shares_memory(one, other)


def call_with_tensors(
    runner: BoundExecutable,
    arguments: Sequence[Array | Tensor],
    scalars: Mapping[str, Any],
    assigned: Sequence[tuple[Tensor, int]] = (),
    checked: Sequence[int] = (),
) -> list[Buffer]:
    """Calls `runner`, and gives its results. Each Tensor of `assigned` takes that result.

    An error that is pending on a result is raised first: on a GPU, only for those to be `checked`.
    The written Tensors are locked meanwhile, so that threads do not undo each other's writes.
    """
    donated = {n: x for n in runner.written if isinstance(x := arguments[n], Tensor)}
    storages = {id(x._storage): x._storage for x in (*donated.values(), *(x for x, _ in assigned))}
    if not storages:
        return runner([buffer_of(x) if isinstance(x, Tensor) else x for x in arguments], scalars)
    with contextlib.ExitStack() as locks:
        for _, storage in sorted(storages.items()):
            locks.enter_context(storage.lock)
        inputs: list[Any] = [
            buffer_of(x) if isinstance(x, Tensor) and n not in donated else x
            for n, x in enumerate(arguments)
        ]
        bases: dict[stream.Cell, Buffer] = {}
        copies: list[tuple[Tensor, stream.Cell]] = []
        for position, tensor in donated.items():
            if (memory := _writable_memory(tensor, bases)) is None:
                copies.append((tensor, cell := stream.Cell(tensor._value, tensor._cell.device)))
                memory = stream.exclusive_buffer(cell)
            inputs[position] = memory
        results = runner(inputs, scalars)
        for position, result in enumerate(results):
            if position in checked or result.device.is_host:
                result.check()
        for tensor in donated.values():
            tensor._storage.write(tensor._cell.value)
        for tensor, cell in copies:
            tensor._assign(cell.value)
        for tensor, position in assigned:
            tensor._assign(stream.leaf(results[position]))
    return results


def _writable_memory(tensor: Tensor, bases: dict[stream.Cell, Buffer]) -> Buffer | Array | None:
    """The tensor's own memory; None for a view that is written through a copy, as on a GPU."""
    tensor._storage.read()  # It fails if the tensor may have been changed through another.
    cell, chain = tensor._cell, tensor._chain
    if chain and not cell.device.is_host:
        return None
    if cell not in bases:
        bases[cell] = stream.exclusive_buffer(cell)
    if not chain:
        return bases[cell]
    bases[cell].check()
    return views.strided(bases[cell].read_unchecked(), chain)
