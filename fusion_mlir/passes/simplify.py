"""Algebraic simplification: a table of rules, by the root primitive that each matches."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.ir.module import Module
from fusion_mlir.ir.primitives import PRIMITIVES, VIEWS, Family
from fusion_mlir.passes.rules import arithmetic, views
from fusion_mlir.passes.rules.rewriter import Rule, rewrite_by_rules
from fusion_mlir.targets import Options

_ELEMENTWISE = [name for name, op in PRIMITIVES.items() if op.family is Family.ELEMENTWISE]

# The first rule that applies to an operation wins.
RULES: dict[Rule, Sequence[str]] = {
    arithmetic.fold_constants: _ELEMENTWISE,
    arithmetic.fold_size: ["size"],
    arithmetic.drop_neutral_operand: list(arithmetic.NEUTRAL),
    arithmetic.absorb_into_zero: ["mul", "and"],
    arithmetic.drop_repeated_operand: ["max", "min", "and", "or"],
    arithmetic.cancel_involution: ["neg", "not"],
    arithmetic.decide_select: ["select"],
    arithmetic.merge_casts: ["cast"],
    arithmetic.merge_bitcasts: ["bitcast"],
    arithmetic.multiply_by_reciprocal: ["div"],
    arithmetic.expand_power: ["pow"],
    views.compute_before_broadcast: _ELEMENTWISE,
    views.drop_identity_view: ["reshape", "permute", "broadcast", "slice", "pad"],
    views.view_of_splat: VIEWS,
    views.merge_reshapes: ["reshape"],
    views.merge_permutes: ["permute"],
    views.merge_broadcasts: ["broadcast"],
    views.merge_slices: ["slice"],
    views.permute_to_reshape: ["permute"],
    views.reshape_before_broadcast: ["reshape"],
    views.permute_before_broadcast: ["permute"],
    views.slice_before_broadcast: ["slice"],
    views.slice_of_update: ["slice"],
    views.slice_of_concat: ["slice"],
    views.slice_of_pad: ["slice"],
    views.drop_overwritten: ["update_slice"],
    views.reduce_one_element: ["reduce"],
    views.extremum_of_broadcast: ["reduce"],
}
_RULES_BY_PRIMITIVE = {
    name: [rule for rule, names in RULES.items() if name in names] for name in PRIMITIVES
}


def simplify(module: Module, options: Options) -> None:
    """Folds constants, drops identities, merges views and moves broadcasts last.

    No rule changes a bit of any result, so `x + 0.0`, `x * 0.0` and `x / 3.0` stay. The one
    exception is `pow` by a small literal, which stays within the 4 ulp that `pow` is allowed.
    """
    rewrite_by_rules(module, lambda op: _RULES_BY_PRIMITIVE.get(op.name, ()))
