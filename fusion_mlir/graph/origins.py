"""Where a description came from: the operation that the user asked for, and the user's line."""

from __future__ import annotations

import contextvars
import os
import sys
from types import FrameType, TracebackType

import attrs
import numpy as np

from fusion_mlir import errors

_LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (errors, np))


@attrs.frozen(cache_hash=True)
class Origin:
    operation: str
    file: str = ""
    line: int = 0

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    def __str__(self) -> str:
        return f"{self.operation} at {self.place}" if self.place else self.operation


_current: contextvars.ContextVar[Origin | None] = contextvars.ContextVar("origin", default=None)


def caller(operation: str) -> Origin:
    """`operation`, at the innermost line that is neither ours nor NumPy's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    if frame is None:
        return Origin(operation)
    return Origin(operation, frame.f_code.co_filename, frame.f_lineno)


def current(primitive: str) -> Origin:
    return _current.get() or caller(primitive)


class Originating:
    """Marks what is recorded inside it, and the errors raised there. The outermost one wins."""

    __slots__ = ("_origin", "_token")

    def __init__(self, origin: Origin | str) -> None:
        self._origin = origin
        self._token: contextvars.Token[Origin | None] | None = None

    def __enter__(self) -> None:
        if _current.get() is None:
            if isinstance(self._origin, str):
                self._origin = caller(self._origin)
            self._token = _current.set(self._origin)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if self._token is None:
            return
        _current.reset(self._token)
        if isinstance(error, errors.FusionError):
            error.args = (f"{error}\n  in {self._origin}",)
