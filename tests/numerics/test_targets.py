"""Code for the targets that this machine cannot run still compiles, with the right instructions."""

import re

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir import targets
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.values import elementwise
from tests.numerics.test_exact import add_chains, add_conversions, add_primitives
from tests.numerics.test_maths import maths_cases
from tests.numerics.variants import VARIANTS, Cases


@pytest.mark.thorough
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_compiles(variant):
    if variant.is_present:
        pytest.skip("the other tests run it")
    cases = Cases()
    for dtype in (dtypes.FLOAT16, dtypes.INT64):
        add_primitives(cases, dtype)
        add_conversions(cases, dtype)
    for each in (cases, maths_cases(dtypes.FLOAT32), maths_cases(dtypes.FLOAT64)):
        assert list(variant.compile(each.graph).outputs) == list(each.operands)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("target", "product", "fused"),
    [
        (targets.AVX512, r"vmulps", r"vfn?m(add|sub)\d+ps"),
        (targets.NEON, r"fmul\s+v", r"fml[as]\s+v"),
        (targets.CUDA, r"mul\.rn\.f32", r"fma\.|mul\.f32"),
    ],
    ids=["avx512", "neon", "cuda"],
)
def test_products_are_not_contracted(target, product, fused):
    cases = Cases()
    add_chains(cases, dtypes.FLOAT32)
    text = fm.dump(cases.graph, stage="asm", target=target.name)
    assert re.search(product, text)
    assert not re.search(fused, text)


@pytest.mark.thorough
def test_cuda_rounds_square_roots_correctly():
    cases = Cases()
    for count in (1, 4096):
        cases.add(f"of {count}", lambda x: elementwise("sqrt", x), np.ones(count, np.float32))
    text = fm.dump(cases.graph, stage="asm", target="cuda")
    assert set(re.findall(r"sqrt\.\w+\.f32", text)) == {"sqrt.rn.f32"}
