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


def padding(samples: Samples, arguments: Mapping[str, Any], runs: Sequence[Any]) -> list[Any]:
    """The padding of each axis of a convolution or a pool, given the padding in each run."""
    x = arguments["x"]
    if "weight" in arguments:
        checks.rank(arguments["weight"], x.ndim, "weight")
        kernel = arguments["weight"].shape[2:]
    else:
        kernel = checks.per_axis(arguments["kernel_size"], x, "kernel_size", 1)
    strides = checks.per_axis(arguments["stride"], x, "stride", 1)
    by_axis = zip(*(checks.each_axis(run, x, "padding") for run in runs), strict=True)
    axes = zip(by_axis, x.shape[2:], kernel, strides, strict=True)
    return [_along_axis(samples, *axis) for axis in axes]


def _along_axis(samples: Samples, runs: Sequence[Any], size: Size, side: Size, stride: int) -> Any:
    total = sizes.maximum((sizes.ceildiv(size, stride) - 1) * stride + side - size, 0)
    same = total // 2, total - total // 2
    recorded = [checks.margins(each, "padding") for each in runs]
    if recorded != list(zip(*map(samples.evaluate, same), strict=True)):
        return samples.merged(runs, [size])
    if len(set(recorded)) > 1:
        return same
    samples.require_equal(total, sum(recorded[0]))
    return runs[0]
