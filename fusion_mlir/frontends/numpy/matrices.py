"""The arguments and the results of linear algebra, for NumPy's functions and for SciPy's."""

from __future__ import annotations

from typing import Any

from numpy.linalg import LinAlgError

from fusion_mlir.errors import DTypeError, MatrixError
from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.frontends.numpy.validation import require
from fusion_mlir.ir import build, dtypes, guards, sizes
from fusion_mlir.ir.dtypes import FLOAT32, FLOAT64, DType
from fusion_mlir.ir.sizes import Shape, Size
from fusion_mlir.ir.values import Value, from_parts
from fusion_mlir.ops.linalg.matrix import SMALL, Matrix


def parts_of(x: Any) -> Matrix:
    """An array of any rank."""
    value = arguments.array(x)
    return Matrix(value.real, value.imag) if value.is_complex else Matrix(value)


def array_of(x: Matrix) -> Value:
    return x.re if x.im is None else from_parts(x.re, x.im)


def operands(*given: Any) -> list[Matrix]:
    """Arrays in the precision of NumPy's result."""
    found = list(map(parts_of, given))
    for x in found:
        if x.re.dtype in dtypes.HALVES:
            raise DTypeError(f"array type {x.re.dtype} is unsupported in linalg")
    dtype = FLOAT32 if all(x.re.dtype == FLOAT32 for x in found) else FLOAT64
    return [x.astype(dtype) for x in found]


def _specialised(size: Size) -> Size:
    """A small size is fixed under `jit`, since the algorithms for small matrices gain from that."""
    return guards.fixed(size) or size if guards.decide(size, "<=", SMALL) else size


def _with_shape(x: Matrix, rows: Size, columns: Size) -> Matrix:
    return x.map(lambda part: build.conform(part, (*part.shape[:-2], rows, columns)))


def fixed_if_stacked(x: Matrix) -> Matrix:
    """Fixes a stack's sides under `jit`: with symbols, `eigh` and `svd` are slow to compile."""
    if x.re.ndim == 2:
        return x
    return _with_shape(x, *(guards.fixed(size) or size for size in (x.rows, x.columns)))


def stack(x: Matrix) -> Matrix:
    if x.re.ndim < 2:
        raise MatrixError(f"a {x.re.ndim}-dimensional array was given; it must have at least two")
    return _with_shape(x, _specialised(x.rows), _specialised(x.columns))


def square(x: Matrix) -> Matrix:
    x = stack(x)
    message = f"the last two dimensions of the array must be square, not {x.shape}"
    guards.require(x.rows, "==", x.columns, message, MatrixError)
    size = x.rows if isinstance(x.rows, int) else x.columns
    return _with_shape(x, size, size)


def padded(x: Matrix, rows: Size, columns: Size) -> Matrix:
    """`x`, with zeros up to that shape."""
    none = [0] * x.re.ndim
    return x.map(
        lambda part: build.pad(part, none, [*none[2:], rows - x.rows, columns - x.columns])
    )


def oriented(x: Matrix) -> Matrix:
    """`x`, with zeros that make it tall, or wide, if its sizes leave open which it is."""
    if guards.decide(x.columns, "<=", x.rows) is not None:
        return x
    if isinstance(x.rows, int):
        return padded(x, x.rows, x.columns + sizes.maximum(x.rows - x.columns, 0))
    return padded(x, x.rows + sizes.maximum(x.columns - x.rows, 0), x.columns)


def right_side(b: Matrix, a: Matrix) -> Matrix:
    """`b` with the rows of `a`. A vector becomes a column."""
    b = stack(reshaped(b, (*b.shape, 1)) if b.re.ndim == 1 else b)
    message = f"a matrix of shape {a.shape} and a right side of shape {b.shape} do not match"
    guards.require(a.rows, "==", b.rows, message, MatrixError)
    return _with_shape(b, a.rows, b.columns)


def reshaped(x: Matrix, shape: Shape) -> Matrix:
    return x.map(lambda part: part.reshape(shape))


def numbers(x: Matrix) -> Value:
    """A stack of matrices of one element, as an array of those."""
    return array_of(reshaped(x, x.shape[:-2]))


def vectors(x: Matrix) -> Value:
    """A stack of rows, or of columns, as an array of vectors."""
    return array_of(reshaped(x, (*x.shape[:-2], x.rows * x.columns)))


def per_matrix(x: Any, dtype: DType) -> Matrix:
    """A number, or one for each matrix of a stack, as matrices of one element."""
    value = arguments.array(x, dtype)
    return Matrix(value.reshape((*value.shape, 1, 1)))


def unless(failed: Value, x: Matrix, message: str, error: type[Exception] = LinAlgError) -> Matrix:
    """`x`; but reading it raises the error if anything has `failed`."""
    return x.map(lambda part: require(~failed, part, message, error))
