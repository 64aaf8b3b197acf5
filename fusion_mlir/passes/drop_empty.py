"""Keeps tensors without elements away from the back end, where IREE crashes on them."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.ir import dtypes
from fusion_mlir.ir.module import Module
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.passes.rules.rewriter import Rewriter, Rule, literal_of, rewrite_by_rules
from fusion_mlir.targets import Options


def drop_empty(module: Module, options: Options) -> None:
    """Rewrites the operations on statically empty tensors, so that none reads one.

    An empty result becomes a broadcast constant, which survives only if the function returns it.
    """
    rewrite_by_rules(module, _rules_for)


def _rules_for(op: Operation) -> Sequence[Rule]:
    if op.regions:
        return ()
    if 0 in op.result_types[0].shape:
        return (_empty_result,)
    return (_empty_operand,) if any(0 in value.shape for value in op.inputs) else ()


def _empty_result(rewriter: Rewriter, op: Operation) -> Sequence[Value] | None:
    if op.name == "broadcast" and 0 not in op.inputs[0].shape and literal_of(op.inputs[0]):
        return None
    return [rewriter.full(spec.shape, 0, spec.dtype) for spec in op.result_types]


def _empty_operand(rewriter: Rewriter, op: Operation) -> Value:
    [result] = op.result_types
    match op.name, op.inputs:
        case "concat", (first, second):
            return second if 0 in first.shape else first
        case "update_slice" | "scatter" | "store", (unchanged, *_):
            return unchanged
        case "pad", (_, fill):
            return rewriter.splat(fill, result.shape)
        case "reduce", _:
            identity = dtypes.identity(op.attributes["kind"], result.dtype)
            return rewriter.full(result.shape, identity, result.dtype)
    # A contraction sums nothing, and every index of a gather is out of range.
    return rewriter.full(result.shape, 0, result.dtype)
