"""Interprets a recording on graph values, and checks each result against its declared type."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusion_mlir.autodiff import derivatives
from fusion_mlir.errors import FormatError, FusionError
from fusion_mlir.frontends.burn import (
    ceil_mode,
    dtype_inference,
    quantised,
    same_padding,
    symbolic_sizes,
    wire,
)
from fusion_mlir.frontends.burn.samples import Samples
from fusion_mlir.frontends.burn.suspect_scalars import SuspectScalars
from fusion_mlir.frontends.burn.suspect_shapes import SuspectShapes
from fusion_mlir.frontends.burn.tensor_table import TensorTable
from fusion_mlir.frontends.burn.variants import REFUSED, VARIANTS, Field, FieldKind, Variant
from fusion_mlir.ir import build, dtypes, guards
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.locations import AtLocation, Location
from fusion_mlir.ir.sizes import Expr
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Value
from fusion_mlir.ops import checks

# These wrap, so a scalar beyond the dtype has a meaning: Burn negates with `MulScalar` -1.
_WRAPPING = frozenset(
    f"{name}Scalar" for name in ("Add", "Sub", "Mul", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
)
_AXES = frozenset(("axis", "axes", "dim", "dim1", "dim2"))
_TENSOR_KINDS = (FieldKind.TENSOR, FieldKind.TENSORS)


def _operands(arguments: Mapping[str, Any]) -> list[Value]:
    found = (each for argument in arguments.values() for each in checks.listed(argument))
    return [each for each in found if isinstance(each, Value)]


def _scalar_dtype(operands: Sequence[Value], result: wire.BurnTensor) -> DType:
    assert result.dtype is not None
    return operands[0].dtype if operands else result.dtype


def _gradients(operands: Sequence[Value]) -> Sequence[Value]:
    """Those of the sum of the first operand, for each of the others."""
    if not operands or any(x.dtype not in dtypes.FLOATS for x in operands):
        raise FormatError("it takes a loss and parameters, all of floats")
    loss, *parameters = operands
    # Only a weight of one element is computed, from a constant.
    if any(x.defining_op is not None and x.size != 1 for x in parameters):
        raise FormatError("gradients are only for inputs, and for weights that are not quantised")
    total = build.reduce(loss, range(loss.ndim), "sum", keepdims=False)
    return derivatives.gradients(total, parameters)


def _detached(operands: Sequence[Value]) -> list[Value]:
    """No derivative passes through an integer."""
    return [x.bitcast(dtypes.unsigned_like(x.dtype)).bitcast(x.dtype) for x in operands]


class Interpreter:
    def __init__(
        self,
        recording: wire.Recording,
        tensors: TensorTable,
        suspects: SuspectScalars,
        default_dtypes: tuple[DType, DType],
        null_as: float | None,
    ) -> None:
        self._recording = recording
        self._tensors = tensors
        self._suspects = suspects
        self._suspect_shapes = SuspectShapes(tensors.examples, suspects)
        self._samples = Samples([s.sizes for s in recording.samples]) if recording.samples else None
        self.assumed: dict[guards.Guard, None] = {}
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
                    self._run(record, position)
                    for array in self._tensors.take_new_data():
                        self._suspect_shapes.check_data(position, name, array)
                    return
                except FusionError as error:
                    cause = str(error)
        except FormatError as error:
            cause = str(error)
        raise FormatError(f"operation {position}{name and f' ({name[:60]})'}: {cause}")

    def _run(self, record: wire.Record, position: int) -> None:
        name, fields = record.variant, record.fields
        if name in VARIANTS:
            self._compute(name, self._versions(record, position), position)
        elif name == "Init" and self._samples:
            self._initialise_sampled(self._samples, self._versions(record, position))
        elif name == "Init":
            self._tensors.initialise(self._tensor(fields, "out"))
        elif name == "Drop":
            self._tensors.read(self._tensor(fields, "tensor")._replace(is_last_use=True))
        elif name in (wire.GRADIENTS, wire.DETACH):
            operands, results = (
                [self._typed(each) for each in wire.items(wire.field(fields, side), f"`{side}`")]
                for side in ("inputs", "outputs")
            )
            function = _gradients if name == wire.GRADIENTS else _detached
            self._produce(results, function([self._tensors.read(each) for each in operands]))
        elif name in REFUSED:
            own = f" {wire.shown(fields['id'])}" if "id" in fields else ""
            raise FormatError(f"{name}{own} is not supported: {REFUSED[name]}")
        elif name != "ToDevice":
            raise FormatError(f"unknown variant {wire.shown(name)} of {record.group}")

    def _versions(self, record: wire.Record, position: int) -> list[Mapping[str, Any]]:
        """The operation's fields in each run."""
        versions = [record.fields]
        for sample in self._recording.samples[1:]:
            data = sample.operations.get(position)
            other = record if data is None else wire.record(data)
            if other.variant != record.variant:
                raise FormatError(f"at {sample.sizes} it is {wire.shown(other.variant)}")
            versions.append(other.fields)
        return versions

    def _initialise_sampled(self, samples: Samples, versions: list[Mapping[str, Any]]) -> None:
        tensors = [self._tensor(fields, "out") for fields in versions]
        tensor, runs = tensors[0], self._recording.samples
        data = self._recording.values.get(tensor.id)
        if data is None:
            self._tensors.initialise_free(tensor, samples.input_shape([t.shape for t in tensors]))
        elif any(tensor.id in run.values for run in runs):
            found = [run.values.get(tensor.id, data) for run in runs]
            arrays = [each for each in found if isinstance(each, np.ndarray)]
            if len(arrays) < len(found):
                raise FormatError("quantised data changes with the free sizes")
            with guards.assuming() as assumptions:
                value = samples.progression(arrays, [each.shape for each in tensors])
            self.assumed |= assumptions.guards
            samples.check_result(value, [each.shape for each in tensors])
            self._tensors.produce(tensor, value)
        else:
            self._tensors.initialise(tensor)

    def _compute(self, name: str, versions: list[Mapping[str, Any]], position: int) -> None:
        variant, fields = VARIANTS[name], versions[0]
        if "lhs" in fields and name.endswith(("Dim", "ArgMax", "ArgMin")):  # Until v0.17.
            fields = {**fields, "input": fields["lhs"], "axis": wire.field(fields, "rhs")}
        declared = self._results(variant, fields)
        arguments = self._arguments(variant, fields, declared, with_tensors=True)
        if self._samples:
            results = self._apply_sampled(self._samples, name, arguments, versions)
        elif self._tensors.examples:
            results = self._apply_freed(name, arguments, position, declared[0])
        else:
            results = self._apply(name, arguments, declared[0].shape)
        if name == "Matmul" and (scheme := declared[0].scheme) is not None:
            results = [quantised.requantised(results[0], scheme)]
        self._produce(declared, results)

    def _produce(self, declared: Sequence[wire.BurnTensor], results: Sequence[Value]) -> None:
        if len(declared) != len(results):
            raise FormatError(f"it has {len(results)} result(s), but declares {len(declared)}")
        for tensor, value in zip(declared, results, strict=True):
            self._tensors.produce(tensor, value)

    def _apply_sampled(
        self,
        samples: Samples,
        name: str,
        arguments: dict[str, Any],
        versions: list[Mapping[str, Any]],
    ) -> Sequence[Value]:
        """Applies the operation with a formula for each number that differs among the runs."""
        variant, operands = VARIANTS[name], _operands(arguments)
        declared = [self._results(variant, fields) for fields in versions]
        runs = [
            self._arguments(variant, fields, results, with_tensors=False)
            for fields, results in zip(versions, declared, strict=True)
        ]
        near = [size for operand in operands for size in operand.shape]
        with guards.assuming() as inferred:
            for field in variant.fields:
                found: list[Any] = [run.get(field.name) for run in runs]
                if field.name == "padding" and same_padding.VARIANTS.fullmatch(name):
                    arguments[field.name] = same_padding.padding(samples, arguments, found)
                elif field.name not in runs[0] or len(set(map(repr, found))) == 1:
                    continue
                elif field.kind is FieldKind.SCALAR:
                    dtype = _scalar_dtype(operands, declared[0][0])
                    arguments[field.name] = samples.scalar(found, dtype)
                elif field.kind in (FieldKind.NUMBER, FieldKind.DISTRIBUTION):
                    raise FormatError(f"`{field.name}` cannot change with the free sizes")
                elif name == "Reshape":
                    arguments[field.name] = samples.reshaped(operands[0].shape, found)
                else:
                    arguments[field.name] = samples.merged(found, near)
        # A slice is clamped to its axis. Where all runs agree on how, its size is kept simple.
        for examples in (samples.points[0], None) if name.startswith("Slice") else (None,):
            with guards.assuming(examples) as needed:
                results = self._apply(name, arguments, None)
            if samples.hold(needed.guards):
                break
        else:
            raise FormatError(f"the samples do not meet {', '.join(map(str, needed.guards))}")
        self.assumed |= inferred.guards | needed.guards
        for value, tensors in zip(results, zip(*declared, strict=False), strict=False):
            samples.check_result(value, [tensor.shape for tensor in tensors])
        return results

    def _apply_freed(
        self, name: str, arguments: dict[str, Any], position: int, result: wire.BurnTensor
    ) -> Sequence[Value]:
        """Applies the operation of a single recording, in which `shapes` has freed some sizes."""
        examples, operands, numbers = self._tensors.examples, _operands(arguments), {}
        for field in VARIANTS[name].fields:
            given = arguments.get(field.name)
            if field.kind is FieldKind.SCALAR or (field.name == "scale" and given is not None):
                numbers[field.name] = arguments[field.name]
            elif field.name == "times":
                numbers[field.name] = checks.whole(given, field.name)
            elif isinstance(given, Value) and given in self._tensors.numbers:
                numbers[field.name] = self._tensors.numbers[given]
        dtype = _scalar_dtype(operands, result)
        weights = [role for role in numbers if isinstance(arguments[role], Value)]
        settled = self._suspects.settle(position, name, numbers, weights, operands, dtype)
        for role, found in settled.items():
            if isinstance(weight := arguments[role], Value):
                found = checks.number_as(found, weight.dtype).reshape(weight.shape)
            arguments[role] = found
        with guards.assuming() as doubts:
            self._suspect_shapes.settle(position, name, arguments)
        with guards.assuming() as assumptions:
            symbolic_sizes.restore_symbols(name, arguments, examples)
            results = self._apply(name, arguments, result.shape)
        symbolic_sizes.check_guards(assumptions.guards, examples)
        self.assumed |= assumptions.guards | doubts.guards
        self._suspects.observe(name, operands, results)
        return results

    def _apply(
        self, name: str, arguments: dict[str, Any], declared: tuple[int, ...] | None
    ) -> Sequence[Value]:
        """`declared` is the result's shape, unless the recording is from the crate."""
        is_scalar = name.endswith(("Scalar", "Elem")) and name != "PowiScalar"
        if is_scalar and not isinstance(number := arguments["rhs"], Value | Expr):
            spec = arguments["lhs"].spec
            if name in _WRAPPING and spec.dtype in dtypes.INTEGERS and type(number) is int:
                lowest = int(dtypes.lowest(spec.dtype))
                number = (number - lowest) % (1 << 8 * spec.dtype.itemsize) + lowest
            arguments = {**arguments, "rhs": self._splat(number, spec)}
        results = checks.listed(VARIANTS[name].function(**ceil_mode.with_full_gradient(arguments)))
        return ceil_mode.trimmed(results, arguments, declared, self._tensors.examples)

    def _results(self, variant: Variant, fields: Mapping[str, Any]) -> list[wire.BurnTensor]:
        """The declared results. One that is null, after the first, is optional and absent."""
        first, *others = variant.results
        roles = [first, *(role for role in others if fields.get(role, True) is not None)]
        return [self._tensor(fields, role) for role in roles]

    def _arguments(
        self,
        variant: Variant,
        fields: Mapping[str, Any],
        declared: Sequence[wire.BurnTensor],
        *,
        with_tensors: bool,
    ) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        for field in variant.fields:
            if field.kind in _TENSOR_KINDS and not with_tensors:
                continue
            holder = wire.field(fields, "options") if field.in_options else fields
            if field.kind is FieldKind.RESULT_SHAPE:
                arguments[field.name] = declared[0].shape
            elif field.kind is FieldKind.RESULT_DTYPE:
                arguments[field.name] = declared[-1].dtype
            elif not field.optional or (isinstance(holder, dict) and field.name in holder):
                arguments[field.name] = self._argument(field, wire.field(holder, field.name))
        return arguments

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
                case FieldKind.SCALAR | FieldKind.NUMBER:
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
            self._inferred_dtypes = dtype_inference.infer(
                self._recording.operations, *self._default_dtypes
            )
        return tensor._replace(dtype=self._inferred_dtypes.get(tensor.id, self._default_dtypes[0]))
