"""Inline PTX, for instructions that only CUDA has."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import llvm

from fusion_mlir.codegen.lanes import VectorValue, register_type, splat
from fusion_mlir.ir.dtypes import INT32, UINT32, UINT64

WARP = 32

_CONSTRAINTS = {"i32": "r", "i64": "l", "f32": "f", "f64": "d"}


def assembly(
    text: str,
    operands: Sequence[ir.Value] = (),
    *,
    results: Sequence[ir.Type] = (),
    updated: Sequence[ir.Value] = (),
    is_pure: bool = False,
) -> list[ir.Value]:
    """Emits inline PTX. Returns `results`, then the new values of the read-write `updated`.

    In `text`, `$0` onwards number the results, then the updated registers, then the operands.
    """
    types = [*results, *(value.type for value in updated)]
    constraints = [f"={_CONSTRAINTS[str(type_)]}" for type_ in types]
    constraints += [_CONSTRAINTS[str(value.type)] for value in operands]
    constraints += [*map(str, range(len(results), len(types))), *["~{memory}"] * (not is_pure)]
    joined = [llvm.StructType.get_literal(types)] if len(types) > 1 else types
    attributes = {
        "asm_string": ir.StringAttr.get(text),
        "constraints": ir.StringAttr.get(",".join(constraints)),
        **({} if is_pure else {"has_side_effects": ir.UnitAttr.get()}),
    }
    op = ir.Operation.create("llvm.inline_asm", joined, [*operands, *updated], attributes)
    if len(types) < 2:
        return list(op.results)
    return [llvm.extractvalue(type_, op.result, [n]) for n, type_ in enumerate(types)]


def instruction(text: str, *operands: VectorValue) -> VectorValue:
    """A pure scalar instruction whose result has the first operand's type."""
    values = [x.value for x in operands]
    [value] = assembly(text, values, results=[values[0].type], is_pure=True)
    return VectorValue(value, operands[0].dtype, 1)


def opaque(x: VectorValue) -> VectorValue:
    """An optimisation barrier: `x`, with its definition hidden from LLVM. It costs nothing."""
    bits = x.bits
    [zero] = assembly("mov.b32 $0, 0;", results=[register_type(INT32, 1)], is_pure=True)
    hidden = splat(VectorValue(zero, INT32, 1).convert(bits.dtype), x.width)
    return (bits | hidden).view(x.dtype)


def lanes_that_agree(x: VectorValue, bit: int) -> VectorValue:
    """The mask of the warp's lanes whose int32 `x` has the same value of that bit."""
    text = (
        f"{{ .reg .pred p; and.b32 $0, $1, {1 << bit}; setp.ne.u32 p, $0, 0; "
        "vote.sync.ballot.b32 $0, p, -1; @!p not.b32 $0, $0; }"
    )
    [mask] = assembly(text, [x.value], results=[x.value.type])
    return VectorValue(mask, INT32, 1)


def count_ones(x: VectorValue) -> VectorValue:
    return instruction("popc.b32 $0, $1;", x)


def sync_warp() -> None:
    """Orders the accesses of a warp's lanes to shared memory."""
    assembly("bar.warp.sync -1;")


def by_halves(x: VectorValue, move: Callable[[VectorValue], VectorValue]) -> VectorValue:
    """Moves 64 bits between lanes, 32 at a time."""
    bits = x.view(UINT64)
    low, high = (move(half.convert(UINT32)).convert(UINT64) for half in (bits, bits >> 32))
    return (low | high << 32).view(x.dtype)


def shuffle(x: VectorValue, bit: int, threads: int = WARP) -> VectorValue:
    """The value of the lane whose id differs in `bit`, among the first `threads` of a warp."""
    if x.dtype.itemsize == 8:
        return by_halves(x, lambda half: shuffle(half, bit, threads))
    text = f"shfl.sync.bfly.b32 $0, $1, {bit}, {WARP - 1}, {(1 << threads) - 1};"
    [value] = assembly(text, [x.value], results=[x.value.type])
    return VectorValue(value, x.dtype, 1)
