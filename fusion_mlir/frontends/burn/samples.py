"""Infers how the numbers of a recording follow from its free sizes, given runs at several sizes.

The first run is the base. For each size, some runs vary it alone, and give a formula in that size.
The formulas are then added or multiplied, and the result must fit every run.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusion_mlir.errors import FormatError
from fusion_mlir.frontends.burn import real_formulas
from fusion_mlir.ir import build, dtypes, guards, sizes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.sizes import Expr, Shape, Size
from fusion_mlir.ir.values import Operand, Value
from fusion_mlir.ops import checks
from fusion_mlir.ops.common import along

_MOST_COMBINATIONS = 4096
_LARGEST_DIVISOR = 1024
_EXACT_IN_FLOAT32 = 1 << 24
ADVICE = "record it with these sizes among the examples"


class Samples:
    """The values of the free sizes in each run, and the symbolic sizes that tensors have so far."""

    def __init__(self, points: Sequence[Mapping[str, int]]) -> None:
        self.points, base = points, points[0]
        # For each size, the runs in which no other differs from the base.
        self._lines = {
            name: [n for n, point in enumerate(points) if {**point, name: base[name]} == base]
            for name in base
        }
        for name, line in self._lines.items():
            if len({points[n][name] for n in line}) < 3:
                raise FormatError(f"{name} needs samples at three values, to infer and to check")
        self._known: dict[Expr, tuple[int, ...]] = {}
        self._alternatives = functools.cache(self._find_alternatives)
        self.learn(map(sizes.symbol, base))

    def evaluate(self, size: Size) -> tuple[int, ...]:
        return tuple(sizes.evaluate(size, point) for point in self.points)

    def learn(self, shape: Iterable[Size]) -> None:
        for size in shape:
            if isinstance(size, Expr) and size not in self._known:
                self._known[size] = self.evaluate(size)
                self._alternatives.cache_clear()

    def check_result(self, value: Value, declared: Sequence[tuple[int, ...]]) -> None:
        self.learn(value.shape)
        found = [self._known.get(size) if isinstance(size, Expr) else None for size in value.shape]
        for n, shape in enumerate(declared):
            own = tuple(each[n] if each else s for each, s in zip(found, value.shape, strict=True))
            if own != shape:
                raise FormatError(
                    f"at {self._place(n)} its result is declared as {list(shape)}, but "
                    f"{list(value.shape)} works out as {list(own)}"
                )

    def hold(self, needed: Iterable[Guard]) -> bool:
        return all(guard.holds(point) for guard in needed for point in self.points)

    @staticmethod
    def require_equal(first: Size, rival: Size) -> None:
        guards.require(first, "==", rival, f"{first} and {rival} both fit the samples; {ADVICE}")

    def input_shape(self, shapes: Sequence[tuple[int, ...]]) -> Shape:
        symbols = [sizes.symbol(name) for name in self._lines]
        return tuple(self.merged(shapes, symbols))

    def merged(self, versions: Sequence[Any], near: Sequence[Size] = ()) -> Any:
        """One of `versions`, with a symbolic size for each integer that differs among them."""
        first = versions[0]
        if all(each == first for each in versions):
            return first
        if all(type(each) is int for each in versions):
            return self._size(tuple(versions), near)
        if all(isinstance(each, list | tuple) and len(each) == len(first) for each in versions):
            return [self.merged(column, near) for column in zip(*versions, strict=True)]
        if all(isinstance(each, dict) and each.keys() == first.keys() for each in versions):
            return {key: self.merged([each[key] for each in versions], near) for key in first}
        raise self._no_formula(versions)

    def reshaped(self, source: Shape, shapes: Sequence[tuple[int, ...]]) -> Sequence[Size]:
        """The target of a reshape. The number of elements decides between rival formulas."""
        if len(set(map(len, shapes))) == 1:
            choices = [self._alternatives(column) for column in zip(*shapes, strict=True)]
            for shape in itertools.islice(itertools.product(*choices), _MOST_COMBINATIONS):
                if sizes.product(shape) == sizes.product(source):
                    return shape
        return list(self.merged(shapes, source))

    def scalar(self, numbers: Sequence[float], dtype: DType) -> Operand:
        if len(set(map(repr, numbers))) == 1:
            return numbers[0]
        if not all(map(math.isfinite, numbers)):
            raise self._no_formula(numbers)
        whole = tuple(map(int, numbers))
        if list(whole) == list(numbers) and self._alternatives(whole):
            return self._size(whole, ())
        if dtype in dtypes.FLOATS:
            if list(whole) == list(numbers) and (size := self._rounded(whole)) is not None:
                return size
            formula = real_formulas.fit(numbers, self._ratios(numbers), self.evaluate)
            if formula is not None:
                for size, _ in formula.ratio:  # Adds the guards against its rivals.
                    self._size(self.evaluate(size), ())
                return formula.value(dtype)
        raise self._no_formula(numbers)

    def progression(
        self, arrays: Sequence[NDArray[Any]], shapes: Sequence[tuple[int, ...]]
    ) -> Value:
        """Data that differs among the runs, which must rise evenly along each axis, as `arange`."""
        dtype, shape = arrays[0].dtype, self.merged(shapes)
        found = [
            start_and_steps(array, whole) if array.dtype == dtype else None
            for array, whole in zip(arrays, shapes, strict=True)
        ]
        parts = [each for each in found if each is not None]
        if len(parts) < len(found):
            raise FormatError(
                "a tensor that the model makes from data changes with the free sizes, and is no "
                "`arange` or filled tensor. Compute it from `Tensor::arange`, or make it an input"
            )
        wide = dtypes.accumulator(dtype) if dtype in dtypes.FLOATS else dtypes.INT64
        starts, *slopes = zip(*parts, strict=True)
        usual = next((start for start in starts if start is not None), 0)
        begins = [usual if start is None else start for start in starts]
        result = checks.number_as(self.scalar(begins, wide), wide)
        for axis, steps in enumerate(slopes):
            seen = {step for step in steps if step is not None}
            if seen - {0}:
                # An axis of one element has no step, so it agrees with any that the others share.
                filled = [min(seen) if step is None else step for step in steps]
                if wide != dtypes.INT64:  # They are no more precise than the data.
                    filled = np.array(filled, wide).tolist()
                    is_constant = np.allclose(filled, filled[-1], 4 * np.finfo(wide).eps, 0)
                    filled = filled[-1:] if is_constant else filled
                step = checks.number_as(self.scalar(filled, wide), wide)
                result = result + along(build.iota(shape[axis], wide), axis, len(shape)) * step
        return result.astype(dtype).broadcast_to(shape)

    def _rounded(self, numbers: tuple[int, ...]) -> Size | None:
        """A size that gives these numbers once it is a float32, which rounds the large ones."""
        exact = {n: number for n, number in enumerate(numbers) if abs(number) <= _EXACT_IN_FLOAT32}
        has_lines = all(len(exact.keys() & line) > 4 for line in self._lines.values())
        if 0 not in exact or len(exact) == len(numbers) or not has_lines:
            return None
        others = Samples([self.points[n] for n in exact])
        others.learn(self._known)
        for size in others._alternatives(tuple(exact.values()))[:1]:
            if np.allclose(np.array(self.evaluate(size), float), np.array(numbers, float), 2e-7, 0):
                return others._size(tuple(exact.values()), ())
        return None

    def _size(self, numbers: tuple[int, ...], near: Sequence[Size]) -> Size:
        """A size in `near`, or a formula, with guards that all which fit give the same."""
        for size in near:
            if isinstance(size, Expr) and self._known.get(size) == numbers:
                return size
        if not (found := self._alternatives(numbers)):
            raise self._no_formula(numbers)
        for rival in found[1:]:
            self.require_equal(found[0], rival)
        return found[0]

    def _find_alternatives(self, numbers: tuple[int, ...]) -> list[Size]:
        if len(set(numbers)) == 1:
            return [numbers[0]]
        found: list[Size] = [size for size, values in self._known.items() if values == numbers]
        choices = [self._along(name, numbers) for name in self._varying(numbers)]
        for parts in itertools.islice(itertools.product(*choices), _MOST_COMBINATIONS):
            found += [x for x in self._combined(parts, numbers[0]) if self.evaluate(x) == numbers]
        return list(dict.fromkeys(found))

    def _combined(self, parts: Sequence[Size], base: int) -> Iterator[Size]:
        """The sum and the product of formulas in one size each, which all give `base` there."""
        yield base + sizes.total(part - base for part in parts)
        product = sizes.product(
            part // math.gcd(*(scale for _, scale in sizes.terms_of(part))) for part in parts
        )
        if divisor := sizes.evaluate(product, self.points[0]):
            yield product * (base // divisor)

    def _varying(self, numbers: Sequence[float]) -> list[str]:
        return [name for name, line in self._lines.items() if len({numbers[n] for n in line}) > 1]

    def _along(self, name: str, numbers: Sequence[int]) -> list[Size]:
        """The formulas `a * x + b` that fit the runs in which only this size varies."""
        line, symbol = self._lines[name], sizes.symbol(name)

        def fits(bases: Iterable[Size], *, is_known: bool) -> list[Size]:
            found = []
            for x in bases:
                pairs = sorted({(sizes.evaluate(x, self.points[n]), numbers[n]) for n in line})
                (x0, y0), (x1, y1) = pairs[0], pairs[-1]
                a = (y1 - y0) // (x1 - x0) if x1 != x0 else 0
                b = y0 - a * x0
                # One more value than there are unknowns: `a`, perhaps `b`, perhaps a divisor.
                is_checked = len(pairs) > (1 + (b != 0) if is_known else 3)
                if is_checked and all(a * each + b == y for each, y in pairs):
                    found.append(a * x + b)
            return found

        found = fits([symbol, symbol * symbol], is_known=True)
        pairs = sorted({(self.points[n][name], numbers[n]) for n in line})
        if not found:
            divisors = (d for d in _divisors(pairs) if _may_be_quotient(pairs, d))
            quotients = ([symbol // d, sizes.ceildiv(symbol, d)] for d in divisors)
            found = next(filter(None, (fits(pair, is_known=False) for pair in quotients)), [])
        if not found:
            found = list(_nonlinear(symbol, pairs))
        own = self._sizes_of(name)
        bases = dict.fromkeys([*own, *(atom.expr for size in own for atom in size.atoms)])
        return list(dict.fromkeys(found + fits(bases, is_known=True)))

    def _sizes_of(self, *names: str) -> list[Expr]:
        return [size for size in self._known if {s.name for s in size.symbols} == set(names)]

    def _ratios(self, numbers: Sequence[float]) -> list[real_formulas.Ratio]:
        """The products and quotients of sizes on which these numbers might depend."""
        names = self._varying(numbers)
        factors = []
        for name in names:
            symbol = sizes.symbol(name)
            plain = dict.fromkeys([*self._sizes_of(name), symbol - 1, symbol + 1, symbol * symbol])
            factors.append([(size, power) for size in plain for power in (1, -1)])
        wholes = [*self._sizes_of(*names), sizes.total(map(sizes.symbol, names))]
        products = itertools.islice(itertools.product(*factors), 16 * _MOST_COMBINATIONS)
        return [*products, *(((size, power),) for size in wholes for power in (1, -1))]

    def _place(self, run: int) -> str:
        return ", ".join(f"{name} = {size}" for name, size in self.points[run].items())

    def _no_formula(self, versions: Sequence[Any]) -> FormatError:
        firsts = {repr(each)[:40]: n for n, each in reversed(list(enumerate(versions)))}
        shown = sorted(firsts.items(), key=lambda pair: pair[1])[:4]
        seen = "; ".join(f"{text} at {self._place(n)}" for text, n in shown)
        return FormatError(
            f"found no formula in the free sizes for a number that is {seen}. Give examples that "
            "lie further apart, compute it with tensors, make it an input, or fix that size"
        )


def _divisors(pairs: Sequence[tuple[int, int]]) -> range:
    """Those that two runs reach, since a single one fits some divisor by chance."""
    return range(2, min(pairs[-2][0], _LARGEST_DIVISOR) + 1)


def _may_be_quotient(pairs: Sequence[tuple[int, int]], divisor: int) -> bool:
    """A quick test, on the first and the last run."""
    (first, at_first), (last, at_last) = pairs[0], pairs[-1]
    spans = ((last + up) // divisor - (first + up) // divisor for up in (0, divisor - 1))
    return any(span and at_last != at_first and (at_last - at_first) % span == 0 for span in spans)


def _nonlinear(symbol: Expr, pairs: Sequence[tuple[int, int]]) -> Iterator[Size]:
    """The clamps, remainders and fractions of a size that give these pairs of size and number."""
    if len(pairs) < 5:
        return
    (first, at_first), (last, at_last) = pairs[0], pairs[-1]

    def fitted(sign: int, function: Callable[[Size, int], Size], number: int) -> Iterator[Size]:
        offset = at_first - sign * function(first, number)
        if all(sign * function(x, number) + offset == y for x, y in pairs):
            yield sign * function(symbol, number) + offset

    for sign in (1, -1):
        rise = sign * (at_last - at_first)
        for clamp, bound in ((sizes.minimum, first + rise), (sizes.maximum, last - rise)):
            if pairs[1][0] <= bound <= pairs[-2][0]:  # Two runs confirm each side.
                yield from fitted(sign, clamp, bound)
        for divisor in _divisors(pairs):
            yield from fitted(sign, lambda x, d: x % d, divisor)
            yield from fitted(sign, lambda x, d: -x % d, divisor)
    # Other factors than eighths are rounded as floats, which may change the result.
    for eighths in range(8 * at_last // last - 8, 8 * at_last // last + 9):
        for up in (0, 7):
            if all((eighths * x + up) // 8 == y for x, y in pairs):
                yield (eighths * symbol + up) // 8


def start_and_steps(array: NDArray[Any], shape: tuple[int, ...]) -> list[Any] | None:
    """The first element and the step along each axis, if those give every element.

    `array` has evenly spaced elements of a tensor of this shape, or all. What says nothing is None.
    """
    if array.ndim != len(shape) or (array.size == 0) != (0 in shape):
        return None
    if array.size == 0:
        return [None] * (1 + array.ndim)
    is_float = array.dtype in dtypes.FLOATS
    wide = array.astype(np.float64 if is_float else np.int64)
    origin = (0,) * array.ndim
    start = wide[origin].item()
    if (wide == start).all():
        return [start, *(0 if size > 1 else None for size in shape)]
    steps, expected = [], np.full(array.shape, start)
    for axis, (count, size) in enumerate(zip(array.shape, shape, strict=True)):
        rise = wide[(*origin[:axis], -1, *origin[axis + 1 :])].item() - start
        step = None if size == 1 else rise / (size - 1) if is_float else rise // (size - 1)
        positions = np.arange(count) * (size - 1) // max(count - 1, 1)
        expected += positions.reshape(-1, *[1] * (array.ndim - 1 - axis)) * (step or 0)
        steps.append(step)
    slack = np.finfo(array.dtype).eps * 2 * np.abs(wide).max() if array.dtype.kind == "f" else 0
    return [start, *steps] if (np.abs(expected - wide) <= slack).all() else None
