"""Since v0.22, a pool with `ceil_mode` drops a last window that would start after the data.

Earlier versions keep that window, as our operations do.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fusion_mlir.ir import build, guards, sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value
from fusion_mlir.ops import checks
from fusion_mlir.ops.common import pad_axis

_DOUBT = (
    "Burn's versions differ on the last window at this size, and the recording does not show "
    "which made it. Record at such a size, or with the fusion-mlir crate"
)


def _counts(arguments: Mapping[str, Any]) -> Iterator[tuple[int, Size, Size]]:
    """Each axis on which the versions may differ, with the old and the new count of windows."""
    if arguments.get("ceil_mode") is not True:
        return
    x = arguments["x"]
    options = [
        checks.per_axis(arguments.get(role, 1), x, role, least)
        for role, least in (("kernel_size", 1), ("stride", 1), ("padding", 0), ("dilation", 1))
    ]
    for axis, (kernel, stride, padding, dilation) in enumerate(zip(*options, strict=True), 2):
        if stride + padding > (extent := dilation * (kernel - 1) + 1):
            old = sizes.ceildiv(x.shape[axis] + 2 * padding - extent, stride) + 1
            yield axis, old, sizes.minimum(old, sizes.ceildiv(x.shape[axis] + padding, stride))


def with_full_gradient(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """The arguments of a backward pass, with a zero gradient for a window that was dropped."""
    padded = dict(arguments)
    for axis, old, new in _counts(arguments) if "grad" in arguments else ():
        for role in arguments.keys() & {"grad", "indices"}:
            if padded[role].shape[axis : axis + 1] == (new,):
                padded[role] = pad_axis(padded[role], axis, 0, old - new)
    return padded


def trimmed(
    results: Sequence[Value],
    arguments: Mapping[str, Any],
    declared: Sequence[int] | None,
    examples: Mapping[str, int],
) -> Sequence[Value]:
    """The results of a pool. `declared` is their shape in a recording of unknown version."""
    for axis, old, new in () if "grad" in arguments else _counts(arguments):
        if declared is None or sizes.evaluate(old, examples) not in declared[axis : axis + 1]:
            results = [build.narrow(result, axis, 0, new) for result in results]
        elif sizes.evaluate(old, examples) == sizes.evaluate(new, examples):
            guards.require(old, "==", new, _DOUBT)
    return results
