"""The size algebra against plain integers."""

import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusion_mlir.errors import FormatError
from fusion_mlir.ir import sizes
from fusion_mlir.ir.size_text import parse_size
from fusion_mlir.ir.sizes import Symbol
from fusion_mlir.kernels import indices

N, M = sizes.symbol("n"), sizes.symbol("m")
ROW, COLUMN = Symbol("i", N).expr, Symbol("j", 6).expr
POINTS = [
    {"n": n, "m": m, "i": i, "j": j}
    for n, m, j in itertools.product((1, 2, 7), (1, 3, 12), range(6))
    for i in {0, n // 2, n - 1}
]


def leaf(size):
    return size, [sizes.evaluate(size, point) for point in POINTS]


def combined(functions, left, right):
    symbolic, plain = functions
    return symbolic(left[0], right[0]), list(map(plain, left[1], right[1]))


SAME = [(f, f) for f in (operator.add, operator.sub, operator.mul)]
DIVISIONS = [(f, f) for f in (operator.floordiv, operator.mod)]
divisors = st.sampled_from([2, 3, 4, 6, 12, N, M, 6 * N, N * M, M + 1]).map(leaf)
expressions = st.recursive(
    st.one_of(st.sampled_from([N, M, ROW, COLUMN]), st.integers(-7, 12)).map(leaf),
    lambda parts: st.one_of(
        st.builds(combined, st.sampled_from(SAME), parts, parts),
        st.builds(
            combined, st.sampled_from([(sizes.minimum, min), (sizes.maximum, max)]), parts, parts
        ),
        st.builds(combined, st.sampled_from(DIVISIONS), parts, divisors),
    ),
    max_leaves=7,
)


@settings(max_examples=600)
@given(expressions)
def test_simplifying_keeps_the_value_and_proofs_are_sound(expression):
    size, values = expression
    assert [sizes.evaluate(size, point) for point in POINTS] == values
    assert not sizes.is_less(size, max(values))
    assert not sizes.is_less(min(values), size)


@pytest.mark.parametrize(
    "shape", [(4, 5, 6), (N, 5, M), (N, 1, N - 1), (sizes.maximum(N - 2, 0), M)]
)
def test_flattening_and_unflattening_cancel(shape):
    variables = indices.variables_for(shape)
    index = indices.index_of(variables)
    assert indices.unflatten(indices.flatten(index, shape), shape) == index
    flat = Symbol("flat", sizes.product(shape)).expr
    assert indices.flatten(indices.unflatten(flat, shape), shape) == flat


def test_the_search_for_a_proof_is_short_for_a_long_size():
    names = [sizes.symbol(f"side{number}") for number in range(40)]
    size = sizes.total(sizes.maximum(x, N) - sizes.minimum(x, M) for x in names)
    before = sizes._prove.cache_info().misses
    assert not sizes.is_nonnegative(size - 1)
    assert sizes._prove.cache_info().misses - before < 200
    assert sizes.is_nonnegative(sizes.total(sizes.maximum(x, N) for x in names))


def test_text_round_trips_whatever_the_names():
    size = (sizes.symbol("past + 1") - 1) // 2 * sizes.symbol("if") + sizes.maximum(N - 3, 0)
    assert parse_size(str(size)) == size


@pytest.mark.parametrize("text", ["", "n +", "f(n, 2)", "n ** 2", "1.5", "(n + 1) * (m + 1)"])
def test_other_text_is_refused(text):
    with pytest.raises(FormatError, match="is not a size"):
        parse_size(text)
