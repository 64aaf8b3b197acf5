"""Transposed convolutions, split into the phases of their stride."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import fusion_mlir as fm
from fusion_mlir import targets
from fusion_mlir.ir import build, guards, sizes
from fusion_mlir.ir.graph import collect
from fusion_mlir.passes.expand_convolutions import expand_convolutions
from tests.reference import evaluate


@settings(max_examples=60)
@given(data=st.data(), rank=st.integers(1, 2), groups=st.integers(1, 2), last=st.booleans())
def test_no_zeros_are_multiplied(data, rank, groups, last):
    def per_axis(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    def laid_out(space):
        return (2, *space, 2 * groups) if last else (2, 2 * groups, *space)

    strides, space, low = per_axis(1, 4), per_axis(0, 4), per_axis(-2, 6)
    kernel = [stride * taps for stride, taps in zip(strides, per_axis(1, 3), strict=True)]
    spans = [max((n - 1) * stride + 1, 0) for n, stride in zip(space, strides, strict=True)]
    least = np.subtract(kernel, spans) - low
    high = (least + per_axis(0, 9)).tolist()
    free = [sizes.symbol(name) for name in "hw"[:rank]] if data.draw(st.booleans()) else space
    rng = np.random.default_rng(0)
    with guards.assuming():
        x = build.placeholder(fm.TensorSpec(laid_out(free), "float64"))
        weight = build.weight(rng.normal(size=(3 * groups, 2, *kernel)))
        ones = [1] * rank
        y = build.conv(
            x, weight, strides=ones, low=low, high=high, dilations=ones, input_dilations=strides,
            groups=groups, channels_last=last,
        )  # fmt: skip
    module = {"main": (graph := collect({"x": x}, {"y": y}))}
    expand_convolutions(module, targets.Options(targets.AVX2))
    pads = (op for op in module["main"].operations if op.name == "pad")
    assert not any(any(op.attributes["interior"]) for op in pads)
    feeds = {"x": rng.normal(size=laid_out(space))}
    found, wanted = (evaluate(each, feeds)["y"] for each in (module["main"], graph))
    np.testing.assert_allclose(found, wanted, 1e-12, 1e-12, strict=True)
