"""Rewrites `nonzero` for the back ends that have no schedule for it."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.ir.dtypes import INT64
from fusion_mlir.ir.module import Module
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.passes.rules.rewriter import Rewriter, Rule, rewrite_by_rules
from fusion_mlir.targets import Options


def expand_nonzero(module: Module, options: Options) -> None:
    """Rewrites each `nonzero` as a scan and a scatter, except for the CPU's own schedules."""
    if options.target.kind != "cpu" or options.portable:
        rewrite_by_rules(module, _rules_for)


def _rules_for(op: Operation) -> Sequence[Rule]:
    return (_scatter_positions,) if op.name == "nonzero" else ()


def _scatter_positions(rewriter: Rewriter, op: Operation) -> Value:
    [mask], axis, make = op.inputs, op.attributes["axis"], rewriter.make
    zeros, ones = (rewriter.full(mask.shape, number, INT64) for number in (0, 1))
    counts = make("scan", make("cast", mask, dtype=INT64), axis=axis, kind="sum")
    targets = make("sub", make("select", mask, counts, zeros), ones)
    line = tuple(size if each == axis else 1 for each, size in enumerate(mask.shape))
    positions = rewriter.reshape(make("iota", length=line[axis], dtype=INT64), line)
    positions = rewriter.broadcast(positions, mask.shape)
    return make("scatter", zeros, targets, positions, axis=axis, kind="assign", checked=False)
