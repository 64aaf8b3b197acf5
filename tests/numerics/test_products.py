"""A product has no infinity, zero or NaN where NumPy's running product stays in range."""

import ml_dtypes
import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir import dialect
from fusion_mlir.ir import dtypes
from fusion_mlir.passes.scale_products import scale_products
from fusion_mlir.targets import BY_NAME, Options
from tests.numerics.variants import each_variant
from tests.reference import evaluate


def seesaw(length, dtype):
    """Factors that are large and small in turn, so that the running product stays near 1."""
    rng, reach = np.random.default_rng(0), ml_dtypes.finfo(dtype).maxexp // 3
    steps = np.arange(length + 1)
    running = 2 ** (rng.uniform(0.5, 1, len(steps)) * reach * (steps % 2))
    return (running[1:] / running[:-1] * rng.choice([-1, 1], length)).astype(dtype)


def scaled(function, *specs):
    module = dialect.read_module(dialect.serialise(fm.record(function, *specs)))
    scale_products(module, Options(BY_NAME["cpu-avx2"]))
    return lambda x: evaluate(module["main"], dict.fromkeys(module["main"].inputs, x))["out0"]


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
def test_special_values_and_the_ends_of_the_range(dtype):
    info = ml_dtypes.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 4, info.max, np.inf, np.nan]
    edges = np.array([*sizes, -0.0, -2, -np.inf], dtype)
    x = np.stack([*np.meshgrid(edges, edges), np.full((len(edges),) * 2, 1, dtype)], -1)
    with np.errstate(all="ignore"):
        wanted = np.prod(x.astype(np.float64), -1).astype(dtype).astype(np.float64)
    found = scaled(lambda x: np.prod(x, -1), x)(x).astype(np.float64)
    np.testing.assert_array_equal(found, wanted)
    np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(wanted[found == 0]))


@pytest.mark.parametrize("axes", [None, 0, 1, 2, (0, 2), (1, 2)])
def test_any_axes_and_lengths(axes):
    product = scaled(lambda x: np.prod(x, axes), fm.TensorSpec(("a", "b", "c"), "float32"))
    for shape in ((0, 2, 3), (1, 1, 1), (3, 129, 2), (128, 1, 300)):
        x = np.exp(np.random.default_rng(0).normal(0, 0.05, shape)).astype(np.float32)
        np.testing.assert_allclose(product(x), np.prod(x.astype(np.float64), axes), 1e-4)


def test_the_initial_value_is_the_first_factor():
    x = np.full((2, 2), 1e100)
    np.testing.assert_allclose(scaled(lambda x: np.prod(x, initial=1e-300), x)(x), 1e100)


@each_variant
def test_compiled(variant):
    long, short = seesaw(40_000, np.float32), seesaw(30, np.float64)
    inputs = {"long": long, "grid": np.stack([long[:1000]] * 9, 1), "any": long, "short": short}

    def products(long, grid, any, short):
        return long.prod(), grid.prod(0), any.prod(), short.prod(), long.cumprod()[-1]

    specs = {**inputs, "any": fm.TensorSpec(("n",), "float32")}
    results = variant.run(fm.record(products, *specs.values()), inputs)
    for found, wanted in zip(results.values(), products(**inputs), strict=True):
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(found, wanted, 1e-4)
