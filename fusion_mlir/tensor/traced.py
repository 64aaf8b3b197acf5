"""What Tensors need to know of a trace and its numbers, which `tracing` implements."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any, Protocol

from numpy.typing import NDArray

from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.values import Value


class Observer(Protocol):
    """The trace in progress, as the arrays and numbers in it see it."""

    values: list[Value]  # Every value that an array has had.

    def defer(self, kind: type, function: Callable[..., Any], *operands: Any) -> Any:
        """Stands for a Python object of type `kind` that is computed after the kernels have run."""

    def text(self, function: Callable[..., str], *operands: Any) -> str | None:
        """Stands for text that is formatted then. None if the caller may look at its characters."""

    def truth(self, element: Any) -> Any:
        """Stands for the Python bool of an element that only the graph knows."""

    def lend(self, tensor: Any, elements: NDArray[Any]) -> NDArray[Any]:
        """A copy of a tensor's elements, for a library that takes it for the array itself."""

    def note_array(self, value: Value) -> None:
        """An array has been made with this value, or given it."""

    def note_write(self, storage: Any) -> None:
        """An array is about to be written."""

    def note_number(self, value: Value) -> None:
        """The graph computes a Python number."""

    def note_iteration(self, length: Any) -> None:
        """Python is about to iterate over that many items."""

    def key_for_step(self, key: Value) -> Value:
        """A random key that differs at each step of the loops that are being recorded."""

    @property
    def is_in_region(self) -> bool:
        """Whether a loop's step or a branch's arm is being recorded."""

    def compacts_at(self, site: Location) -> bool:
        """Whether `x[mask]` at this line gets its length at once."""

    def compact_early(self, site: Location) -> None:
        """Makes it so, by tracing again."""

    def class_of(self, value: Any) -> type:
        """What `value.__class__` gives."""


observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("trace", default=None)


class TracedScalar:
    """Stands for a number that may differ between calls of a traced function."""

    __slots__ = ()

    def as_exponent(self) -> Any:
        """The number itself, or its value if a power by that value has a special lowering."""
        return self

    def as_index(self) -> Any:
        """The number itself, or a Tensor of rank 0 if only the graph knows it."""
        return self


def index(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(index, key))
    return key.as_index() if isinstance(key, TracedScalar) else key


def exponent(number: Any) -> Any:
    return number.as_exponent() if isinstance(number, TracedScalar) else number
