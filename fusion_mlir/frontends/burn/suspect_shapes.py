"""Finds the counts, shapes and data of a single recording that may stem from a freed size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusion_mlir.frontends.burn import same_padding
from fusion_mlir.frontends.burn.samples import start_and_steps
from fusion_mlir.frontends.burn.suspect_scalars import FIXED, SuspectScalars, suspicion
from fusion_mlir.ir import dtypes, guards, sizes
from fusion_mlir.ir.sizes import Expr, Size
from fusion_mlir.ir.values import Value
from fusion_mlir.ops import checks
from fusion_mlir.ops.movement import bounds

SAME = "same"

_CREATIONS = ("Zeros", "Ones", "Empty", "Full", "Random", "IntRandom", "Expand")
_LONGEST_SHAPE = 8


class SuspectShapes:
    def __init__(self, examples: Mapping[str, int], suspects: SuspectScalars) -> None:
        self._examples, self._suspects = examples, suspects

    def settle(self, position: int, variant: str, arguments: dict[str, Any]) -> None:
        """Checks an operation's whole numbers, and replaces those that have a formula."""
        if variant == "Interpolate":
            self._resize(position, arguments)
        elif variant == "Pad":
            self._pad(position, arguments)
        elif "TopK" in variant:
            self._topk(position, arguments)
        elif variant in _CREATIONS:
            source = arguments["input"].shape if variant == "Expand" else ()
            made = zip(reversed(arguments["shape"]), (*reversed(source), *[1] * 32), strict=False)
            self._check_sizes(position, variant, [new for new, old in made if old == 1], "a size")
        elif variant == "Slice" and not sizes.symbols_of(*(shape := arguments["tensor"].shape)):
            ranges = zip(map(bounds, checks.listed(arguments["ranges"])), shape, strict=False)
            ends = [end for each, size in ranges for end in each[:2] if end != size]
            self._check_sizes(position, variant, ends, "a bound")
        elif variant == "Unfold":
            axis = checks.axis(arguments["input"], arguments["dim"])
            whole = [arguments["input"].shape[axis]]
            self._check_windows(position, whole, [arguments["size"]])
        elif variant.startswith("Adaptive") and "output_size" in arguments:
            counts = checks.each_axis(arguments["output_size"], arguments["x"], "output_size")
            self._check_windows(position, arguments["x"].shape[2:], counts)
        elif same_padding.VARIANTS.fullmatch(variant):
            self._windows(position, arguments)

    def check_data(self, position: int, variant: str, data: NDArray[Any]) -> None:
        """A model makes ranges, filled tensors, masks and lists of sizes on the host."""
        if data.size <= 1:
            return
        found = [size for size in data.shape if self._freed(size) is not None]
        if found and (data.dtype not in dtypes.FLOATS or _is_regular(data)):
            self._check_sizes(position, variant, found, "data with a size")
        elif data.size <= _LONGEST_SHAPE and data.dtype.kind in "iu":
            self._check_sizes(position, variant, data.ravel().tolist(), "data with an element")

    def _freed(self, number: Any) -> Size | None:
        """The freed size that is recorded as `number`. Too much else is 0 or 1."""
        return self._suspects.counts.get(number) if type(number) is int and number > 1 else None

    def _check_sizes(self, position: int, variant: str, numbers: Sequence[Any], role: str) -> None:
        for number in numbers:
            if (size := self._freed(number)) is not None:
                cause = f"it has {role} of {number}, and that may be {size}"
                self._suspects.defer(position, variant, cause)

    def _check_windows(self, position: int, shape: Sequence[Size], counts: Sequence[Any]) -> None:
        for size, count in zip(shape, counts, strict=False):
            is_whole = isinstance(size, Expr) and sizes.evaluate(size, self._examples) == count != 1
            if is_whole and self._suspects.settlement(position) != FIXED:
                raise suspicion(position, f"its size {count} may be {size}", None)

    def _resize(self, position: int, arguments: dict[str, Any]) -> None:
        """Burn records the size that an image is resized to, even where it was given a factor."""
        x, guesses = arguments["x"], []
        counts = checks.per_axis(arguments["output_size"], x, "output_size", 0)
        for size, count in zip(x.shape[2:], counts, strict=True):
            factor = Fraction(count, sizes.evaluate(size, self._examples) or 1)
            guesses.append(size * factor.numerator // factor.denominator)
        guess = ",".join(map(str, guesses))
        is_suspect = sizes.symbols_of(*x.shape[2:]) or any(map(self._freed, counts))
        if not sizes.symbols_of(*x.shape[2:]):
            guess = self._guess(counts)
        cause = f"its output size {list(counts)} may be {guess}" if is_suspect else None
        arguments["output_size"] = self._suspects.settle_counts(position, counts, cause, guess)

    def _pad(self, position: int, arguments: dict[str, Any]) -> None:
        pairs = [checks.margins(pair, "padding") for pair in checks.listed(arguments["padding"])]
        counts = [checks.whole(count, "padding") for pair in pairs for count in pair]
        axes = zip(arguments["input"].shape, pairs, strict=False)
        freed = [pair for size, pair in axes if isinstance(size, Expr)]
        # Padding to a multiple may have had nothing to add.
        is_suspect = any(map(any, freed)) or (freed and not any(counts))
        cause = f"its padding {counts} may follow from a freed size"
        is_suspect = is_suspect or any(map(self._freed, counts))
        if "," in (self._suspects.settlement(position) or ","):
            found = self._suspects.settle_counts(
                position, counts, cause if is_suspect else None, self._guess(counts)
            )
            arguments["padding"] = list(zip(found[::2], found[1::2], strict=True))
        elif is_suspect and self._suspects.settlement(position) != FIXED:
            raise suspicion(position, cause, None)

    def _topk(self, position: int, arguments: dict[str, Any]) -> None:
        role = "k" if "k" in arguments else "accumulator_len"
        k = checks.whole(arguments[role], "k")
        x = next(each for each in arguments.values() if isinstance(each, Value))
        size = x.shape[checks.axis(x, arguments.get("axis", arguments.get("dim")))]
        is_suspect = (isinstance(size, Expr) and k > 1) or self._freed(k) is not None
        cause = f"its k of {k} may follow from a freed size" if is_suspect else None
        guess = str(self._freed(k) or "FORMULA")
        [arguments[role]] = self._suspects.settle_counts(position, [k], cause, guess)

    def _windows(self, position: int, arguments: dict[str, Any]) -> None:
        """Padding that may be `Same` holds only for the sizes at which that gives it too."""
        axes = same_padding.axes(arguments)
        if not any(isinstance(size, Expr) for size, _, _ in axes):
            return
        if "kernel_size" in arguments:
            self._check_windows(position, arguments["x"].shape[2:], [side for _, side, _ in axes])
        given = checks.each_axis(arguments["padding"], arguments["x"], "padding")
        recorded = [checks.margins(each, "padding") for each in given]
        same = [same_padding.margins(*axis) for axis in axes]
        if recorded != [tuple(sizes.evaluate(x, self._examples) for x in pair) for pair in same]:
            return
        text = self._suspects.settlement(position)
        if text == SAME:
            arguments["padding"] = same
        elif text != FIXED:
            advice = (
                "its padding may be `Same`, which differs at this size. Say which it is: "
                f"--scalar {position}={SAME} or --scalar {position}={FIXED} (scalars= in Python)"
            )
            for (_, _, stride), ours, theirs in zip(axes, recorded, same, strict=True):
                if stride > 1:
                    guards.require(sizes.total(theirs), "==", sizes.total(ours), advice)

    def _guess(self, counts: Sequence[int]) -> str:
        return ",".join(str(self._freed(count) or count) for count in counts)


def _is_regular(data: NDArray[Any]) -> bool:
    """Whether it has two values at most, or rises evenly."""
    others = data[data != data.flat[0]]
    if data.size == 2 and others.size:  # Any two weights would pass.
        return bool((data == data.round()).all())
    with np.errstate(all="ignore"):
        return bool((others == others[:1]).all()) or start_and_steps(data, data.shape) is not None
