"""Recognises Burn's `Same` padding, which under a stride depends on the size of the image.

It takes few values, so in a deep network it may be the same in every run by chance.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fusion_mlir.frontends.burn.samples import Samples
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ops import checks

VARIANTS = re.compile("(Conv|AvgPool|MaxPool)[123]d")


def axes(arguments: Mapping[str, Any]) -> list[tuple[Size, Size, int]]:
    """For each spatial axis of a convolution or a pool: its size, the window's, and the stride."""
    x = arguments["x"]
    if "weight" in arguments:
        checks.rank(arguments["weight"], x.ndim, "weight")
        kernel = arguments["weight"].shape[2:]
    else:
        kernel = checks.per_axis(arguments["kernel_size"], x, "kernel_size", 1)
    strides = checks.per_axis(arguments["stride"], x, "stride", 1)
    return list(zip(x.shape[2:], kernel, strides, strict=True))


def margins(size: Size, side: Size, stride: int) -> tuple[Size, Size]:
    total = sizes.maximum((sizes.ceildiv(size, stride) - 1) * stride + side - size, 0)
    return total // 2, total - total // 2


def padding(samples: Samples, arguments: Mapping[str, Any], runs: Sequence[Any]) -> list[Any]:
    """The padding of each axis, given the padding in each run."""
    by_axis = zip(*(checks.each_axis(run, arguments["x"], "padding") for run in runs), strict=True)
    pairs = zip(axes(arguments), by_axis, strict=True)
    return [_along_axis(samples, found, *axis) for axis, found in pairs]


def _along_axis(samples: Samples, runs: Sequence[Any], size: Size, side: Size, stride: int) -> Any:
    same = margins(size, side, stride)
    recorded = [checks.margins(each, "padding") for each in runs]
    if recorded != list(zip(*map(samples.evaluate, same), strict=True)):
        return samples.merged(runs, [size])
    if len(set(recorded)) > 1:
        return same
    samples.require_equal(sizes.total(same), sum(recorded[0]))
    return runs[0]
