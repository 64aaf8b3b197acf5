"""Every error of ours is a FusionError, and also the built-in that NumPy would raise."""

from __future__ import annotations

import contextvars

import numpy as np

# The errors raised during the trace in progress, so that it can tell which the user's code caught.
raised: contextvars.ContextVar[list[BaseException] | None] = contextvars.ContextVar(
    "raised", default=None
)


def note_raised(error: BaseException) -> None:
    if (seen := raised.get()) is not None:
        seen.append(error)


def forget(error: BaseException) -> None:
    """For an error that the trace itself has dealt with."""
    if (seen := raised.get()) is not None:
        seen[:] = [each for each in seen if each is not error]


class FusionError(Exception):
    """The base of every error that fusion-mlir raises."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        note_raised(self)


class NotCompiledWarning(UserWarning):
    """A jitted function reaches state that cannot be traced, so it runs as plain Python."""


class TraceError(FusionError, TypeError):
    """The function does something that cannot be recorded faithfully."""


class FormatError(FusionError, ValueError):
    """A file is malformed, or is of a kind or version that cannot be read."""


class DeviceError(FusionError, RuntimeError):
    """A device is absent, lacks something that the work needs, or was mixed with another."""


class CompileError(FusionError, RuntimeError):
    """The compiler failed on a valid graph."""


class ArgumentError(FusionError, ValueError):
    """An argument has a value that makes no sense for the operation."""


class ShapeError(FusionError, ValueError):
    """Shapes do not fit each other or the operation."""


class DTypeError(FusionError, TypeError):
    """A dtype or Python type does not fit the operation."""


class BoundsError(FusionError, IndexError):
    """An index is out of range."""


class AxisError(FusionError, ValueError, IndexError):
    """An axis is out of range."""


class RangeError(FusionError, OverflowError):
    """A Python integer does not fit the dtype that it must take."""


class DivisionError(FusionError, ZeroDivisionError):
    """Weights that must be normalised sum to zero."""


class MatrixError(FusionError, np.linalg.LinAlgError):
    """A matrix is singular, indefinite, or not of the shape that a factorisation needs."""


class CapacityError(FusionError, MemoryError):
    """A size that depends on the data is too large to allocate."""


class FailedAssertion(FusionError, AssertionError):
    """An `assert` on array values has failed in compiled code."""


class RaisedError(FusionError, RuntimeError):
    """Compiled code has reached a `raise`, of a class that has no counterpart here."""


# What a run-time check can raise, by the name of the built-in exception.
CHECK_ERRORS: dict[str, type[FusionError]] = {
    error.__bases__[-1].__name__: error
    for error in (
        ArgumentError,
        BoundsError,
        DivisionError,
        DTypeError,
        RangeError,
        FailedAssertion,
        RaisedError,
        CapacityError,
        MatrixError,
    )
}


def failed_check(description: str) -> FusionError:
    """The error for a message such as `ValueError: ...`. One that names none is a bad index."""
    name, _, message = description.partition(": ")
    return CHECK_ERRORS[name](message) if name in CHECK_ERRORS else BoundsError(description)
