"""Compiled factorisations of hard matrices, by their residuals. `--device` applies."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fusion_mlir as fm
from tests.linalg import problems
from tests.tiers import exhaustive, thorough, tiered

SQUARE = ("solve", "inv", "cholesky", "eigh")
NAMES = (*SQUARE, "qr", "svd")
DTYPES = ("float64", "float32", "complex128", "complex64")


def _operands(name, shape, dtype, seed=0):
    rng = np.random.default_rng(seed)
    if name in ("cholesky", "eigh"):
        return [problems.hermitian(rng, shape[0], dtype, definite=name == "cholesky")]
    a = problems.general(rng, *shape, dtype, singular=name in ("qr", "svd"))
    return [a, problems.normal(rng, (len(a), shape[0], 3), dtype)] if name == "solve" else [a]


def _check(name, operands, results):
    results = results if isinstance(results, tuple) else (results,)
    expected = getattr(np.linalg, name)(*operands)
    expected = expected if isinstance(expected, tuple) else (expected,)
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in expected]
    getattr(problems, f"check_{name}")(*operands, *results)


def _jitted(name):
    function = getattr(np.linalg, name)
    return fm.jit(lambda *operands: function(*operands))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    tiered(
        [("solve", (7, 7), "float64"), ("eigh", (6, 6), "float64")],
        [
            ("solve", (2, 2), "complex64"),
            ("inv", (16, 16), "float32"),
            ("cholesky", (9, 9), "complex128"),
            ("qr", (5, 8), "complex128"),
            ("eigh", (5, 5), "complex128"),
            ("svd", (16, 16), "float64"),
            ("svd", (6, 6), "complex64"),
        ],
        [
            *((name, (n, n), dtype) for name in NAMES for n in (1, 2, 3, 32) for dtype in DTYPES),
            *((name, shape, "complex128") for name in NAMES[4:] for shape in ((9, 6), (6, 9))),
        ],
    ),
)
def test_stacks(name, shape, dtype):
    operands = _operands(name, shape, dtype)
    _check(name, operands, _jitted(name)(*operands))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    tiered(
        [("cholesky", (70, 70), "float64")],
        [
            ("solve", (70, 70), "float64"),
            ("eigh", (67, 67), "float64"),
            ("svd", (41, 41), "float64"),
        ],
        [
            *((name, (n, n), dtype) for name in NAMES for n in (33, 130) for dtype in DTYPES[::2]),
            *((name, shape, "complex128") for name in NAMES[4:] for shape in ((90, 40), (5, 50))),
        ],
    ),
)
def test_matrices_in_blocks(name, shape, dtype):
    compiled = _jitted(name)
    for operands in zip(*_operands(name, shape, dtype), strict=True):
        _check(name, operands, compiled(*operands))


@pytest.mark.parametrize("name", tiered(thorough=["cholesky"], exhaustive=NAMES))
def test_single_tiny_matrices(name):
    compiled = _jitted(name)
    for operands in zip(*_operands(name, (3, 3), "float64"), strict=True):
        _check(name, operands, compiled(*operands))


@pytest.mark.parametrize("name", tiered(thorough=["cholesky"], exhaustive=NAMES))
def test_stacks_in_blocks(name):
    operands = _operands(name, (40, 40), "float64")
    _check(name, operands, _jitted(name)(*operands))


@pytest.mark.parametrize("name", tiered(thorough=["cholesky"], exhaustive=NAMES))
def test_one_compile_serves_every_size(name):
    function = getattr(np.linalg, name)
    specs = [fm.TensorSpec(shape, "float64") for shape in (("n", "n"), ("n", 3))]
    if name == "solve":
        graph = fm.record(lambda a, b: function(a, b), *specs)
    else:
        graph = fm.record(lambda a: function(a), specs[0])
    compiled = fm.compile(graph)

    @settings(max_examples=12)
    @given(st.sampled_from([0, 1, 32, 64]) | st.integers(2, 70), st.integers(0, 1000))
    def check(n, seed):
        stacks = _operands(name, (n, n), "float64", seed)
        operands = [stack[seed % len(stack)] for stack in stacks]
        _check(name, operands, compiled(*operands))

    check()


@thorough
def test_a_matrix_does_not_depend_on_its_neighbours():
    [a] = _operands("eigh", (6, 6), "float64")
    compiled = _jitted("eigh")
    among_others = compiled(a)
    for n in range(len(a)):
        poisoned = np.where(np.arange(len(a))[:, None, None] == n, a, np.inf)
        for found, expected in zip(compiled(poisoned), among_others, strict=True):
            np.testing.assert_array_equal(found[n], expected[n])
            assert np.isnan(np.delete(found, n, 0)).all()


@thorough
def test_the_length_of_a_stack_may_vary():
    rng, compiled = np.random.default_rng(0), _jitted("inv")
    for count in (0, 5, 70, 64, 129):
        a = rng.normal(size=(count, 5, 5))
        _check("inv", [a], compiled(a))


@exhaustive
@settings(max_examples=40)
@given(
    st.sampled_from(NAMES),
    st.tuples(st.integers(1, 45), st.integers(1, 45)),
    st.sampled_from(DTYPES),
    st.integers(0, 1000),
)
def test_generated(name, shape, dtype, seed):
    operands = _operands(name, shape[:1] * 2 if name in SQUARE else shape, dtype, seed)
    _check(name, operands, _jitted(name)(*operands))
