"""Our GPU schedules against NumPy, on each GPU that is present. Lavapipe counts as one."""

import itertools

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir import targets
from fusion_mlir.compiler.driver import build_program
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.values import elementwise, record
from fusion_mlir.targets import Options
from tests.codegen.graphs import (
    assert_exact,
    compiled,
    device_or_skip,
    graph_of,
    whole_numbers,
)
from tests.codegen.test_portable import (
    FAMILIES,
    arguments,
    contractions,
    family_graph,
    reductions,
)
from tests.tiers import thorough, tiered


@pytest.fixture(params=["vulkan", "cuda"])
def device(request):
    return device_or_skip(request.param)


def check(device, function, *arrays, symbolic=False):
    def spec(x):
        return [f"n{n}" if symbolic else n for n in x.shape], x.dtype

    graph = graph_of(function, *map(spec, arrays))
    assert_exact(graph, compiled(graph, device), *arrays)


@pytest.mark.parametrize("family", tiered([reductions, contractions], FAMILIES))
def test_static_sizes(family, device):
    graph = family_graph([family], (37, 70), "float32")
    assert_exact(graph, compiled(graph, device), *arguments((37, 70), "float32"))


@thorough
@pytest.mark.parametrize("family", FAMILIES)
def test_symbolic_sizes(family, device):
    graph = family_graph([family], ("rows", "columns"), "float32")
    run = compiled(graph, device)
    shapes = [(1, 1), (1, 70), (33, 1), (5, 300), (130, 67), (0, 7)]
    if family is not reductions:  # The maximum of nothing is refused.
        shapes += [(7, 0), (0, 0)]
    if family is not contractions:
        shapes += [(1, 70001), (70001, 2)]
    for shape in shapes:
        assert_exact(graph, run, *arguments(shape, "float32"))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    tiered(
        thorough=[((8, 24), "float16"), ((1, 9), "int32")],
        exhaustive=[
            ((9, 1), "int8"),
            ((0, 4), "int32"),
            ((6, 40), "int64"),
            ((5, 6), "bfloat16"),
            ((20, 33), "float64"),
            ((264, 256), "float32"),
            ((67, 1031), "uint32"),
        ],
    ),
    ids=str,
)
def test_other_shapes_and_dtypes(shape, dtype, device):
    graph = family_graph(FAMILIES, shape, dtypes.as_dtype(dtype))
    assert_exact(graph, compiled(graph, device), *arguments(shape, dtype))


@pytest.mark.parametrize(
    "dtype", tiered(thorough=["uint8"], exhaustive=["float16", "float32", "int64"])
)
def test_large_maps(dtype, device):
    def maps(x, row, places):
        shifted = build.pad(x, [1, 0], [0, 0], 2)
        return x + row, (x < 2).permute([1, 0]), shifted, build.take(row, places, 0) * x

    places = whole_numbers((301, 259), "int32", 2, 0, 259)
    check(device, maps, whole_numbers((301, 259), dtype), whole_numbers(259, dtype, 1), places)


@pytest.mark.parametrize(
    "dtype", tiered(thorough=["float16"], exhaustive=["bool", "float32", "int64"])
)
@pytest.mark.parametrize("shape", [(2, 72, 104), (2, 72, 99), (2, 37, 104)], ids=str)
def test_transposes_with_and_without_whole_vectors(shape, dtype, device):
    def turned(x, y):
        swapped = x.permute([0, 2, 1])
        padded = build.pad(x, [0, 0, 8], [0, 0, 8], 1).permute([0, 2, 1])
        return swapped, elementwise("max", swapped, y), padded

    y = whole_numbers((shape[0], shape[2], shape[1]), dtype, 1, 0, 2)
    check(device, turned, whole_numbers(shape, dtype, 0, 0, 3), y)


@pytest.mark.parametrize("dtype", tiered(thorough=["float32"], exhaustive=["int8", "int64"]))
def test_scans_of_every_team_size(dtype, device):
    def scans(*rows):
        return [build.scan(x, 1, kind) for x in rows for kind in ("sum", "max")]

    lengths = 9, 33, 130, 1023, 2500
    check(device, scans, *(whole_numbers((21, n), dtype, n) for n in lengths))


@thorough
def test_many_rows_with_small_teams(device):
    def rows(x):
        return x - build.reduce(x, [1], "max"), build.reduce(x * 2, [1], "argmin")

    check(device, rows, whole_numbers((5500, 777), "float32", 0, -900, 900))


@thorough
def test_more_groups_than_a_side_of_the_grid_holds(device):
    x = whole_numbers((66001, 513), "int8")
    check(device, lambda x: [build.reduce(x, [1], "max")], x)


@pytest.mark.parametrize("symbolic", tiered(thorough=[False], exhaustive=[True]))
def test_long_rows_and_columns(device, symbolic):
    def long(x):
        flat, turned = x.reshape([x.size]), x.reshape(x.shape[::-1])
        centred = x - build.reduce(x, [1], "max")
        sums = build.reduce(turned, [0], "sum"), build.reduce(flat, [0], "argmin")
        scans = build.scan(flat, 0, "sum"), build.scan(turned, 0, "min")
        return centred, *sums, *scans, build.matmul(x, turned)

    check(device, long, whole_numbers((4, 150_001), "float32"), symbolic=symbolic)


@thorough
@pytest.mark.parametrize("length", [10_000_019, "n"])
def test_long_sums_are_accurate(length, device):
    graph = graph_of(lambda x: [build.reduce(x, [0], "sum")], ((length,), "float32"))
    x = np.full(10_000_019, 0.1, np.float32)
    [total] = compiled(graph, device)([x], {})
    np.testing.assert_allclose(total, x.sum(dtype=np.float64), rtol=1e-6)


@pytest.mark.parametrize("dtype", tiered(thorough=["float32"], exhaustive=["float64"]))
def test_long_variances_read_their_data_once(dtype, device):
    def moments(x):
        return x.mean(axis=0), x.var(axis=0), x[:, 0].var(), x[:, 1].std()

    x = np.random.default_rng(0).normal(1000, 1, (70_001, 9)).astype(dtype)
    x[0, 1], x[:, 2], x[5, 3], x[-1, 4] = 1e6, 3, np.nan, np.inf
    x[:, 5], x[::2, 6] = np.finfo(dtype).max / 2, -(np.finfo(dtype).max ** 0.75)
    graph = fm.record(moments, x)
    results = compiled(graph, device)([x], {})
    with np.errstate(all="ignore"):
        # NumPy adds a column in order, and a row in pairs.
        rows = np.ascontiguousarray(x.T)
        expected = rows.mean(axis=1), rows.var(axis=1), rows[0].var(), rows[1].std()
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=16 * np.finfo(dtype).eps)
    variance = fm.record(lambda x: x.var(), x)
    assert build_program(variance, Options(device.target)).launches == 2


@thorough
def test_a_long_correlation_reads_its_data_once(device):
    def correlation(x, y):
        x, y = x - x.mean(), y - y.mean()
        return (x * y).sum() / np.sqrt((x * x).sum() * (y * y).sum())

    x, noise = np.random.default_rng(0).normal(0, 1, (2, 1 << 17))
    arrays = np.float32([x + 1000, noise - x + np.linspace(-500, -497, len(x))])
    graph = fm.record(correlation, *arrays)
    [result] = compiled(graph, device)([*arrays], {})
    np.testing.assert_allclose(result, np.corrcoef(arrays)[0, 1], rtol=1e-6)
    assert build_program(graph, Options(device.target)).launches == 2


@pytest.mark.parametrize("dtype", tiered(thorough=["float32"], exhaustive=["float16"]))
def test_many_small_windows(dtype, device):
    def windows(x, filters):
        pooled = fm.ops.max_pool2d(x, kernel_size=3, stride=1, padding=1)
        return fm.ops.conv2d(x, filters, padding=(1, 2), groups=40), pooled

    arrays = whole_numbers((40, 40, 19, 18), dtype), whole_numbers((40, 1, 3, 5), dtype, 1)
    graph = fm.record(windows, *arrays)
    assert_exact(graph, compiled(graph, device), *arrays)


@thorough
@pytest.mark.parametrize("portable", [False, True])
def test_positions_are_compared_with_constants(device, portable):
    def compared(x):
        places = np.arange(x.shape[0])
        return places < 3, places >= 2, np.less(4, places), places.astype(np.uint64) <= 1

    graph = fm.record(compared, fm.TensorSpec(("n",), "float32"))
    x = np.zeros(7, np.float32)
    np.testing.assert_array_equal(fm.compile(graph, device.name, portable=portable)(x), compared(x))


@thorough
def test_64_bit_integers_are_ordered_by_both_halves(device):
    def compared(x):
        pairs = (x[:, None], x), (x.astype(np.uint64)[:, None], x.astype(np.uint64))
        return [result for a, b in pairs for result in (a < b, a <= b, np.maximum(a, b))]

    halves = np.int64([0, 1, 2**31 - 1, 2**31, 2**32 - 1])
    x = (halves[:, None] << 32 | halves).ravel()
    for result, wanted in zip(fm.jit(compared, device=device.name)(x), compared(x), strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


@thorough
def test_constant_places_mix_with_computed_ones(device):
    def pivoted(x):
        pivot, y = np.argmax(x), x.copy()
        y[[0, pivot]] = x[[pivot, 0]]
        return y

    x = np.float32([1, 2, 3, 4, 9, 5])
    np.testing.assert_array_equal(fm.jit(pivoted, device=device.name)(x), [9, 2, 3, 4, 1, 5])


@thorough
def test_extrema_with_nans_and_ties(device):
    def extrema(x):
        kinds = ("max", "argmax", "argmin")
        return [build.reduce(x + n, [1], kind) for n, kind in enumerate(kinds)] + [
            build.reduce(x < 0, [0], "max")
        ]

    x = whole_numbers((6, 300), "float32")
    x[1, [9, 240]], x[2], x[3], x[4, 0] = np.nan, -np.inf, np.inf, np.nan
    check(device, extrema, x)


@thorough
def test_running_products_do_not_overflow_where_numpy_does_not(device):
    x = np.stack([np.arange(600), np.tile([2.0**-100, 2.0**100, 2.0**100, 2.0**-100], 150)])
    check(device, lambda x: [build.scan(x, 1, "prod")], x.astype(np.float32))


@pytest.mark.parametrize(
    "dtype", tiered(thorough=["float32", "int8"], exhaustive=["int32", "uint64"])
)
def test_many_updates_of_few_places(dtype, device):
    def scatters(bins, places, x):
        return [build.put(bins, places, x, 0, kind) for kind in ("sum", "max", "min", "assign")]

    places = whole_numbers(5000, "int32", 2, 0, 7)
    check(
        device, scatters, whole_numbers((9, 3), dtype), places, whole_numbers((5000, 3), dtype, 1)
    )


@pytest.mark.parametrize(
    ("shape", "dtype"),
    tiered(
        thorough=[((4096, 3), "float32")],
        exhaustive=[((17, 300), "float32"), ((1000,), "float64"), ((333, 1001), "float32")],
    ),
    ids=str,
)
def test_float_sums_along_a_short_axis_are_added_in_order(shape, dtype, device):
    random = np.random.default_rng(0)
    places, x = random.integers(0, 150, shape[0]), random.normal(size=shape).astype(dtype)
    places[::2] %= 3
    bins = random.normal(size=(150, *shape[1:])).astype(dtype)

    def added(bins, places, x):
        totals = bins.copy()
        np.add.at(totals, places, x)
        return totals

    found = fm.jit(added, device=device.name)(bins, places, x)
    np.testing.assert_array_equal(found, added(bins, places, x))


@pytest.mark.parametrize(
    ("shape", "axis", "bins", "dtype"),
    tiered(
        thorough=[((5, 300), 1, 7, "int8")],
        exhaustive=[
            ((70, 3), 0, 1, "float16"),
            ((3, 41, 5), 1, 90, "float64"),
            ((40_000, 30), 1, 4, "float32"),
        ],
    ),
    ids=str,
)
def test_short_rows_of_updates_with_indices_of_their_own(shape, axis, bins, dtype, device):
    def scatters(start, table, places, x):
        looked_up = build.gather(table, places, axis)
        kinds = (places, "sum"), (places, "max"), (looked_up, "min")
        return [build.scatter(start, each, x, axis, kind) for each, kind in kinds]

    result = (*shape[:axis], bins, *shape[axis + 1 :])
    table, places = (whole_numbers(each, "int32", 2, 0, bins) for each in (result, shape))
    check(
        device, scatters, whole_numbers(result, dtype), table, places, whole_numbers(shape, dtype)
    )


@pytest.mark.parametrize("dtype", tiered(thorough=["int32"], exhaustive=["uint32", "int64"]))
def test_contended_updates_go_through_copies(dtype, device):
    def scatters(bins, places, x):
        return [build.put(bins, places, x, 0, kind) for kind in ("sum", "max", "min")]

    places, x = whole_numbers(140_001, "int32", 2, 0, 11), whole_numbers(140_001, dtype, 1, -99, 99)
    check(device, scatters, whole_numbers(13, dtype), places, x)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    tiered(thorough=[((2, 517, 523), "float32")], exhaustive=[((1, 42, 16_001), "float16")]),
    ids=str,
)
def test_stencils_whose_rows_are_no_multiple_of_a_strip(shape, dtype, device):
    def window(u, weights):
        height, width = (n - 2 for n in u.shape[1:])
        taps = itertools.product(range(3), repeat=2)
        return sum(u[:, i : i + height, j : j + width] * weights[i, j] for i, j in taps)

    arrays = whole_numbers(shape, dtype), whole_numbers((3, 3), dtype, 1)
    np.testing.assert_array_equal(fm.jit(window, device=device.name)(*arrays), window(*arrays))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    tiered(
        thorough=[((333, 72), "float32")],
        exhaustive=[((3001, 264), "float16"), ((100, 7), "int8"), ((700, 6), "float64")],
    ),
    ids=str,
)
def test_few_columns_take_large_teams(shape, dtype, device):
    def columns(x, row):
        extremes = build.reduce(x + 1, [0], "argmax"), build.reduce(x < 3, [0], "min")
        return x - build.reduce(x, [0], "max"), *extremes, build.matmul(row, x)

    row = whole_numbers((1, shape[0]), dtype, 1, -1, 2)
    check(device, columns, whole_numbers(shape, dtype), row)


@thorough
def test_updates_in_place_and_scalars(device):
    def updated(x, y):
        scale, shift = (record("scalar", name=d, dtype=np.dtype(d)) for d in ("float32", "int64"))
        return [build.update_slice(x * scale, y + shift.astype(y.dtype), [5, 7])]

    arrays = whole_numbers((300, 400), "float32"), whole_numbers((20, 30), "float32")
    graph = graph_of(updated, *((x.shape, x.dtype) for x in arrays))
    scalars = {"float32": 1.5, "int64": 1 << 33}
    assert_exact(graph, compiled(graph, device), *arrays, scalars=scalars)


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    tiered(
        thorough=[((200, 136, 264), "float32"), ((131, 77, 35), "float16")],
        exhaustive=itertools.product(
            [(200, 136, 264), (131, 77, 35), (1536, 24, 1408)], ["float32", "float16", "bfloat16"]
        ),
    ),
    ids=str,
)
def test_matmuls_in_every_layout(sizes, dtype, device):
    def products(x, y, xt, yt, bias):
        pairs = (x, y), (x, yt.permute([1, 0])), (xt.permute([1, 0]), y * 2)
        return [elementwise("max", build.matmul(*pair) + bias, 0) for pair in pairs]

    m, k, n = sizes
    shapes = (m, k), (k, n), (k, m), (n, k), (n,)
    check(device, products, *(whole_numbers(s, dtype, n, -2, 3) for n, s in enumerate(shapes)))


@thorough
@pytest.mark.parametrize("target", [targets.CUDA, None], ids=["sm_80", "own"])
@pytest.mark.parametrize("sizes", [(200, 136, 264), (3000, 2056, 3080), (40, 5001, 24)], ids=str)
def test_each_kind_of_tensor_core_that_the_device_has(sizes, target):
    def products(x, y, xt, yt):
        return build.matmul(x, y), build.matmul(xt.permute([1, 0]), yt.permute([1, 0]))

    device, (m, k, n) = device_or_skip("cuda"), sizes
    x, y = (whole_numbers(shape, "float16", shape[0], -1, 2) for shape in [(m, k), (k, n)])
    arrays = [x, y, x.T.copy(), y.T.copy()]
    graph = graph_of(products, *((array.shape, array.dtype) for array in arrays))
    for result in compiled(graph, device, target)(arrays, {}):
        np.testing.assert_array_equal(result, x.astype(np.float32) @ y.astype(np.float32))


@pytest.mark.parametrize(
    ("dtype", "symbolic"),
    tiered(
        thorough=[("float32", True), ("float16", False)],
        exhaustive=[("float32", False), ("float16", True)],
    ),
)
def test_batches_and_convolutions(dtype, symbolic, device):
    def products(images, filters, x, y):
        options = {"strides": [1, 2], "low": [1, 1], "high": [1, 0], "dilations": [1, 1]}
        return build.conv(images, filters, **options), build.matmul(x, y)

    shapes = (2, 64, 13, 17), (40, 64, 3, 3), (3, 70, 72), (3, 72, 48)
    arrays = [whole_numbers(shape, dtype, n, -1, 2) for n, shape in enumerate(shapes)]
    specs = [(list(x.shape), x.dtype) for x in arrays]
    if symbolic:
        specs[0][0][0], specs[2][0][1:], specs[3][0][1:] = "b", ("m", "k"), ("k", "n")
    graph = graph_of(products, *specs)
    assert_exact(graph, compiled(graph, device), *arrays)


@pytest.mark.parametrize("dtype", tiered(thorough=["float32"], exhaustive=["float16"]))
@pytest.mark.parametrize(
    ("side", "symbolic"), tiered(thorough=[(7, False)], exhaustive=[(12, False), (7, True)])
)
def test_products_that_are_stored_in_another_order(side, symbolic, dtype, device):
    def products(images, filters, x, y):
        options = {"strides": [1, 1], "low": [1, 1], "high": [1, 1], "dilations": [1, 1]}
        turned = build.matmul(x, y).permute([0, 2, 1])
        merged = build.matmul(x + 1, y).reshape([x.shape[0] * x.shape[1], y.shape[2]])
        flat = build.matmul(x, y + 1).reshape([merged.size])
        return (
            build.conv(images, filters, **options) + images,
            turned + 1,
            merged.permute([1, 0]),
            flat + (build.iota(flat.size, dtypes.INT32) & 3).astype(flat.dtype),
        )

    shapes = (3, 72, side, side), (72, 72, 3, 3), (2, 10 * side, 40), (2, 40, 67)
    arrays = [whole_numbers(shape, dtype, n, -1, 2) for n, shape in enumerate(shapes)]
    specs = [(list(x.shape), x.dtype) for x in arrays]
    if symbolic:
        specs[0][0][0], specs[0][0][2:], specs[2][0][1] = "b", ("h", "w"), "m"
    graph = graph_of(products, *specs)
    assert_exact(graph, compiled(graph, device), *arrays)


@pytest.mark.parametrize("target", ["cuda", "vulkan"])
def test_explain_names_the_schedules_and_the_portable_path(target):
    def function(x):
        return x.sum(axis=0), np.cumprod(x * 2, axis=1)

    report = str(fm.explain(function, fm.TensorSpec((64, 5000), "float32"), target=target))
    assert "column" in report
    assert "portable" in report
