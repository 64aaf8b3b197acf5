"""The body of an entry point while it is built: which tensor holds each buffer."""

from __future__ import annotations

import attrs
from iree.compiler import ir

from fusion_mlir.codegen import entry
from fusion_mlir.graph import sizes
from fusion_mlir.graph.specs import TensorSpec
from fusion_mlir.kernels.terms import Buffer


@attrs.define
class Frame:
    """What one call of a fused function works on. Each launch adds the tensors that it writes."""

    symbols: dict[str, ir.Value]
    # A flat tensor for each buffer; for a scalar, its bits.
    values: dict[Buffer, ir.Value] = attrs.Factory(dict)
    # Where the elements start, for the tensors that are the caller's own memory.
    offsets: dict[Buffer, ir.Value] = attrs.Factory(dict)

    def tensor_type(self, buffer: Buffer) -> ir.Type:
        return entry.flat_type(TensorSpec((buffer.size,), buffer.dtype))

    def dynamic_dims(self, buffer: Buffer) -> list[ir.Value]:
        if isinstance(buffer.size, int):
            return []
        return [entry.emit_size(sizes.maximum(buffer.size, 1), self.symbols)]
