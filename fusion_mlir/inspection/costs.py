"""Lower bounds on a kernel's memory traffic and arithmetic."""

from __future__ import annotations

from fusion_mlir.ir import sizes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.primitives import PRIMITIVES, VIEWS, Family
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operation


def bytes_moved(kernel: Graph) -> Size:
    """Each result written once, and each argument read once, as far as it is read at all."""
    read = {value: value.spec.size for _, value in kernel.results}
    for op in reversed(kernel.operations):
        for position, value in enumerate(op.inputs):
            count = whole = value.spec.size
            if position == 0 and op.name in (*VIEWS, "gather"):
                count = read.get(op.outputs[0], 0)
            count += read.get(value, 0)
            read[value] = count if sizes.is_nonnegative(whole - count) else whole
    arguments = kernel.parameters + kernel.weights
    loaded = sizes.total(read.get(v, 0) * v.dtype.itemsize for _, v in arguments)
    return loaded + sizes.total(value.spec.nbytes for _, value in kernel.results)


def flops(kernel: Graph) -> Size:
    """Counts a maths function as one operation, and a multiply-add as two."""
    return sizes.total(map(_flops, kernel.operations))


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
