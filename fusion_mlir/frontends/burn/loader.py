"""Checks the options, and turns a recording into a graph."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from fusion_mlir.errors import ArgumentError, DTypeError, FormatError
from fusion_mlir.frontends import documents
from fusion_mlir.frontends.burn import probes, wire
from fusion_mlir.frontends.burn.interpreter import Interpreter
from fusion_mlir.frontends.burn.suspect_scalars import SuspectScalars
from fusion_mlir.frontends.burn.tensor_table import TensorTable
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.collector import paused_collector
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.guards import Guard


def load(
    source: Any,
    *,
    path: str = "the recording",
    names: Mapping[str, str] | None = None,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    float_dtype: Any = None,
    int_dtype: Any = None,
    null_as: float | None = None,
    scalars: Mapping[int | str, str] | None = None,
) -> Graph:
    """The graph of a recording, given as bytes or as Python data. See `fm.load_graph`."""
    default_dtypes = (
        _dtype_option(float_dtype, dtypes.FLOAT32, dtypes.FLOATS, "float_dtype"),
        _dtype_option(int_dtype, dtypes.INT32, dtypes.INTEGERS, "int_dtype"),
    )
    if null_as is not None and not isinstance(null_as, int | float):
        raise ArgumentError(f"null_as must be a number, not {wire.shown(null_as)}")

    def read(recording: wire.Recording, confirmed: Sequence[Guard]) -> Graph:
        tensors = TensorTable(recording, names or {}, constants or {}, shapes or {})
        suspects = SuspectScalars(tensors.examples, {} if scalars is None else scalars)
        for shape in tensors.freed_shapes():
            suspects.learn(shape)
        interpreter = Interpreter(recording, tensors, suspects, default_dtypes, null_as)
        file_name = os.path.basename(path)  # Locations are saved, and folders are private.
        for position, data in enumerate(recording.operations):
            interpreter.run(data, file_name, position)
        suspects.finish()
        return tensors.graph(outputs, [*confirmed, *interpreter.assumed])

    with paused_collector():
        document = documents.decode(source, path) if isinstance(source, bytes) else source
        try:
            return probes.read_confirmed(read, wire.recording(document))
        except (FormatError, ArgumentError) as error:
            raise type(error)(f"{path}: {error}") from None


def _dtype_option(given: Any, default: DType, allowed: Sequence[DType], option: str) -> DType:
    dtype = default if given is None else dtypes.as_dtype(given)
    if dtype not in allowed:
        raise DTypeError(f"{option} must be one of {', '.join(map(str, allowed))}, not {dtype}")
    return dtype
