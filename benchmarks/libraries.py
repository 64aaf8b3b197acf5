"""Each library as the `np` of a formula: its NumPy functions, with `erf` and `conv2d` added."""

import types

import numpy


def _extended(module, **extras):
    names = ("exp", "log", "sqrt", "maximum", "take_along_axis")
    return types.SimpleNamespace(**{name: getattr(module, name) for name in names}, **extras)


def for_ours():
    import fusion_mlir as fm

    return _extended(numpy, erf=fm.ops.erf, conv2d=fm.ops.conv2d)


def for_numpy():
    from scipy.special import erf

    return _extended(numpy, erf=erf, conv2d=_numpy_conv2d)


def _numpy_conv2d(x, weight, *, padding, groups):
    padded = numpy.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    windows = numpy.lib.stride_tricks.sliding_window_view(padded, weight.shape[2:], axis=(2, 3))
    windows = windows.reshape(len(x), groups, -1, *windows.shape[2:])
    filters = weight.reshape(groups, -1, *weight.shape[1:])
    result = numpy.einsum("ngchwij,gocij->ngohw", windows, filters, optimize=True)
    return result.reshape(len(x), -1, *result.shape[3:])


def for_jax():
    import jax

    return _extended(jax.numpy, erf=jax.scipy.special.erf, conv2d=jax_conv2d)


def jax_conv2d(x, weight, *, padding, stride=1, groups=1):
    import jax

    pads = [(padding, padding)] * 2
    return jax.lax.conv_general_dilated(
        x, weight, (stride, stride), pads, feature_group_count=groups
    )
