"""What `x[mask]` gives while the mask is not known."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusion_mlir.frontends.numpy.selections import Selection, positions
from fusion_mlir.ir import build, data_sizes, locations
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.runtime.devices import Device
from fusion_mlir.tensor import traced
from fusion_mlir.tensor.batches import is_known
from fusion_mlir.tensor.methods import ArrayMethods
from fusion_mlir.tensor.tensor import Tensor, as_value


class Masked(ArrayMethods):
    """An array whose length depends on the data.

    Element-wise work, reductions and `x[mask] = ...` never need that length. Anything else reads
    the mask, or in a trace binds the length as a size.
    """

    __slots__ = ("_axis", "_compacted", "_mask", "_scope", "_site", "_values")
    _scalar = False

    def __init__(self, selection: Selection, device: Device) -> None:
        self._values = Tensor._of(selection.values, device)
        self._mask = Tensor._of(selection.keep, device)
        self._axis = selection.axis
        self._compacted: Tensor | None = None
        self._scope = _scope_serial()
        if (trace := traced.observer.get()) is not None:
            self._site = locations.caller("")
            if trace.compacts_at(self._site):
                self.__fusion_tensor__()

    def __fusion_selection__(self) -> Selection | None:
        if self._compacted is not None:
            return None
        return Selection(self._values._value, self._mask._value, self._axis)

    def __fusion_tensor__(self) -> Tensor:
        if self._compacted is None:
            device, mask = self._values._cell.device, self._mask._value
            if (trace := traced.observer.get()) and _scope_serial() != self._scope:
                trace.compact_early(self._site)  # It would not outlive this loop step or branch.
            with locations.AtLocation("indexing"):
                if trace is None or is_known(mask):
                    indices = as_value(np.flatnonzero(self._mask._read()), device)
                else:
                    indices = positions(mask)
                taken = build.take(self._values._value, indices, self._axis, checked=False)
            self._compacted = Tensor._of(taken, device, contiguous=self._axis == 0)
            self._compacted._storage.may_share_with(self._values._storage)
        return self._compacted

    @property
    def dtype(self) -> DType:
        return self._values.dtype

    @property
    def ndim(self) -> int:
        return self._values.ndim

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__fusion_tensor__(), name)

    def __getitem__(self, key: Any) -> Any:
        chosen = self.__fusion_selection__()
        # `x[mask][:, ...]` leaves the selected axis alone.
        if chosen and self._axis == 0 and isinstance(key, tuple) and _keeps_first_axis(key):
            values = self._values[key]
            part = Masked(Selection(values._value, chosen.keep, 0), values._cell.device)
            if all(map(_is_plain, key)):  # A view, in NumPy.
                part._values._storage.may_share_with(self._values._storage)
            return part
        return self.__fusion_tensor__()[key]


def _scope_serial() -> int | None:
    return None if (scope := data_sizes.current()) is None else scope.start


def _is_plain(item: Any) -> bool:
    return item is None or type(item) in (int, slice)


def _keeps_first_axis(key: tuple[Any, ...]) -> bool:
    if not key or type(key[0]) is not slice or key[0] != slice(None):
        return False
    if len(key) == 2 and type(key[1]) in (list, np.ndarray, Tensor):
        return type(key[1]) is not Tensor or key[1].dtype != bool
    return all(map(_is_plain, key))


def _forward_to_compacted(name: str) -> None:
    def method(self: Masked, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.__fusion_tensor__(), name)(*args, **kwargs)

    setattr(Masked, name, method)


_FORWARDED = "array bool dlpack float int iter len reduce repr setitem str"
for _name in _FORWARDED.split():
    _forward_to_compacted(f"__{_name}__")
