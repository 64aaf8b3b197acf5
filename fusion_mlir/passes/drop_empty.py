"""Keeps tensors without elements away from the back end, where IREE crashes on them."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir

from fusion_mlir.dialect.functions import CALL, rewrite_graphs
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.values import Step, Value
from fusion_mlir.passes.rules.rewriter import Rewriter, Rule, apply_rules, literal_of
from fusion_mlir.targets import Options


def drop_empty(module: ir.Module, options: Options) -> None:
    """Rewrites the operations on statically empty tensors, so that none reads one.

    An empty result becomes a broadcast constant, which survives only if the function returns it.
    """
    rewrite_graphs(module, lambda graph: apply_rules(graph, _rules_for))


def _rules_for(step: Step) -> Sequence[Rule]:
    if step.name == CALL:
        return ()
    if 0 in step.results[0].shape:
        return (_empty_result,)
    return (_empty_operand,) if any(0 in value.shape for value in step.inputs) else ()


def _empty_result(rewriter: Rewriter, step: Step) -> Sequence[Value] | None:
    if step.name == "broadcast" and 0 not in step.inputs[0].shape and literal_of(step.inputs[0]):
        return None
    return [rewriter.full(spec.shape, 0, spec.dtype) for spec in step.results]


def _empty_operand(rewriter: Rewriter, step: Step) -> Value:
    [result] = step.results
    match step.name, step.inputs:
        case "concat", (first, second):
            return second if 0 in first.shape else first
        case "update_slice" | "scatter", (unchanged, *_):
            return unchanged
        case "pad", (_, fill):
            return rewriter.splat(fill, result.shape)
        case "reduce", _:
            identity = dtypes.identity(step.attributes["kind"], result.dtype)
            return rewriter.full(result.shape, identity, result.dtype)
    # A contraction sums nothing, and every index of a gather is out of range.
    return rewriter.full(result.shape, 0, result.dtype)
