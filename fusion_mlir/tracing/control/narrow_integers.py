"""Checks arithmetic on a scalar that is a Python int in some calls, and a narrow integer in others.

The graph holds it in the narrow dtype. A result that wraps there might not in Python, so such a
call is treated as one whose Python int outgrows 64 bits.
"""

from __future__ import annotations

from collections.abc import Iterator

from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.graph import ancestors
from fusion_mlir.ir.values import Value, elementwise, next_serial
from fusion_mlir.tracing.python_arithmetic import TOO_WIDE

_MAY_WRAP = ("add", "sub", "mul", "neg", "abs", "not", "shl", "pow", "gcd")
_FROM_PYTHON = ("constant", "scalar", "size", "cast")


def is_narrow(dtype: dtypes.DType) -> bool:
    return dtype in dtypes.INTEGERS and dtype.itemsize < 8


class MaybePythonInts(set[Value]):
    _seen = 0  # The serial up to which operations have been looked at.

    def checks_for(self, value: Value) -> Iterator[Value]:
        """Adds the new values behind `value` that come only from these and Python's numbers."""
        start, self._seen = self._seen, next_serial()
        for op in ancestors([value], start):
            others = (x.defining_op for x in op.inputs if x not in self)
            if op.regions or self.isdisjoint(op.inputs) or (result := op.outputs[0]).shape:
                continue
            if all(other is not None and other.name in _FROM_PYTHON for other in others):
                self.add(result)
                if op.name in _MAY_WRAP and is_narrow(result.dtype):
                    wide = elementwise(op.name, *(x.astype(dtypes.INT64) for x in op.inputs))
                    fits = wide.equals(result.astype(dtypes.INT64))
                    yield build.check(result, fits, "OverflowError", TOO_WIDE)
