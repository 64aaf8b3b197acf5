"""Sorts of every length against NumPy's stable one, bit for bit, on each GPU that is present."""

import numpy as np
import pytest

from fusion_mlir.ir import build
from tests.codegen.graphs import assert_exact, awkward_numbers, compiled, device_or_skip, graph_of
from tests.tiers import thorough, tiered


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
    lengths += [1_500_001] * (device.target.kind == "cuda")
    for length in lengths:
        rows = rng.integers(1, 3 + 9000 // (length + 1))
        assert_sorted(graph, run, awkward_numbers((rows, length), dtype, length))
    assert_sorted(graph, run, np.zeros((0, 9), dtype))
    ramp = np.arange(9001).astype(dtype)
    assert_sorted(graph, run, np.stack([ramp, -ramp, ramp * 0]))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    tiered(
        thorough=[((3, 180_001), "float32")],
        exhaustive=[
            ((1, 600_000), "float16"),
            ((60, 9001), "int8"),
            ((2, 300_000), "bool"),
            ((1, 1_500_001), "uint32"),
        ],
    ),
    ids=str,
)
def test_long_rows_by_radix(shape, dtype):
    def sorts(x):
        return *build.sort(x, 1, descending=True), build.sort(x, 1)[0]

    graph = graph_of(sorts, (shape, dtype))
    assert_sorted(graph, compiled(graph, device_or_skip("cuda")), awkward_numbers(shape, dtype))


def rows_to_select_from(length, dtype):
    """With many ties, with few, all equal, and in order."""
    spread = np.random.default_rng(1).normal(0, 40, length)
    plain = [spread, spread * 0, np.sort(spread)]
    with np.errstate(invalid="ignore"):
        return np.stack([awkward_numbers(length, dtype), *(x.astype(dtype) for x in plain)])


@pytest.mark.parametrize(
    ("length", "dtype"),
    tiered(
        thorough=[(9001, "float32")],
        exhaustive=[(70_000, "float64"), (20_011, "int8"), (8192, "bfloat16"), (500, "int64")],
    ),
)
def test_some_ranks_are_those_of_the_stable_sort(length, dtype, device):
    def selections(x):
        top = build.partition(x, 1, 0, length // 5, descending=True, whole=False)
        return *top, build.partition(x, 1, length // 2, 1, whole=False)[0]

    graph = graph_of(selections, ((4, length), dtype))
    assert_sorted(graph, compiled(graph, device), rows_to_select_from(length, dtype))


@thorough
def test_the_middle_ranks_of_any_length(device):
    def middle(x):
        return build.partition(x, 1, (x.shape[1] - 1) // 2, 2 - x.shape[1] % 2, whole=False)

    graph = graph_of(middle, (("rows", "n"), "float32"))
    run = compiled(graph, device)
    for length in (1, 2, 900, 1793, 7680, 7681, 30_000):
        assert_sorted(graph, run, rows_to_select_from(length, "float32"))


@thorough
def test_a_partition_keeps_every_element(device):
    x, start, stop = rows_to_select_from(12_345, "float32"), 3000, 3007
    graph = graph_of(lambda x: build.partition(x, 1, start, stop - start), (x.shape, x.dtype))
    values, places = compiled(graph, device)([x], {})
    assert values.tobytes() == np.take_along_axis(x, places, 1).tobytes()
    np.testing.assert_array_equal(np.sort(places), np.indices(x.shape)[1])
    parts = np.sort(values[:, :start]), values[:, start:stop], np.sort(values[:, stop:])
    np.testing.assert_array_equal(np.hstack(parts), np.sort(x))


@thorough
def test_skipped_launches_beside_a_portable_kernel(device):
    """IREE then places the buffers, and lets the first launch that writes one create it."""

    def both(x):
        return build.sort(x, 0)[0], build.scan(x * 0 + 1, 0, "prod")

    graph = graph_of(both, (("n",), "float32"))
    run = compiled(graph, device)
    for length in (0, 5, 5000):
        assert_sorted(graph, run, np.random.default_rng(0).random(length, np.float32))
