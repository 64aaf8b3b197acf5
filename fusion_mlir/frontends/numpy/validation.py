"""The errors that NumPy raises because of an array's contents, as run-time checks."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

from fusion_mlir.ir import build
from fusion_mlir.ir.values import Value

_computed: contextvars.ContextVar[Value | None] = contextvars.ContextVar("computed", default=None)


def require(valid: Value, x: Value, message: str, error: type[Exception] = ValueError) -> Value:
    """`x`. Reading it, or what depends on it, raises `error` unless all of `valid` holds."""
    if (mask := _computed.get()) is not None:
        valid = valid | ~mask
    return build.check(x, valid, error.__name__, message)


@contextlib.contextmanager
def only_where(mask: Value) -> Iterator[None]:
    """Exempts the elements that NumPy does not compute from an element-wise function's checks."""
    token = _computed.set(mask)
    try:
        yield
    finally:
        _computed.reset(token)
