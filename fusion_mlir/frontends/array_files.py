"""Reads .npy, .npz and safetensors files. An archive's arrays are read only if they are used."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from fusion_mlir.errors import FormatError
from fusion_mlir.files import PathLike, reading
from fusion_mlir.frontends import documents
from fusion_mlir.ir import dtypes


@attrs.frozen
class StoredArray:
    """One array of the file at `path`, not yet read."""

    path: str
    name: str
    _load: Callable[[], NDArray[Any]]

    def read(self) -> NDArray[Any]:
        with _decoding(self.path, f"the array {self.name!r:.80}"):
            return _with_bfloat16(self._load())


def read(data: Any) -> Any:
    """The contents of a StoredArray; anything else as it is."""
    return data.read() if isinstance(data, StoredArray) else data


def without_spares(arrays: Mapping[str, Any], is_used: Callable[[str], bool]) -> dict[str, Any]:
    """Drops the unused arrays of each file. A file with no used array stays, to be reported."""
    stored = {name: data for name, data in arrays.items() if isinstance(data, StoredArray)}
    used_files = {data.path for name, data in stored.items() if is_used(name)}
    spare = {name for name, data in stored.items() if data.path in used_files and not is_used(name)}
    return {name: data for name, data in arrays.items() if name not in spare}


def open_arrays(path: PathLike) -> dict[str, StoredArray] | None:
    """The arrays in a file, by name; that of a .npy file is named "". None for another format."""
    shown = os.fspath(path)
    with reading(path), _seekable(shown) as regular:
        with open(regular, "rb") as file:
            head = file.read(64)
        documents.refuse_lfs_pointer(head, shown)
        with _decoding(shown, "its arrays"):
            if head.startswith(np.lib.format.MAGIC_PREFIX):
                array = np.load(regular)
                return {"": StoredArray(shown, "", lambda: array)}
            if head.startswith(b"PK"):
                archive = np.load(regular)
                members = archive.zip.namelist()
                names = [name.removesuffix(".npy") for name in members if name.endswith(".npy")]
                load = archive.__getitem__
            elif head[4:9] == b"\0\0\0\0{":  # The top of the header's length, and its start.
                import safetensors

                tensors = safetensors.safe_open(regular, "numpy")
                names, load = tensors.keys(), tensors.get_tensor
            else:
                return None
    return {name: StoredArray(shown, name, functools.partial(load, name)) for name in names} or None


@contextlib.contextmanager
def _seekable(path: str) -> Iterator[str]:
    """The libraries need a regular file, so a pipe is copied into one."""
    if not Path(path).is_fifo():
        yield path
        return
    with open(path, "rb") as pipe, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield copy.name


@contextlib.contextmanager
def _decoding(path: str, subject: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # NumPy, zipfile and safetensors have no error type in common.
        raise FormatError(f"{path}: cannot read {subject}: {error}") from None


def _with_bfloat16(array: NDArray[Any]) -> NDArray[Any]:
    """NumPy saves bfloat16 as two untyped bytes."""
    return array.view(dtypes.BFLOAT16) if array.dtype == np.dtype("V2") else array
