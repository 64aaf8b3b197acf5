"""The passes, in the order in which they run."""

from __future__ import annotations

from collections.abc import Callable

from fusion_mlir.ir.module import Module
from fusion_mlir.passes.cse import cse
from fusion_mlir.passes.dce import dce
from fusion_mlir.passes.drop_checks import drop_checks
from fusion_mlir.passes.drop_empty import drop_empty
from fusion_mlir.passes.expand_convolutions import expand_convolutions
from fusion_mlir.passes.fuse import fuse
from fusion_mlir.passes.fuse_attention import fuse_attention
from fusion_mlir.passes.prepare_weights import prepare_weights
from fusion_mlir.passes.scale_products import scale_products
from fusion_mlir.passes.simplify import simplify
from fusion_mlir.targets import Options

_ORDER = (
    dce,
    drop_checks,
    drop_empty,
    expand_convolutions,
    scale_products,
    simplify,
    cse,
    prepare_weights,
    fuse,
    fuse_attention,
)
# What code generation cannot do without. With fusion turned off, nothing else runs.
_REQUIRED = (dce, drop_checks, drop_empty, expand_convolutions, scale_products, fuse)

PASSES: dict[str, Callable[[Module, Options], None]] = {
    each.__name__.replace("_", "-"): each for each in _ORDER
}


def optimise(module: Module, options: Options) -> None:
    """Takes a module of primitives to one of kernels."""
    for each in _ORDER if options.fuse else _REQUIRED:
        each(module, options)
