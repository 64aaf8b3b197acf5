"""Unpickles a jitted function of 0.1.0."""

import types
from collections.abc import Callable
from typing import Any

from fusion_mlir.api.jit import jit

Choices = types.SimpleNamespace


def Jitted(function: Callable[..., Any], choices: Choices) -> Any:
    return jit(function, **vars(choices))
