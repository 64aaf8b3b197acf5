"""`np.einsum`, as a series of pairwise products."""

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
from fusion_mlir.frontends.numpy.table import Aliasing, Order, Placed, implements
from fusion_mlir.ir import build, dtypes, sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, broadcast_shapes

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
# What a symbolic size is taken to be when the order of the products is chosen.
_TYPICAL_SIZE = 1000


@attrs.frozen
class _Term:
    """A value with a label for each axis. Those that `...` covers are numbered from the end."""

    value: Value
    labels: tuple[str, ...]

    def arranged(self, labels: Sequence[str]) -> Value:
        return self.value.permute([self.labels.index(label) for label in labels])

    def summed_down_to(self, needed: set[str]) -> _Term:
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in needed)
        if not axes:
            return self
        kept = tuple(label for label in self.labels if label in needed)
        return _Term(reduce(np.add, self.value, axes, self.value.dtype), kept)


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


def _spelt(operands: tuple[Any, ...]) -> tuple[str, Sequence[Any]]:
    """Subscripts and arrays, from either of einsum's two ways to be called."""
    if isinstance(operands[0], str):
        return operands[0].replace(" ", ""), operands[1:]

    def term(numbers: Any) -> str:
        return "".join("..." if n is ... else _LETTERS[arguments.integer(n)] for n in numbers)

    text = ",".join(map(term, operands[1::2]))
    if len(operands) % 2:
        return f"{text}->{term(operands[-1])}", operands[:-1:2]
    return text, operands[::2]


def _without_repeats(x: Value, labels: list[str]) -> _Term:
    for first, second in itertools.combinations(range(len(labels)), 2):
        if labels[first] == labels[second]:
            square = build.conform(x, [*x.shape[:second], x.shape[first], *x.shape[second + 1 :]])
            rest = [label for axis, label in enumerate(labels) if axis not in (first, second)]
            return _without_repeats(
                shapes.diagonal(square, 0, first, second), [*rest, labels[first]]
            )
    return _Term(x, tuple(labels))


@implements("einsum", order=Order.UNKNOWN)
def einsum(
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    order: Any = "K",
    casting: Any = "safe",
    optimize: Any = False,
) -> Value | Placed:
    subscripts, arrays = _spelt(operands)
    inputs, arrow, output = subscripts.partition("->")
    texts, values = inputs.split(","), [arguments.array(x) for x in arrays]
    if len(texts) != len(values):
        raise ArgumentError(f"{subscripts!r} names {len(texts)} operands, not {len(values)}")
    common = arguments.result_type(*values) if dtype is None else dtypes.as_dtype(dtype)
    carried, terms = common if len(values) == 1 else dtypes.accumulator(common), []
    for text, x in zip(texts, values, strict=True):
        arguments.check_cast(x.dtype, common, casting)
        terms.append(_without_repeats(x.astype(carried), _labels(text, x.ndim)))
    extent: dict[str, Size] = {}
    for term in terms:
        for label, size in zip(term.labels, term.value.shape, strict=True):
            [extent[label]] = broadcast_shapes((extent.get(label, 1),), (size,))
    if not arrow:
        output = "..." + "".join(each for each in _LETTERS if inputs.count(each) == 1)
    wanted = _labels(output, None, sum(map(str.isdigit, extent)))
    if len(set(wanted)) != len(wanted) or not extent.keys() >= set(wanted):
        raise ArgumentError(f"the output {output!r} repeats a label, or has one that no input has")
    terms = [_Term(t.value.broadcast_to([extent[i] for i in t.labels]), t.labels) for t in terms]
    while len(terms) > 1:
        terms = _after_cheapest_product(terms, set(wanted), extent)
    result = terms[0].summed_down_to(set(wanted)).arranged(wanted).astype(common)
    # With one operand and nothing summed, NumPy gives a view.
    return Placed(result, Aliasing.VIEW) if len(values) == 1 and wanted and out is None else result


def _after_cheapest_product(
    terms: list[_Term], wanted: set[str], extent: dict[str, Size]
) -> list[_Term]:
    def others(pair: tuple[int, int]) -> list[_Term]:
        return [term for place, term in enumerate(terms) if place not in pair]

    def needed(pair: tuple[int, int]) -> set[str]:
        return wanted.union(*(term.labels for term in others(pair)))

    def cost(pair: tuple[int, int]) -> tuple[int, int]:
        labels = {*terms[pair[0]].labels, *terms[pair[1]].labels}
        guess = {i: n if isinstance(n := extent[i], int) else _TYPICAL_SIZE for i in labels}
        return math.prod(guess[i] for i in labels & needed(pair)), math.prod(guess.values())

    pair = min(itertools.combinations(range(len(terms)), 2), key=cost)
    return [*others(pair), _product(terms[pair[0]], terms[pair[1]], needed(pair), extent)]


def _product(x: _Term, y: _Term, needed: set[str], extent: dict[str, Size]) -> _Term:
    x = x.summed_down_to(needed | set(y.labels))
    y = y.summed_down_to(needed | set(x.labels))
    batch = [label for label in x.labels if label in y.labels and label in needed]
    summed = [label for label in x.labels if label not in needed]
    rows = [label for label in x.labels if label not in y.labels]
    columns = [label for label in y.labels if label not in x.labels]
    labels = (*batch, *rows, *columns)
    if not summed or (not rows and not columns):
        # No operand is used twice over, so a matrix product has nothing to gain.
        every = (*labels, *summed)
        left, right = (
            t.arranged([i for i in every if i in t.labels]).reshape(
                [extent[i] if i in t.labels else 1 for i in every]
            )
            for t in (x, y)
        )
        return _Term(ufuncs.apply(np.multiply, left, right), every).summed_down_to(needed)

    def matrices(term: _Term, *groups: list[str]) -> Value:
        merged = (sizes.product(extent[label] for label in group) for group in groups)
        arranged = term.arranged([*batch, *groups[0], *groups[1]])
        return arranged.reshape([*(extent[label] for label in batch), *merged])

    product = products.matrices(matrices(x, rows, summed), matrices(y, summed, columns))
    return _Term(product.reshape([extent[label] for label in labels]), labels)
