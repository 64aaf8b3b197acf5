"""Broadcasting between symbolic sizes, either of which may be 1 at a call.

The IR takes two such sizes to be equal. Here each operand is read with a stride of 0 or 1 instead.
That hides a producer from fusion, so a size is stretched only if the rest of the model leaves it
free to be 1: the model is recorded again with the equalities that its other operators need.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
from collections.abc import Iterable, Iterator, Sequence

from fusion_mlir.frontends.numpy import products
from fusion_mlir.ir import bounds, build, data_sizes, guards, sizes, substitution
from fusion_mlir.ir.dtypes import INT64
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.sizes import Shape, Size, Symbol
from fusion_mlir.ir.values import Value, broadcast_shapes, constant
from fusion_mlir.ops.common import fit_axis


class Broadcasts:
    """What is known of a model's broadcasts, from one recording to the next."""

    def __init__(self) -> None:
        self._equal: dict[Symbol, Size] = {}
        # The result of each set of sizes: one of them, where another operator needs it to be.
        self._settled: dict[frozenset[Size], Size] = {}
        self._members: dict[Size, frozenset[Size]] = {}
        self.used = False

    def are_equal(self, first: Size, second: Size) -> bool:
        return sizes.substitute(first - second, self._equal) == 0

    def common(self, first: Size, second: Size) -> Size:
        self.used = True
        for size, other in ((first, second), (second, first)):
            if not self.may_be_one(size):
                return size
            if self._members.get(other, {other}) <= self._members.get(size, {size}):
                return size
        members = frozenset[Size]().union(*(self._members.get(n, {n}) for n in (first, second)))
        if members in self._settled:
            return self._settled[members]
        # The largest, unless one is 0.
        largest = functools.reduce(sizes.maximum, sorted(members, key=str))
        result = sizes.minimum(largest, sizes.product(members))
        self._members.setdefault(result, members)
        return result

    def may_be_one(self, size: Size) -> bool:
        size = sizes.substitute(size, self._equal)
        factor = math.gcd(*(coefficient for _, coefficient in sizes.terms_of(size)))
        return factor == 1 and Guard(size, "==", 1).verdict() is not False

    def learn(self, needed: Iterable[Guard]) -> bool:
        """Takes in the guards of a recording, and tells whether the next one would be simpler."""
        if not self.used:
            return False
        equalities = [guard for guard in needed if guard.relation == "=="]
        before = len(self._equal), len(self._settled)
        self._equal = substitution.solutions(equalities, self._equal)
        for result, members in self._members.items():
            for member in members - {result}:
                if any(_implies_zero(g.left - g.right, result - member) for g in equalities):
                    self._settled.setdefault(members, member)
        return (len(self._equal), len(self._settled)) != before


def _implies_zero(zero: Size, size: Size) -> bool:
    """Whether `zero` is `size` times other sizes, as in the guard of a reshape."""
    factor = sizes.exact_quotient(zero, size)
    return factor is not None and len(sizes.terms_of(factor)) == 1


_current: contextvars.ContextVar[Broadcasts | None] = contextvars.ContextVar(
    "broadcasts", default=None
)


@contextlib.contextmanager
def using(broadcasts: Broadcasts | None) -> Iterator[None]:
    """With None, symbolic sizes that meet are taken to be equal."""
    token = _current.set(broadcasts)
    try:
        yield
    finally:
        _current.reset(token)


def _is_free(size: Size) -> bool:
    return not isinstance(size, int) and not bounds.loop_indices(size)


def _common_size(first: Size, second: Size) -> Size:
    facts = _current.get()
    if facts is not None and first != second and 1 not in (first, second):
        free, other = (first, second) if _is_free(first) else (second, first)
        if _is_free(free) and not bounds.loop_indices(other) and not facts.are_equal(free, other):
            return facts.common(first, second)
        if _is_free(free) and bounds.from_data(other) and facts.may_be_one(free):
            facts.used = True
            is_one = constant(free, INT64).equals(1)
            number = build.select(is_one, constant(other, INT64), constant(free, INT64))
            return data_sizes.bind(number, sizes.maximum(free, other))
    return broadcast_shapes((first,), (second,))[0]


def common_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    axes = list(zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True))
    if all(isinstance(size, int) or len({*axis} - {1}) < 2 for axis in axes for size in axis):
        return broadcast_shapes(*shapes)
    return tuple(functools.reduce(_common_size, axis) for axis in axes)


def _stretched(x: Value, shape: Sequence[Size]) -> Value:
    """Gives those of the last axes of `x` that may be 1 at a call their size in `shape`."""
    facts, original = _current.get(), x.shape
    for axis, new in reversed([*zip(reversed(range(x.ndim)), reversed(shape), strict=False)]):
        old = x.shape[axis]
        if facts is None or not _is_free(old) or new in (1, old) or bounds.loop_indices(new):
            continue
        if facts.may_be_one(old) and not facts.are_equal(old, new):
            facts.used = True
            message = f"cannot broadcast {original}: {old} is neither 1 nor the size that it meets"
            guards.require((old - 1) * (old - new), "==", 0, message)
            x = _stretched_axis(x, axis, new)
    return x


def _stretched_axis(x: Value, axis: int, new: Size) -> Value:
    is_one = constant(x.shape[axis], INT64).equals(1)
    if sizes.product(x.shape[axis + 1 :]) != 1 or bounds.from_data(new):
        return build.take(x, build.iota(new) * (~is_one).astype(INT64), axis, checked=False)
    # Along the last axis a stride would turn each vector load into a gather.
    first = build.take(x, build.full([1], 0, INT64), axis, checked=False)
    return build.select(is_one, first, fit_axis(x, axis, 0, new))


def expanded(x: Value, shape: Sequence[Size]) -> Value:
    """`x.broadcast_to(shape)`."""
    return _stretched(x, shape).broadcast_to(shape)


def together(*operands: Value) -> Sequence[Value]:
    """The operands of an element-wise operator, such that the IR's own rule broadcasts them."""
    if len({x.shape for x in operands} - {()}) < 2:
        return operands
    shape = common_shape(*(x.shape for x in operands))
    if bounds.from_data(*shape):
        return [expanded(x, shape) if x.ndim else x for x in operands]
    return [_stretched(x, shape) for x in operands]


def by_labels(operands: Sequence[Value], terms: Sequence[str]) -> Sequence[Value]:
    """The operands of an `Einsum`, in which axes with one label broadcast."""
    labelled: list[list[str | int]] = []
    for x, term in zip(operands, terms, strict=False):
        before, dots, after = term.partition("...")
        rest = x.ndim - len(before) - len(after) if dots else 0
        labelled.append([*before, *range(-rest, 0), *after])
    if [len(labels) for labels in labelled] != [x.ndim for x in operands]:
        return operands  # The equation is wrong, which `einsum` reports.
    met: dict[str | int, Size] = {}
    for x, labels in zip(operands, labelled, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            met[label] = _common_size(met.get(label, 1), size)
    pairs = zip(operands, labelled, strict=True)
    return [_stretched(x, [met[label] for label in labels]) for x, labels in pairs]


def matmul(a: Value, b: Value) -> Value:
    if min(a.ndim, b.ndim) > 2:
        batch = common_shape(a.shape[:-2], b.shape[:-2])
        a, b = (_stretched(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return products.matmul(a, b)
