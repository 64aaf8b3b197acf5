"""Keeps Ctrl-C from leaving a context variable set."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def isolated(function: Callable[P, T]) -> Callable[P, T]:
    """Runs `function` in a copy of the context.

    An interrupt can land in `__enter__` or `__exit__`. Without this, every later operation would
    then keep the location and the operands of the interrupted one.
    """

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return contextvars.copy_context().run(function, *args, **kwargs)

    return run
