"""The type of a tensor."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import attrs

from fusion_mlir.errors import ShapeError
from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import DType, as_dtype
from fusion_mlir.ir.sizes import Expr, Shape, Size

MAX_RANK = 32
_MAX_BYTES = (1 << 63) - 1


def _as_size(size: Any) -> Size:
    if isinstance(size, Expr):
        return size
    if isinstance(size, str) and size:
        return sizes.symbol(size)
    try:
        whole = operator.index(size)
    except TypeError:
        raise ShapeError(f"a size is a whole number or a name, not {size!r}") from None
    if whole < 0:
        raise ShapeError(f"a size cannot be negative, got {whole}")
    return whole


def as_shape(shape: Iterable[Size | str] | Size | str) -> Shape:
    """A checked shape, in which a string names a symbolic size."""
    if isinstance(shape, str) or not isinstance(shape, Iterable):
        return (_as_size(shape),)
    checked = tuple(map(_as_size, shape))
    if len(checked) > MAX_RANK:
        raise ShapeError(f"rank {len(checked)} is above the limit of {MAX_RANK}")
    return checked


@attrs.frozen(cache_hash=True, repr=False)
class TensorSpec:
    """A shape and a dtype. A string in the shape is a symbolic size: `("rows", 128)`."""

    shape: Shape = attrs.field(converter=as_shape)
    dtype: DType = attrs.field(converter=as_dtype)

    def __attrs_post_init__(self) -> None:
        fixed = self.dtype.itemsize
        for size in self.shape:
            if type(size) is int and size:
                fixed *= size
        if fixed > _MAX_BYTES:
            raise ShapeError(f"{self} is above the limit of 2**63 - 1 bytes for a tensor")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        """The number of elements."""
        return sizes.product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    def __repr__(self) -> str:
        shape = tuple(size if isinstance(size, int) else str(size) for size in self.shape)
        return f"TensorSpec({shape}, {self.dtype.name!r})"
