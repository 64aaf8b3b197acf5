"""The environment variables. Each is read when it is needed."""

from __future__ import annotations

import functools
import math
import os
import sys
from pathlib import Path

from fusion_mlir.errors import ArgumentError

_MAX_WORKERS = 64  # IREE's limit for one pool.


def chosen_device() -> str:
    """The default device's name if one is set, else ""."""
    return os.environ.get("FUSION_MLIR_DEVICE", "")


def default_device() -> str:
    return chosen_device() or "cpu"


def cache_folder() -> Path:
    if chosen := os.environ.get("FUSION_MLIR_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("fusion-mlir", appauthor=False)


def threads() -> int:
    """How many CPU workers share large work."""
    text = os.environ.get("FUSION_MLIR_THREADS", "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise ArgumentError(f"FUSION_MLIR_THREADS must be a positive whole number, not {text!r}")
    return min(int(text) if text else _usable_cores(), _MAX_WORKERS)


@functools.cache
def _usable_cores() -> int:
    import proclimits

    allowed = getattr(os, "sched_getaffinity", None)
    cores = len(allowed(0)) if allowed else os.cpu_count() or 1
    # A container may see every core of its host and be granted the time of a few.
    return min(cores, math.ceil(proclimits.get_cpu_limit() or cores))


def log(topic: str, message: str) -> None:
    """Prints `message` if FUSION_MLIR_LOG lists `topic`."""
    if topic in os.environ.get("FUSION_MLIR_LOG", "").replace(",", " ").split():
        print(f"fusion-mlir: {message}", file=sys.stderr)
