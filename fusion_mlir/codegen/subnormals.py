"""IREE's CPU runtime flushes subnormals to zero; our kernels turn that off while they run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm

from fusion_mlir.codegen.loops import Loops
from fusion_mlir.targets import Target

# Every exception masked, rounding to nearest, and nothing flushed.
_DEFAULT_MXCSR = 0x1F80


def _call(name: str, arguments: Sequence[ir.Value], result: ir.Type | None = None) -> ir.Value:
    return llvm.call_intrinsic(result, name, list(arguments), [], [])


@contextlib.contextmanager
def keeping_subnormals(loops: Loops, target: Target) -> Iterator[None]:
    """Code emitted inside runs in IEEE's default mode. The previous mode is restored after it."""
    if target.kind != "cpu":
        yield
        return
    word, wide = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
    if target.architecture == "aarch64":
        saved = _call("llvm.aarch64.get.fpcr", [], wide)
        _call("llvm.aarch64.set.fpcr", [arith.constant(wide, 0)])
        yield
        _call("llvm.aarch64.set.fpcr", [saved])
        return

    def slot() -> ir.Value:
        pointer, one = ir.Type.parse("!llvm.ptr"), arith.constant(word, 1)
        return llvm.alloca(pointer, one, ir.TypeAttr.get(word))

    saved, wanted = loops.hoisted((), slot), loops.hoisted((), slot)
    _call("llvm.x86.sse.stmxcsr", [saved])
    llvm.store(arith.constant(word, _DEFAULT_MXCSR), wanted)
    _call("llvm.x86.sse.ldmxcsr", [wanted])
    yield
    _call("llvm.x86.sse.ldmxcsr", [saved])
