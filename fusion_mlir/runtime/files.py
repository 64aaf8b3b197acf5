"""Writes a file so that readers see all of it or none."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` if the block succeeds."""
    final = Path(os.path.realpath(path))
    if final.exists() and not final.is_file():  # A pipe or a device cannot be replaced.
        with open(final, "wb") as file:
            yield file
        return
    partial = final.with_name(f".{final.name[-100:]}.{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
        os.replace(partial, final)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
