"""The lazy array."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusion_mlir.errors import ArgumentError, DeviceError, DTypeError, ShapeError, TraceError
from fusion_mlir.frontends.numpy import arguments, shapes
from fusion_mlir.frontends.numpy.table import Aliasing, FunctionEntry, Order, refusal
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Value
from fusion_mlir.runtime.devices import Device, get_device
from fusion_mlir.tensor import exports, hooks, stream, traced, views
from fusion_mlir.tensor.batches import UnknownValue
from fusion_mlir.tensor.isolation import isolated
from fusion_mlir.tensor.methods import ArrayMethods
from fusion_mlir.tensor.traced import TracedScalar

_VIEW = FunctionEntry(
    "ndarray.view", shapes.reinterpret, Aliasing.VIEW, Order.KEPT, False, ("a", "dtype")
)


def public_size(size: Size) -> Any:
    return size if isinstance(size, int) else hooks.traced_size(size)


class Tensor(ArrayMethods):
    """An array whose operations are recorded, and run as fused kernels when a result is read.

    Make one with `fm.asarray`. It has NumPy's operators, methods and indexing, views and writes
    included, and NumPy's functions accept it.
    """

    __slots__ = ("__weakref__", "_chain", "_scalar", "_spec", "_storage", "_writeable")

    _storage: views.Storage
    _chain: views.Chain
    _spec: TensorSpec
    _writeable: bool

    def __init__(self, *_: Any, **__: Any) -> None:
        raise DTypeError("make a Tensor with fm.asarray, fm.zeros or the like")

    @classmethod
    def _of(
        cls, value: Value, device: Device, *, scalar: bool | None = None, contiguous: bool = True
    ) -> Tensor:
        """A new array. At rank 0 it stands for an immutable NumPy scalar, unless told otherwise."""
        self = object.__new__(cls)
        self._storage = views.Storage(stream.Cell(value, device), contiguous)
        self._chain, self._spec, self._writeable = (), value.spec, True
        self._scalar = scalar is not False and not value.spec.shape
        return self

    def _view(self, links: views.Chain, *, writeable: bool = True) -> Tensor:
        view = object.__new__(Tensor)
        view._storage, view._chain = self._storage, views.extended(self._chain, links)
        view._spec, view._scalar = links[-1].spec if links else self._spec, False
        view._writeable = writeable and self._writeable and not views.overlaps_itself(links)
        return view

    @property
    def _cell(self) -> stream.Cell:
        return self._storage.cell

    @property
    def _value(self) -> Value:
        base = self._storage.read()
        return views.replay(base, self._chain) if self._chain else base

    @property
    def _in_row_order(self) -> bool:
        """Whether NumPy would give a row-major result for element-wise work on this array."""
        if len(self._spec.shape) < 2:
            return True
        return self._storage.row_major and views.keeps_axis_order(self._chain)

    def _assign(self, value: Value) -> None:
        if self._scalar:
            raise DTypeError("a scalar cannot be written to")
        if not self._writeable:
            raise ArgumentError("assignment destination is read-only")
        value = value.broadcast_to(self._spec.shape)
        with self._storage.lock:
            self._storage.write(views.written(self._storage.read(), self._chain, value))

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each axis."""
        return tuple(map(public_size, self._spec.shape))

    @shape.setter
    def shape(self, shape: Any) -> None:
        view, trace = self.reshape(shape), traced.observer.get()
        if trace is not None and trace.is_in_region:
            raise refusal("setting an array's shape in a loop or a branch", "use reshape")
        if view._storage is not self._storage:
            raise refusal("setting the shape of an array that is not contiguous", "use reshape")
        self._chain, self._spec = view._chain, view._spec

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        trace = traced.observer.get()
        return Tensor if trace is None else trace.class_of(self)

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the elements."""
        return self._spec.dtype

    @property
    def device(self) -> str:
        """The name of the device that holds the array."""
        return str(self._cell.device)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._spec.shape)

    @property
    def size(self) -> Any:
        """The number of elements."""
        return public_size(self._spec.size)

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        """The bytes in all elements."""
        return public_size(self._spec.nbytes)

    @property
    def flat(self) -> Flat:
        """The elements in row-major order, to read and write by one index."""
        return Flat(self)

    @flat.setter
    def flat(self, update: Any) -> None:
        Flat(self)[:] = update

    def view(self, dtype: Any = None) -> Any:
        """A view of the same bits, as a dtype of the same width or as complex numbers' parts."""
        return hooks.call_entry(_VIEW, (self, dtype), {})

    def __getitem__(self, key: Any) -> Any:
        return hooks.get_item(self, traced.index(key))

    def __setitem__(self, key: Any, update: Any) -> None:
        hooks.set_item(self, traced.index(key), update)

    def __len__(self) -> int:
        if self.ndim == 0:
            raise DTypeError("len() of an array of rank 0")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        if (trace := traced.observer.get()) is not None and self.ndim:
            trace.note_iteration(self._spec.shape[0])
        return (self[row] for row in range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool((self == item).any())

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(
            self.dtype.type if self._scalar else np.ndarray, name
        ):
            raise _MissingAttribute(str(refusal(f"ndarray.{name}")))
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def to(self, device: str) -> Tensor:
        """The array on `device`: itself if it is there already, else a copy."""
        target = get_device(device)
        if target == self._cell.device:
            return self
        if stream.is_tracing():
            raise DeviceError("a traced function runs on one device; move the tensor outside it")
        return Tensor._of(stream.upload(self._read(), target), target, scalar=self._scalar)

    @isolated
    def _read(self) -> NDArray[Any]:
        """The elements, in memory that must not be written."""
        with AtLocation("reading a tensor"):
            return stream.read(self._value, self._cell.device)

    def _read_for(self, use: str, advice: str) -> NDArray[Any]:
        """`_read`, with the advice that fits this use where a trace cannot know the elements."""
        try:
            return self._read()
        except UnknownValue:
            raise UnknownValue(
                f"{use} needs a value that depends on an argument of a traced function; {advice}"
            ) from None

    def _to_python(self, kind: type, convert: Callable[..., Any], *args: Any) -> Any:
        """`convert(elements, *args)`, which a trace defers until its kernels have run."""
        trace = traced.observer.get()
        try:
            if trace is None or not (trace.is_in_region and kind in (int, float, complex)):
                return convert(self._read()[()], *args)
        except UnknownValue:
            if trace is None:
                raise
        assert trace is not None
        return trace.defer(kind, convert, self, *args)

    def numpy(self) -> NDArray[Any]:
        """Runs what is pending, and gives the elements. Later writes to either stay apart."""
        return np.array(self._read(), order="C")

    @property
    def __fusion_scalar__(self) -> bool:
        """Whether this stands for a NumPy scalar, not for an array of rank 0."""
        return self._scalar

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        trace = traced.observer.get()
        if copy is False and trace is None:
            return np.asarray(self._read(), dtype, copy=False)  # Read-only, as it is shared.
        elements = self._read_for("making an ndarray", "do that outside the function")
        array = np.array(elements, dtype, order="C")
        is_new = copy or self._scalar or array.dtype != self.dtype
        return array if trace is None or is_new else trace.lend(self, array)

    def item(self, *index: Any) -> Any:
        """Runs what is pending, and gives one element as a Python number."""
        if not index and self.size != 1:
            raise ShapeError(f"only an array of one element is a number, not shape {self.shape}")
        if self.dtype == dtypes.BOOL:
            try:
                return self._read().item(*index)
            except UnknownValue:
                if (trace := traced.observer.get()) is None:
                    raise
            key = index[0] if len(index) == 1 else index or 0
            return trace.truth(self[key] if type(key) is tuple else self.flat[key])
        kind = {"i": int, "u": int, "c": complex}.get(self.dtype.kind, float)
        convert = operator.methodcaller("item", *index) if index or self.ndim else kind
        return self._to_python(kind, convert)

    def tolist(self) -> Any:
        """Runs what is pending, and gives nested lists of Python numbers."""
        return self._to_python(list, to_list) if self.ndim else self.item()

    def __round__(self, ndigits: int | None = None) -> Any:
        if ndigits is None and self.ndim == 0:
            return self._to_python(int, round)  # Python's integer, which has no limit.
        return self.round(ndigits or 0)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ShapeError(
                f"the truth value of shape {self.shape} is ambiguous; use any() or all()"
            )
        return bool(self._read_for("a condition", "choose between values with np.where").item())

    def __int__(self) -> int:
        return int(self._number("an int", "use astype(int)"))

    def __float__(self) -> float:
        return float(self._number("a float", "use NumPy's function in place of Python's"))

    def __complex__(self) -> complex:
        return complex(self._number("a complex", "use NumPy's function in place of Python's"))

    def __index__(self) -> int:
        if self.dtype not in dtypes.INTEGERS:
            raise DTypeError(f"an array of {self.dtype} cannot serve as an integer")
        use = "a size, a step or the index of a list"
        return int(self._number(use, "index an array instead, or pass it as a Python int"))

    def _number(self, use: str, advice: str) -> Any:
        if self.ndim:
            raise DTypeError(f"only an array of rank 0 is a number, not shape {self.shape}")
        return self._read_for(use, advice).item()

    @isolated
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Shares the elements once they are computed, so that any `stream` may read them.

        Later writes to the tensor do not reach the consumer.
        """
        with AtLocation("sharing a tensor"):
            return exports.to_capsule(
                self._storage,
                self._chain,
                writeable=self._writeable,
                max_version=max_version,
                dl_device=dl_device,
                copy=copy,
            )

    def __dlpack_device__(self) -> tuple[int, int]:
        return exports.device_id(self._cell.device)

    def __copy__(self) -> Tensor:
        return Tensor._of(self._value, self._cell.device, scalar=self._scalar)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._read(), self.device, self._scalar)

    def __repr__(self) -> str:
        if (trace := traced.observer.get()) is not None:
            return trace.text(repr, self) or f"Tensor({self._spec}, traced)"
        elements = np.array2string(self._read(), separator=", ", prefix="Tensor(")
        return f"Tensor({elements}, dtype={self.dtype}, device={self.device!r})"

    def __str__(self) -> str:
        trace = traced.observer.get()
        return str(self._read()) if trace is None else trace.text(str, self) or repr(self)

    def __format__(self, spec: str) -> str:
        if (trace := traced.observer.get()) is not None:
            return trace.text(format, self, spec) or repr(self)
        return format(self._read()[()], spec) if spec else str(self)


class _MissingAttribute(TraceError, AttributeError):
    """A part of ndarray that is refused, and that `hasattr` should find absent."""


class Flat:
    """As `ndarray.flat`."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __getitem__(self, key: Any) -> Any:
        return self._tensor.flatten()[key]

    def __setitem__(self, key: Any, update: Any) -> None:
        elements = self._tensor.flatten()
        # Several values are repeated, or cut, to fill the places.
        if arguments.is_sequence(update) and isinstance(key, slice):
            np.putmask(elements[key], np.ones_like(elements[key], bool), update)
        elif arguments.is_sequence(update) and arguments.is_sequence(key):
            places = hooks.call_function(np.arange, (elements.size,), {}, like=elements)
            np.put(elements, places[key], update)
        else:
            elements[key] = update
        self._tensor[...] = elements.reshape(self._tensor.shape)

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in range(len(self)))

    def __len__(self) -> int:
        return operator.index(self._tensor.size)

    def __fusion_tensor__(self) -> Any:
        return self._tensor.flatten()


def to_list(elements: Any) -> Any:
    return elements.tolist()


def _unpickled(array: NDArray[Any], device: str, scalar: bool) -> Tensor:
    target = get_device(device)
    return Tensor._of(stream.upload(array, target), target, scalar=scalar)


def as_tensor(x: Any) -> Tensor | None:
    """The Tensor that `x` is or stands for."""
    if type(x) is Tensor:
        return x
    return x.__fusion_tensor__() if hasattr(type(x), "__fusion_tensor__") else None


def as_value(x: Any, device: Device) -> Value:
    """The present value of a Tensor, or a snapshot of other data, for use on `device`."""
    tensor = as_tensor(x)
    if tensor is not None:
        if tensor._cell.device != device and not isinstance(x, TracedScalar):
            raise DeviceError(
                f"tensors on {device} and {tensor.device} are mixed; move one with `.to(device)`"
            )
        return tensor._value
    if type(x) is not np.ndarray and isinstance(x, np.ma.MaskedArray | np.matrix):
        raise refusal(f"a {type(x).__name__}", "convert it with np.asarray")
    array = arguments.data(x)
    array = array.astype(dtypes.as_dtype(array.dtype), copy=False)
    if array.size == 1:
        return arguments.array(array.reshape(())[()]).reshape(array.shape)
    return stream.upload(array, device)
