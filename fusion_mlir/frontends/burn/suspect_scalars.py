"""Finds the numbers of a single recording that may stem from a freed size, and settles them.

`sum / batch` is recorded as a division by a number. One recording cannot tell that from a constant,
so the user must: with a formula in the freed sizes, or with `fixed`.
"""

from __future__ import annotations

import ast
import itertools
import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from fusion_mlir.errors import ArgumentError, FormatError
from fusion_mlir.frontends.burn import plain_numbers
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
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod,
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
        # Products of a tensor's sizes: those with a symbol, by recorded value, and the others.
        self.counts: dict[int, Size] = {}
        self._fixed_counts: set[int] = set()
        self._deferred: FormatError | None = None
        # Sums over a freed axis, and what is computed from one of them alone.
        self._sums: dict[Value, Size] = {}

    def finish(self) -> None:
        if self._deferred:
            raise self._deferred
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
        """Notes each product of these sizes."""
        if shape in self._shapes:
            return
        self._shapes.add(shape)
        ranks = range(1, len(shape) + 1) if len(shape) <= _HIGHEST_RANK else (1, len(shape))
        for rank in ranks:
            for count in map(sizes.product, itertools.combinations(shape, rank)):
                if isinstance(count, Expr):
                    self.counts.setdefault(sizes.evaluate(count, self._examples), count)
                else:
                    self._fixed_counts.add(count)

    def settlement(self, position: int) -> str | None:
        """What the user says of an operation that has numbers to settle."""
        self._unused.discard(str(position))
        return self._settled.get(str(position), self._settled.get(ALL))

    def defer(self, position: int, variant: str, cause: str) -> None:
        """Refuses the recording at its end, unless an operation gives a plainer reason first."""
        if self.settlement(position) != FIXED and self._deferred is None:
            error = suspicion(position, cause, None)
            self._deferred = FormatError(f"operation {position} ({variant}): {error}")

    def settle(
        self,
        position: int,
        variant: str,
        numbers: Mapping[str, float],
        weights: Container[str],
        operands: Sequence[Value],
        dtype: DType,
    ) -> dict[str, Operand]:
        """What to use in place of those of an operation's `numbers` that follow from a size.

        `weights` names those that are tensors of one element.
        """
        for operand in operands:
            self.learn(operand.shape)
        formula = self._settled.get(str(position))
        # A formula with commas is for the operation's counts.
        if numbers and formula is not None and not (variant == "Pad" and "," in formula):
            self._unused.discard(str(position))
            return {} if formula == FIXED else self._replaced(formula, numbers, dtype)
        is_scaling = variant in _SCALINGS
        summed = next((self._sums[x] for x in operands if x in self._sums and is_scaling), None)
        for role, number in () if ALL in self._settled else numbers.items():
            if isinstance(number, bool) or not 0 < abs(number) < math.inf:
                continue
            if (formula := next(self._formulas(abs(number), is_scaling), None)) is not None:
                guess = formula if number > 0 else f"-({formula})"
                raise suspicion(position, f"its scalar {number} may be {guess}", guess)
            if summed is not None:
                size = sizes.evaluate(summed, self._examples)
                is_divisor = variant.startswith("Div")
                factor = number / max(size, 1) if is_divisor else number * size
                guess = f"{factor:.8g}{'*' if is_divisor else '/'}{summed}"
                cause = f"it scales a sum over {summed}, so its scalar {number} may be {guess}"
                raise suspicion(position, cause, guess)
            self._check_plain(position, number, may_be_trained=role in weights)
        return {}

    def settle_counts(
        self, position: int, counts: Sequence[int], cause: str | None, guess: str
    ) -> Sequence[Size]:
        """An operation's whole numbers, such as its padding. `cause` says why they are suspect."""
        text = self.settlement(position)
        if text is None and cause is not None:
            raise suspicion(position, cause, guess)
        if text is None or text == FIXED:
            return counts
        recorded, results = self._evaluated(text, dtypes.FLOAT64)
        if checks.listed(recorded) != list(counts):
            raise ArgumentError(f"scalars: {text} gives {recorded} as recorded, not {list(counts)}")
        return checks.listed(results)

    def _check_plain(self, position: int, number: float, *, may_be_trained: bool) -> None:
        """Refuses a short multiple or fraction of a size, and a number that nobody would write."""
        size = float(abs(number))
        length = plain_numbers.digits(size)
        if length == 1 or plain_numbers.is_well_known(size):
            return
        if plain_numbers.follows_from(size, self._fixed_counts):
            return
        for count, name in self.counts.items():
            [(_, scale), *_] = sizes.terms_of(name)
            if length == math.inf and plain_numbers.digits(size * abs(scale)) <= 2:
                continue  # The fixed factor explains it alone.
            for sign, factor in (("*", number / max(count, 1)), ("/", number * count)):
                # Any short decimal stays one when it is multiplied, so it must get shorter.
                most = length - (sign == "/")
                if count > 1 and plain_numbers.digits(abs(factor)) <= min(most, 3):
                    guess = f"{factor:.3g}{sign}{name if sizes.as_symbol(name) else f'({name})'}"
                    raise suspicion(position, f"its scalar {number} may be {guess}", guess)
        is_fraction = any(plain_numbers.digits(size * count) <= 2 for count in self._fixed_counts)
        if length == math.inf and not (size.is_integer() or is_fraction or may_be_trained):
            cause = f"its scalar {number} is no common constant, and may follow from a freed size"
            raise suspicion(position, cause, "FORMULA")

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
            if is_whole and (count := self.counts.get(round(size))) is not None:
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
                "+ - * / // %, sqrt and log"
            ) from None


def suspicion(position: int, cause: str, guess: str | None) -> FormatError:
    """Without a guess, no formula can be given."""
    way = f"Or, if it is a constant, say so: --scalar {position}={FIXED}"
    if guess is not None:
        # A size that `shapes` changes to another number has no name that a formula could use.
        formula = "FORMULA, with the size freed by a name," if "'" in guess else f"'{guess}',"
        way = f"Or say which it is: --scalar {position}={formula} or --scalar {position}={FIXED}"
    return FormatError(
        f"{cause}, which one recording cannot tell. Record it with the fusion-mlir crate, which "
        f"tries several sizes. {way}; --scalar {ALL}={FIXED} keeps all others (scalars= in Python)"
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
