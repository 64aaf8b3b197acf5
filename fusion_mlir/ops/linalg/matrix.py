"""A real or complex matrix of graph values, and the loops that carry such matrices."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import attrs

from fusion_mlir.ir import build, control, sizes
from fusion_mlir.ir.dtypes import FLOAT64, INT64, DType
from fusion_mlir.ir.sizes import Shape, Size
from fusion_mlir.ir.values import Operand, Value, elementwise

Term: TypeAlias = "Matrix | Operand"
_Key: TypeAlias = tuple[Size | slice, Size | slice]

SMALL = 32  # The most rows of a matrix that is not worked on in blocks.
BLOCK = 32
# A sum of squares below this may have lost digits. In a normalised matrix it counts as zero.
NEGLIGIBLE = 2.0**-900


@attrs.frozen(eq=False)
class Matrix:
    """Its last two axes are the rows and the columns. A vector is one row, or one column.

    Indexing keeps both axes. The operators broadcast, and take real values and numbers too.
    """

    re: Value
    im: Value | None = None

    @property
    def parts(self) -> list[Value]:
        return [self.re] if self.im is None else [self.re, self.im]

    @property
    def shape(self) -> Shape:
        return self.re.shape

    @property
    def rows(self) -> Size:
        return self.shape[-2]

    @property
    def columns(self) -> Size:
        return self.shape[-1]

    def map(self, function: Callable[[Value], Value]) -> Matrix:
        return Matrix(*map(function, self.parts))

    def zip(self, other: Matrix, function: Callable[[Value, Value], Value]) -> Matrix:
        """`function` of the real parts, and of the imaginary ones if either has one."""
        return Matrix(*map(function, self.like(other).parts, other.like(self).parts))

    def like(self, other: Matrix) -> Matrix:
        """The same numbers, as complex ones if `other` is complex."""
        if self.im is not None or other.im is None:
            return self
        return Matrix(self.re, build.full(self.shape, 0, self.re.dtype))

    def zeros(self, rows: Size, columns: Size) -> Matrix:
        return self.map(lambda x: build.full((*x.shape[:-2], rows, columns), 0, x.dtype))

    def astype(self, dtype: DType) -> Matrix:
        return self.map(lambda x: x.astype(dtype))

    @property
    def T(self) -> Matrix:
        return self.map(transposed)

    @property
    def H(self) -> Matrix:
        return self.T.conj()

    def conj(self) -> Matrix:
        return self if self.im is None else Matrix(self.re, -self.im)

    def __getitem__(self, key: _Key) -> Matrix:
        starts, counts = list[Size](), list[Size]()
        for part, size in zip(key, self.shape[-2:], strict=True):
            span = part if isinstance(part, slice) else slice(part, part + 1)
            starts.append(0 if span.start is None else span.start)
            counts.append((size if span.stop is None else span.stop) - starts[-1])
        stack = self.shape[:-2]
        return self.map(lambda x: build.slice_(x, [0] * len(stack) + starts, (*stack, *counts)))

    def updated(self, row: Size, column: Size, block: Matrix) -> Matrix:
        """The matrix with `block` in it, from that row and column on."""
        return self.zip(block, lambda x, y: build.update_slice(x, y, (row, column)))

    def gather(self, indices: Value, axis: int) -> Matrix:
        """`take_along_axis`, with indices that broadcast. One that is out of range gives 0."""
        other = self.shape[1 - axis] if self.shape[1 - axis] != 1 else indices.shape[1 - axis]

        def spread(x: Value) -> Value:
            return x.broadcast_to((x.shape[0], other) if axis == 0 else (other, x.shape[1]))

        return self.map(lambda x: build.gather(spread(x), spread(indices), axis, checked=False))

    def scatter(self, indices: Value, updates: Matrix, axis: int) -> Matrix:
        spread = indices.broadcast_to(updates.shape)
        return self.zip(
            updates, lambda x, y: build.scatter(x, spread, y, axis, "assign", checked=False)
        )

    def sum(self, axis: int) -> Matrix:
        """Down the columns for axis 0, and along the rows for axis 1."""
        return self.map(lambda x: build.reduce(x, [x.ndim - 2 + axis], "sum"))

    def diagonal(self) -> Matrix:
        """As a row."""
        stack, count = self.shape[:-2], sizes.minimum(self.rows, self.columns)
        if not isinstance(self.columns, int):
            return where(offsets(self).equals(0), self, 0).sum(0)[:, :count]
        flat = self.map(lambda x: x.reshape((*stack, 1, self.rows * self.columns)))
        step = self.columns + 1
        return flat.map(lambda x: build.narrow(x, x.ndim - 1, 0, count, step))

    def squares(self) -> Value:
        """The square of each magnitude."""
        return functools.reduce(operator.add, [part * part for part in self.parts])

    def largest_parts(self) -> Value:
        """Each magnitude to within a factor of √2, for next to no work."""
        return functools.reduce(functools.partial(elementwise, "max"), map(abs, self.parts))

    def __abs__(self) -> Value:
        return abs(self.re) if self.im is None else elementwise("hypot", self.re, self.im)

    def __neg__(self) -> Matrix:
        return self.map(operator.neg)

    def __add__(self, other: Term) -> Matrix:
        return self.zip(self._coerced(other), operator.add)

    def __sub__(self, other: Term) -> Matrix:
        return self.zip(self._coerced(other), operator.sub)

    def __mul__(self, other: Term) -> Matrix:
        return self._product(self._coerced(other), operator.mul)

    def __matmul__(self, other: Matrix) -> Matrix:
        return self._product(other, _matmul)

    def __truediv__(self, other: Term) -> Matrix:
        divisor = self._coerced(other)
        if divisor.im is None:
            return self.map(lambda x: x / divisor.re)
        unit = divisor / (size := divisor.largest_parts())
        return self * unit.conj() / unit.squares() / size

    def _coerced(self, other: Term) -> Matrix:
        if isinstance(other, Matrix):
            return other
        return Matrix(other if isinstance(other, Value) else build.full((), other, self.re.dtype))

    def _product(self, other: Matrix, times: Callable[[Value, Value], Value]) -> Matrix:
        if other.im is None:
            return self.map(lambda x: times(x, other.re))
        if self.im is None:
            return other.map(lambda x: times(self.re, x))
        real = times(self.re, other.re) - times(self.im, other.im)
        return Matrix(real, times(self.re, other.im) + times(self.im, other.re))


def _matmul(x: Value, y: Value) -> Value:
    """A small product is a sum, which leaves a stack of them free to run across vector lanes."""
    if x.ndim > 2 or y.ndim > 2 or not is_small(*x.shape, *y.shape):
        return build.matmul(x, y)
    return build.reduce(x.reshape((*x.shape, 1)) * y, [1], "sum", keepdims=False)


def is_small(*lengths: Size) -> bool:
    return all(sizes.is_nonnegative(SMALL - length) for length in lengths)


def transposed(x: Value) -> Value:
    if 1 in x.shape[-2:]:
        return x.reshape((*x.shape[:-2], x.shape[-1], x.shape[-2]))
    return x.permute([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def across(count: Size) -> Value:
    """The column numbers, as a row."""
    return build.iota(count).reshape((1, count))


def down(count: Size) -> Value:
    """The row numbers, as a column."""
    return build.iota(count).reshape((count, 1))


def offsets(x: Matrix) -> Value:
    """How far each element is to the right of the diagonal."""
    return across(x.columns) - down(x.rows)


def identity(rows: Size, columns: Size, like: Matrix) -> Matrix:
    return Matrix(across(columns).equals(down(rows)).astype(like.re.dtype)).like(like)


def where(condition: Value, x: Matrix, y: Term) -> Matrix:
    return x.zip(x._coerced(y), functools.partial(build.select, condition))


def joined(first: Matrix, second: Matrix, axis: int) -> Matrix:
    return first.zip(second, lambda x, y: build.concat([x, y], x.ndim - 2 + axis))


def hermitian(lower: Matrix) -> Matrix:
    """The Hermitian matrix that has this lower triangle."""
    whole = where(offsets(lower) <= 0, lower, lower.H)
    return whole if lower.im is None else where(offsets(lower).equals(0), Matrix(lower.re), whole)


def sqrt(x: Value) -> Value:
    return elementwise("sqrt", x)


def anywhere(flags: Value) -> Value:
    """Whether any element of a matrix of bools holds."""
    return build.reduce(flags.astype(FLOAT64), [0, 1], "sum") > 0


def normalised(x: Matrix, axes: Sequence[int] = (0, 1)) -> tuple[Matrix, Value]:
    """`x` over a power of two near its largest element, so that squares are safe; and that power.

    The power is 0 if `x` is, and NaN if `x` is not finite.
    """
    magnitudes = x.largest_parts()
    extra = [int(axis in axes and not sizes.is_less(0, x.shape[axis])) for axis in (0, 1)]
    peak = build.reduce(build.pad(magnitudes, (0, 0), extra), axes, "max")
    exponent = elementwise("min", elementwise("max", peak.bitcast(INT64) >> 52, 1), 2045)
    power, inverse = ((each << 52).bitcast(FLOAT64) for each in (exponent, 2046 - exponent))
    return x * inverse, build.select(peak.equals(0), 0, power + (peak - peak))


def flattened(matrices: Iterable[Matrix]) -> list[Value]:
    return [part for matrix in matrices for part in matrix.parts]


def regrouped(parts: Iterable[Value], like: Iterable[Matrix]) -> list[Matrix]:
    """Undoes `flattened`."""
    remaining = iter(parts)
    return [matrix.map(lambda _: next(remaining)) for matrix in like]


def _on_parts(
    step: Callable[..., Sequence[Matrix]], state: Sequence[Matrix]
) -> Callable[..., Sequence[Value]]:
    return lambda index, *parts: flattened(step(index, *regrouped(parts, state)))


def loop(count: Size, step: Callable[..., Sequence[Matrix]], *state: Matrix) -> Sequence[Matrix]:
    """Repeats `state = step(index, *state)`."""
    if count in (0, 1):
        return step(0, *state) if count else state
    return regrouped(control.for_loop(count, flattened(state), _on_parts(step, state)), state)


def repeat_while(
    condition: Callable[..., Value],
    limit: int,
    step: Callable[..., Sequence[Matrix]],
    *state: Matrix,
) -> Sequence[Matrix]:
    """Repeats `state = step(*state)` while `condition(*state)` holds, up to `limit` times.

    In a stack it goes on while that holds for any matrix, so further steps must change no result.
    """

    def tested(*state: Matrix) -> Sequence[Matrix]:
        return Matrix(condition(*state).reshape(())), *state

    start = tested(*state)
    body = _on_parts(lambda _, __, *state: tested(*step(*state)), start)
    return regrouped(control.while_loop(flattened(start), body, limit), start)[1:]


def in_blocks(
    length: Size, step: Callable[..., Sequence[Matrix]], *state: Matrix, backwards: bool = False
) -> Sequence[Matrix]:
    """Repeats `state = step(start, stop, *state)` over the blocks of an axis."""
    count = sizes.ceildiv(length, BLOCK)

    def block(index: Size, *state: Matrix) -> Sequence[Matrix]:
        start = (count - 1 - index if backwards else index) * BLOCK
        return step(start, start + sizes.minimum(BLOCK, length - start), *state)

    return loop(count, block, *state)
