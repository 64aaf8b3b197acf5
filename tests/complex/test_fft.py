"""`np.fft` and `scipy.fft`, against those libraries, over lengths, axes and dtypes."""

import warnings

import numpy as np
import pytest
import scipy.fft
from hypothesis import given, settings
from hypothesis import strategies as st

import fusion_mlir as fm
from tests.complex.lowered import interpreting, normal
from tests.tiers import exhaustive, thorough, tiered

NAMES = "fft", "ifft", "rfft", "irfft", "hfft", "ihfft"
DTYPES = np.complex128, np.complex64, np.float64, np.float32, np.float16, np.int16, np.bool_


def assert_accurate(found, wanted, exact):
    """The error's norm is a few eps of the result's, as NumPy's own is."""
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)

    bound = 3 * np.finfo(wanted.dtype).eps
    assert np.linalg.norm(found - exact) <= bound * np.linalg.norm(exact)


@st.composite
def calls(draw, lengths):
    library, name = draw(st.sampled_from([np.fft, scipy.fft])), draw(st.sampled_from(NAMES))
    suffixes = [x for x in ("", "2", "n") if hasattr(library, name + x)]
    suffix = draw(st.sampled_from(suffixes))
    shape = [draw(lengths), *draw(st.lists(st.integers(2, 5), min_size=suffix == "2", max_size=2))]
    shape, axes = draw(st.permutations(shape)), draw(st.permutations(range(-len(shape), 0)))
    axes = axes[: {"": 1, "2": 2}.get(suffix) or draw(st.integers(1, len(shape)))]
    counts = draw(st.none() | st.tuples(*(st.integers(1, shape[axis] + 3) for axis in axes)))
    dtype = draw(st.sampled_from(DTYPES[2:] if name in ("rfft", "ihfft") else DTYPES))
    norm = draw(st.sampled_from([None, "ortho", "forward"]))
    options = (counts, tuple(axes), norm) if suffix else (counts and counts[0], axes[0], norm)
    return getattr(library, name + suffix), normal(shape, dtype), options


def check(function, x, options=()):
    wide = x.astype(np.clongdouble if x.dtype.kind == "c" else np.longdouble)
    found = fm.jit(lambda x: function(x, *options))(x)
    assert_accurate(found, function(x, *options), function(wide, *options))


LENGTHS = st.integers(2, 40) | st.integers(2, 600)


@settings(max_examples=15)
@given(calls(LENGTHS))
def test_a_transform_is_recorded(call):
    with interpreting():
        check(*call)


@thorough
@settings(max_examples=8)
@given(calls(st.integers(2, 100)))
def test_a_transform_is_compiled(call):
    check(*call)


@exhaustive
@settings(max_examples=60)
@given(calls(LENGTHS | st.integers(2, 20_000)))
def test_more_transforms_are_compiled(call):
    check(*call)


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    tiered(
        [("fft", (3, 48), np.complex128)],
        [
            ("ifft", (4096,), np.complex64),
            ("fft", (2, 257), np.complex128),
            ("rfft2", (17, 120), np.float32),
            ("irfft", (5, 129), np.complex128),
        ],
        [("fft", (1 << 20,), np.complex128), ("ifft", (100_003,), np.complex64)],
    ),
)
def test_each_algorithm_is_compiled(name, shape, dtype):
    check(getattr(np.fft, name), normal(shape, dtype))


@thorough
def test_a_prime_length_takes_n_log_n_work():
    def flops(n):
        return sum(kernel.flops for kernel in fm.explain(np.fft.fft, normal(n)).kernels)

    assert flops(10_007) < 10 * flops(8192)


def test_shifts_frequencies_defaults_and_out():
    def helpers(x, d):
        out = np.empty((4, 7), complex)
        return (
            *(np.fft.fftshift(x), scipy.fft.ifftshift(x, 1), np.fft.ifftshift(x, (0, -1))),
            *(np.fft.fftfreq(x.shape[1], d), np.fft.rfftfreq(8, x[0, 0]), scipy.fft.fftfreq(4)),
            *(np.fft.fftn(x, (-1, 3), (0, 1)), scipy.fft.irfftn(x, workers=2), np.fft.fft(x[:0])),
            *(np.fft.fftn(x, axes=(1, 1)), np.fft.ifft(x, out=out), out, scipy.fft.fftn(x, [5])),
        )

    x = normal((4, 7), float)
    with interpreting():
        for found, wanted in zip(fm.jit(helpers)(x, 0.1), helpers(x, 0.1), strict=True):
            np.testing.assert_allclose(found, wanted, 1e-14, 1e-13, strict=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.fft.fft(x, 0),
        lambda x: np.fft.irfft(x[:, :1]),
        lambda x: np.fft.fft(x, axis=2),
        lambda x: np.fft.fft(x, norm="both"),
        lambda x: np.fft.rfft(x * 1j),
        lambda x: np.fft.fft(x, 2.5),
        lambda x: np.fft.fftn(x, (2,), (0, 1)),
        lambda x: np.fft.fft(x, out=x),
        lambda x: scipy.fft.fftn(x, axes=(0, 0)),
    ],
)
def test_a_mistake_raises_what_numpy_raises(call):
    kinds, x = (ValueError, TypeError, IndexError), normal((2, 4), float)
    with pytest.raises(kinds) as theirs, warnings.catch_warnings(action="ignore"):
        call(x)
    with pytest.raises(fm.FusionError) as ours:
        fm.record(call, x)
    assert all(isinstance(ours.value, kind) for kind in kinds if isinstance(theirs.value, kind))


def test_jit_fixes_a_symbolic_length_and_record_refuses_one():
    with interpreting():
        jitted = fm.jit(lambda x: np.fft.rfft(x))
        for x in (normal((rows, rows + 3), float) for rows in range(2, 8)):
            np.testing.assert_allclose(jitted(x), np.fft.rfft(x), atol=1e-13)
    with pytest.raises(fm.TraceError, match="FFT with the symbolic size n"):
        fm.record(lambda x: np.fft.fft(x), fm.TensorSpec(("n",), complex))
    assert fm.record(lambda x: np.fft.fft(x, 8), fm.TensorSpec(("n",), complex)).outputs
