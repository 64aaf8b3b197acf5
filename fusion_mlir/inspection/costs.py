"""The least memory traffic and arithmetic that a kernel needs."""

from __future__ import annotations

from fusion_mlir.ir import sizes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.primitives import PRIMITIVES, VIEWS, Family
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operation


def bytes_moved(kernel: Graph) -> Size:
    """Each result written once, and each argument read once, as far as it is read at all."""
    read = {tensor: tensor.spec.size for _, tensor in kernel.results}
    for op in reversed(kernel.operations):
        for position, tensor in enumerate(op.inputs):
            count = whole = tensor.spec.size
            if position == 0 and op.name in (*VIEWS, "gather"):
                count = read.get(op.outputs[0], 0)
            count += read.get(tensor, 0)
            read[tensor] = count if sizes.is_nonnegative(whole - count) else whole
    arguments = kernel.parameters + kernel.weights
    loaded = sizes.total(read.get(t, 0) * t.dtype.itemsize for _, t in arguments)
    return loaded + sizes.total(tensor.spec.nbytes for _, tensor in kernel.results)


def flops(kernel: Graph) -> Size:
    """Counts a maths function as one operation, and a multiply-add as two."""
    return sizes.total(map(_flops, kernel.operations))


def _flops(op: Operation) -> Size:
    made = op.outputs[0].spec.size
    match op.name:
        case "matmul":
            return 2 * made * op.inputs[0].shape[-1]
        case "conv":
            return 2 * made * sizes.product(op.inputs[1].shape[1:])
        case "reduce" | "scan" | "scatter":
            return op.inputs[-1].spec.size
    return made if PRIMITIVES[op.name].family is Family.ELEMENTWISE else 0
