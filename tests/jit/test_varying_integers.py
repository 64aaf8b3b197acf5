"""Integers that serve as positions or lengths, and lists of them, settle as sizes do."""

import numpy as np
import pytest

import fusion_mlir as fm
from tests.jit.helpers import Both, X, compiling_at_most


def test_a_position_in_a_cache_settles():
    def attend(cache, row, position):
        cache[position] = row
        return cache[: position + 1].sum(axis=0)

    both, cache = Both(attend), np.zeros((40, 2))
    with compiling_at_most(2):
        for position in range(2, 40):
            both(cache, X * position, position)
    with pytest.raises(IndexError, match="test_varying_integers"):
        both.jitted(cache, X, 40)
    both(cache, X, -3)


@pytest.mark.parametrize(("counts", "compiles"), [(range(12, 0, -1), 1), (range(1, 12), 2)])
def test_a_count_of_steps_stays_out_of_the_graph(counts, compiles):
    """A short count is unrolled until it has varied."""
    both = Both(lambda x, steps: [x * 2.0 for _ in range(steps)][-1])
    with compiling_at_most(compiles):
        for steps in counts:
            both(X, steps)


def test_a_growing_list_of_tokens_settles():
    def embed(tokens, words, places):
        assert isinstance(tokens, list)
        return words[tokens] + places[range(len(tokens))], np.array(tokens) * 2

    both, words = Both(embed), np.arange(60.0).reshape(30, 2)
    with compiling_at_most(2):
        for length in range(2, 20):
            both(list(range(-length, length, 2)), words, words[::-1] ** 2)
    with pytest.raises(IndexError):
        both.jitted([1, 2, 30], words, words)


@pytest.mark.parametrize(
    "function",
    [
        lambda items: items,
        lambda items: (items + items, [0] + items, items * 2, 2 * items),  # noqa: RUF005
        lambda items: (sum(items), items[-1:], 3 in items, items == [0, 1, 2], bool(items)),
        lambda items: items.append(len(items)),
        lambda items: (f"{items}", type(items) is list, sorted(items, reverse=True)),
    ],
)
def test_such_a_list_is_still_a_list(function):
    both = Both(function)
    for length in (2, 3, 4, 0):
        both(list(range(length)))


def test_such_an_integer_is_still_an_integer():
    def function(n):
        steps = range(1, n)
        facts = isinstance(steps, range), len(steps), steps[-1:], 2 in steps, bool(steps)
        return steps, facts, list(reversed(steps)), n / 2, n**2, -n // 3, "ab" * n, {n: n}

    both = Both(function)
    for n in (3, 4, 5, 1, 0, -2, 4):
        both(n)


def test_a_range_over_a_symbolic_size_indexes_in_a_recording():
    graph = fm.record(lambda x: x[range(len(x)), 0], fm.TensorSpec(("n", 2), "int8"))
    assert graph.outputs["out0"] == fm.TensorSpec(("n",), "int8")
