"""Interprets a recording on graph values, and checks each result against its declared type."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from fusion_mlir.errors import ArgumentError, DTypeError, FormatError, FusionError
from fusion_mlir.frontends import documents
from fusion_mlir.frontends.burn import dtype_inference, symbolic_sizes, wire
from fusion_mlir.frontends.burn.tensor_table import TensorTable
from fusion_mlir.frontends.burn.variants import REFUSED, VARIANTS, Field, FieldKind, Variant
from fusion_mlir.ir import dtypes, guards
from fusion_mlir.ir.collector import paused_collector
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.locations import AtLocation, Location
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Value
from fusion_mlir.ops import checks

# These wrap, so a scalar beyond the dtype has a meaning: Burn negates with `MulScalar` -1.
_WRAPPING = frozenset(
    f"{name}Scalar" for name in ("Add", "Sub", "Mul", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
)
_AXES = frozenset(("axis", "axes", "dim", "dim1", "dim2"))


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
) -> Graph:
    """The graph of a recording, given as bytes or as Python data. See `fm.load_graph`."""
    default_dtypes = (
        _dtype_option(float_dtype, dtypes.FLOAT32, dtypes.FLOATS, "float_dtype"),
        _dtype_option(int_dtype, dtypes.INT32, dtypes.INTEGERS, "int_dtype"),
    )
    if null_as is not None and not isinstance(null_as, int | float):
        raise ArgumentError(f"null_as must be a number, not {wire.shown(null_as)}")

    def read(document: Any) -> Graph:
        try:
            recording = wire.recording(document)
            tensors = TensorTable(recording, names or {}, constants or {}, shapes or {})
            interpreter = _Interpreter(recording, tensors, default_dtypes, null_as)
            file_name = os.path.basename(path)  # Locations are saved, and folders are private.
            for position, data in enumerate(recording.operations):
                interpreter.run(data, file_name, position)
            return tensors.graph(outputs, interpreter.assumed)
        except (FormatError, ArgumentError) as error:
            raise type(error)(f"{path}: {error}") from None

    with paused_collector():
        return read(documents.decode(source, path) if isinstance(source, bytes) else source)


def _dtype_option(given: Any, default: DType, allowed: Sequence[DType], option: str) -> DType:
    dtype = default if given is None else dtypes.as_dtype(given)
    if dtype not in allowed:
        raise DTypeError(f"{option} must be one of {', '.join(map(str, allowed))}, not {dtype}")
    return dtype


class _Interpreter:
    def __init__(
        self,
        recording: wire.Recording,
        tensors: TensorTable,
        default_dtypes: tuple[DType, DType],
        null_as: float | None,
    ) -> None:
        self.assumed: dict[Guard, None] = {}
        self._operations = recording.operations
        self._tensors = tensors
        self._default_dtypes = default_dtypes
        self._null_as = null_as
        self._inferred_dtypes: dict[int, DType] | None = None
        self._scalars: dict[tuple[str, TensorSpec], Value] = {}

    def run(self, data: Any, file_name: str, position: int) -> None:
        name = ""
        try:
            record = wire.record(data)
            name = record.variant
            with AtLocation(Location(name, f"{file_name}, operation {position}")):
                try:
                    self._run(record)
                    return
                except FusionError as error:
                    cause = str(error)
        except FormatError as error:
            cause = str(error)
        raise FormatError(f"operation {position}{name and f' ({name[:60]})'}: {cause}")

    def _run(self, record: wire.Record) -> None:
        name, fields = record.variant, record.fields
        if name in VARIANTS:
            self._compute(name, VARIANTS[name], fields)
        elif name == "Init":
            self._tensors.initialise(self._tensor(fields, "out"))
        elif name == "Drop":
            self._tensors.read(self._tensor(fields, "tensor")._replace(is_last_use=True))
        elif name in REFUSED:
            raise FormatError(f"{name} is not supported: {REFUSED[name]}")
        elif name != "ToDevice":
            raise FormatError(f"unknown variant {wire.shown(name)} of {record.group}")

    def _compute(self, name: str, variant: Variant, fields: Mapping[str, Any]) -> None:
        if "lhs" in fields and name.endswith(("Dim", "ArgMax", "ArgMin")):  # Until v0.17.
            fields = {**fields, "input": fields["lhs"], "axis": wire.field(fields, "rhs")}
        declared = [self._tensor(fields, role) for role in variant.results]
        arguments: dict[str, Any] = {}
        for field in variant.fields:
            holder = wire.field(fields, "options") if field.in_options else fields
            if field.kind is FieldKind.RESULT_SHAPE:
                arguments[field.name] = declared[0].shape
            elif field.kind is FieldKind.RESULT_DTYPE:
                arguments[field.name] = declared[-1].dtype
            elif not field.optional or (isinstance(holder, dict) and field.name in holder):
                arguments[field.name] = self._argument(field, wire.field(holder, field.name))
        if name.endswith(("Scalar", "Elem")) and name != "PowiScalar":
            number, spec = arguments["rhs"], arguments["lhs"].spec
            if name in _WRAPPING and spec.dtype in dtypes.INTEGERS and type(number) is int:
                lowest = int(dtypes.lowest(spec.dtype))
                number = (number - lowest) % (1 << 8 * spec.dtype.itemsize) + lowest
            arguments["rhs"] = self._splat(number, spec)
        if examples := self._tensors.examples:
            with guards.assuming() as assumptions:
                symbolic_sizes.restore_symbols(name, arguments, examples)
                results = variant.function(**arguments)
            symbolic_sizes.check_guards(assumptions.guards, examples)
            self.assumed |= assumptions.guards
        else:
            results = variant.function(**arguments)
        for tensor, value in zip(declared, checks.listed(results), strict=True):
            self._tensors.produce(tensor, value)

    def _splat(self, number: float, spec: TensorSpec) -> Value:
        """A scalar broadcast to `spec`. Sharing these halves the graph of a long recording."""
        key = repr(number), spec
        if key not in self._scalars:
            self._scalars[key] = checks.number_as(number, spec.dtype).broadcast_to(spec.shape)
        return self._scalars[key]

    def _argument(self, field: Field, data: Any) -> Any:
        if data is None and field.nullable:
            return None
        try:
            match field.kind:
                case FieldKind.TENSOR:
                    return self._tensors.read(self._typed(data))
                case FieldKind.SCALAR:
                    return wire.scalar(data, self._null_as)
                case FieldKind.TENSORS:
                    return [self._tensors.read(self._typed(t)) for t in wire.items(data, "it")]
                case FieldKind.DISTRIBUTION:
                    name, payload = wire.variant(data, "a distribution")
                    numbers = [] if isinstance(data, str) else checks.listed(payload)
                    return name, [wire.scalar(number, self._null_as) for number in numbers]
        except FormatError as error:
            raise FormatError(f"in `{field.name}`, {error}") from None
        if data is None:
            raise FormatError(f"`{field.name}` cannot be null")
        if field.name in _AXES and any(type(n) is int and n < 0 for n in checks.listed(data)):
            raise FormatError(f"`{field.name}` cannot be negative, got {wire.shown(data)}")
        return data

    def _tensor(self, fields: Mapping[str, Any], role: str) -> wire.BurnTensor:
        data = wire.field(fields, role)
        try:
            return self._typed(data)
        except FormatError as error:
            raise FormatError(f"in `{role}`, {error}") from None

    def _typed(self, data: Any) -> wire.BurnTensor:
        tensor = wire.tensor(data)
        if tensor.dtype is not None:
            return tensor
        if self._inferred_dtypes is None:
            self._inferred_dtypes = dtype_inference.infer(self._operations, *self._default_dtypes)
        return tensor._replace(dtype=self._inferred_dtypes.get(tensor.id, self._default_dtypes[0]))
