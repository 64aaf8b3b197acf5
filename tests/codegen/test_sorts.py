"""Both sorts, ours for the CPU and the portable one: stable, with NaN last and equal zeros."""

import itertools

import attrs
import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir import targets
from fusion_mlir.ir import build, dtypes, sizes
from fusion_mlir.runtime.devices import get_device
from tests.codegen.graphs import assert_exact, awkward_numbers, compiled, device_or_skip, graph_of
from tests.reference import evaluate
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
    long = [(2, 6144), (2, 6145), (3, 12289), (1, 50001), (2, 70000), (1, 300007)]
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


@thorough
def test_repeats_in_a_sample_with_two_lanes():
    graph = graph_of(lambda x: build.sort(x, 1)[:1], ((8, 100_003), "int64"))
    run = compiled(graph, get_device("cpu"), attrs.evolve(HOST, vector_bytes=16))
    check(graph, run, np.random.default_rng(0).integers(64, size=(8, 100_003)))


@pytest.mark.parametrize(
    ("device", "dtype"),
    tiered(thorough=[("vulkan", "float32"), ("cpu", "float64")], exhaustive=[("cpu", "bool")]),
)
def test_portable_rows_of_any_length(device, dtype):
    graph = graph_of(lambda x: build.sort(x, 1, descending=True), (("rows", "n"), dtype))
    run = compiled(graph, device_or_skip(device), portable=True)
    for shape in [(0, 3), (3, 0), (4, 1), (5, 2), (3, 33), (1, 70001)]:
        check(graph, run, awkward_numbers(shape, dtype))


def patterns(length, rng):
    """Orders and repeats that defeat simple pivots."""
    places = np.arange(length)
    yield rng.permutation(length)
    yield np.minimum(places, length - places)
    yield places % 16 * length + places
    yield places % (length // 8 + 1)
    yield rng.integers(3, size=length) - 1
    yield np.where(rng.random(length) < 0.95, 7, rng.integers(-99, 99, length))
    yield 1 << rng.integers(31, size=length)
    yield against_sampling(length)


def against_sampling(length, width=16):
    """Puts the least values wherever the pivot is sampled, for one segment after another."""
    values, left, taken = np.full(length, length), np.arange(length), 0
    for _ in range(12 * (length > 64 * width)):
        sampled = np.add.outer([(len(left) - width) * n // 8 for n in (1, 4, 7)], range(width))
        values[left[sampled.ravel()]] = taken + np.arange(sampled.size)
        left, taken = np.delete(left, sampled)[::-1], taken + sampled.size
    values[left] = taken + np.arange(len(left))
    return values


def assert_partitioned(x, values, start, count):
    ordered = np.sort(x, stable=True)  # NumPy's default can misplace float16 infinities.
    for part in (slice(start), slice(start, start + count), slice(start + count, None)):
        np.testing.assert_array_equal(np.sort(values[:, part], stable=True), ordered[:, part])
    np.testing.assert_array_equal(values[:, start : start + count], ordered[:, start:][:, :count])
    bits = (np.sort(y.view(f"u{x.itemsize}")) for y in (x, values))
    np.testing.assert_array_equal(*bits)


def runnable(name):
    if not targets.runs_here(target := targets.BY_NAME.get(name, HOST)):
        pytest.skip(f"this processor cannot run {name}")
    return target


@pytest.mark.parametrize(
    ("dtype", "target", "part"),
    tiered(
        thorough=[("float32", "host", 0), ("float64", "cpu-avx2", 0)],
        exhaustive=itertools.product(
            ["float16", "float32", "float64", "uint8", "int32", "uint64"],
            ["cpu-avx512", "cpu-avx2", "cpu-x86_64"],
            [0, 1],
        ),
    ),
)
def test_sorts_and_selections_of_generated_rows(dtype, target, part):
    def selections(x):
        length = x.shape[1]
        top = build.partition(x, 1, 0, sizes.minimum(length, 5), descending=True, whole=False)
        middle = build.partition(x, 1, length // 3, length // 50, whole=False)
        whole = build.partition(x, 1, length // 2, length // 100)
        return build.sort(x, 1)[part], top[part], middle[part], whole[part]

    graph = graph_of(selections, (("rows", "n"), dtype))
    run, rng = compiled(graph, get_device("cpu"), runnable(target)), np.random.default_rng(part)
    for length in [1, 2, 17, *rng.integers(18, 600, 8), 5000, 12289, 24577, 150001]:
        with np.errstate(over="ignore"):
            rows = [each.astype(dtype) for each in patterns(length, rng)]
        x = np.stack([*rows, awkward_numbers(length, dtype)])
        *results, whole = run([x], {})
        for result, wanted in zip(results, evaluate(graph, {"x0": x}).values(), strict=False):
            np.testing.assert_array_equal(result.view(np.uint8), wanted.copy().view(np.uint8))
        whole = np.take_along_axis(x, whole, 1) if part else whole
        assert_partitioned(x, whole, length // 2, length // 100)


def test_slices_of_sorts_become_selections():
    def ranks(x):
        return np.median(x, 1), np.argsort(x, stable=True)[:, ::-1][:, :4], np.quantile(x, 0.9, 1)

    x = np.random.default_rng(0).integers(50, size=(5, 1001)).astype(np.float32)
    x[1, 7] = np.nan
    assert '"fusion.sort"' not in fm.dump(fm.record(ranks, x), stage="fused")
    for result, wanted in zip(fm.jit(ranks)(x), ranks(x), strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


@thorough
def test_sorts_compile_for_neon():
    graph = graph_of(lambda x: build.sort(x, 0)[:1], ((1000,), "float32"))
    assert "tbl" in fm.dump(graph, stage="asm", target="cpu-aarch64")


@thorough
def test_sorts_and_masks_inside_a_loop():
    def steps(x, places, count):
        total, hits = 0.0, np.zeros(1, int)
        for step in range(count):
            ordered = np.sort(x * (step - 5))
            total += np.median(ordered[:700]) + ordered[ordered > step][::2].sum() + ordered[step]
        np.add.at(hits, places, 1)
        return total, hits, np.gcd(places + 18, np.arange(len(places)) - 99)

    x, places = np.random.default_rng(0).integers(-99, 99, 13_000) / 4, np.zeros(100_000, int)
    for result, wanted in zip(fm.jit(steps)(x, places, 12), steps(x, places, 12), strict=True):
        np.testing.assert_array_equal(result, wanted)
