"""The ndarrays that libraries get for tensors whose elements are known while tracing.

Without `jit` the library would hold the array's own memory. Here it holds a copy, which serves only
as long as neither of the two is written.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusion_mlir.ir.values import Value
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing.attempts import NotCompiled


class _Loan:
    """The base of a lent ndarray, so it lives as long as any view of that does."""

    def __init__(self, elements: NDArray[Any], tensor: Tensor) -> None:
        self.__array_interface__ = elements.__array_interface__
        self.elements, self.tensor = elements, tensor


class Loans:
    def __init__(self) -> None:
        self._open: weakref.WeakSet[_Loan] = weakref.WeakSet()
        self._settlements: list[weakref.finalize[..., Any]] = []
        self._has_diverged = False

    def lend(self, tensor: Tensor, elements: NDArray[Any]) -> NDArray[Any]:
        self._open.add(loan := _Loan(elements, tensor))
        lent = tensor, tensor._cell.value, elements, elements.tobytes()
        self._settlements.append(weakref.finalize(loan, self._settle, *lent))
        return np.asarray(loan).view(elements.dtype)

    def _settle(self, tensor: Tensor, value: Value, elements: NDArray[Any], before: bytes) -> None:
        self._has_diverged |= tensor._cell.value is not value or elements.tobytes() != before

    def lender(self, array: NDArray[Any]) -> Tensor | None:
        """The tensor that `array` would be a view of."""
        sharing = (loan for loan in self._open if np.may_share_memory(array, loan.elements))
        return next((loan.tensor for loan in sharing), None)

    def check(self) -> None:
        while self._settlements:
            self._settlements.pop()()
        if self._has_diverged:
            raise NotCompiled("an array is written while a library holds it", "pass a copy")
