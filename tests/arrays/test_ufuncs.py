"""Every real ufunc in every dtype, on every pair of awkward values."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import fusion_mlir as fm
from fusion_mlir.frontends.numpy import UFUNCS
from fusion_mlir.ir import dtypes
from tests.arrays import harness
from tests.numerics import special
from tests.tiers import tiered

ELEMENTWISE = {
    ufunc.__name__: ufunc
    for ufunc in vars(np).values()
    if isinstance(ufunc, np.ufunc) and ufunc.signature is None and ufunc is not np.isnat
}
INEXACT = ("arc", "sin", "cos", "tan", "exp", "log", "cbrt", "hypot", "power", "float_power")
# NumPy's own answer depends on the processor when zeros of both signs meet.
EITHER_ZERO = ("maximum", "minimum", "fmax", "fmin")
# What the maths functions compute in float32, and may find subnormal there.
IN_FLOAT32 = (dtypes.INT16, dtypes.UINT16, dtypes.BFLOAT16, dtypes.FLOAT32)


def flushes_subnormals():
    """Whether the default device takes a freedom that only Vulkan gives."""
    tiny = fm.asarray(np.finfo(np.float32).tiny)
    return tiny.device.startswith("vulkan") and float(tiny * 0.5) == 0


def awkward(dtype):
    if dtype == dtypes.BOOL:
        return np.array([False, True])
    if dtype in dtypes.INTEGERS:
        info = np.iinfo(dtype)
        chosen = [0, 1, 2, 3, 7, 12, 40, 89, info.max, info.max - 1, info.max // 3, info.min]
        return np.array(chosen + ([-1, -2, -7, -18] if info.min else []), dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, 0.1, 0.5, 1, 2, 2.5, 3, 7.3, 100, info.max, info.tiny, info.smallest_subnormal]
    return np.array(
        [*map(float, sizes), np.inf, *(-float(x) for x in sizes), -np.inf, np.nan], dtype
    )


def data_for(dtype):
    x, y = np.array(list(itertools.product(awkward(dtype), repeat=2)), dtype).T
    exponents = np.resize(
        np.array([0, 1, -1, 20, -30, 140, -140, 1030, -1070, 2**31 - 1], "i4"), len(x)
    )
    return {"x": x.copy(), "y": y.copy(), "e": exponents}


def case_for(name, dtype):
    whole = dtype not in dtypes.FLOATS
    if name == "power" and dtype in dtypes.SIGNED:
        return "np.power(x, np.maximum(y, 0))"
    if name == "reciprocal" and whole:
        return "np.reciprocal(x | True)"
    call = f"np.{name}({'x, e' if name == 'ldexp' else ', '.join('xy'[: ELEMENTWISE[name].nin])})"
    return f"{call} + x.dtype.type(0)" if name in EITHER_ZERO else call


def check(dtype, run):
    data, groups = data_for(dtype), {(0, 0): [], (5, 0): [], (5, 1): []}
    for name in ELEMENTWISE:
        case = case_for(name, dtype)
        try:
            harness.expected(case, data)
        except TypeError:
            with pytest.raises(fm.FusionError):
                harness.record([case], data)
        else:
            inexact = name.startswith(INEXACT) and not name.startswith("logical")
            # Our 4 ulp, and NumPy's own. logaddexp adds two terms near 1 that may cancel.
            groups[5 * inexact, int(name.startswith("logaddexp"))].append(case)
    for (ulps, floor), cases in groups.items():
        harness.check(cases, run, data, ulps=ulps, floor=floor)


@pytest.mark.parametrize(
    "dtype", tiered([dtypes.BOOL, dtypes.INT8, dtypes.FLOAT32], dtypes.ALL), ids=str
)
def test_the_recording_means_what_numpy_does(dtype):
    check(dtype, harness.interpreted)


@pytest.mark.parametrize(
    "dtype",
    tiered(
        thorough=[
            dtypes.BOOL,
            dtypes.INT8,
            dtypes.UINT64,
            dtypes.FLOAT16,
            dtypes.FLOAT32,
            dtypes.FLOAT64,
        ],
        exhaustive=dtypes.ALL,
    ),
    ids=str,
)
def test_compiled(dtype):
    if dtype in IN_FLOAT32 and flushes_subnormals():
        pytest.skip("this Vulkan driver flushes subnormals; tests/gpu has the cases without them")
    check(dtype, harness.compiled)


def test_every_real_ufunc_is_in_the_table():
    names = {ufunc.__name__ for ufunc in vars(np).values() if isinstance(ufunc, np.ufunc)}
    assert {f"np.{name}" for name in names - {"isnat"}} <= UFUNCS.keys()


def test_every_pair_of_dtypes_promotes_as_in_numpy():
    data = {dtype.name: np.array([0, 1, 100]).astype(dtype) for dtype in dtypes.ALL}
    others = [*data, "True", "3", "2.5"]
    cases = [f"{x} + {y}, {x} / {y}, {x} < {y}" for x in data for y in others]
    harness.check(cases, data=data)


@pytest.mark.parametrize("dtype", [dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64], ids=str)
def test_literal_exponents_agree_with_pow_at_the_edges(dtype):
    exponents = (0, 1, 2, 3, 4, 5, 16, -1, -2, -3, -16, 1.5, -0.5, -1.5)
    harness.check([f"x ** {p}" for p in exponents], data={"x": awkward(dtype)}, ulps=4)


@pytest.mark.parametrize("dtype", [dtypes.FLOAT32, dtypes.FLOAT64], ids=str)
def test_scipy_special(dtype):
    names = [name.split(".")[-1] for name in UFUNCS if name.startswith("scipy")]
    # SciPy's own errors in these reach hundreds of ulp, so tests/numerics checks them by mpmath.
    names = [name for name in names if name not in (*special.TRUE, "psi")]
    cases = [f"special.{n}({', '.join('xy'[: getattr(scipy.special, n).nin])})" for n in names]
    assert {"special.erf(x)", "special.expit(x)"} <= set(cases)
    harness.check(cases, data=data_for(dtype), ulps=5)
