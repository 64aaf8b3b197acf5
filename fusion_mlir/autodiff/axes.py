"""Reversals and permutations of axes."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.ir import build
from fusion_mlir.ir.values import Value


def flip(x: Value, *axes: int) -> Value:
    for axis in axes:
        x = build.narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def swap(x: Value, first: int, second: int) -> Value:
    axes = list(range(x.ndim))
    axes[first], axes[second] = axes[second], axes[first]
    return x.permute(axes)


def inverse(permutation: Sequence[int]) -> list[int]:
    return [permutation.index(axis) for axis in range(len(permutation))]
