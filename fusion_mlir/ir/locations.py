"""Source locations: the operation that the user called, and the line that called it."""

from __future__ import annotations

import contextvars
import ntpath
import os
import sys
from types import FrameType, TracebackType

import attrs
import numpy as np

from fusion_mlir import errors

_LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (errors, np))


@attrs.frozen(cache_hash=True)
class Location:
    """An operation at a line of a file; or, with no line, at the model's node that `file` names."""

    operation: str
    file: str = ""
    line: int = 0

    @property
    def is_in_file(self) -> bool:
        return self.line > 0

    @property
    def is_node(self) -> bool:
        return bool(self.file) and not self.is_in_file

    def without_folder(self) -> Location:
        """For saving: the folder is private, and would make the file depend on the machine."""
        if not self.is_in_file:
            return self
        return attrs.evolve(self, file=ntpath.basename(self.file))  # It splits at either slash.

    def of_gradient(self) -> Location:
        return attrs.evolve(self, operation=f"grad of {self.operation}")

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    def __str__(self) -> str:
        return f"{self.operation} at {self.place}" if self.place else self.operation


_current: contextvars.ContextVar[Location | None] = contextvars.ContextVar("location", default=None)


def caller(operation: str) -> Location:
    """`operation`, at the innermost line that is neither ours nor NumPy's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    if frame is None:
        return Location(operation)
    return Location(operation, frame.f_code.co_filename, frame.f_lineno)


def current(primitive: str) -> Location:
    return _current.get() or caller(primitive)


def current_node() -> Location | None:
    """The node of a model that is being recorded, if any is."""
    location = _current.get()
    return location if location is not None and location.is_node else None


class AtLocation:
    """Sets the location of operations recorded, and errors raised, inside. The outermost wins."""

    __slots__ = ("_location", "_token")

    def __init__(self, location: Location | str) -> None:
        self._location = location
        self._token: contextvars.Token[Location | None] | None = None

    def __enter__(self) -> None:
        if _current.get() is None:
            if isinstance(self._location, str):
                self._location = caller(self._location)
            self._token = _current.set(self._location)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if self._token is None:
            return
        _current.reset(self._token)
        if isinstance(error, errors.FusionError):
            error.args = (f"{error}\n  in {self._location}",)
