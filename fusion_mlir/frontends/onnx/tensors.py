"""ONNX's element types and stored tensors. External data must lie in the model's folder."""

from __future__ import annotations

import math
import os
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from fusion_mlir.errors import FormatError
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import DType

_IRREGULAR_NAMES = {"float32": "FLOAT", "float64": "DOUBLE"}
CODES: dict[DType, int] = {
    dtype: onnx.TensorProto.DataType.Value(_IRREGULAR_NAMES.get(dtype.name, dtype.name.upper()))
    for dtype in dtypes.ALL
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code).lower() if known else code
        raise FormatError(f"the element type {name} is not supported")
    return _DTYPES[code]


def array_of(tensor: onnx.TensorProto, model: Path | None) -> NDArray[Any]:
    """The data of a tensor, in a model that was read from the file `model`."""
    try:
        dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
        if any(size < 0 for size in shape):
            raise FormatError(f"{shape} is not a shape")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = _external(tensor, math.prod(shape) * dtype.itemsize, model)
        elif tensor.HasField("raw_data"):
            data = tensor.raw_data
        else:
            return onnx.numpy_helper.to_array(tensor).astype(dtype, copy=False)
        if dtype == dtypes.BOOL:  # Kernels rely on true being 1.
            return np.frombuffer(data, np.uint8).reshape(shape).astype(dtype)
        return np.frombuffer(data, dtype).reshape(shape)
    except (ValueError, TypeError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise FormatError(f"tensor {tensor.name!r:.80}: {cause}") from None


def _external(tensor: onnx.TensorProto, size: int, model: Path | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = _confined(entries.get("location", ""), model)
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
    if length != size:
        raise FormatError(f"its external data has {length} bytes, where {size} are needed")
    if not 0 <= offset <= path.stat().st_size - size:
        raise FormatError(f"{entries['location']} is too short for {size} bytes at {offset}")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def _confined(location: str, model: Path | None) -> Path:
    if model is None:
        raise FormatError(f"its data is in {location!r:.80}, so give the model as a path")
    written = PureWindowsPath(location)  # Either slash separates, whoever wrote the model.
    outside = FormatError(f"its data, {location!r:.80}, lies outside the model's folder")
    if written.anchor or ".." in written.parts:
        raise outside
    folder = Path(os.path.realpath(model.parent))
    path = Path(os.path.realpath(folder.joinpath(*written.parts)))
    # A download cache links a model and its data alike into one store.
    if not path.is_relative_to(folder) and path.parent != Path(os.path.realpath(model)).parent:
        raise outside
    if not path.is_file():
        raise FormatError(f"its data, the file {location!r:.80}, is not beside the model")
    return path
