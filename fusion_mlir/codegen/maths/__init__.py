"""Our own maths functions in float32 and float64, written once for every width and target."""

from __future__ import annotations

from collections.abc import Callable

from fusion_mlir.codegen.lanes import Lanes

FUNCTIONS: dict[str, Callable[..., Lanes]] = {}
