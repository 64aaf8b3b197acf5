"""Keeps weights that are mapped from files from piling up in the process's resident memory."""

from __future__ import annotations

import contextlib
import mmap
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from fusion_mlir.runtime.container import release
from fusion_mlir.runtime.device import Array

_PERIOD_S = 0.05
_MIN_WATCHED_BYTES = 8 << 20


@contextlib.contextmanager
def releasing(arrays: Iterable[Array]) -> Iterator[None]:
    """Releases the arrays' mapped pages during the block and after it."""
    mappings = {mapping for mapping in map(_mapping_under, arrays) if mapping is not None}
    done = threading.Event()

    def release_all() -> None:
        for mapping in mappings:
            release(mapping)

    def keep_releasing() -> None:
        while not done.wait(_PERIOD_S):
            release_all()

    if sum(map(len, mappings)) > _MIN_WATCHED_BYTES:
        threading.Thread(target=keep_releasing, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        release_all()


def _mapping_under(owner: Any) -> mmap.mmap | None:
    """Only a read-only mapping is sure to read the same after its pages are dropped."""
    while owner is not None and not isinstance(owner, mmap.mmap):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner if owner is not None and memoryview(owner).readonly else None
