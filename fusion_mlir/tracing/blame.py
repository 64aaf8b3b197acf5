"""Makes the errors of a trace point at the user's code."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from fusion_mlir import errors
from fusion_mlir.errors import FusionError, TraceError
from fusion_mlir.tracing.scopes import GlobalsProxy


@contextlib.contextmanager
def blaming(function: Callable[..., Any]) -> Iterator[None]:
    """Gives our errors the user's line, and hides our frames. No refusal stays swallowed."""
    refusals: list[TraceError] = []
    token = errors.refusals.set(refusals)
    try:
        with _unmasking():
            yield
        # The undecorated function would not have met it, so the handler took a wrong path.
        for refusal in refusals:
            if refusal.__traceback__ and _is_users(refusal.__traceback__):
                raise refusal
    except FusionError as error:
        frames = [entry for entry in _entries(error) if _is_users(entry)]
        code = getattr(inspect.unwrap(function), "__code__", None)
        if frames:
            # The place that the error names may be inside a library.
            file, line = frames[-1].tb_frame.f_code.co_filename, frames[-1].tb_lineno
            if f"{file}:" not in str(error):
                error.args = (f"{error}\n  at {file}:{line}",)
        elif code is not None and "\n  in " not in str(error) and "\n  at " not in str(error):
            error.args = (f"{error}\n  in the call of {code.co_filename}:{code.co_firstlineno}",)
        raise
    finally:
        errors.refusals.reset(token)
        refusals.clear()


@contextlib.contextmanager
def _unmasking() -> Iterator[None]:
    """NumPy words a refusal as its own error when an element of a plain array is assigned."""
    try:
        yield
    except ValueError as error:
        if isinstance(refusal := error.__cause__, TraceError):
            raise refusal.with_traceback(error.__traceback__) from None
        raise


def without_our_frames(error: BaseException) -> BaseException:
    shortened = None
    for entry in reversed([entry for entry in _entries(error) if _is_users(entry)]):
        shortened = types.TracebackType(shortened, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return error.with_traceback(shortened)


def _entries(error: BaseException) -> Iterator[types.TracebackType]:
    entry = error.__traceback__
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _is_users(entry: types.TracebackType) -> bool:
    return isinstance(entry.tb_frame.f_globals, GlobalsProxy)
