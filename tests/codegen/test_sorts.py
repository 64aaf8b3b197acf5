"""Both sorts, ours for the CPU and the portable one: stable, with NaN last and equal zeros."""

import attrs
import numpy as np
import pytest

from fusion_mlir import targets
from fusion_mlir.ir import build, dtypes
from fusion_mlir.runtime.devices import get_device
from tests.codegen.graphs import assert_exact, awkward_numbers, compiled, device_or_skip, graph_of
from tests.tiers import thorough, tiered

HOST = targets.host_cpu()


def check(graph, run, *arrays):
    for result, wanted in zip(*assert_exact(graph, run, *arrays), strict=True):
        if result.dtype in dtypes.FLOATS:
            zeros = wanted == 0
            np.testing.assert_array_equal(np.signbit(result[zeros]), np.signbit(wanted[zeros]))


def both_ways(x):
    return *build.sort(x, 1), *build.sort(x, 0, descending=True)


@pytest.mark.parametrize(
    ("dtype", "descending"),
    tiered(thorough=[("float32", False), ("int64", True)], exhaustive=[("float64", False)]),
)
def test_rows_of_any_length(dtype, descending):
    graph = graph_of(lambda x: build.sort(x, 1, descending=descending), (("rows", "n"), dtype))
    run = compiled(graph, get_device("cpu"))
    short = [(0, 3), (3, 0), (0, 9000), (4, 1), (700, 5), *((3, n) for n in (15, 16, 17, 33, 129))]
    long = [(2, 8192), (2, 8193), (3, 16385), (1, 50001), (2, 70000), (1, 300007)]
    for shape in [*short, *long]:
        check(graph, run, awkward_numbers(shape, dtype))
    for ordered in (np.arange(40000), np.arange(40000)[::-1], np.zeros(40000)):
        check(graph, run, ordered.astype(dtype).reshape(1, -1))


@pytest.mark.parametrize(
    "dtype",
    tiered(
        [dtypes.FLOAT16], [dtypes.BOOL, dtypes.INT16, dtypes.UINT16, dtypes.BFLOAT16], dtypes.ALL
    ),
    ids=str,
)
def test_every_dtype_along_either_axis(dtype):
    graph = graph_of(both_ways, ((7, 203), dtype))
    check(graph, compiled(graph, get_device("cpu")), awkward_numbers((7, 203), dtype))


@thorough
def test_values_alone_and_indices_alone():
    def alone(*inputs):
        *integers, floats = inputs
        values = [build.sort(x, 1, descending=n % 2 == 1)[0] for n, x in enumerate(integers)]
        return *values, build.sort(floats, 1)[1]

    specs = [((3, 77), "int8"), ((3, 77), "int16"), ((1, 20001), "uint32"), ((2, 3), "uint64")]
    specs.append(((16, 8200), "float32"))
    graph = graph_of(alone, *specs)
    check(graph, compiled(graph, get_device("cpu")), *(awkward_numbers(*spec) for spec in specs))


@thorough
def test_padding_is_never_used_as_a_position():
    graph = graph_of(lambda x: build.sort(x > 5, 0)[:1], ((6, 84), "int64"))
    check(graph, compiled(graph, get_device("cpu")), np.arange(504).reshape(6, 84))


@thorough
def test_fused_prologue_and_top_k():
    def top_five(x, rows):
        scores = build.take(x, rows, 0).permute([1, 0]) * 3 - 1
        padded = build.pad(scores, [0, 2], [0, 1], 2.5)
        return [build.narrow(y, 1, 0, 5) for y in build.sort(padded, 1, descending=True)]

    graph = graph_of(top_five, ((40, 6), "float32"), ((90,), "int64"))
    rng = np.random.default_rng(0)
    arrays = rng.standard_normal((40, 6), np.float32), rng.integers(40, size=90)
    for portable in (False, True):
        check(graph, compiled(graph, get_device("cpu"), portable=portable), *arrays)


@pytest.mark.parametrize(
    ("vector_bytes", "dtype"),
    tiered(thorough=[(16, "float64")], exhaustive=[(16, "uint8"), (64, "uint8"), (64, "float64")]),
)
def test_other_vector_widths(vector_bytes, dtype):
    graph = graph_of(both_ways, ((3, 40001), dtype))
    run = compiled(graph, get_device("cpu"), attrs.evolve(HOST, vector_bytes=vector_bytes))
    check(graph, run, awkward_numbers((3, 40001), dtype))


@pytest.mark.parametrize(
    ("device", "dtype"),
    tiered(thorough=[("vulkan", "float32"), ("cpu", "float64")], exhaustive=[("cpu", "bool")]),
)
def test_portable_rows_of_any_length(device, dtype):
    graph = graph_of(lambda x: build.sort(x, 1, descending=True), (("rows", "n"), dtype))
    run = compiled(graph, device_or_skip(device), portable=True)
    for shape in [(0, 3), (3, 0), (4, 1), (5, 2), (3, 33), (1, 70001)]:
        check(graph, run, awkward_numbers(shape, dtype))
