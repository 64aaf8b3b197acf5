"""NumPy's functions on complex Tensors, against NumPy itself."""

import ast
import re

import numpy as np
import pytest

import fusion_mlir as fm
from tests.arrays import cases, harness
from tests.complex.lowered import interpreted, normal
from tests.tiers import thorough

pytestmark = pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")

DATA = {
    name: np.asarray(x + 1j * normal(x.shape, seed=n).real.astype(x.dtype))
    if x.dtype in (np.float32, np.float64)
    else x
    for n, (name, x) in enumerate(harness.DATA.items())
}
TOLERANCE = {"ulps": 32, "floor": 1.0}

CASES = harness.lines("""
m + 2j, 1.5 * f, f * (1 - 2j), f * np.complex128(1j), n * 1j, h * 1j, m / f, 2 / m, -f, m == f, m != 1j
m**2, f**-3, m**0.5, m**f, 2.0**m, 1j**n, m ** (1 + 1j), m**7, np.square(f), np.reciprocal(m), np.sign(m)
abs(m), np.angle(f), np.angle(m, True), np.angle(n), m.conj(), np.rint(m * 3), m.round(1), np.isreal(m)
m < f, m >= 0, np.maximum(m, f), np.fmin(nans, m), np.isnan(nans), np.isfinite(m / n), np.isinf(m / n)
m.sum(0), f.mean(), m.var(1), f.std(), m.cumsum(1), np.nansum(nans), m[b].sum(), np.trace(q), m.any()
m @ q, q @ m.T, f @ q.real, q.imag @ m.T, m @ q[0], c @ q, v @ w, np.vdot(v, w), np.vecdot(m, f), np.outer(v, w)
np.einsum("ij,kj->ik", m, f), np.kron(v, w), np.cov(m), np.corrcoef(m), host.linalg.norm(m, axis=1)
np.correlate(v, w[:3], "same"), np.convolve(v, w), np.polyval([1j, 2, 3], m), np.interp(m.real, k.cumsum(), v)
m[i, k], c[1, ::-2].T, np.where(b, m, 1j), np.pad(m, 1), np.concatenate([m, n]), np.roll(v, 2), np.diag(v)
np.sort(nans), np.argsort(v), np.sort_complex(v), np.sort_complex(u), np.median(m, 0)
m.astype("c8"), n.astype(complex), m.astype(bool), f.astype(float), np.full(2, 1j), np.array([s, 2j, 1])
m.real[1] = 5; f.imag *= 2; v.real = w.imag; part = q.T.imag; q[0] = 1j; m, f, v, part
m[b] = 0; v[i] = w; np.add.at(q, (k, k), v); c[1] *= 1j; np.conjugate(f, out=f); m, v, q, c, f
x = m.view(float); x[0, 1] = 9; y = c.real[..., :4].copy().view(complex); y += 1j; m, x, y, w.view("i4")
t = m.sum().real; u = t; t += 1; t - u, np.iscomplexobj(m), np.isrealobj(m.real)
""")  # noqa: E501
# These are a tree at a fixed size, and a loop at a symbolic one.
FOLDS = "m.prod(1), f.cumprod(0), m.max(), nans.min(1), m.argmax(0), np.nanargmin(nans), z.prod()"
# They need an order among numbers, discard imaginary parts unasked, or are SciPy's.
REFUSED = r"histogram|special|'unsafe'|'f4'|'f8'|add\.at\(n|period="


@pytest.mark.parametrize(
    ("case", "sizes"), [(FOLDS, "examples"), *((case, "symbolic") for case in [*CASES, FOLDS])]
)
def test_the_lowered_recording_means_what_numpy_does(case, sizes):
    harness.check([case], interpreted, DATA, sizes, **TOLERANCE)


@thorough
def test_compiled():
    harness.check([*CASES, FOLDS], harness.compiled, DATA, **TOLERANCE)
    harness.check([FOLDS], harness.compiled, DATA, "symbolic", **TOLERANCE)


def expressions(line):
    *statements, last = ast.parse(line).body
    for each in last.value.elts if isinstance(last.value, ast.Tuple) else [last.value]:
        yield "; ".join(map(ast.unparse, [*statements, each]))


@thorough
@pytest.mark.parametrize("family", [*cases.EXACT, *cases.CLOSE])
def test_every_case_for_reals_gives_what_numpy_does_or_is_refused(family):
    for line in (cases.EXACT | cases.CLOSE)[family]:
        for case in expressions(line):
            try:
                harness.expected(case, DATA)
            except (TypeError, ValueError):
                with pytest.raises(fm.FusionError):
                    harness.record([case], DATA)
                continue
            try:
                # The weights of `average` are moduli in float32, and its result is a float64.
                ulps = 2**31 if "weights=abs(f)" in case else 32
                harness.check([case], interpreted, DATA, ulps=ulps, floor=1.0)
            except fm.FusionError:
                assert re.search(REFUSED, case), case


def test_a_cast_to_reals_warns_as_numpy_does():
    with pytest.warns(np.exceptions.ComplexWarning):
        fm.asarray([1j, 2]).astype(float)
