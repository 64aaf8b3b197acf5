"""The operators and methods of an ndarray, each in terms of a NumPy function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusion_mlir.errors import DTypeError
from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.ir.dtypes import as_dtype
from fusion_mlir.tensor import hooks, traced

Method = Callable[..., Any]


def _defers(other: Any) -> bool:
    return getattr(type(other), "__array_ufunc__", True) is None


def _unary(ufunc: np.ufunc) -> Method:
    return lambda self: hooks.call_ufunc(ufunc, "__call__", (self,), {})


def _binary(ufunc: np.ufunc) -> Method:
    def forward(self: Any, other: Any) -> Any:
        if _defers(other):
            return NotImplemented
        return hooks.call_ufunc(ufunc, "__call__", (self, other), {})

    return forward


def _operators(ufunc: np.ufunc) -> tuple[Method, Method, Method]:
    """The forward, reflected and in-place forms."""

    def reflected(self: Any, other: Any) -> Any:
        return hooks.call_ufunc(ufunc, "__call__", (other, self), {})

    def in_place(self: Any, other: Any) -> Any:
        if self._scalar:
            return NotImplemented  # NumPy's scalars are immutable, so Python rebinds the name.
        return hooks.call_ufunc(ufunc, "__call__", (self, other), {"out": (self,)})

    return _binary(ufunc), reflected, in_place


def _equality(ufunc: np.ufunc) -> Method:
    compare = _binary(ufunc)

    def method(self: Any, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return _function(np.full_like)(self, ufunc is np.not_equal, bool)
        return compare(self, other)

    return method


def _function(function: Callable[..., Any]) -> Method:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return hooks.call_function(function, (self, *args), kwargs)

    method.__name__ = function.__name__
    method.__doc__ = f"As `np.{function.__name__}`."
    return method


def _part(function: Callable[..., Any]) -> property:
    def assign(self: Any, value: Any) -> None:
        if function is np.imag and self.dtype.kind != "c":
            raise DTypeError("array does not have imaginary part to set")
        _function(function)(self)[...] = value

    return property(_function(function), assign)


def _gathered(items: tuple[Any, ...]) -> Any:
    return items[0] if len(items) == 1 else items


class ArrayMethods:
    """A mixin for the arrays on which NumPy's functions are recorded."""

    __slots__ = ()
    __array_priority__ = 1000

    _scalar: bool

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return hooks.call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(
        self, function: Method, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return hooks.call_function(function, args, kwargs, like=self)

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __divmod__, __rdivmod__ = _operators(np.divmod)[:2]
    __rpow__, __ipow__ = _operators(np.power)[1:]
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __eq__, __ne__ = _equality(np.equal), _equality(np.not_equal)
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __hash__ = None  # type: ignore[assignment]

    def __pow__(self: Any, other: Any) -> Any:
        if self.dtype == np.bool_:
            other = traced.exponent(other)
        if type(other) is int and other == 2 and not self._scalar:
            return hooks.call_ufunc(np.square, "__call__", (self,), {})  # bool gives int8.
        return _binary(np.power)(self, other)

    all, any = _function(np.all), _function(np.any)
    sum, prod = _function(np.sum), _function(np.prod)
    cumsum, cumprod = _function(np.cumsum), _function(np.cumprod)
    max, min = _function(np.max), _function(np.min)
    argmax, argmin = _function(np.argmax), _function(np.argmin)
    mean, var, std = _function(np.mean), _function(np.var), _function(np.std)
    dot, trace, diagonal = _function(np.dot), _function(np.trace), _function(np.diagonal)
    ravel, squeeze, swapaxes = _function(np.ravel), _function(np.squeeze), _function(np.swapaxes)
    take, put, choose = _function(np.take), _function(np.put), _function(np.choose)
    repeat, nonzero, round = _function(np.repeat), _function(np.nonzero), _function(np.round)
    argsort, argpartition = _function(np.argsort), _function(np.argpartition)
    searchsorted = _function(np.searchsorted)
    real, imag = _part(np.real), _part(np.imag)
    T, mT = property(_function(np.transpose)), property(_function(np.matrix_transpose))

    def conjugate(self: Any) -> Any:
        """As `ndarray.conjugate`: a real array gives itself."""
        return _unary(np.conjugate)(self) if self.dtype.kind == "c" else self.real

    conj = conjugate

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Any:
        """As `ndarray.reshape`: a view wherever NumPy would give one."""
        return _function(np.reshape)(self, _gathered(shape), order, copy=copy)

    def transpose(self, *axes: Any) -> Any:
        """As `ndarray.transpose`."""
        return _function(np.transpose)(self, _gathered(axes) if axes else None)

    def flatten(self, order: str = "C") -> Any:
        """A one-dimensional copy."""
        return _function(np.reshape)(self, -1, order, copy=True)

    def copy(self, order: str = "C") -> Any:
        """A copy. It shares this array's memory until either is written."""
        return _function(np.copy)(self, order)

    def astype(
        self: Any,
        dtype: Any,
        order: str = "K",
        casting: str = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Any:
        """As `ndarray.astype`."""
        arguments.check_cast(self.dtype, as_dtype(dtype), casting)
        if order != "K":
            return _function(np.asarray)(self, dtype, order, copy=bool(copy) or None)
        result = _function(np.astype)(self, dtype, copy=copy)
        if self._scalar:
            result._scalar = True
        return result

    def clip(self, min: Any = None, max: Any = None, out: Any = None, **options: Any) -> Any:
        """As `np.clip`."""
        return _function(np.clip)(self, min, max, out, **options)

    def compress(self, condition: Any, axis: int | None = None, out: Any = None) -> Any:
        """As `np.compress`."""
        return hooks.call_function(np.compress, (condition, self, axis, out), {})

    def sort(self: Any, axis: int = -1, *options: Any, **keywords: Any) -> None:
        """Sorts in place."""
        self[...] = _function(np.sort)(self, arguments.integer(axis), *options, **keywords)

    def partition(self: Any, kth: Any, axis: int = -1, *options: Any, **keywords: Any) -> None:
        """Partitions in place."""
        axis = arguments.integer(axis)
        self[...] = _function(np.partition)(self, kth, axis, *options, **keywords)

    def fill(self: Any, value: Any) -> None:
        """Sets every element."""
        self[...] = value
