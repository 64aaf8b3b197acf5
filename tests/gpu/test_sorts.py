"""Sorts of every length against NumPy's stable one, bit for bit, on each GPU that is present."""

import numpy as np
import pytest

from fusion_mlir.ir import build
from tests.codegen.graphs import assert_exact, awkward_numbers, compiled, device_or_skip, graph_of
from tests.tiers import tiered


@pytest.fixture(params=["vulkan", "cuda"])
def device(request):
    return device_or_skip(request.param)


def assert_sorted(graph, run, *arrays):
    """Zeros compare equal, so their signs are what shows that a sort of values is stable."""
    for result, wanted in zip(*assert_exact(graph, run, *arrays), strict=True):
        np.testing.assert_array_equal(
            np.signbit(result[wanted == 0]), np.signbit(wanted[wanted == 0])
        )


@pytest.mark.parametrize(
    ("shape", "dtype"),
    tiered(
        quick=[((70, 13), "float32")],
        thorough=[((2, 4001), "float32"), ((2, 3841), "float16"), ((3, 20_011), "float64")],
        exhaustive=[
            ((3, 1000), "int64"),
            ((2, 896), "uint8"),
            ((300, 48), "bfloat16"),
            ((5, 7680), "bool"),
            ((1, 300_007), "int32"),
        ],
    ),
    ids=str,
)
def test_static_lengths(shape, dtype, device):
    def sorts(x, y):
        return *build.sort(x, 1), build.sort(y, 1, descending=True)[0], *build.sort(x, 0)[1:]

    graph = graph_of(sorts, *[(shape, dtype)] * 2)
    arrays = (awkward_numbers(shape, dtype, seed) for seed in (0, 1))
    assert_sorted(graph, compiled(graph, device), *arrays)


@pytest.mark.parametrize("dtype", tiered(thorough=["float32"], exhaustive=["int64"]))
def test_symbolic_lengths(dtype, device):
    graph = graph_of(lambda x: build.sort(x, 1, descending=True), (("rows", "length"), dtype))
    run, rng = compiled(graph, device), np.random.default_rng(0)
    # Around the multiples of every size that a tile can have.
    edges = [128 * n * tiles + 1 - n % 3 for n in (7, 22, 30) for tiles in (1, 2, 4)]
    lengths = [0, 1, 2, 7, 8, 15, 16, 896, 3840, *edges, *rng.integers(2, 700, 10), 70_001]
    for length in lengths:
        rows = rng.integers(1, 3 + 9000 // (length + 1))
        assert_sorted(graph, run, awkward_numbers((rows, length), dtype, length))
    assert_sorted(graph, run, np.zeros((0, 9), dtype))
    ramp = np.arange(9001).astype(dtype)
    assert_sorted(graph, run, np.stack([ramp, -ramp, ramp * 0]))
