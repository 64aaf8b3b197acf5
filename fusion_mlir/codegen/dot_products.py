"""The instructions that add the dot products of narrow integers to 32-bit totals."""

from __future__ import annotations

import functools

from iree.compiler import ir
from iree.compiler.dialects import llvm, vector

from fusion_mlir.codegen import lanes, vectors
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.ir.dtypes import INT8, INT16, DType
from fusion_mlir.targets import Target

# By the bits in a register.
_PAIRS = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}


def add_dots(
    target: Target, left: VectorValue, right: VectorValue, total: VectorValue
) -> VectorValue:
    """`total` plus the dot product in each word, whose form is `kernels.dot_products.form_for`."""
    width = min(total.width, target.vector_bytes // 4)
    pieces = [
        _add(target, *(vectors.shuffle(x, x, range(n, n + width)) for x in (left, right, total)))
        for n in range(0, total.width, width)
    ]
    return functools.reduce(lambda x, y: vectors.shuffle(x, y, range(x.width + y.width)), pieces)


def _add(target: Target, left: VectorValue, right: VectorValue, total: VectorValue) -> VectorValue:
    def call(name: str, *operands: ir.Value) -> VectorValue:
        return total.map(lambda x: llvm.call_intrinsic(x.type, f"llvm.{name}", operands, [], []))

    bits, as_bytes = 32 * total.width, functools.partial(_fields, dtype=INT8)
    if "avx512vnni" in target.features:
        return call(f"x86.avx512.vpdpbusd.{bits}", total.value, as_bytes(left), as_bytes(right))
    if "dotprod" in target.features:
        return call("aarch64.neon.sdot", total.value, as_bytes(left), as_bytes(right))
    pairs = _fields(left, INT16), _fields(right, INT16)
    if target.architecture == "x86_64":
        return total + call(f"x86.{_PAIRS[bits]}", *pairs)
    fields = [VectorValue(each, INT16, 8) for each in pairs]
    halves = ([vectors.shuffle(x, x, range(n, n + 4)).value for x in fields] for n in (0, 4))
    return total + call(
        "aarch64.neon.addp", *(call("aarch64.neon.smull", *h).value for h in halves)
    )


def _fields(words: VectorValue, dtype: DType) -> ir.Value:
    return vector.bitcast(
        lanes.register_type(dtype, words.width * 4 // dtype.itemsize), words.value
    )
