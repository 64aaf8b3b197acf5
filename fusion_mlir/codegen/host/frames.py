"""A function at IREE's `flow` stage while it is built: which tensor holds each buffer."""

from __future__ import annotations

import attrs
from iree.compiler import ir

from fusion_mlir.codegen.host.builders import flat_dims, flat_type
from fusion_mlir.ir.sizes import LoopIndex
from fusion_mlir.kernels.terms import MemRef


@attrs.define
class Frame:
    """The values in scope. Each launch adds the tensors that it writes."""

    symbols: dict[str, ir.Value]
    values: dict[MemRef, ir.Value]  # A flat tensor for each buffer; for a scalar, its bits.
    indices: dict[str, LoopIndex] = attrs.Factory(dict)  # Those of `symbols` that loops define.

    def tensor_type(self, buffer: MemRef) -> ir.Type:
        return flat_type(buffer.size, buffer.dtype)

    def dynamic_dims(self, buffer: MemRef) -> list[ir.Value]:
        return flat_dims(buffer.size, self.symbols)
