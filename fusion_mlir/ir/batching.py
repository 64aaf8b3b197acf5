"""Batching: the same primitive on operands that have one more axis, which it leaves alone."""

from __future__ import annotations

from typing import Any

from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operation


def batched_attributes(op: Operation, size: Size, *, first: bool) -> dict[str, Any]:
    """The attributes for a new axis of `size`, first or last. Not for a `conv`."""
    entries = {"shape": size, "starts": 0, "steps": 1, "low": 0, "high": 0, "interior": 0}
    given = dict(op.attributes)
    if first and "axis" in given:
        given["axis"] += 1
    if first and "axes" in given:
        given["axes"] = tuple(axis + 1 for axis in given["axes"])
    if op.name == "permute":
        entries["axes"] = 0 if first else len(given["axes"])
    for name in given.keys() & entries:
        given[name] = (entries[name], *given[name]) if first else (*given[name], entries[name])
    return given
