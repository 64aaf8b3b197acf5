"""Products of a few rows, of 8-bit integers, and of weights that are widened as they are loaded."""

import itertools

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir import targets
from fusion_mlir.codegen.gpu import contraction_plans
from fusion_mlir.compiler.driver import lowered
from fusion_mlir.ir import build
from fusion_mlir.ir.values import elementwise
from tests.codegen.graphs import assert_exact, compiled, gpu_or_skip, graph_of, whole_numbers
from tests.tiers import thorough, tiered

on_cuda = pytest.mark.parametrize("name", ["cuda-sm_80", "cuda-sm_90"])
on_each = pytest.mark.parametrize("name", ["vulkan", "cuda-sm_80", "cuda-sm_90"])


def product(x, y):
    wide = np.dtype("int32") if x.dtype.itemsize == 1 else x.dtype
    return build.matmul(x.astype(wide), y.astype(wide))


def factor(shape, dtype, seed):
    if np.dtype(dtype).itemsize == 1:
        return whole_numbers(shape, dtype, seed, np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
    return whole_numbers(shape, dtype, seed, -1, 2)


@pytest.mark.parametrize(
    ("dtypes", "sizes"),
    tiered(
        thorough=[(("float16", "float16"), (3, 328, 72)), (("float32", "float32"), (1, 203, 41))],
        exhaustive=[
            (("bfloat16", "bfloat16"), (13, 203, 41)),
            (("float16", "float16"), (1, 2120, 42)),
            (("float32", "float32"), (7, 1160, 72)),
            (("float64", "float64"), (4, 134, 36)),
            (("uint8", "int8"), (16, 1168, 48)),
            (("int8", "uint8"), (2, 203, 41)),
        ],
    ),
    ids=str,
)
def test_every_tiling_of_a_few_rows(dtypes, sizes, monkeypatch):
    """Each product of the graph is a kernel of its own, and is given the next plan."""
    device, target = gpu_or_skip("cuda-sm_80")
    (m, k, n), offered, taken = sizes, {}, []

    def next_plan(contraction, target):
        tilings = [*dict.fromkeys(p.tiling for p in contraction_plans.plans(contraction, target))]
        turns = offered.setdefault(tilings[0].k_major, itertools.cycle(tilings))
        taken.append(contraction_plans.ContractionPlan(next(turns), parts=1 + len(taken) % 3 // 2))
        return taken[-1]

    def products(x, y, turned):
        for i in range(32):
            right = turned.permute([1, 0]) if i % 2 else y
            # Neither the slice nor the epilogue is like another's.
            yield elementwise("max", product(build.narrow(x, 0, i, m), right), -i)

    monkeypatch.setattr(contraction_plans, "best_plan", next_plan)
    x, y = factor((m + 32, k), dtypes[0], 0), factor((k, n), dtypes[1], 1)
    if x.itemsize > 1:
        x[-2, -1] = y[-1, -1] = np.inf  # Padding must not multiply these by zero.
    arrays = x, y, y.T.copy()
    graph = graph_of(products, *((each.shape, each.dtype) for each in arrays))
    with np.errstate(invalid="ignore"):
        assert_exact(graph, compiled(graph, device, target), *arrays)
    assert len(offered) == 1 + (m > 1)  # One row times k-major weights is a reduction.


@thorough
@on_cuda
@pytest.mark.parametrize("dtypes", [*itertools.product(["int8", "uint8"], repeat=2)], ids=str)
def test_products_of_bytes(dtypes, name):
    def products(x, y, turned, odd):
        rows = build.narrow(x, 1, 0, 203)
        return product(x, y), product(x, turned.permute([1, 0])) + 1, product(rows, odd)

    shapes = (133, 400), (400, 136), (264, 400), (203, 41)
    arrays = [factor(shape, dtypes[n > 0], n) for n, shape in enumerate(shapes)]
    graph = graph_of(products, *((each.shape, each.dtype) for each in arrays))
    assert_exact(graph, compiled(graph, *gpu_or_skip(name)), *arrays)


@on_cuda
@pytest.mark.parametrize("dtype", tiered(thorough=["float16"], exhaustive=["float32", "int8"]))
def test_symbolic_rows_from_none_to_many(dtype, name):
    def products(x, deep, first, second, tall):
        return product(x, first), product(x, second.permute([1, 0])), product(deep, tall)

    weights = [factor(shape, dtype, 1) for shape in [(96, 48), (40, 96), (8192, 16)]]
    specs = [(("rows", n), dtype) for n in (96, 8192)] + [(x.shape, dtype) for x in weights]
    graph = graph_of(products, *specs)
    run = compiled(graph, *gpu_or_skip(name))
    for rows in (0, 1, 5, 16, 17, 150):
        assert_exact(graph, run, *(factor((rows, n), dtype, rows) for n in (96, 8192)), *weights)


def with_4_bit_weights(x, packed, zeros, scales):
    """Each row of `packed` has the weights of one column, in blocks of 32."""
    fields = (packed[..., None] >> np.arange(0, 8, 4, dtype=np.uint8)) & 15
    steps = fields.reshape(*scales.shape, 32).astype(x.dtype) - zeros[..., None].astype(x.dtype)
    return x @ (steps * scales[..., None]).reshape(len(packed), -1).T


def quantised_operands(rows, dtype, columns=40):
    scales = 2.0 ** whole_numbers((columns, 6), int, 3, -2, 1)
    return [
        factor((rows, 192), dtype, 0),
        factor((columns, 96), "uint8", 1),
        whole_numbers((columns, 6), "uint8", 2, 6, 10),
        scales.astype(dtype),
    ]


@on_each
@pytest.mark.parametrize(
    ("rows", "dtype"),
    tiered(
        thorough=[(1, "float32"), (5, "float16")], exhaustive=[(16, "float32"), (70, "float16")]
    ),
)
def test_blocks_of_4_bit_weights(rows, dtype, name):
    arrays = quantised_operands(rows, dtype)
    run = compiled(fm.record(with_4_bit_weights, *arrays), *gpu_or_skip(name))
    np.testing.assert_array_equal(run(arrays, {})[0], with_4_bit_weights(*arrays), strict=True)


@pytest.mark.parametrize(("rows", "dtype"), [(1, "float32"), (16, "float16")])
def test_a_few_rows_store_no_widened_weights(rows, dtype):
    graph = fm.record(with_4_bit_weights, *quantised_operands(rows, dtype, 12_288))
    assert lowered(graph, targets.Options(targets.CUDA)).launches == 1
