"""Means, variances and covariances, computed in NumPy's own order of operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusion_mlir.autodiff.derivatives import detached
from fusion_mlir.errors import ArgumentError, DTypeError, ShapeError
from fusion_mlir.frontends.numpy import arguments, arithmetic, matrices, products, shapes, ufuncs
from fusion_mlir.frontends.numpy.arguments import array, given
from fusion_mlir.frontends.numpy.reductions import reduce, reduced_axes, squeezed
from fusion_mlir.frontends.numpy.table import Aliasing, implements
from fusion_mlir.frontends.numpy.validation import require
from fusion_mlir.ir import build, dtypes, guards, sizes
from fusion_mlir.ir.dtypes import FLOAT64, FLOATS, DType
from fusion_mlir.ir.values import Value, from_parts
from fusion_mlir.ops.common import clip


def _participating(x: Value, where: Any, *, skip_nan: bool) -> Any:
    """The mask of the elements that take part, or True."""
    mask = ufuncs.condition(where) if given(where) and where is not True else True
    if skip_nan and x.dtype in dtypes.INEXACT:
        return ~arithmetic.isnan(x) if mask is True else ~arithmetic.isnan(x) & mask
    return mask


def _count(x: Value, axes: tuple[int, ...], mask: Any) -> Any:
    if mask is True:
        return sizes.product(x.shape[axis] for axis in axes)
    aligned = shapes.at_least(mask, x.ndim)
    # Where the mask is broadcast along a kept axis, so is the count.
    spread = [size if axis in axes else aligned.shape[axis] for axis, size in enumerate(x.shape)]
    return reduce(np.add, aligned.broadcast_to(spread), axes, keepdims=True)


def _divided(total: Value, count: Any) -> Value:
    if total.is_complex:
        return (total.astype(dtypes.COMPLEX128) / array(count, dtypes.COMPLEX128)).astype(
            total.dtype
        )
    # NumPy divides in float64; rounding twice gives the same bits if the count is exact.
    if total.dtype == dtypes.FLOAT32 and type(count) is int and count <= 1 << 24:
        return total / count
    return (total.astype(FLOAT64) / array(count, FLOAT64)).astype(total.dtype)


def _summed_dtype(x: Value, dtype: Any) -> DType:
    if dtype is not None:
        return dtypes.as_dtype(dtype)
    return dtypes.accumulator(x.dtype) if x.dtype in dtypes.INEXACT else FLOAT64


def _mean(x: Value, axes: tuple[int, ...], dtype: Any, mask: Any) -> Value:
    total = reduce(np.add, x, axes, _summed_dtype(x, dtype), keepdims=True, where=mask)
    return _divided(total, _count(x, axes, mask))


def _narrowed(result: Value, x: Value, dtype: Any) -> Value:
    return result.astype(x.dtype) if dtype is None and x.dtype in dtypes.HALVES else result


def _register_mean(name: str, *, skip_nan: bool) -> Callable[..., Value]:
    @implements(name)
    def mean(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: Any = False,
        *,
        where: Any = True,
    ) -> Value:
        x = array(a)
        axes = reduced_axes(axis, x)
        if dtype is None and out is not None and out.dtype in dtypes.INEXACT:
            dtype = np.result_type(_summed_dtype(x, None), out.dtype)
        result = _mean(x, axes, dtype, _participating(x, where, skip_nan=skip_nan))
        return squeezed(_narrowed(result, x, dtype), axes, keepdims)

    return mean


def _register_variance(name: str, *, skip_nan: bool, root: bool) -> None:
    @implements(name)
    def variance(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: Any = 0,
        keepdims: Any = False,
        *,
        where: Any = True,
        mean: Any = None,
        correction: Any = None,
    ) -> Value:
        x = array(a)
        axes, mask = reduced_axes(axis, x), _participating(x, where, skip_nan=skip_nan)
        if given(correction) and ddof != 0:
            raise ArgumentError("give `ddof` or `correction`, not both")
        if dtype is None and x.dtype not in dtypes.INEXACT:
            dtype = FLOAT64
        centre = mean if given(mean) else _mean(x, axes, dtype, mask)
        deviation = ufuncs.apply(np.subtract, x, centre)
        squares = matrices.parts_of(deviation).squares()
        total = reduce(np.add, squares, axes, dtype, keepdims=True, where=mask)
        count, dof_offset = _count(x, axes, mask), correction if given(correction) else ddof
        if type(count) is int and type(dof_offset) is int:
            degrees: Any = max(count - dof_offset, 0)
        else:
            degrees = arithmetic.maximum(array(count, FLOAT64) - array(dof_offset, FLOAT64), 0)
        result = _divided(total, degrees)
        if skip_nan and x.dtype in dtypes.INEXACT:
            result = build.select(array(degrees) > 0, result, np.nan)
        if root:
            result = ufuncs.apply(np.sqrt, result).astype(result.dtype)
        return squeezed(_narrowed(result, x, dtype), axes, keepdims)


mean = _register_mean("mean", skip_nan=False)
_register_mean("nanmean", skip_nan=True)
_register_variance("var", skip_nan=False, root=False)
_register_variance("std", skip_nan=False, root=True)
_register_variance("nanvar", skip_nan=True, root=False)
_register_variance("nanstd", skip_nan=True, root=True)


@implements("average")
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: Any = False, *, keepdims: Any = False
) -> Any:
    x = array(a)
    axes = reduced_axes(tuple(axis) if isinstance(axis, list) else axis, x)
    if weights is None:
        result = mean(x, axes, keepdims=keepdims)
        scale = array(_count(x, axes, True), result.dtype)
    else:
        w = array(weights)
        if w.ndim != x.ndim or (axis is not None and w.ndim == len(axes)):
            if axis is None:
                raise DTypeError("axis must be given when the shapes of a and weights differ")
            # Weights of the array's own shape follow its axes, and others follow `axis`.
            pairs = zip(w.shape, x.shape, strict=False)
            if w.ndim != x.ndim or not all(guards.decide(m, "==", n) for m, n in pairs):
                w = build.conform(w, [x.shape[each] for each in axes])
                w = w.permute(sorted(range(w.ndim), key=axes.__getitem__))
                w = w.reshape([size if i in axes else 1 for i, size in enumerate(x.shape)])
            else:
                w = build.conform(w, x.shape)
        else:
            w = build.conform(w, x.shape)
        dtype = arguments.result_type(arguments.inexact(x), w)
        scale = reduce(np.add, w, axes, dtype, keepdims=keepdims)
        scale = require(scale.differs(0), scale, "the weights sum to zero", ZeroDivisionError)
        result = reduce(np.add, x.astype(dtype) * w.astype(dtype), axes, keepdims=keepdims) / scale
    return (result, scale.broadcast_to(result.shape)) if returned else result


def _variables(a: Any, rowvar: Any, dtype: DType) -> Value:
    x = array(a, dtype)
    if x.ndim > 2:
        raise ShapeError(f"observations have at most 2 dimensions, not shape {x.shape}")
    return shapes.at_least(x, 2) if rowvar or x.ndim < 2 else shapes.transpose(x)


@implements("cov", aliasing=Aliasing.ARRAY)
def cov(
    m: Any,
    y: Any = None,
    rowvar: Any = True,
    bias: Any = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Value:
    observed = [array(each) for each in (m, y) if each is not None]
    default = dtypes.COMPLEX128 if any(each.is_complex for each in observed) else FLOAT64
    wanted = default if dtype is None else dtypes.as_dtype(dtype)
    # A `y` of one row is one variable, whatever `rowvar` says.
    by_rows = [rowvar, *(rowvar or each.shape[:1] == (1,) for each in observed[1:])]
    x = build.concat([_variables(*pair, wanted) for pair in zip(observed, by_rows, strict=True)], 0)
    dof_offset = int(not bias) if ddof is None else arguments.integer(ddof)
    factors = [
        array(each, dtypes.real_of(wanted)) for each in (fweights, aweights) if each is not None
    ]
    if any(factor.ndim != 1 for factor in factors):
        raise ArgumentError("weights must be one-dimensional")
    if fweights is not None and array(fweights).dtype in FLOATS:
        whole = arithmetic.floor(factors[0]).equals(factors[0])
        factors[0] = require(whole, factors[0], "fweights must be integers", TypeError)
    factors = [require(~(each < 0), each, "weights cannot be negative") for each in factors]
    w = None if not factors else factors[0] if len(factors) == 1 else factors[0] * factors[1]
    centre, total = average(x, 1, w, returned=True, keepdims=True)
    total = total.real
    if w is None or aweights is None:
        degrees = total - dof_offset
    else:
        degrees = total - reduce(np.add, w * factors[-1]) * dof_offset / total
    x = x - centre
    weighted = x if w is None else x * w.astype(wanted)
    products_ = products.matmul(x, shapes.transpose(weighted.conj()))
    return shapes.squeeze(products_ * (1 / arithmetic.maximum(degrees, 0)).astype(wanted))


@implements("corrcoef")
def corrcoef(x: Any, y: Any = None, rowvar: Any = True, *, dtype: Any = None) -> Value:
    c = cov(x, y, rowvar, dtype=dtype)
    if c.ndim == 0:
        return c / c
    deviation = arithmetic.sqrt(shapes.diagonal(c.real))
    if c.is_complex:
        return from_parts(_correlation(c.real, deviation), _correlation(c.imag, deviation))
    return _correlation(c, deviation)


def _correlation(c: Value, deviation: Value) -> Value:
    quotient = c / deviation.reshape((deviation.size, 1)) / deviation
    clipped = clip(quotient, -1, 1)
    excess = detached(quotient - clipped)  # Clipping only undoes rounding, so it has no derivative.
    return build.select(abs(quotient) < 2, quotient - excess, clipped)
