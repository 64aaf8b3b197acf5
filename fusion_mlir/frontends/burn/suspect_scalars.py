"""Finds the scalars of a single recording that may stem from a freed size, and settles them.

`sum / batch` is recorded as a division by a number. One recording cannot tell that from a constant,
so the user must: with a formula in the freed sizes, or with `fixed`.
"""

from __future__ import annotations

import ast
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from fusion_mlir.errors import ArgumentError, FormatError
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Expr, Shape, Size
from fusion_mlir.ir.values import Operand, Value, constant, elementwise
from fusion_mlir.ops import checks

FIXED, ALL = "fixed", "all"

_SCALINGS = ("MulScalar", "DivScalar", "Mul", "Div")
_SUMS = ("Sum", "SumDim", "SumDims", "Matmul")
_HIGHEST_RANK = 8
_ERROR = 1e-6
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv,
}  # fmt: skip


class SuspectScalars:
    """`examples` has the recorded value of each freed size."""

    def __init__(self, examples: Mapping[str, int], settled: Any) -> None:
        if not isinstance(settled, Mapping) or not all(
            isinstance(f, str) for f in settled.values()
        ):
            raise ArgumentError(f'scalars must look like {{7: "1 / batch"}}, not {settled!r:.60}')
        self._examples = examples
        self._settled = {str(position): formula for position, formula in settled.items()}
        if self._settled.get(ALL, FIXED) != FIXED:
            raise ArgumentError(f"scalars: `{ALL}` can only be `{FIXED}`")
        self._unused = {key for key in self._settled if key != ALL}
        self._shapes: set[Shape] = set()
        self._counts: dict[int, Size] = {}
        # Sums over a freed axis, and what is computed from one of them alone.
        self._sums: dict[Value, Size] = {}

    def check_all_used(self) -> None:
        if self._unused:
            raise ArgumentError(
                f"scalars: operation {min(self._unused)} has no scalar, or no size is freed"
            )

    def observe(self, variant: str, operands: Sequence[Value], results: Iterable[Value]) -> None:
        for result in results:
            lost = sizes.symbols_of(*(s for x in operands for s in x.shape))
            lost -= sizes.symbols_of(*result.shape)
            if lost and (variant in _SUMS or variant.endswith("Backward")):
                self._sums[result] = min(lost, key=repr).expr
            elif len(operands) == 1 and operands[0] in self._sums:
                self._sums[result] = self._sums[operands[0]]
            self.learn(result.shape)

    def learn(self, shape: Shape) -> None:
        """Notes each product of these sizes that has a symbol."""
        if shape in self._shapes:
            return
        self._shapes.add(shape)
        ranks = range(1, len(shape) + 1) if len(shape) <= _HIGHEST_RANK else (1, len(shape))
        for rank in ranks:
            for count in map(sizes.product, itertools.combinations(shape, rank)):
                if isinstance(count, Expr):
                    self._counts.setdefault(sizes.evaluate(count, self._examples), count)

    def settle(
        self,
        position: int,
        variant: str,
        numbers: Mapping[str, float],
        operands: Sequence[Value],
        dtype: DType,
    ) -> dict[str, Operand]:
        """What to use in place of those of an operation's `numbers` that follow from a size."""
        if numbers and (formula := self._settled.get(str(position))) is not None:
            self._unused.discard(str(position))
            return {} if formula == FIXED else self._replaced(formula, numbers, dtype)
        is_scaling = variant in _SCALINGS
        summed = next((self._sums[x] for x in operands if x in self._sums and is_scaling), None)
        for number in () if ALL in self._settled else numbers.values():
            if isinstance(number, bool) or not 0 < abs(number) < math.inf:
                continue
            if (formula := next(self._formulas(abs(number), is_scaling), None)) is not None:
                guess = formula if number > 0 else f"-({formula})"
                raise _suspicion(position, f"its scalar {number} may be {guess}", guess)
            if summed is not None:
                size = sizes.evaluate(summed, self._examples)
                is_divisor = variant.startswith("Div")
                factor = number / max(size, 1) if is_divisor else number * size
                guess = f"{factor:.8g}{'*' if is_divisor else '/'}{summed}"
                cause = f"it scales a sum over {summed}, so its scalar {number} may be {guess}"
                raise _suspicion(position, cause, guess)
        return {}

    def settle_resize(self, position: int, x: Value, output_size: Any) -> Sequence[Size]:
        """Burn records the size that an image is resized to, even where it was given a factor."""
        counts = checks.per_axis(output_size, x, "output_size", 0)
        axes = list(zip(x.shape[2:], counts, strict=True))
        text = self._settled.get(str(position), self._settled.get(ALL))
        self._unused.discard(str(position))
        if text is None and sizes.symbols_of(*x.shape[2:]):
            guess = ",".join(str(self._scaled(size, count)) for size, count in axes)
            raise _suspicion(position, f"its output size {list(counts)} may be {guess}", guess)
        if text is None or text == FIXED:
            return counts
        recorded, results = self._evaluated(text, dtypes.FLOAT64)
        if checks.listed(recorded) != list(counts):
            raise ArgumentError(f"scalars: {text} gives {recorded} as recorded, not {list(counts)}")
        return checks.listed(results)

    def _scaled(self, size: Size, count: int) -> Size:
        """The multiple or fraction of `size` that is `count` as recorded."""
        factor = Fraction(count, sizes.evaluate(size, self._examples) or 1)
        return size * factor.numerator // factor.denominator

    def _formulas(self, number: float, is_scaling: bool) -> Iterator[str]:
        """Ways to get `number` from a size. Each form is solved for the size that it would need."""
        forms = {"{}": number, "1/{}": 1 / number}
        if number > 1 or is_scaling:
            forms |= {"{}-1": number + 1, "{}+1": number - 1}
        if is_scaling:
            square = number * number
            forms |= {"1/({}-1)": 1 / number + 1, "2*{}": number / 2, "0.5/{}": 0.5 / number}
            forms |= {"sqrt({})": square, "1/sqrt({})": 1 / (square or math.nan)}
            if number != 1:
                forms |= {"{0}/({0}-1)": number / (number - 1), "1-1/{}": 1 / (1 - number)}
        for form, size in forms.items():
            is_whole = 0 < size < 2**62 and math.isclose(size, round(size), rel_tol=_ERROR)
            if is_whole and (count := self._counts.get(round(size))) is not None:
                is_bare = form == "{}" or sizes.as_symbol(count)
                yield form.format(count if is_bare else f"({count})")

    def _replaced(
        self, text: str, numbers: Mapping[str, float], dtype: DType
    ) -> dict[str, Operand]:
        wide = dtypes.accumulator(dtype) if dtype in dtypes.FLOATS else dtypes.FLOAT64
        recorded, result = self._evaluated(text, wide)
        fields = [
            key
            for key, x in numbers.items()
            if not isinstance(recorded, list) and math.isclose(x, recorded, rel_tol=_ERROR)
        ]
        if not fields:
            found = " and ".join(map(str, numbers.values()))
            raise ArgumentError(f"scalars: {text} gives {recorded} as recorded, not {found}")
        return dict.fromkeys(fields, result.astype(dtype) if isinstance(result, Value) else result)

    def _evaluated(self, text: str, dtype: DType) -> list[Any]:
        """A formula, or several with commas between: at the recorded sizes, and at any."""
        symbols = {name: sizes.symbol(name) for name in self._examples}
        try:
            tree = ast.parse(text.strip(), mode="eval").body
            return [
                [_computed(each, given, dtype) for each in tree.elts]
                if isinstance(tree, ast.Tuple)
                else _computed(tree, given, dtype)
                for given in (self._examples, symbols)
            ]
        except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError):
            raise ArgumentError(
                f"scalars: {text!r:.60} is no formula of numbers, {', '.join(symbols)}, "
                "+ - * / //, sqrt and log"
            ) from None


def _suspicion(position: int, cause: str, guess: str) -> FormatError:
    # A size that `shapes` changes to another number has no name that a formula could use.
    formula = "FORMULA, with the size freed by a name," if "'" in guess else f"'{guess}',"
    return FormatError(
        f"{cause}, which one recording cannot tell. Record it with the fusion-mlir crate, which "
        f"tries several sizes. Or say which it is: --scalar {position}={formula} or --scalar "
        f"{position}={FIXED}; --scalar {ALL}={FIXED} keeps all others (scalars= in Python)"
    )


def _computed(node: ast.expr, names: Mapping[str, Size], dtype: DType) -> Any:
    """A formula's value: a number, a symbolic size as long as it is whole, or else a tensor."""

    def real(x: Any) -> Any:
        return constant(x, dtype) if isinstance(x, Expr) else x

    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name) if name in names:
            return names[name]
        case ast.UnaryOp(op=ast.USub()):
            return -_computed(node.operand, names, dtype)
        case ast.BinOp() if type(node.op) in _OPERATORS:
            sides = [_computed(side, names, dtype) for side in (node.left, node.right)]
            if isinstance(node.op, ast.Div) or not all(isinstance(x, int | Expr) for x in sides):
                sides = [real(side) for side in sides]
            return _OPERATORS[type(node.op)](*sides)
        case ast.Call(func=ast.Name(id="sqrt" | "log" as name), args=[argument], keywords=[]):
            x = real(_computed(argument, names, dtype))
            return elementwise(name, x) if isinstance(x, Value) else getattr(math, name)(x)
        case ast.Call(func=ast.Name(id="floordiv"), args=[left, right], keywords=[]):
            return _computed(left, names, dtype) // _computed(right, names, dtype)
    raise ValueError(node)
