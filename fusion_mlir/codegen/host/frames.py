"""The body of an entry point while it is built: which tensor holds each buffer."""

from __future__ import annotations

import attrs
from iree.compiler import ir

from fusion_mlir.codegen.host import entry
from fusion_mlir.ir import sizes
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.kernels.terms import MemRef


@attrs.define
class Frame:
    """What one call of a fused function works on. Each launch adds the tensors that it writes."""

    symbols: dict[str, ir.Value]
    # A flat tensor for each buffer; for a scalar, its bits.
    values: dict[MemRef, ir.Value] = attrs.Factory(dict)
    # Where the elements start, for the tensors that are the caller's own memory.
    offsets: dict[MemRef, ir.Value] = attrs.Factory(dict)

    def tensor_type(self, buffer: MemRef) -> ir.Type:
        return entry.flat_type(TensorSpec((buffer.size,), buffer.dtype))

    def dynamic_dims(self, buffer: MemRef) -> list[ir.Value]:
        if isinstance(buffer.size, int):
            return []
        return [entry.emit_size(sizes.maximum(buffer.size, 1), self.symbols)]
