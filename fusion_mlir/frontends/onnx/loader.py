"""Parses an ONNX model, binds its inputs as the options say, and records it as a Graph."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from fusion_mlir.errors import ArgumentError, FormatError, ShapeError
from fusion_mlir.frontends import array_files
from fusion_mlir.frontends.onnx import broadcasting, definitions, tensors
from fusion_mlir.frontends.onnx.refusals import Refusals
from fusion_mlir.frontends.onnx.scopes import Model, Scope
from fusion_mlir.frontends.onnx.table import UnsupportedError
from fusion_mlir.ir import build, editing, guards, sizes
from fusion_mlir.ir.collector import paused_collector
from fusion_mlir.ir.data_sizes import Minimums, SizeScope
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.graph import Graph, collect
from fusion_mlir.ir.sizes import Shape, Size, Symbol
from fusion_mlir.ir.specs import MAX_RANK, TensorSpec, as_shape
from fusion_mlir.ir.substitution import with_short_indices
from fusion_mlir.ir.values import Value

_MAX_TRIES = 32
# What exporters write for a size that has no name.
_PLACEHOLDER = re.compile(r"\W*|-1|none|null|unk|unknown|dynamic|any", re.IGNORECASE)


def load(
    source: bytes | onnx.ModelProto,
    path: str,
    *,
    names: Mapping[str, str] | None = None,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
) -> Graph:
    """The graph of the model, which was read from `path`. See `fm.load_graph`."""
    names = names or {}
    original_names = {new: old for old, new in names.items()}

    def original(name: str) -> str:
        return original_names.get(name, name)

    try:
        with paused_collector():
            proto = _parsed(source)
            recording = _Recording(
                proto,
                Path(path) if isinstance(source, bytes) and os.path.isfile(path) else None,
                {original(name): array for name, array in (constants or {}).items()},
                {original(name): as_shape(shape) for name, shape in (shapes or {}).items()},
                None if outputs is None else [*map(original, outputs)],
            )
            graph = recording.graph()
    except RecursionError:
        raise FormatError(f"{path}: its functions or subgraphs are nested too deeply") from None
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None
    # A constant or an output that was left out may have been renamed too.
    present = {**graph.inputs, **graph.outputs, **graph.constants}
    editing.check_known(
        "names", names, [*present, *recording.given, *(x.name for x in proto.graph.output)]
    )
    return editing.renamed(graph, {old: new for old, new in names.items() if old in present})


def _parsed(source: bytes | onnx.ModelProto) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(source) if isinstance(source, bytes) else source
    except DecodeError:
        raise FormatError("the ONNX model is truncated or damaged") from None
    if not model.graph.output or not model.opset_import:
        raise FormatError("the ONNX model is incomplete: it has no outputs, or no opset")
    if any(not isinstance(x.name, str) for x in (*model.graph.input, *model.graph.output)):
        raise FormatError("the ONNX model is damaged: a name is not UTF-8")
    if model.graph.sparse_initializer:
        raise FormatError("sparse initializers are not supported")
    if (opset := definitions.opsets_of(model).get("", 0)) > onnx.defs.onnx_opset_version():
        raise FormatError(f"opset {opset} is newer than the installed onnx package; upgrade that")
    return model


def _bind_inputs(
    graph: onnx.GraphProto, model: Model, constants: Mapping[str, Any], shapes: Mapping[str, Shape]
) -> dict[str, Value]:
    """A value for each input, and for each initializer that `constants` replaces."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    declared = {x.name: _declared_type(x, model) for x in graph.input if x.name not in stored}
    editing.check_known("shapes", shapes, declared)
    constants = array_files.without_spares(constants, (declared.keys() | stored).__contains__)
    editing.check_known("constants", constants, [*declared, *stored])
    values: dict[str, Value] = {}
    for name, data in constants.items():
        dtype = declared[name][1] if name in declared else tensors.dtype_of(stored[name].data_type)
        values[name] = build.weight(editing.snapshot(name, array_files.read(data), dtype))
        model.weights[values[name]] = name
        shape = declared[name][0] if name in declared else tuple(stored[name].dims)
        if shape is not None and not _fits(values[name].shape, shape):
            raise ShapeError(f"constants: {name!r} must be {shape}, not {values[name].shape}")
    chosen = {**shapes, **{name: x.shape for name, x in values.items() if name in declared}}
    # A named size that is chosen for one input changes in the others too.
    renamed: dict[Symbol, Size] = {}
    for name, shape in chosen.items():
        if (old := declared[name][0]) is not None and len(old) != len(shape):
            raise ShapeError(f"shapes: {name!r} is {old}; {shape} has another rank")
        for size, new in zip(old or (), shape, strict=False):
            if symbol := sizes.as_symbol(size):
                renamed.setdefault(symbol, new)
    for name, (old, dtype) in declared.items():
        if name not in values:
            if name not in chosen and old is None:
                raise FormatError(f"the input {name!r} has no rank; give it with shapes= (--shape)")
            shape = chosen.get(name, tuple(sizes.substitute(size, renamed) for size in old or ()))
            values[name] = build.placeholder(TensorSpec(shape, dtype))
            model.inputs[values[name]] = name
    return values


def _declared_type(entry: onnx.ValueInfoProto, model: Model) -> tuple[Shape | None, DType]:
    tensor = entry.type.tensor_type
    try:
        if not entry.type.HasField("tensor_type"):
            raise UnsupportedError("it is not a tensor")
        dtype = tensors.dtype_of(tensor.elem_type)
    except UnsupportedError as error:
        guess = model.refuse(f"the input {entry.name!r}", str(error))
        return guess.shape, guess.dtype
    shape: list[Size] = []
    for axis, size in enumerate(tensor.shape.dim):
        if axis >= MAX_RANK or not isinstance(size.dim_param, str):
            raise FormatError(f"the shape of the input {entry.name!r} is damaged")
        if size.HasField("dim_value") and size.dim_value >= 0:
            shape.append(size.dim_value)
        else:  # Each unnamed size is a symbol of its own.
            is_named = not _PLACEHOLDER.fullmatch(size.dim_param)
            shape.append(sizes.symbol(size.dim_param if is_named else f"{entry.name}_{axis}"))
    return tuple(shape) if tensor.HasField("shape") else None, dtype


def _fits(shape: Shape, declared: Shape) -> bool:
    pairs = zip(shape, declared, strict=True)
    return len(shape) == len(declared) and all(a == b or not isinstance(b, int) for a, b in pairs)


class _Recording:
    """Records a model, again if the last try has shown something about its sizes."""

    def __init__(
        self,
        proto: onnx.ModelProto,
        file: Path | None,
        constants: Mapping[str, Any],
        shapes: Mapping[str, Shape],
        outputs: Sequence[str] | None,
    ) -> None:
        self._proto, self._minimums, self._refusals = proto, Minimums(), Refusals()
        self._model = Model(file, definitions.functions_of(proto), refusals=self._refusals)
        self.given = _bind_inputs(proto.graph, self._model, constants, shapes)
        self._outputs = [each.name for each in proto.graph.output] if outputs is None else outputs
        scope = self._scope(self._model)
        for name in outputs or ():
            if name not in scope:
                raise ArgumentError(f"outputs: the model has no tensor {name!r}")

    def graph(self) -> Graph:
        if not self._refusals:
            try:
                return self._simplest()
            except FormatError:
                # Only after a failure, since a branch that is not taken may hold anything.
                if not self._surveyed():
                    raise
        else:
            self._surveyed()
        raise FormatError(str(self._refusals))

    def _simplest(self) -> Graph:
        broadcasts = broadcasting.Broadcasts()
        try:
            graph = self._recorded(broadcasts)
            while broadcasts.learn(graph.guards):
                graph = self._recorded(broadcasts)
        except FormatError:
            if not broadcasts.used:
                raise
            # What follows from such a size may have to be known, as it is if the sizes are equal.
            self._minimums = Minimums()
            return self._recorded(None)
        return graph

    def _recorded(self, broadcasts: broadcasting.Broadcasts | None) -> Graph:
        for _ in range(_MAX_TRIES):
            self._minimums.were_raised = False
            try:
                with broadcasting.using(broadcasts):
                    return self._record()
            except FormatError:
                if not self._minimums.were_raised:
                    raise
        raise FormatError("its sizes that depend on the data have too many lower bounds")

    def _scope(self, model: Model) -> Scope:
        return Scope(model, self._proto.graph, self.given, definitions.opsets_of(self._proto))

    def _fresh_model(self, refusals: Refusals | None) -> Model:
        model = self._model
        return Model(model.file, model.functions, model.inputs, dict(model.weights), refusals)

    def _surveyed(self) -> bool:
        """Whether anything is not supported. Errors of other kinds may come from the guesses."""
        with contextlib.suppress(FormatError), guards.assuming(), SizeScope(self._minimums):
            self._scope(self._fresh_model(self._refusals)).results(self._outputs)
        return bool(self._refusals)

    def _record(self) -> Graph:
        model = self._fresh_model(None)
        inputs = {name: x for x, name in model.inputs.items()}
        taken = [symbol.name for x in inputs.values() for symbol in sizes.symbols_of(*x.shape)]
        with guards.assuming() as assumptions, SizeScope(self._minimums) as size_scope:
            results = dict(
                zip(self._outputs, self._scope(model).results(self._outputs), strict=True)
            )
            for name, result in results.items():
                if not isinstance(result, Value):
                    raise FormatError(f"the output {name!r} is not a tensor")
            results, _, effects, padding = size_scope.finish(results, {}, taken=taken)
        graph = collect(
            inputs,
            results,
            weight_names={x: name for x, name in model.weights.items() if isinstance(name, str)},
            assumed=assumptions.guards,
            effects=effects,
            padding=padding,
        )
        return with_short_indices(graph)
