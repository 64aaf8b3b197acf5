"""The lowering to linalg: against NumPy on the CPU and on Vulkan, and compiled for CUDA."""

import numpy as np
import pytest

from fusion_mlir import targets
from fusion_mlir.compiler.driver import build_program, lowered
from fusion_mlir.errors import CompileError
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.primitives import REAL_PRIMITIVES, Family
from fusion_mlir.ir.values import constant, elementwise, record
from fusion_mlir.targets import Options
from tests.codegen.graphs import assert_exact, compiled, device_or_skip, graph_of, whole_numbers
from tests.tiers import thorough, tiered

on_both = pytest.mark.parametrize("device", ["cpu", "vulkan"])


def portable(graph, device):
    return compiled(graph, device_or_skip(device), portable=True)


def maps(x, y, i):
    rows, columns = x.shape
    flipped = build.narrow(x, 1, columns - 1, columns, -1)
    counted = build.iota(columns, x.dtype) + constant(rows, dtypes.INT64).astype(x.dtype)
    padded = build.pad(x, [1, 2], [3, 0], 3, [0, 1])
    transposed = x.permute([1, 0])
    return x * y + counted, x < y, x, flipped, padded, transposed, build.concat([x, y * 2], 1)


def reductions(x, y, i):
    total = build.reduce(x, [1], "sum")
    centred = x * 2 - build.reduce(x - total, [1], "max")
    products = build.reduce(elementwise("min", elementwise("abs", y), 1), [0], "prod")
    return total, centred, build.reduce(x * y, [0, 1], "sum"), products


def winners(x, y, i):
    joined = build.pad(x, [0, 0], [1, 1], 1)
    return [build.reduce(joined, axes, "argmax") for axes in ([1], [0, 1])] + [
        build.reduce(joined, [0], "argmin")
    ]


def contractions(x, y, i):
    plain = elementwise("max", build.matmul(x, y.permute([1, 0])) + 1, 0)
    counted = build.matmul((x * 2).permute([1, 0]), y) + build.iota(x.shape[1], x.dtype)
    return plain, counted


def scans(x, y, i):
    return build.scan(x * y + 1, 1, "sum"), build.scan(x, 0, "max")


def indexing(x, y, i):
    return (
        build.gather(x, i, 1, checked=False),
        build.scatter(x, i, y, 1, "sum", checked=False),
        build.scatter(x * 2, i, y, 0, "assign", checked=False),
    )


FAMILIES = [maps, reductions, winners, contractions, scans, indexing]


def arguments(shape, dtype):
    """Some of the indices are out of range, and many repeat."""
    indices = whole_numbers(shape, np.int64, 2, -2, max(shape) // 2 + 3)
    return whole_numbers(shape, dtype), whole_numbers(shape, dtype, 1), indices


def family_graph(families, shape, dtype):
    def results(*inputs):
        return [result for family in families for result in family(*inputs)]

    return graph_of(results, (shape, dtype), (shape, dtype), (shape, "int64"))


@pytest.mark.parametrize(
    ("family", "device"),
    tiered(
        [(maps, "cpu"), (reductions, "cpu")],
        [(family, "cpu") for family in FAMILIES],
        [(family, "vulkan") for family in FAMILIES],
    ),
)
def test_static_sizes(family, device):
    graph = family_graph([family], (13, 160), "float32")
    assert_exact(graph, portable(graph, device), *arguments((13, 160), "float32"))


@pytest.mark.parametrize(
    ("family", "device"),
    tiered(
        thorough=[(family, "vulkan") for family in FAMILIES] + [(winners, "cpu"), (scans, "cpu")],
        exhaustive=[(reductions, "cpu"), (indexing, "cpu")],
    ),
)
def test_symbolic_sizes(family, device):
    graph = family_graph([family], ("rows", "columns"), "float32")
    run = portable(graph, device)
    shapes = [(1, 1), (1, 70), (33, 1), (5, 300), (0, 7)]
    if family is not reductions:  # The maximum of nothing is refused.
        shapes += [(7, 0), (0, 0)]
    if family is not contractions:
        shapes += [(1, 70001)]
    for shape in shapes:
        assert_exact(graph, run, *arguments(shape, "float32"))


@pytest.mark.parametrize(
    ("dtype", "device"),
    tiered(
        thorough=[("float16", "cpu")],
        exhaustive=[("int8", "vulkan"), ("uint64", "cpu"), ("bfloat16", "vulkan")],
    ),
)
def test_other_dtypes(dtype, device):
    graph = family_graph(FAMILIES, (3, 6), dtypes.as_dtype(dtype))
    assert_exact(graph, portable(graph, device), *arguments((3, 6), dtype))


@pytest.mark.parametrize(
    ("shape", "device"),
    tiered(thorough=[((1, 1), "cpu"), ((0, 4), "vulkan")], exhaustive=[((1, 9), "vulkan")]),
    ids=str,
)
def test_degenerate_static_sizes(shape, device):
    graph = family_graph(FAMILIES, shape, "int32")
    assert_exact(graph, portable(graph, device), *arguments(shape, "int32"))


@thorough
@on_both
def test_extrema_with_nans_and_ties(device):
    def extrema(x, long):
        kinds = ("max", "min", "argmax", "argmin")
        whole = build.reduce(long, [0], "argmin"), build.reduce(long, [0], "max")
        return *(build.reduce(x + n, [1], kind) for n, kind in enumerate(kinds)), *whole

    x, long = whole_numbers((6, 64), "float32"), whole_numbers(81920, "float32")
    x[1, [9, 40]], x[2], x[3], x[4, 0], long[[70000, 80000]] = (
        np.nan,
        -np.inf,
        np.inf,
        np.nan,
        np.nan,
    )
    graph = graph_of(extrema, (x.shape, x.dtype), (long.shape, long.dtype))
    assert_exact(graph, portable(graph, device), x, long)


@on_both
@pytest.mark.parametrize("length", tiered(thorough=[10_000_000, "n"], exhaustive=[10_000_019]))
def test_long_sums_are_accurate(length, device):
    graph = graph_of(lambda x: [build.reduce(x, [0], "sum")], ((length,), "float32"))
    x = np.full(10_000_000 if length == "n" else length, 0.1, np.float32)
    [total] = portable(graph, device)([x], {})
    np.testing.assert_allclose(total, x.sum(dtype=np.float64), rtol=1e-6)


@thorough
@on_both
def test_many_updates_of_one_place_and_long_contractions(device):
    def long(bins, places, x):
        matrix = x.reshape([2, 70000])
        square = build.matmul(matrix, matrix.permute([1, 0]))
        return build.put(bins, places, x, 0, "sum"), square, build.scan(x, 0, "sum")

    places = (np.arange(140000) % 11 // 9).astype(np.int32)
    arrays = whole_numbers(3, "float32"), places, whole_numbers(140000, "float32")
    graph = graph_of(long, *((array.shape, array.dtype) for array in arrays))
    assert_exact(graph, portable(graph, device), *arrays)


@thorough
@on_both
def test_running_products_do_not_overflow_where_numpy_does_not(device):
    x = np.stack([np.arange(600), np.tile([2.0**-100, 2.0**100, 2.0**100, 2.0**-100], 150)])
    x = x.astype(np.float32)
    graph = graph_of(lambda x: [build.scan(x, 1, "prod")], (x.shape, x.dtype))
    assert_exact(graph, portable(graph, device), x)


@thorough
def test_long_running_products_and_other_scatters():
    def results(x, places):
        bins = build.full([5], 1, x.dtype)
        flags = build.put(bins < 0, places, x < 0, 0, "max")
        return build.scan(x, 0, "prod"), build.put(bins, places, x, 0, "prod"), flags

    x = np.where(whole_numbers(70001, "int8") < 0, -1.0, 1.0)
    places = whole_numbers(70001, "uint8", 1, 0, 4)
    graph = graph_of(results, (x.shape, x.dtype), (places.shape, places.dtype))
    assert_exact(graph, portable(graph, "vulkan"), x, places)


def test_a_row_too_long_to_sort_is_refused():
    graph = graph_of(lambda x: build.sort(x, 0), ((1 << 31,), "int8"))
    with pytest.raises(CompileError, match=r"up to 2\*\*30 elements"):
        lowered(graph, Options(targets.CUDA, portable=True))


@thorough
@on_both
def test_scalars_and_addresses_that_only_look_contiguous(device):
    def results(x):
        scale, shift = (record("scalar", name=d, dtype=np.dtype(d)) for d in ("float32", "int64"))
        ragged = build.narrow(x.reshape([16, 8]), 1, 0, 5).reshape([80])
        windows = build.window(x, 0, 16, 1, 2)
        filled = scale.broadcast_to([7])
        return build.narrow(ragged, 0, 3, 64) * scale, windows + shift.astype(x.dtype), filled

    graph = graph_of(results, ((128,), "float32"))
    x = np.arange(128, dtype=np.float32)
    assert_exact(graph, portable(graph, device), x, scalars={"float32": 1.5, "int64": 1 << 33})


@thorough
@on_both
def test_many_symbolic_operands_fit_the_launch_constants(device):
    specs = [((f"n{n}",), "int32") for n in range(20)]
    graph = graph_of(lambda *xs: [build.scan(build.concat(xs, 0), 0, "sum")], *specs)
    assert_exact(graph, portable(graph, device), *(whole_numbers(n, "int32") for n in range(20)))


def structured_graph(dtype):
    """Dense reductions, whose shapes send IREE down different schedules."""
    products = [(1, 64, 64, 64), (3, 5, 7, 2), (1, 2, 8192, 3), (1, 1, 96, 40), (2, 130, 1, 33)]
    specs = [(s, dtype) for b, m, k, n in products for s in ((b, m, k), (b, k, n))]
    specs += [((6, 1024), dtype), ((100, 3, 50), dtype)]

    def results(*inputs):
        *factors, wide, deep = inputs
        pairs = zip(factors[::2], factors[1::2], strict=True)
        return (
            *(build.matmul(x, y) + y.shape[1] % 2 for x, y in pairs),
            build.reduce(wide, [1], "max") < 3,
            build.reduce(wide * wide, [1], "sum"),
            build.reduce(deep, [0], "sum"),
            build.reduce(deep + 1, [0, 2], "min"),
        )

    return graph_of(results, *specs), [whole_numbers(*s, n) for n, s in enumerate(specs)]


@pytest.mark.parametrize("device", ["cpu", "vulkan", "cuda"])
@pytest.mark.parametrize("dtype", tiered(thorough=["float32"], exhaustive=["int64"]))
def test_dense_reductions(dtype, device):
    graph, arrays = structured_graph(dtype)
    if device == "cuda":
        assert build_program(graph, Options(targets.CUDA, portable=True)).code
    else:
        assert_exact(graph, portable(graph, device), *arrays)


def test_a_matmul_is_a_contraction_of_shaped_operands():
    specs = ((8, 16), "float32"), ((16, 4), "float32")
    graph = graph_of(lambda x, y: [build.matmul(x, y) + 1], *specs)
    text = str(lowered(graph, Options(targets.AVX2, portable=True)).module)
    assert text.count("flow.dispatch.region") == 1
    assert '["parallel", "parallel", "reduction"]' in text
    assert "tensor<8x16xf32>, tensor<16x4xf32>" in text
    assert "tensor.extract" not in text


def every_primitive(x, y, i):
    """One long chain for the element-wise ones, so that they make few kernels."""
    chains = {x.dtype: x, i.dtype: i}
    for name, primitive in REAL_PRIMITIVES.items():
        if primitive.family is Family.ELEMENTWISE and name not in ("select", "cast", "bitcast"):
            other = y if x.dtype in primitive.operands["x"].allowed else i
            operands = [chains[other.dtype], other][: len(primitive.operands)]
            chains[other.dtype] = elementwise(name, *operands).astype(other.dtype) + other
    bits = record("bitcast", x, dtype=dtypes.INT32).astype(x.dtype)
    scale = record("scalar", name="scale", dtype=x.dtype)
    image, weight = x.reshape([1, 1, *x.shape]), build.iota(8, x.dtype).reshape([2, 1, 2, 2])
    ones = [1, 1]
    return (
        *chains.values(),
        build.select(x < y, bits, y * scale),
        build.update_slice(build.pad(x, ones, ones), y, [0, 1]),
        record("store", x, y, x < y, starts=(0, 0), steps=(1, 1)),
        build.check(x, x < y, "ValueError", "too large"),
        build.window(x, 1, 2),
        *build.sort(x, 1),
        *build.partition(x, 1, 0, 1),
        build.nonzero(x < y, 1),
        build.conv(image, weight, strides=ones, low=ones, high=ones, dilations=ones),
    )


@pytest.mark.parametrize(
    ("target", "shape"),
    tiered(
        thorough=[("cuda-sm_80", (24, 160))],
        exhaustive=[("cuda-sm_80", ("rows", "columns")), ("vulkan", (24, 160))],
    ),
    ids=str,
)
def test_every_primitive_compiles(target, shape):
    graph = family_graph([*FAMILIES, every_primitive], shape, "float32")
    unused = set(REAL_PRIMITIVES) - {op.name for op in graph.operations}
    assert unused <= ({"size"} if shape == (24, 160) else set())
    assert build_program(graph, Options(targets.BY_NAME[target], portable=True)).code
