"""ONNX's element types and stored tensors. External data must lie in the model's folder."""

from __future__ import annotations

import math
import os
from pathlib import Path, PureWindowsPath
from typing import Any

import attrs
import numpy as np
import onnx
from numpy.typing import NDArray

from fusion_mlir.errors import FormatError
from fusion_mlir.frontends.onnx.table import UnsupportedError
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import DType

_SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"
_IRREGULAR_NAMES = {"float32": "FLOAT", "float64": "DOUBLE"}
CODES: dict[DType, int] = {
    dtype: onnx.TensorProto.DataType.Value(_IRREGULAR_NAMES.get(dtype.name, dtype.name.upper()))
    for dtype in dtypes.ALL
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}
_NIBBLES: dict[int, DType] = {
    onnx.TensorProto.INT4: dtypes.INT8,
    onnx.TensorProto.UINT4: dtypes.UINT8,
}


@attrs.frozen(eq=False)
class Nibbles:
    """A stored tensor of 4-bit integers, each in a byte. Only dequantising operators take it."""

    array: NDArray[Any]


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code).lower() if known else code
        raise UnsupportedError(f"the element type {name} is not supported")
    return _DTYPES[code]


def array_of(tensor: onnx.TensorProto, model: Path | None) -> NDArray[Any]:
    """The data of a tensor, in a model that was read from the file `model`."""
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
    try:
        if any(size < 0 for size in shape):
            raise FormatError(f"{shape} is not a shape")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = _read_external(tensor, math.prod(shape) * dtype.itemsize, model)
        elif tensor.HasField("raw_data"):
            data = tensor.raw_data
        elif dtype in dtypes.HALVES:  # Before 1.19, the onnx package misreads bfloat16's bits.
            data = np.array(tensor.int32_data, np.int32).astype(np.uint16).tobytes()
        else:
            return onnx.numpy_helper.to_array(tensor).astype(dtype, copy=False)
        if dtype == dtypes.BOOL:  # Kernels rely on true being 1.
            return np.frombuffer(data, np.uint8).reshape(shape).astype(dtype)
        return np.frombuffer(data, dtype).reshape(shape)
    except (ValueError, TypeError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise FormatError(f"tensor {tensor.name!r:.80}: {cause}") from None


def nibbles_of(tensor: onnx.TensorProto, model: Path | None) -> Nibbles | None:
    """None if the tensor has another element type."""
    if (dtype := _NIBBLES.get(tensor.data_type)) is None:
        return None
    shape, pairs = tuple(tensor.dims), onnx.TensorProto()
    pairs.CopyFrom(tensor)
    pairs.data_type, pairs.dims[:] = onnx.TensorProto.UINT8, [-(-math.prod(shape) // 2)]
    words = array_of(pairs, model).view(dtype)
    fields = np.stack([words << 4 >> 4, words >> 4], axis=-1)
    return Nibbles(fields.ravel()[: math.prod(shape)].reshape(shape))


def _read_external(tensor: onnx.TensorProto, size: int, model: Path | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = _external_path(entries.get("location", ""), model)
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
    if length != size:
        raise FormatError(f"its external data has {length} bytes, where {size} are needed")
    if not 0 <= offset <= path.stat().st_size - size:
        raise FormatError(f"{entries['location']} is too short for {size} bytes at {offset}")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def _in_same_store(data: Path, model: Path, folder: Path) -> bool:
    """Whether a model and its data both link into a store, as of a download cache, DVC or annex.

    A store must not contain the model's folder, or any two files of the user's would share one.
    """
    if not model.is_symlink():
        return False
    stored_model = Path(os.path.realpath(model))
    # Hugging Face's cache moves large files on, to a store that all its repositories share.
    if data.parent == stored_model.parent or (data.parent.parent / _SHARED_BLOBS_MARKER).is_file():
        return True
    stores = (each for each in stored_model.parents if not folder.is_relative_to(each))
    return any(data.is_relative_to(store) for store in stores)


def _external_path(location: str, model: Path | None) -> Path:
    """A model is untrusted, so it may not name an arbitrary file."""
    if model is None:
        raise FormatError(f"its data is in {location!r:.80}, so give the model as a path")
    written = PureWindowsPath(location)  # Either slash separates, whoever wrote the model.
    outside = FormatError(f"its data, {location!r:.80}, lies outside the model's folder")
    if written.anchor or ".." in written.parts:
        raise outside
    folder = Path(os.path.realpath(model.parent))
    path = Path(os.path.realpath(folder.joinpath(*written.parts)))
    if not path.is_relative_to(folder) and not _in_same_store(path, model, folder):
        raise outside
    if not path.is_file():
        raise FormatError(f"its data, the file {location!r:.80}, is not beside the model")
    return path
