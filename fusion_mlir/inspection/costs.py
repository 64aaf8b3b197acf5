"""Lower bounds on a kernel's memory traffic and arithmetic, and a rough estimate of its time."""

from __future__ import annotations

import collections
from collections.abc import Mapping

from fusion_mlir.compiler import work
from fusion_mlir.ir import sizes
from fusion_mlir.ir.bounds import TYPICAL_SIZE
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.primitives import PRIMITIVES, VIEWS, Family
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operation
from fusion_mlir.targets import Target

_LAUNCH_SECONDS = {"cpu": 1e-6, "cuda": 4e-6, "vulkan": 4e-6}
# About how many times as fast as one core a GPU moves memory, and computes.
_GPU_BANDWIDTH, _GPU_ARITHMETIC = 50, 300


def typical_sizes() -> Mapping[str, int]:
    """The value that the compiler's cost models assume for any symbolic size."""
    return collections.defaultdict(lambda: TYPICAL_SIZE)


def bytes_moved(kernel: Graph, update: Operation | None = None) -> Size:
    """Each result written once, and each argument read once, as far as it is read at all.

    `update` is the kernel's root if that runs in place, and so touches only a part of its base.
    """
    read = {value: value.spec.size for _, value in kernel.results}
    for op in reversed(kernel.operations):
        for position, value in enumerate(op.inputs):
            count = whole = value.spec.size
            if position == 0 and op.name in (*VIEWS, "gather"):
                count = read.get(op.outputs[0], 0)
            elif position == 0 and op is update:
                combines = op.attributes.get("kind", "assign") != "assign"
                count = op.inputs[-1].size if combines else 0
            count += read.get(value, 0)
            if isinstance(whole, int) and op.name in (*VIEWS, "gather"):
                read[value] = sizes.minimum(count, whole)  # Some rows of a table, say.
            else:
                read[value] = count if sizes.is_nonnegative(whole - count) else whole
    arguments = kernel.parameters + kernel.weights
    loaded = sizes.total(read.get(v, 0) * v.dtype.itemsize for _, v in arguments)
    if update is not None:
        return loaded + update.inputs[-1].size * update.inputs[0].dtype.itemsize
    return loaded + sizes.total(value.spec.nbytes for _, value in kernel.results)


def flops(kernel: Graph) -> Size:
    """Counts a maths function as one operation, and a multiply-add as two."""
    return sizes.total(map(_flops, kernel.operations))


def estimate_seconds(
    kernel: Graph,
    schedule: str,
    moved: Size,
    launches: int,
    target: Target,
    symbols: Mapping[str, int],
) -> float:
    """The time on one core, or on a GPU. It is good for ranking kernels, and for no more."""
    # Other schedules fold views into their addresses at no cost.
    operations = (op for op in kernel.operations if op.name not in VIEWS or schedule == "transpose")
    picoseconds = moved * work.PER_BYTE_MOVED, sizes.total(map(work.operation_cost, operations))
    memory, arithmetic = (sizes.evaluate(each, symbols) * 1e-12 for each in picoseconds)
    if target.kind == "cpu":
        running = memory + arithmetic
    else:
        running = max(memory / _GPU_BANDWIDTH, arithmetic / _GPU_ARITHMETIC)
    return running + launches * _LAUNCH_SECONDS[target.kind]


def _flops(op: Operation) -> Size:
    count = op.outputs[0].spec.size
    match op.name:
        case "matmul":
            return 2 * count * op.inputs[0].shape[-1]
        case "conv":
            return 2 * count * sizes.product(op.inputs[1].shape[1:])
        case "reduce" | "scan" | "scatter":
            return op.inputs[-1].spec.size
    return count if PRIMITIVES[op.name].family is Family.ELEMENTWISE else 0
