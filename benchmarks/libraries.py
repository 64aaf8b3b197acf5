"""Each library as the `np` of a formula: its NumPy functions, `erf`, `conv2d` and `added_at`."""

import types

import numpy

_NAMES = (
    *("exp", "log", "sin", "sqrt", "maximum", "where", "arange", "amax", "convolve"),
    *("take_along_axis", "bincount", "sort", "argsort", "median", "fft", "linalg"),
)


def _added_at(start, places, x):
    totals = start.copy()
    numpy.add.at(totals, places, x)
    return totals


def _extended(module, **extras):
    functions = {name: getattr(module, name) for name in _NAMES}
    return types.SimpleNamespace(**{**functions, "added_at": _added_at, **extras})


def for_ours():
    import fusion_mlir as fm

    # `jit` traces a global `np.arange` by itself, but not one that is handed in.
    return _extended(numpy, erf=fm.ops.erf, conv2d=fm.ops.conv2d, arange=fm.arange)


def for_numpy():
    from scipy.special import erf

    return _extended(numpy, erf=erf, conv2d=_numpy_conv2d)


def _numpy_conv2d(x, weight, *, padding, groups, stride=1):
    padded = numpy.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    windows = numpy.lib.stride_tricks.sliding_window_view(padded, weight.shape[2:], axis=(2, 3))
    windows = windows[:, :, ::stride, ::stride]
    windows = windows.reshape(len(x), groups, -1, *windows.shape[2:])
    filters = weight.reshape(groups, -1, *weight.shape[1:])
    result = numpy.einsum("ngchwij,gocij->ngohw", windows, filters, optimize=True)
    return result.reshape(len(x), -1, *result.shape[3:])


def for_jax():
    import jax

    return _extended(
        jax.numpy,
        erf=jax.scipy.special.erf,
        conv2d=jax_conv2d,
        added_at=lambda start, places, x: start.at[places].add(x),
        bincount=lambda x, minlength: jax.numpy.bincount(x, length=minlength),
    )


def jax_conv2d(x, weight, *, padding, stride=1, groups=1):
    import jax

    pads = [(padding, padding)] * 2
    return jax.lax.conv_general_dilated(
        x, weight, (stride, stride), pads, feature_group_count=groups
    )
