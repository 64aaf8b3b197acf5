"""Finds an input that shares memory with one that a call writes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from fusion_mlir.runtime.pool import Allocation

FEW_PAIRS = 8  # Up to here, comparing all pairs is quicker than finding the owners.


def first_overlap(
    inputs: Sequence[Any], written: Sequence[int], tensors_overlap: Callable[[Any, Any], bool]
) -> tuple[int, int] | None:
    """The positions of a written ndarray or Tensor, and of another input that overlaps it."""
    is_short = len(written) * len(inputs) <= FEW_PAIRS
    pairs = product(written, range(len(inputs))) if is_short else _candidates(inputs, written)
    for position, other in pairs:
        if position != other:
            x, y = inputs[position], inputs[other]
            are_arrays = isinstance(x, np.ndarray) and isinstance(y, np.ndarray)
            if arrays_overlap(x, y) if are_arrays else tensors_overlap(x, y):
                return position, other
    return None


def _candidates(inputs: Sequence[Any], written: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The pairs that may have one owner."""
    owners = list(map(_owner, inputs))
    if len({*owners, None}) > len(owners):
        return
    by_owner: dict[int | None, list[int]] = {None: []}
    for position, owner in enumerate(owners):
        by_owner.setdefault(owner, []).append(position)
    for position in written:
        owner = owners[position]
        for other in range(len(inputs)) if owner is None else by_owner[owner] + by_owner[None]:
            yield position, other


def arrays_overlap(first: Any, second: Any) -> bool:
    return np.may_share_memory(first, second) and np.shares_memory(first, second)


def _owner(x: Any) -> int | None:
    """The id of what holds the memory of an ndarray or a Tensor; None if it is not known."""
    if not isinstance(x, np.ndarray):
        return id(x._cell)
    while (base := x.base) is not None and isinstance(base, np.ndarray):
        x = base
    return id(x) if x.flags.owndata else id(base) if isinstance(base, Allocation) else None
