"""Removes `check` operations, which have no kernel."""

from __future__ import annotations

from fusion_mlir.ir.module import Module, rewrite_graphs
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.passes.rules.rewriter import Rewriter, apply_rules
from fusion_mlir.targets import Options


def drop_checks(module: Module, options: Options) -> None:
    """Replaces each `check` by its first operand.

    The compiler has already made its condition a bit of a status result, which the caller tests.
    """
    rewrite_graphs(module, lambda g: apply_rules(g, lambda op: [_operand] * (op.name == "check")))


def _operand(_: Rewriter, op: Operation) -> Value:
    return op.inputs[0]
