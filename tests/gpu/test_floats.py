"""What a Vulkan driver is free to get wrong, and we keep it from."""

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.ir import dtypes
from tests.arrays import harness, test_ufuncs
from tests.codegen.graphs import device_or_skip
from tests.tiers import thorough, tiered

TEMPTATIONS = [
    "x + 0.0, x * 0.0, x - x, x / x, 0.0 / x, x / 3, x / y, np.sqrt(x)",
    "x == x, x != x, x <= x, ~(x < y), np.isnan(x)",
    "np.where(x < 1, 1, x), np.where(x > y, y, x), x * (y > 1)",
    "np.where(x > 1, -0.0, 0.0).astype(x.dtype), np.copysign(0 * np.ones_like(x), y)",
]


def run_on(name, **options):
    device_or_skip(name)

    def run(graph, data):
        return fm.compile(graph, name, **options).run({key: data[key] for key in graph.inputs})

    return run


@pytest.mark.parametrize("name", ["vulkan", "cuda"])
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=thorough)])
def test_special_values_quotients_and_roots_are_numpys(dtype, name):
    numbers = np.array([0.0, -0.0, np.nan, np.inf, -np.inf, 1.5, 2.5, -7.3, 0.1, 65519.996], dtype)
    x, y = np.repeat(numbers, len(numbers)), np.tile(numbers, len(numbers))
    harness.check(TEMPTATIONS, run_on(name), {"x": x, "y": y})


@pytest.mark.parametrize(
    "dtype", tiered(thorough=[dtypes.FLOAT32], exhaustive=test_ufuncs.IN_FLOAT32), ids=str
)
def test_every_ufunc_on_vulkan_away_from_subnormals(dtype, monkeypatch):
    """Its float32 registers may flush them, which `tests/arrays` does not allow for."""
    numbers, info = test_ufuncs.awkward(dtype), np.finfo(np.float32)
    if dtype in dtypes.FLOATS:
        moderate = ~np.isfinite(numbers) | (numbers == 0) | (abs(np.frexp(numbers)[1]) < 100)
        monkeypatch.setattr(test_ufuncs, "awkward", lambda _: numbers[moderate])
    same = harness.assert_same

    def same_unless_subnormal(found, wanted, **tolerance):
        if wanted.dtype in dtypes.FLOATS:
            found = np.where((wanted != 0) & (abs(wanted) < info.tiny), wanted, found)
        same(found, wanted, **tolerance)

    monkeypatch.setattr(harness, "assert_same", same_unless_subnormal)
    test_ufuncs.check(dtype, run_on("vulkan"))
