"""The few floating-point operations whose best or only correct form depends on the target."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs
import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, math, scf, vector

from fusion_mlir.codegen.gpu import ptx
from fusion_mlir.codegen.lanes import Operand, VectorValue, register_type, select, splat, times_sign
from fusion_mlir.ir import dtypes
from fusion_mlir.targets import Target

_ROUNDINGS = {"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "round": math.roundeven}


@attrs.frozen
class Machine:
    """Emits code for one target, in our own kernels or, if `portable`, in a `linalg.generic`."""

    target: Target
    portable: bool
    zero: ir.Value | None = None  # An i32 zero whose value the compiler cannot see.

    @property
    def is_vulkan(self) -> bool:
        """Vulkan's drivers may reorder arithmetic, split an fma, and round conversions any way."""
        return self.target.kind == "vulkan"

    @property
    def has_fma(self) -> bool:
        """Whether `fma` is sure to round only once."""
        return self.target.has_fma and not self.is_vulkan

    @property
    def converts_float16(self) -> bool:
        """Whether instructions convert to and from float16, rounding to nearest even."""
        if self.target.architecture == "x86_64":
            return "f16c" in self.target.features
        return not self.is_vulkan

    def fma(self, a: VectorValue, b: Operand, c: Operand) -> VectorValue:
        """`a * b + c`, fused where the target can."""
        return a.map(math.fma, b, c) if self.target.has_fma else a * b + c

    def fence(self, x: VectorValue) -> VectorValue:
        """`x`, behind a barrier that stops it from being contracted into an FMA."""
        if self.is_vulkan or (self.target.kind == "cpu" and self.portable and self.has_fma):
            return self._opaque(x)
        if self.target.kind == "cpu" and self.has_fma:
            return x.map(lambda value: _intrinsic("llvm.arithmetic.fence", value))
        return x

    def pin(self, x: VectorValue) -> VectorValue:
        """`x`, behind a barrier to reassociation, such as `(a + b) - b = a`. Only for Vulkan."""
        return self._opaque(x) if self.is_vulkan else x

    def _opaque(self, x: VectorValue) -> VectorValue:
        if self.zero is None:
            return x
        bits = x.bits
        zero = VectorValue(self.zero, dtypes.INT32, 1).convert(bits.dtype)
        return (bits ^ splat(zero, x.width)).view(x.dtype)

    def evict_vectors(self) -> None:
        """Keeps a CPU's vector registers from holding any value across this point."""
        prefix = "v" if self.target.architecture == "aarch64" else "xmm"
        clobbers = ",".join(f"~{{{prefix}{n}}}" for n in range(self.target.vector_registers))
        llvm.inline_asm(None, [], "", clobbers, has_side_effects=True)

    def sqrt(self, x: VectorValue) -> VectorValue:
        """The square root."""
        if self.target.kind == "cuda" and x.dtype == dtypes.FLOAT32 and not self.portable:
            # `math.sqrt` would become the approximate one.
            return _each_lane(x, lambda value: _intrinsic("llvm.nvvm.sqrt.rn.f", value))
        return self.pin(x.map(math.sqrt))  # Or `abs(sqrt(-0.0))` would lose its `abs`.

    def round(self, x: VectorValue, mode: str = "round") -> VectorValue:
        """Rounds to an integer, as the primitive named `mode` does."""
        # On CUDA, IREE's expansion of `roundeven` is longer than the code below.
        if self.target.kind == "cpu" or (self.target.kind == "cuda" and mode != "round"):
            return x.map(_ROUNDINGS[mode])
        # From `threshold` up floats have no fraction, so adding it rounds to nearest even.
        threshold = 2.0 ** np.finfo(dtypes.accumulator(x.dtype)).nmant
        magnitude = abs(x)
        nearest = select(
            magnitude < threshold, self.pin(magnitude + threshold) - threshold, magnitude
        )
        if mode == "trunc":
            nearest = select(nearest > magnitude, nearest - 1, nearest)
        elif mode == "floor":
            signed = times_sign(nearest, x)
            nearest = abs(select(signed > x, signed - 1, signed))
        elif mode == "ceil":
            signed = times_sign(nearest, x)
            nearest = abs(select(signed < x, signed + 1, signed))
        return times_sign(nearest, x)


def _intrinsic(name: str, value: ir.Value) -> ir.Value:
    return llvm.call_intrinsic(value.type, name, [value], [], [])


def _each_lane(x: VectorValue, emit: Callable[[ir.Value], ir.Value]) -> VectorValue:
    if x.width == 1:
        return x.map(emit)
    elements = [emit(vector.extract(x.value, [], [i])) for i in range(x.width)]
    return VectorValue(vector.from_elements(x.value.type, elements), x.dtype, x.width)


def cuda_bfloat16(x: VectorValue) -> VectorValue:
    """A float32 rounded to bfloat16 by one instruction, which fills the lower half with zero."""

    def rounded(value: ir.Value) -> ir.Value:
        text = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
        [word] = ptx.assembly(text, [value], results=[register_type(dtypes.INT32, 1)], is_pure=True)
        return arith.bitcast(value.type, word)

    return _each_lane(x, rounded)


def _any_lane(condition: VectorValue) -> ir.Value:
    if condition.width == 1:
        return condition.value
    bit = register_type(dtypes.BOOL, 1)
    result: ir.Value = vector.reduction(bit, vector.CombiningKind.OR, condition.value)
    return result


def _retyped(values: Sequence[ir.Value], models: Sequence[VectorValue]) -> list[VectorValue]:
    return [VectorValue(value, x.dtype, x.width) for value, x in zip(values, models, strict=True)]


def if_any(
    condition: VectorValue,
    then: Callable[[], Sequence[VectorValue]],
    otherwise: Sequence[VectorValue],
) -> list[VectorValue]:
    """`then()` in the lanes where `condition` holds. It is run only if there is such a lane."""
    branch = scf.IfOp(_any_lane(condition), [x.value.type for x in otherwise], has_else=True)
    with ir.InsertionPoint(branch.then_block):
        pairs = zip(then(), otherwise, strict=True)
        scf.yield_([arith.select(condition.value, x.value, y.value) for x, y in pairs])
    with ir.InsertionPoint(branch.else_block):
        scf.yield_([x.value for x in otherwise])
    return _retyped(list(branch.results), otherwise)


def while_any(
    condition: Callable[..., VectorValue],
    step: Callable[..., Sequence[VectorValue]],
    state: Sequence[VectorValue],
) -> list[VectorValue]:
    """Repeats `state = step(*state)` in all lanes while `condition(*state)` holds in any."""
    types = [x.value.type for x in state]
    loop = scf.WhileOp(types, [x.value for x in state])
    before, after = loop.before.blocks.append(*types), loop.after.blocks.append(*types)
    with ir.InsertionPoint(before):
        arguments = list(before.arguments)
        scf.condition(_any_lane(condition(*_retyped(arguments, state))), arguments)
    with ir.InsertionPoint(after):
        scf.yield_([x.value for x in step(*_retyped(list(after.arguments), state))])
    return _retyped(list(loop.results), state)
