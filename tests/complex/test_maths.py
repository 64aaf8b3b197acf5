"""Compiled complex maths against NumPy: accuracy, branch cuts and special values."""

import itertools

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir import settings
from tests.tiers import tiered

# Each with its greatest error, in units of eps times the modulus of the exact result.
BOUNDS = {
    "sqrt": 2, "exp": 3, "log": 3, "log2": 3, "log10": 3, "reciprocal": 2, "sign": 2, "abs": 2,
    "sin": 4, "cos": 4, "tan": 6, "sinh": 4, "cosh": 4, "tanh": 6,
    "arcsin": 4, "arccos": 4, "arctan": 4, "arcsinh": 4, "arccosh": 4, "arctanh": 4,
}  # fmt: skip
GROUPS = {"common": ("sqrt", "exp", "log", "abs"), "all": tuple(BOUNDS)}


def joined(re, im, dtype):
    return np.stack([re, im], -1).astype(np.finfo(dtype).dtype).view(dtype)[..., 0]


def special_values(dtype):
    """Both sides of every cut, the branch points, the ends of the range, infinities and NaN."""
    info = np.finfo(dtype)
    sizes = [
        0,
        info.tiny * 16,
        info.eps**2,
        0.5,
        1,
        2,
        np.log(info.max) + 0.1,
        info.max / 8,
        np.inf,
    ]
    if dtype == np.complex64 and settings.default_device().startswith("vulkan"):
        # These lead to subnormals, which a Vulkan driver may flush.
        sizes = [size for size in sizes if not 0 < size < info.eps and not 80 < size < np.inf]
    parts = [*sizes, *(-np.float64(size) for size in sizes), np.nan]
    return joined(*np.array(list(itertools.product(parts, parts))).T, dtype)


def samples(dtype, count=20_000):
    generator = np.random.default_rng(0)
    wide = generator.normal(size=(2, count)) * 10 ** generator.uniform(-6, 1.2, (2, count))
    turns = np.exp(2j * np.pi * generator.random(count // 4))
    ring = turns * (1 + generator.normal(size=turns.shape) * 1e-3)
    return np.concatenate([joined(*wide, dtype), ring.astype(dtype)])


def errors(found, exact):
    """In units of eps times the modulus."""
    info = np.finfo(found.dtype)
    return abs(found - exact) / (info.eps * np.maximum(abs(exact), info.tiny))


def assert_close(found, wanted, z, bound, name):
    """Each part is the same infinity, NaN or zero, with its sign wherever C defines that."""
    is_finite = np.isfinite(wanted)
    wrong = is_finite & ~(errors(found, wanted.astype(np.clongdouble)) <= bound)
    for ours, theirs in ((found.real, wanted.real), (found.imag, wanted.imag)):
        wrong |= (np.isnan(ours) != np.isnan(theirs)) | (np.isinf(ours) != np.isinf(theirs))
        is_signed = ~np.isnan(wanted) & ~np.isnan(z) & (np.isfinite(z.imag) | (theirs != 0))
        wrong |= is_signed & (np.signbit(ours) != np.signbit(theirs))
    assert not wrong.any(), (name, z[wrong][:4], found[wrong][:4], wanted[wrong][:4])


@pytest.mark.parametrize(
    ("dtype", "group"),
    tiered([(np.complex128, "common")], [(np.complex128, "all"), (np.complex64, "all")]),
)
def test_functions(dtype, group):
    names, special, usual = GROUPS[group], special_values(dtype), samples(dtype)
    z = np.concatenate([special, usual])
    functions = [getattr(np, name) for name in names]
    results = fm.jit(lambda z: [function(z) for function in functions])(z)
    for name, function, found in zip(names, functions, results, strict=True):
        with np.errstate(all="ignore"):
            wanted, exact = function(special), function(usual.astype(np.clongdouble))
            assert found.dtype == wanted.dtype
            assert_close(found[: len(special)], wanted, special, BOUNDS[name] + 2, name)
        assert errors(found[len(special) :], exact).max() <= BOUNDS[name], name


@pytest.mark.parametrize("dtype", tiered([], [np.complex128, np.complex64]))
def test_sums_quotients_and_whole_powers_have_numpys_bits(dtype):
    special = special_values(dtype)
    z, w = (x.ravel() for x in np.meshgrid(special[::3], special))
    usual = samples(dtype, 2000)
    z, w = np.concatenate([z, usual]), np.concatenate([w, usual[::-1]])
    counts = np.arange(len(usual)) % 9 - 4

    def arithmetic(z, w, base, counts):
        units = np.full_like(base, 1j) ** counts.astype(dtype)
        return z + w, z - w, z / w, z == w, z < w, np.maximum(z, w), units, (base * 0) ** base

    with np.errstate(all="ignore"):
        wanted = arithmetic(z, w, usual, counts)
    for ours, theirs in zip(fm.jit(arithmetic)(z, w, usual, counts), wanted, strict=True):
        np.testing.assert_array_equal(ours.real, theirs.real, strict=True)
        np.testing.assert_array_equal(ours.imag, theirs.imag, strict=True)
