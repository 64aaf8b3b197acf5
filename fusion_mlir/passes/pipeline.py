"""The passes, in the order in which they run."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import TypeAlias

from fusion_mlir.ir import guards
from fusion_mlir.ir.module import Module
from fusion_mlir.ir.values import CALL
from fusion_mlir.passes.control.branches import convert_branches
from fusion_mlir.passes.control.motion import hoist_invariants
from fusion_mlir.passes.control.stacks import vectorise_stacks
from fusion_mlir.passes.control.unrolling import unroll_loops
from fusion_mlir.passes.control.vectorisation import vectorise_loops
from fusion_mlir.passes.cse import cse
from fusion_mlir.passes.dce import dce
from fusion_mlir.passes.drop_checks import drop_checks
from fusion_mlir.passes.drop_empty import drop_empty
from fusion_mlir.passes.expand_convolutions import expand_convolutions
from fusion_mlir.passes.expand_nonzero import expand_nonzero
from fusion_mlir.passes.fuse import fuse
from fusion_mlir.passes.fuse_attention import fuse_attention
from fusion_mlir.passes.multiply_integers import multiply_integers
from fusion_mlir.passes.narrow_writes import narrow_writes
from fusion_mlir.passes.prepare_weights import prepare_weights
from fusion_mlir.passes.scale_products import scale_products
from fusion_mlir.passes.select_ranks import select_ranks
from fusion_mlir.passes.simplify import simplify
from fusion_mlir.targets import Options

_ORDER = (
    vectorise_stacks,
    convert_branches,
    vectorise_loops,
    hoist_invariants,
    unroll_loops,
    narrow_writes,
    dce,
    drop_checks,
    drop_empty,
    expand_nonzero,
    multiply_integers,
    expand_convolutions,
    scale_products,
    simplify,
    cse,
    select_ranks,
    prepare_weights,
    fuse,
    fuse_attention,
)
# What code generation cannot do without. With fusion turned off, nothing else runs.
_REQUIRED = (
    narrow_writes, dce, drop_checks, drop_empty, expand_convolutions, scale_products, select_ranks,
    expand_nonzero, fuse,
)  # fmt: skip

PASSES: dict[str, Callable[[Module, Options], None]] = {
    each.__name__.replace("_", "-"): each for each in _ORDER
}
# The first passes keep every check, in order, so they run before the checks become status results.
KEEPING_CHECKS = ("vectorise-stacks", "convert-branches", "vectorise-loops")
_ON_CONTROL = (vectorise_stacks, convert_branches, vectorise_loops, hoist_invariants, unroll_loops)


# Called after each pass with its name, its time in seconds, and the module.
Observer: TypeAlias = Callable[[str, float, Module], None]


def default_passes(module: Module, options: Options) -> list[str]:
    """The passes that take a module of primitives to one of kernels."""
    chosen = _ORDER if options.fuse else _REQUIRED
    # Kernels that are in the input module are neither split nor merged.
    operations = [op for graph in module.values() for op in graph.walk()]
    has_kernels = any(op.name == CALL for op in operations)
    skipped = {fuse_attention} if has_kernels else set()
    if has_kernels or not any(op.is_control for op in operations):
        skipped.update(_ON_CONTROL)
    return [name for name, each in PASSES.items() if each in chosen and each not in skipped]


def run_passes(
    module: Module, names: Iterable[str], options: Options, observer: Observer | None = None
) -> None:
    for name in names:
        start = time.perf_counter()
        with guards.assuming():  # Keeps guards out of a trace that encloses this compile.
            PASSES[name](module, options)
        if observer is not None:
            observer(name, time.perf_counter() - start, module)
