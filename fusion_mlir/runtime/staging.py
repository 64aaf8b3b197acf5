"""Staging buffers for written arrays that kernels cannot access directly.

Those are strided, misaligned or byte-swapped arrays, and any ndarray on a GPU. Only the program's
footprint is copied in, and only the elements that have changed are copied back, so that other
threads and processes may write the rest meanwhile.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from fusion_mlir.errors import ArgumentError
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.runtime.buffers import Buffer
from fusion_mlir.runtime.device import Array, Device
from fusion_mlir.runtime.footprints import Footprint


class StagedArray:
    def __init__(self, name: str, array: Array, footprint: Footprint, device: Device) -> None:
        if overlaps_itself(array):
            raise ArgumentError(f"{name} is written, and its elements share memory; pass a copy")
        self._array, self._footprint, self._device = np.asarray(array), footprint, device
        self._allocation = device.pool.allocate(array.nbytes)
        self.buffer = Buffer(TensorSpec(array.shape, array.dtype), device, self._allocation)
        self._addresses: Array | None = None  # None stands for all.
        self._before: Array | None = None

    def needs_indices(self, symbols: Mapping[str, int]) -> bool:
        is_sparse = self._footprint.is_sparse(symbols, self._array.size)
        return is_sparse and any(each.lookups for each in self._footprint.patterns or ())

    def load(self, symbols: Mapping[str, int], indices: Sequence[Array] | None = None) -> None:
        """Copies the footprint in. Without `indices`, only what does not depend on them."""
        array, spec = self._array, self.buffer.spec
        if not self._footprint.is_sparse(symbols, array.size):
            if not self._footprint.overwrites:
                array = self._before = np.array(array, spec.dtype, order="C")
            self._device.write(self._allocation, array, spec)
            return
        known = [p for p in self._footprint.patterns or () if indices or not p.lookups]
        found = [np.empty(0, np.int64), *(each.addresses(symbols, indices or ()) for each in known)]
        addresses = np.unique(np.concatenate(found))
        self._addresses = addresses = addresses[(addresses >= 0) & (addresses < array.size)]
        if addresses.size:
            self._before = array.flat[addresses].astype(spec.dtype)
            self._device.put(self._allocation, addresses, self._before)

    def store(self) -> None:
        """Copies back what the program changed."""
        if (addresses := self._addresses) is None:
            after = self.buffer.read_unchecked()
            np.copyto(self._array, after, where=self._before is None or self._changed(after))
        elif addresses.size:
            after = self._device.take(self._allocation, addresses, self.buffer.dtype)
            changed = self._changed(after)
            self._array.flat[addresses[changed]] = after[changed]

    def _changed(self, after: Array) -> Array:
        assert self._before is not None
        return changed_elements(self._before, after)


def changed_elements(before: Array, after: Array) -> Array:
    """By their bits, since a NaN equals nothing and 0.0 equals -0.0."""
    if after.dtype in dtypes.COMPLEX:
        return changed_elements(before.real, after.real) | changed_elements(before.imag, after.imag)
    bits = dtypes.unsigned_like(after.dtype)
    changed: Array = before.view(bits) != after.view(bits)
    return changed


def overlaps_itself(array: Array) -> bool:
    """Whether two elements share memory, as those of a sliding window do."""
    axes = sorted(
        (abs(stride), n) for stride, n in zip(array.strides, array.shape, strict=True) if n != 1
    )
    span = array.itemsize
    for stride, count in axes:
        if stride < span:
            break
        span += stride * (count - 1)
    else:
        return False
    # Axes that interleave may still miss each other.
    offsets = np.sort(sum(np.ix_(*(np.arange(n) * stride for stride, n in axes))), axis=None)
    return bool((np.diff(offsets) < array.itemsize).any())
