"""The table of public operations."""

from collections.abc import Callable
from typing import Any

REGISTRY: dict[str, Callable[..., Any]] = {}
