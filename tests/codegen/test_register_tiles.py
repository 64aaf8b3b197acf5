"""Contractions whose tiles, jammed rows and skipped keys depend on their sizes."""

import operator
import re

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.ir import build
from tests.codegen.graphs import assert_exact, compiled, device_or_skip, graph_of, whole_numbers
from tests.tiers import tiered

F32 = np.dtype(np.float32)


@pytest.mark.parametrize("seed", tiered([0], thorough=[1], exhaustive=range(2, 12)))
def test_generated_products_and_windows(seed):
    rng, arrays, functions = np.random.default_rng(seed), [], []

    def operand(*shape, is_weight=False):
        array = whole_numbers(shape, F32, len(arrays))
        if is_weight:
            return lambda xs: build.weight(array)
        arrays.append(array)
        return operator.itemgetter(len(arrays) - 1)

    def add_cases():
        rows, depth, columns = rng.integers([1, 1, 17], [30, 700, 250]).tolist()
        x, w = operand(rows, depth), operand(depth, columns, is_weight=rng.random() < 0.5)
        functions.append(lambda xs: build.matmul(x(xs), w(xs)))
        some, wide = operand(rows + 40, depth), operand(depth, columns + 256)
        functions.append(lambda xs: build.matmul(some(xs), wide(xs)))
        tall = operand(columns + 256, depth)
        functions.append(lambda xs: build.matmul(some(xs), tall(xs).permute((1, 0))))
        a, b = operand(41, 8, 9), operand(41, 9, columns)
        functions.append(lambda xs: build.matmul(a(xs), b(xs)))
        few, long = operand(rows % 7 + 2, depth + 200), operand(columns + 100, depth + 200)
        functions.append(lambda xs: build.matmul(few(xs), long(xs).permute((1, 0))))
        side, stride, width = int(rng.choice([3, 5])), int(rng.integers(1, 3)), rows + 5
        image, taps = operand(2, 9, width, columns), operand(columns, 1, side, side, is_weight=True)
        window = {"strides": (stride, stride), "low": (0, 0), "high": (0, 0), "dilations": (1, 1)}
        functions.append(
            lambda xs: build.conv(image(xs), taps(xs), **window, groups=columns, channels_last=True)
        )

    for _ in range(2 if seed else 1):
        add_cases()
    graph = graph_of(lambda *xs: [f(xs) for f in functions], *((x.shape, F32) for x in arrays))
    assert_exact(graph, compiled(graph, device_or_skip("cpu")), *arrays)


@pytest.mark.parametrize(
    "shape", tiered([[200, 2100, 70]], thorough=[[1, 2500, 500], [49, 4608, 130]])
)
def test_a_long_product_has_workgroups_for_many_cores(shape):
    rows, depth, columns = shape
    x, weight = whole_numbers((rows, depth), F32), whole_numbers((depth, columns), F32, 1)
    graph = fm.record(lambda x: np.maximum(x @ weight, 0), x)
    np.testing.assert_array_equal(fm.compile(graph, "cpu-host")(x), np.maximum(x @ weight, 0))
    [kernel] = fm.explain(graph, target="cpu-host").kernels
    assert max(each.workgroups for each in kernel.launch_sizes) >= 32


def attention(query, key, value, visible):
    scores = np.where(visible, query @ key.swapaxes(-1, -2), -np.inf)
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True) @ value


@pytest.mark.parametrize("sizes", tiered([["n", "m"]], thorough=[[71, 333], [64, 320], [3, 700]]))
def test_attention_skips_only_what_cannot_show(sizes):
    specs = [(2, sizes[0], 24), *[(2, sizes[1], 24)] * 2]
    graph = fm.record(
        attention, *(fm.TensorSpec(s, F32) for s in specs), fm.TensorSpec(sizes, "bool")
    )
    run, rng = fm.compile(graph, "cpu-host"), np.random.default_rng(0)
    for queries, keys in [(1, 1), (2, 333), (7, 64), (71, 333)] if sizes[0] == "n" else [sizes]:
        query, key, value = (rng.standard_normal((2, n, 24), F32) for n in (queries, keys, keys))
        ahead = np.arange(keys) - np.arange(queries)[:, None] * 4
        spoilt = value.copy()
        spoilt[1, -1, 3] = np.inf
        for visible in (ahead <= 0, ahead >= 0, ahead < 0, np.zeros_like(ahead, bool)):
            for values in (value, spoilt):
                with np.errstate(invalid="ignore"):
                    wanted = attention(query, key, values, visible)
                np.testing.assert_allclose(run(query, key, values, visible), wanted, 1e-3, 1e-4)


@pytest.mark.parametrize("target", tiered(thorough=["cpu-avx512", "cpu-avx2"]))
def test_a_costly_epilogue_does_not_spill_the_accumulators(target):
    weight, bias = np.ones((768, 3072), F32), np.ones(3072, F32)

    def layer(x):
        y = x @ weight + bias
        return y * (1 + fm.ops.erf(y))

    text = fm.dump(fm.record(layer, fm.TensorSpec((456, 768), F32)), stage="asm", target=target)
    blocks = [each for each in re.split(r"(?m)^\.LBB", text) if each.count("vfmadd231ps") >= 12]
    loops = [
        each.partition("\tj")[0] for each in blocks if "vmulps" not in each.partition("\tj")[0]
    ]
    assert loops and not any(
        re.search(r"[yz]mm.*\(%r[sb]p\)|\(%r[sb]p\).*[yz]mm", x) for x in loops
    )
