"""Removes `check` operations, which have no kernel."""

from __future__ import annotations

from fusion_mlir.ir.module import Module
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.passes.rules.rewriter import Rewriter, rewrite_by_rules
from fusion_mlir.targets import Options


def drop_checks(module: Module, options: Options) -> None:
    """Replaces each `check` by its first operand.

    The compiler has already made its condition a bit of a status result, which the caller tests.
    """
    rewrite_by_rules(module, lambda op: [_operand] * (op.name == "check"))


def _operand(_: Rewriter, op: Operation) -> Value:
    return op.inputs[0]
