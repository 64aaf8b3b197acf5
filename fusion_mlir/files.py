"""Reading and atomically writing files, with the package's own error types."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from fusion_mlir.errors import FormatError, FusionError

PathLike: TypeAlias = str | os.PathLike[str]


class FileError(FusionError, OSError):
    """The operating system would not read or write a file."""


class MissingFileError(FormatError, FileNotFoundError):
    """There is no file at the path."""


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Turns an OSError into a FusionError with a short message."""
    try:
        yield
    except FusionError:
        raise
    except FileNotFoundError:
        raise MissingFileError(f"{path}: there is no such file") from None
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from None


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A new file, which replaces `path` atomically, and only if the block succeeds."""
    final = Path(os.path.realpath(path))
    partial = final.parent / f".{final.name[-100:]}.{os.urandom(6).hex()}.partial"
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # A pipe cannot be replaced.
            with open(path, "wb") as file:
                yield file
            return
        try:
            with _create_like(partial, final) as file:
                yield file
            os.replace(partial, final)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from None


def _create_like(path: Path, original: Path) -> BinaryIO:
    """Opens a new file with the owner and permissions of `original`, if that exists."""
    try:
        status = original.stat()
    except FileNotFoundError:
        return open(path, "xb")
    if not os.access(original, os.W_OK) and original.exists():
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    # Where the group or the permissions cannot be copied, the file stays private.
    file = open(path, "xb", opener=functools.partial(os.open, mode=0o600))  # noqa: SIM115
    with contextlib.suppress(OSError):
        if hasattr(os, "chown"):
            os.chown(path, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
        shutil.copystat(original, path)
    return file
