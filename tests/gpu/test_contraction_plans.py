"""Every tile and split that the model can choose gives the right product."""

import itertools

import numpy as np
import pytest

from fusion_mlir import targets
from fusion_mlir.codegen.gpu import contraction_plans
from fusion_mlir.compiler.driver import lowered
from fusion_mlir.ir import build
from fusion_mlir.ir.values import elementwise
from tests.codegen.graphs import assert_exact, compiled, gpu_or_skip, graph_of, whole_numbers
from tests.tiers import tiered

on_each = pytest.mark.parametrize("name", ["vulkan", "cuda-sm_80", "cuda-sm_90"])


@on_each
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    tiered(
        thorough=[("float32", (67, 203, 41))],
        exhaustive=itertools.product(
            ["float16", "float32", "float64"], [(133, 203, 141), (264, 328, 272)]
        ),
    ),
    ids=str,
)
def test_every_tiling_whole_and_split(dtype, sizes, name, monkeypatch):
    """Each product of the graph is a kernel of its own, and is given the next plan."""
    device, target = gpu_or_skip(name)
    m, k, n = sizes
    offered, taken = [], []

    def next_plan(contraction, target):
        offered[:] = dict.fromkeys(p.tiling for p in contraction_plans.plans(contraction, target))
        tiling = offered[len(taken) // 2 % len(offered)]
        taken.append(contraction_plans.ContractionPlan(tiling, parts=1 + len(taken) % 2 * 2))
        return taken[-1]

    def products(*factors):
        """In three pairs of layouts in turn. Each has an epilogue of its own."""
        for i, (x, y) in enumerate(zip(factors[::2], factors[1::2], strict=True)):
            x, y = x.permute([1, 0]) if i % 3 == 1 else x, y.permute([1, 0]) if i % 3 else y
            yield elementwise("max", build.matmul(x, y), -i)

    def graph_for(arrays):
        return graph_of(products, *((x.shape, dtype) for x in arrays))

    monkeypatch.setattr(contraction_plans, "best_plan", next_plan)
    x, y = whole_numbers((m, k), dtype, 0, -1, 2), whole_numbers((k, n), dtype, 1, -1, 2)
    x[-1, -1] = y[-1, -1] = np.inf  # Padding must not multiply these by zero.
    lowered(graph_for([x, y]), targets.Options(target))
    taken.clear()
    layouts = itertools.cycle([x, y, x.T.copy(), y.T.copy(), x, y.T.copy()])
    arrays = list(itertools.islice(layouts, 4 * len(offered)))
    graph = graph_for(arrays)
    with np.errstate(invalid="ignore"):
        assert_exact(graph, compiled(graph, device, target), *arrays)
    assert len(set(taken)) == 2 * len(offered)


@on_each
@pytest.mark.parametrize("dtype", tiered(thorough=["float64"], exhaustive=["float16", "int32"]))
def test_a_symbolic_depth_of_any_length(dtype, name):
    device, target = gpu_or_skip(name)
    graph = graph_of(lambda x: [build.matmul(x.permute([1, 0]), x)], (("rows", 24), dtype))
    run = compiled(graph, device, target)
    for rows in (0, 1, 255, 257, 1000, 70_001):
        x = whole_numbers((rows, 24), dtype, rows, -1, 2)
        x[2000:][np.arange(max(rows - 2000, 0)) % 64 > 0] = 0  # The sums stay exact in float16.
        assert_exact(graph, run, x)


@pytest.mark.parametrize("target", [targets.HOPPER, targets.VULKAN], ids=lambda t: t.name)
@pytest.mark.parametrize(
    ("sizes", "dtype", "is_split"),
    [
        ((4096, 4096, 4096), "float16", False),
        ((64, 64, 64), "float16", False),
        ((49, 9216, 512), "float16", True),
        ((414, 17_729, 414), "float64", True),
        (("rows", 8192, 64), "float32", False),
    ],
    ids=str,
)
def test_the_depth_is_split_only_where_tiles_are_few_and_deep(
    sizes, dtype, is_split, target, monkeypatch
):
    class Chosen(Exception):
        pass

    def report(contraction, target, choose=contraction_plans.best_plan):
        raise Chosen(choose(contraction, target).parts)

    monkeypatch.setattr(contraction_plans, "best_plan", report)
    graph = graph_of(lambda x, y: [build.matmul(x, y)], (sizes[:2], dtype), (sizes[1:], dtype))
    with pytest.raises(Chosen) as chosen:
        lowered(graph, targets.Options(target))
    assert (chosen.value.args[0] > 1) == is_split
