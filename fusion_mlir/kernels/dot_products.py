"""Regroups a contraction of narrow integers for the processor's dot-product instructions.

Such an instruction multiplies the two or four integers in each 32-bit *word* of one register by
those of another, and adds them to that word's total. With words for elements and `DOT` for the
product, the contraction is an ordinary one of a half or a quarter of the depth.
"""

from __future__ import annotations

import functools

import attrs

from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import INT32, DType
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import nests, terms
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import Apply, Load, MemRef, Term, TermRewriter
from fusion_mlir.targets import Target

DOT = "dot"
MAX_GROUP = 4


@attrs.frozen
class Form:
    """What a target's instruction multiplies: `group` of `left` by as many of `right`."""

    group: int
    left: DType
    right: DType = dtypes.INT8


def form_for(target: Target) -> Form | None:
    """Without an instruction for bytes, pairs are widened to 16 bits: AVX2's own one saturates."""
    if target.kind != "cpu":
        return None
    if "avx512vnni" in target.features:
        return Form(4, dtypes.UINT8)
    return Form(4, dtypes.INT8) if "dotprod" in target.features else Form(2, dtypes.INT16)


def regrouped(kernel: Kernel, column: Symbol, target: Target) -> Kernel:
    """The kernel over words, or itself if it multiplies other dtypes than the target does."""
    form = form_for(target)
    if form is None or _factors(kernel, column, form) is None:
        return kernel
    kernel = nests.canonicalize_loops(kernel, reduced_only=True)
    axes = kernel.reduction_axes
    if extent(axes[-1]) == form.group and len(axes) > 1:
        kernel, _ = nests.merge(kernel, axes[-2:])
    elif sizes.exact_quotient(extent(axes[-1]), form.group) is None:
        kernel, _ = nests.merge(kernel, axes)
    *outer, inner = kernel.reduction_axes
    words = Symbol(f"{inner.name}w", sizes.ceildiv(extent(inner), form.group))
    if words.extent == 1 and not outer:
        return kernel
    factors = _factors(kernel, column, form)
    assert factors is not None
    operands = [
        _word(factor, inner, 0 if words.extent == 1 else words.expr, form.group, is_left=is_left)
        for factor, is_left in zip(factors, (True, False), strict=True)
    ]
    summand = {kernel.reductions[0].operands[0]: terms.apply(DOT, *operands)}
    axes = (*outer, *[words] * (words.extent != 1))
    return kernel.rewritten(replaced=summand, reduction_axes=axes)


def _factors(kernel: Kernel, column: Symbol, form: Form) -> tuple[Term, Term] | None:
    match kernel.reductions[0].operands[0]:
        case Apply(
            name="mul",
            dtype=dtype,
            operands=(Apply(name="cast", operands=(x,)), Apply(name="cast", operands=(y,))),
        ) if (dtype, x.dtype, y.dtype) == (INT32, form.left, form.right):
            return (x, y) if column in y.variables and column not in x.variables else None
    return None


def _word(factor: Term, axis: Symbol, number: Size, group: int, *, is_left: bool) -> Term:
    """Word `number` of `factor` along `axis`. Past the axis's end, a left one holds zeros."""
    places = [group * number + n for n in range(group)]
    is_ragged = sizes.exact_quotient(extent(axis), group) is None
    fields = [TermRewriter({axis: at}, maybe_out_of_bounds=is_ragged)(factor) for at in places]
    if is_ragged and is_left:
        zero = terms.constant(0, factor.dtype)
        fields = [
            terms.apply("select", terms.inside([extent(axis) - 1 - at]), field, zero)
            for at, field in zip(places, fields, strict=True)
        ]
    if (load := _as_one_load(fields)) is not None:
        return load
    bits = 32 // group

    def placed(n: int) -> Term:
        field = terms.apply("and", terms.cast(fields[n], INT32), terms.constant(2**bits - 1, INT32))
        return terms.apply("shl", field, terms.constant(n * bits, INT32))

    return functools.reduce(functools.partial(terms.apply, "or"), map(placed, range(group)))


def _as_one_load(fields: list[Term]) -> Load | None:
    first, group = fields[0], len(fields)
    if not isinstance(first, Load) or first.buffer.space == "scalar":
        return None
    for n, field in enumerate(fields):
        if not isinstance(field, Load) or field.maybe_out_of_bounds:
            return None
        if field.address != first.address + n:
            return None
    if (address := sizes.exact_quotient(first.address, group)) is None:
        return None
    buffer = first.buffer
    words = MemRef(buffer.name, INT32, buffer.size // group, buffer.space, (buffer, group))
    return terms.load(words, address)
