"""Every operation against NumPy, in every dtype, with fixed and with symbolic sizes."""

import ml_dtypes
import numpy as np
import pytest

from fusion_mlir.ir import dtypes
from fusion_mlir.ops.registry import ENTRIES
from tests.ops.cases import FAMILIES, cases
from tests.ops.running import recorded, run_together
from tests.reference import evaluate
from tests.tiers import thorough, tiered

SAMPLES = 12  # The float32 cases are compiled in this many interleaved parts.
# The slopes that stand for these gradients are finite differences, good to about ten digits.
_DIFFERENCED = ("gelu_backward", "log_sigmoid_backward")


def check(case, outputs):
    for got, want in zip(outputs.values(), case.expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), str(case)
        if want.dtype not in dtypes.FLOATS:
            np.testing.assert_array_equal(got, want, str(case))
            continue
        # 16-bit results are rounded at most twice. Sums cancel, so errors scale with the largest.
        error = float(ml_dtypes.finfo(want.dtype).eps) * (2 if want.dtype in dtypes.HALVES else 16)
        error = max(error, 1e-9) if case.name in _DIFFERENCED else error
        got, want = got.astype(float), want.astype(float)
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=error * scale, err_msg=str(case))


def job(case, **keywords):
    return recorded(case.name, *case.arguments, **case.options, **keywords)


def check_compiled(chosen, mode, **keywords):
    results = run_together([job(case, **keywords) for case in chosen], mode)
    for case, outputs in zip(chosen, results, strict=True):
        check(case, outputs)


@pytest.mark.parametrize(
    "dtype", tiered([dtypes.BOOL, dtypes.INT8, dtypes.FLOAT32], dtypes.ALL), ids=str
)
def test_composition(dtype):
    tried = set()
    for case in (case for family in FAMILIES for case in cases(family, dtype)):
        check(case, evaluate(*job(case)))
        tried.add(case.name)
    assert tried == {name for name, entry in ENTRIES.items() if dtype in entry.dtypes}


@thorough
@pytest.mark.parametrize("family", FAMILIES)
def test_composition_with_symbolic_sizes(family):
    for case in cases(family, dtypes.FLOAT32):
        check(case, evaluate(*job(case, symbolic_from=5)))


def sample(dtype, start, step, families=FAMILIES):
    return [case for family in families for case in cases(family, dtype)][start::step]


@pytest.mark.parametrize("start", tiered([0], range(SAMPLES)))
def test_compiled(start):
    check_compiled(sample(dtypes.FLOAT32, start, SAMPLES), "fused")


@thorough
def test_other_dtypes_compiled():
    chosen = [c for n, dtype in enumerate(dtypes.ALL) for c in sample(dtype, 3 * n, 41)]
    check_compiled(chosen, "fused")


@thorough
@pytest.mark.parametrize(("mode", "start"), [("fused", 0), ("portable", 4)])
def test_symbolic_sizes_compiled(mode, start):
    check_compiled(sample(dtypes.FLOAT32, start, 13), mode, symbolic_from=5)
