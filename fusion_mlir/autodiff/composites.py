"""Derivatives of composite element-wise functions as wholes, like JAX's `custom_jvp`.

The formula that computes a function accurately often has a kink, an overflow or a bitcast where
the function is smooth. Such a function states its partial derivatives with `partials_of`.

Nothing marks its calls. The backward pass finds them by matching the function's own primitives as
a pattern, so the forward graph is the same with or without `grad`, a clone needs no extra care, and
the same formula written by hand gets the same derivative.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import attrs

from fusion_mlir.ir import build
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Operand, Operation, Value, record

# Takes the result and then the operands, all of one shape. None stands for a derivative of zero.
Partials: TypeAlias = Callable[..., Sequence["Operand | None"]]


@attrs.frozen
class _Composite:
    function: Callable[..., Value]
    partials: Partials
    signature: tuple[DType, ...] | None


_COMPOSITES: list[_Composite] = []
_DEEPEST_COMPARISON, _DEEPEST_STACK_COMPARISON = 6, 16
# For a loop with the name of a `function`: from its stacks, its results and their cotangents, gives
# the cotangents of the stacks. None stands for zero.
LOOP_RULES: dict[str, Callable[..., Sequence[Value | None]]] = {}


def loop_rule(op: Operation) -> Callable[..., Sequence[Value | None]] | None:
    return LOOP_RULES.get(op.attributes.get("function", "")) if op.is_control else None


def shared_calls(
    operations: Iterable[Operation], useful: Collection[Value]
) -> dict[Operation, Operation]:
    """For each loop with a rule, the call of its function on the same stacks that can stand for it.

    At a repeated eigenvalue the derivative needs the uses of the values and of the vectors at once,
    and those may come from `eigvalsh(a)` and `eigh(a)`.
    """

    def used(op: Operation) -> list[Value]:
        return [x for x in op.outputs if x in useful]

    def covers(whole: Operation, op: Operation) -> bool:
        count = len(op.outputs)
        if whole.attributes["function"] != op.attributes["function"]:
            return False
        stacks = zip(whole.inputs[count:], op.inputs[count:], strict=True)
        return all(whole.outputs[x.index].spec == x.spec for x in used(op)) and all(
            _is_same_expression(x, y, _DEEPEST_STACK_COMPARISON) for x, y in stacks
        )

    shared, distinct = {}, list[Operation]()
    # A full `svd` can stand for one that gives only values, but not the other way round.
    for op in sorted(filter(loop_rule, operations), key=lambda op: -len(used(op))):
        shared[op] = next((whole for whole in distinct if covers(whole, op)), op)
        distinct += [op] * (shared[op] is op)
    return shared


def partials_of(
    function: Callable[..., Value], signature: tuple[DType, ...] | None = None
) -> Callable[[Partials], Partials]:
    """Registers the partial derivatives of `function`, which records element-wise primitives.

    The operands have the result's dtype, unless `signature` fixes theirs; the result then has the
    first. The partials are differentiated in turn for higher orders, and may call `function`.
    """

    def register(partials: Partials) -> Partials:
        _COMPOSITES.append(_Composite(function, partials, signature))
        _patterns.cache_clear()
        return partials

    return register


class Viewed(NamedTuple):
    """A value, and the reshapes and broadcasts through which it is read, outermost first."""

    source: Value
    views: tuple[Operation, ...]

    def same_elements(self, other: Viewed) -> bool:
        if not _is_same_expression(self.source, other.source):
            return False
        mine, theirs = ([(v.name, v.attributes) for v in x.views] for x in (self, other))
        only_reshaped = all(name != "broadcast" for name, _ in mine + theirs)
        return only_reshaped or self.source.ndim == 0 or mine == theirs

    def applied(self) -> Value:
        value = self.source
        for view in reversed(self.views):
            value = record(view.name, value, **view.attributes)
        return value


def _is_same_expression(x: Value, y: Value, depth: int = _DEEPEST_COMPARISON) -> bool:
    """Recording does not merge an expression that is written twice, as in `(a - b) @ (a - b)`."""
    first, second = x.defining_op, y.defining_op
    if x is y or first is None or second is None or not depth or _is_variable(first):
        return x is y
    if (first.name, x.index, len(first.inputs)) != (second.name, y.index, len(second.inputs)):
        return False
    operands = zip(first.inputs, second.inputs, strict=True)
    return (
        first.attributes == second.attributes
        and not (first.regions or second.regions)
        and all(_is_same_expression(a, b, depth - 1) for a, b in operands)
    )


def beneath_views(x: Value, views: tuple[Operation, ...] = ()) -> Viewed:
    """Looks through reshapes and broadcasts, with which element-wise operations commute."""
    while (op := x.defining_op) is not None and _is_order_preserving_view(op):
        x, views = op.inputs[0], (*views, op)
    return Viewed(x, views)


def _is_order_preserving_view(op: Operation) -> bool:
    if op.name == "permute":
        moved = [axis for axis in op.attributes["axes"] if op.inputs[0].shape[axis] != 1]
        return moved == sorted(moved)
    return op.name in ("broadcast", "reshape") and not _is_variable(op)


def _is_variable(op: Operation) -> bool:
    """A reshape to the same shape is a variable of differentiation, unlike any other value."""
    return op.name == "reshape" and op.attributes["shape"] == op.inputs[0].shape


class _Pattern(NamedTuple):
    root: Value
    parameters: list[Value]
    partials: Partials


@functools.cache
def _patterns(dtype: DType) -> dict[str, list[_Pattern]]:
    """Each composite recorded on placeholders of rank 0, by the name of its last primitive."""
    by_root: dict[str, list[_Pattern]] = {}
    for composite in _COMPOSITES:
        signature = composite.signature or (dtype,) * composite.function.__code__.co_argcount
        if signature[0] == dtype:
            parameters = [build.placeholder(TensorSpec((), each)) for each in signature]
            root = composite.function(*parameters)
            assert root.defining_op is not None
            pattern = _Pattern(root, parameters, composite.partials)
            by_root.setdefault(root.defining_op.name, []).append(pattern)
    return by_root


def match(result: Value) -> tuple[Partials, list[Viewed]] | None:
    """The partials and the operands of the composite function that gave `result`, if one did."""
    assert result.defining_op is not None
    patterns = {} if result.is_complex else _patterns(result.dtype)
    for pattern in patterns.get(result.defining_op.name, ()):
        bindings: dict[Value, Viewed] = {}
        if _unify(pattern.root, Viewed(result, ()), bindings):
            return pattern.partials, [bindings[each] for each in pattern.parameters]
    return None


def _unify(expected: Value, found: Viewed, bindings: dict[Value, Viewed]) -> bool:
    if expected in bindings:
        return bindings[expected].same_elements(found)
    bindings[expected] = found
    wanted, op = expected.defining_op, found.source.defining_op
    if wanted is None:
        return expected.dtype == found.source.dtype
    if op is None or op.name != wanted.name or op.attributes != wanted.attributes:
        return False
    return all(
        _unify(operand, beneath_views(x, found.views), bindings)
        for operand, x in zip(wanted.inputs, op.inputs, strict=True)
    )
