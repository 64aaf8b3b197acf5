"""`np.einsum`, as a sequence of pairwise contractions."""

from __future__ import annotations

import itertools
import math
import re
import string
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fusion_mlir.errors import ArgumentError
from fusion_mlir.frontends.numpy import arguments, products, shapes, ufuncs
from fusion_mlir.frontends.numpy.reductions import reduce
from fusion_mlir.frontends.numpy.table import AliasedResult, Aliasing, Order, implements
from fusion_mlir.ir import build, dtypes, sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, broadcast_shapes

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
# The estimate of a symbolic size when choosing the contraction order.
_TYPICAL_SIZE = 1000


@attrs.frozen
class _LabelledValue:
    """A value with a label for each axis. Those that `...` covers are numbered from the end."""

    value: Value
    labels: tuple[str, ...]

    def transposed(self, labels: Sequence[str]) -> Value:
        return self.value.permute([self.labels.index(label) for label in labels])

    def sum_to(self, needed: set[str]) -> _LabelledValue:
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in needed)
        if not axes:
            return self
        kept = tuple(label for label in self.labels if label in needed)
        return _LabelledValue(reduce(np.add, self.value, axes, self.value.dtype), kept)


def _labels(text: str, ndim: int | None, covered: int = 0) -> list[str]:
    match = _TERM.fullmatch(text)
    if match is None:
        raise ArgumentError(f"{text!r} is not a valid einsum term")
    before, ellipsis, after = match.groups()
    if ndim is not None:
        covered = ndim - len(before) - len(after)
    if covered < 0 or (covered and not ellipsis):
        raise ArgumentError(f"the einsum term {text!r} does not fit the number of axes")
    return [*before, *map(str, range(covered, 0, -1)), *after]


def _subscripts_and_operands(operands: tuple[Any, ...]) -> tuple[str, Sequence[Any]]:
    """Subscripts and arrays, from einsum's string form or its sublist form."""
    if isinstance(operands[0], str):
        return operands[0].replace(" ", ""), operands[1:]

    def term(numbers: Any) -> str:
        return "".join("..." if n is ... else _LETTERS[arguments.integer(n)] for n in numbers)

    text = ",".join(map(term, operands[1::2]))
    if len(operands) % 2:
        return f"{text}->{term(operands[-1])}", operands[:-1:2]
    return text, operands[::2]


def _take_diagonals(x: Value, labels: list[str]) -> _LabelledValue:
    for first, second in itertools.combinations(range(len(labels)), 2):
        if labels[first] == labels[second]:
            square = build.conform(x, [*x.shape[:second], x.shape[first], *x.shape[second + 1 :]])
            rest = [label for axis, label in enumerate(labels) if axis not in (first, second)]
            return _take_diagonals(
                shapes.diagonal(square, 0, first, second), [*rest, labels[first]]
            )
    return _LabelledValue(x, tuple(labels))


@implements("einsum", order=Order.UNKNOWN)
def einsum(
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    order: Any = "K",
    casting: Any = "safe",
    optimize: Any = False,
) -> Value | AliasedResult:
    subscripts, arrays = _subscripts_and_operands(operands)
    inputs, arrow, output = subscripts.partition("->")
    texts, values = inputs.split(","), [arguments.array(x) for x in arrays]
    if len(texts) != len(values):
        raise ArgumentError(f"{subscripts!r} names {len(texts)} operands, not {len(values)}")
    common = arguments.result_type(*values) if dtype is None else dtypes.as_dtype(dtype)
    compute_dtype, terms = common if len(values) == 1 else dtypes.accumulator(common), []
    for text, x in zip(texts, values, strict=True):
        arguments.check_cast(x.dtype, common, casting)
        terms.append(_take_diagonals(arguments.array(x, compute_dtype), _labels(text, x.ndim)))
    extent: dict[str, Size] = {}
    for term in terms:
        for label, size in zip(term.labels, term.value.shape, strict=True):
            [extent[label]] = broadcast_shapes((extent.get(label, 1),), (size,))
    if not arrow:
        output = "..." + "".join(each for each in _LETTERS if inputs.count(each) == 1)
    wanted = _labels(output, None, sum(map(str.isdigit, extent)))
    if len(set(wanted)) != len(wanted) or not extent.keys() >= set(wanted):
        raise ArgumentError(f"the output {output!r} repeats a label, or has one that no input has")
    terms = [
        _LabelledValue(t.value.broadcast_to([extent[i] for i in t.labels]), t.labels) for t in terms
    ]
    while len(terms) > 1:
        terms = _contract_cheapest_pair(terms, set(wanted), extent)
    result = terms[0].sum_to(set(wanted)).transposed(wanted).astype(common)
    # With one operand and nothing summed, NumPy gives a view.
    return (
        AliasedResult(result, Aliasing.VIEW)
        if len(values) == 1 and wanted and out is None
        else result
    )


def _contract_cheapest_pair(
    terms: list[_LabelledValue], wanted: set[str], extent: dict[str, Size]
) -> list[_LabelledValue]:
    def others(pair: tuple[int, int]) -> list[_LabelledValue]:
        return [term for place, term in enumerate(terms) if place not in pair]

    def needed(pair: tuple[int, int]) -> set[str]:
        return wanted.union(*(term.labels for term in others(pair)))

    def cost(pair: tuple[int, int]) -> tuple[int, int]:
        labels = {*terms[pair[0]].labels, *terms[pair[1]].labels}
        guess = {i: n if isinstance(n := extent[i], int) else _TYPICAL_SIZE for i in labels}
        return math.prod(guess[i] for i in labels & needed(pair)), math.prod(guess.values())

    pair = min(itertools.combinations(range(len(terms)), 2), key=cost)
    return [*others(pair), _product(terms[pair[0]], terms[pair[1]], needed(pair), extent)]


def _product(
    x: _LabelledValue, y: _LabelledValue, needed: set[str], extent: dict[str, Size]
) -> _LabelledValue:
    x = x.sum_to(needed | set(y.labels))
    y = y.sum_to(needed | set(x.labels))
    batch = [label for label in x.labels if label in y.labels and label in needed]
    summed = [label for label in x.labels if label not in needed]
    rows = [label for label in x.labels if label not in y.labels]
    columns = [label for label in y.labels if label not in x.labels]
    labels = (*batch, *rows, *columns)
    if not summed or (not rows and not columns):
        # No element is reused, so a multiply and a sum, which fuse, beat a matmul.
        every = (*labels, *summed)
        left, right = (
            t.transposed([i for i in every if i in t.labels]).reshape(
                [extent[i] if i in t.labels else 1 for i in every]
            )
            for t in (x, y)
        )
        return _LabelledValue(ufuncs.apply(np.multiply, left, right), every).sum_to(needed)

    def matrices(term: _LabelledValue, *groups: list[str]) -> Value:
        merged = (sizes.product(extent[label] for label in group) for group in groups)
        transposed = term.transposed([*batch, *groups[0], *groups[1]])
        return transposed.reshape([*(extent[label] for label in batch), *merged])

    product = products.batched_matmul(matrices(x, rows, summed), matrices(y, summed, columns))
    return _LabelledValue(product.reshape([extent[label] for label in labels]), labels)
