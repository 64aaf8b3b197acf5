"""The file that `run -o` writes, in the format that its suffix names."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from fusion_mlir.cli import terminal
from fusion_mlir.errors import ArgumentError
from fusion_mlir.ir import dtypes

Writer: TypeAlias = Callable[[BinaryIO, Mapping[str, Any]], None]


def _write_npy(file: Any, outputs: Mapping[str, Any]) -> None:
    [(name, array)] = outputs.items()
    if array.dtype == dtypes.BFLOAT16:
        terminal.note(f"{name} is saved as float32, since NumPy's files have no bfloat16")
        array = array.astype(dtypes.FLOAT32)
    np.save(file, array)


def _write_npz(file: BinaryIO, outputs: Mapping[str, Any]) -> None:
    """`np.savez` would mistake some names for its own parameters."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write_npy(member, {name: array})


def _write_safetensors(file: BinaryIO, outputs: Mapping[str, Any]) -> None:
    from safetensors.numpy import save

    for name in (name for name, array in outputs.items() if array.dtype in dtypes.COMPLEX):
        raise ArgumentError(f"{name} is complex; save it as .npz or .npy, not .safetensors")
    file.write(save({name: np.asarray(array, order="C") for name, array in outputs.items()}))


# A path without a suffix, such as a pipe's, gets .npz.
_WRITERS: dict[str, Writer] = {
    ".npy": _write_npy,
    ".npz": _write_npz,
    ".safetensors": _write_safetensors,
    "": _write_npz,
}


def writer_for(path: str, names: Collection[str]) -> Writer:
    writer = _WRITERS.get(Path(path).suffix.lower())
    if writer is None or path == "-":
        raise ArgumentError(f"cannot save the outputs as {path}; use .npz, .safetensors or .npy")
    if writer is _write_npy and len(names) != 1:
        raise ArgumentError(f"there are {len(names)} outputs; save them as .npz or .safetensors")
    return writer
