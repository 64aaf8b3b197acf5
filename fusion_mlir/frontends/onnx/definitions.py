"""Resolves a node to a converter, a function of the model, or the standard's function body."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import onnx

from fusion_mlir.errors import FormatError
from fusion_mlir.frontends.onnx import derived_schemas, table, tensors
from fusion_mlir.ir.values import Value

# An `onnx.defs.OpSchema`, whose type stubs are incomplete.
Schema: TypeAlias = Any
Opsets: TypeAlias = Mapping[str, int]
Attributes: TypeAlias = Mapping[str, onnx.AttributeProto]
Functions: TypeAlias = Mapping[tuple[str, str, str], onnx.FunctionProto]

# The onnx package cannot upgrade these alone, or it changes how they sample.
_READ_AS_THEY_ARE = ("Constant", "If", "Loop", "Scan", "Resize", "Upsample", "Scatter")
# ONNX Runtime reads and writes these in opsets before the one that defines them.
_USED_EARLY = {"LayerNormalization": 17, "ThresholdedRelu": 10}
_FIRST_SCAN = 9  # Before this opset it had a batch axis.


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(holder: onnx.ModelProto | onnx.FunctionProto) -> Opsets:
    return {_domain(entry.domain): entry.version for entry in holder.opset_import}


def functions_of(model: onnx.ModelProto) -> Functions:
    return {(each.domain, each.name, each.overload): each for each in model.functions}


def local_function(node: onnx.NodeProto, functions: Functions) -> onnx.FunctionProto | None:
    return functions.get((node.domain, node.op_type, node.overload))


@functools.lru_cache(1024)
def _schema(name: str, domain: str, opset: int) -> Schema | None:
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except (onnx.defs.SchemaError, TypeError, UnicodeError):  # The name may be damaged.
        return None


def schema_of(node: onnx.NodeProto, opsets: Opsets) -> Schema | str:
    """The schema of a supported node; for any other, its name as an error should list it."""
    name, domain = node.op_type, _domain(node.domain)
    if (derived := derived_schemas.schema_for(name, domain)) is not None:
        return derived
    if domain:
        return f"{domain}.{name}"
    opset = max(opsets.get("", 0), _USED_EARLY.get(name, 0))
    schema, first = _schema(name, "", opset), _schema(name, "", table.FIRST_OPSET)
    if schema is None:
        return f"{name} (not in opset {opset})"
    has_body = schema.has_function or schema.has_context_dependent_function
    if table.find(name, opset) is None and not has_body:
        return name
    if schema.since_version < (first.since_version if first else 0):
        return f"{name} (before opset {table.FIRST_OPSET})"
    if name == "Scan" and opset < _FIRST_SCAN:
        return f"{name} (before opset {_FIRST_SCAN})"
    if name in table.OPERATORS and schema.since_version > table.LAST_OPSET:
        return f"{name} (after opset {table.LAST_OPSET})"
    return schema


def converter(node: onnx.NodeProto, opsets: Opsets) -> table.Operator | None:
    domain = _domain(node.domain)
    return table.find(table.full_name(node.op_type, domain), opsets.get(domain, 0))


def needs_upgrade(schema: Schema, opset: int) -> bool:
    """Whether a node is of an old opset, and has no converter of its own for that."""
    if schema.domain or opset >= table.BASE_OPSET or schema.name in _READ_AS_THEY_ARE:
        return False
    base = _schema(schema.name, "", table.BASE_OPSET)
    return base is not None and bool(base.since_version > schema.since_version)


def check(node: onnx.NodeProto, attributes: Attributes, schema: Schema) -> None:
    """Verifies a node against its schema."""
    # Exporters list the optional inputs that they leave out, even those of a later version.
    inputs = node.input if any(node.input[schema.max_input :]) else node.input[: schema.max_input]
    if len(inputs) > schema.max_input and schema.domain:
        raise table.UnsupportedError(f"only its first {schema.max_input} inputs are supported")
    for role, count, least, most in (
        ("inputs", len(inputs), schema.min_input, schema.max_input),
        ("outputs", len(node.output), schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            raise FormatError(f"it cannot have {count} {role}")
    for position, name in enumerate(inputs):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)] if not name else None
        # Resize needed these in opset 11, where exporters left them out all the same.
        if formal and formal.option.name != "Optional" and formal.name not in ("roi", "scales"):
            raise FormatError(f"its input `{formal.name}` is missing")
    declared = schema.attributes
    for name, attribute in attributes.items():
        if name not in declared:
            raise table.UnsupportedError(f"it has no attribute {name!r:.60} in this opset")
        if attribute.type != int(declared[name].type):
            raise FormatError(f"`{name}` must be of type {declared[name].type.name.lower()}")
    for name, each in declared.items():
        if each.required and name not in attributes:
            raise FormatError(f"its attribute `{name}` is missing")


@functools.lru_cache(1024)
def defaults(schema: Schema) -> Attributes:
    found = {name: each.default_value for name, each in schema.attributes.items()}
    return {name: default for name, default in found.items() if default.type}


def body(
    node: onnx.NodeProto, attributes: Attributes, inputs: Sequence[Any], schema: Schema, opset: int
) -> onnx.FunctionProto:
    """The standard's own definition of an operator in terms of others."""

    def nearest(versions: Sequence[int]) -> int:
        return max((each for each in versions if each <= opset), default=min(versions))

    if schema.has_context_dependent_function:
        call = onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output)
        for name, attribute in attributes.items():
            call.attribute.add().CopyFrom(attribute)
            call.attribute[-1].name = name
        data = schema.get_context_dependent_function_with_opset_version(
            nearest(schema.context_dependent_function_opset_versions),
            call.SerializeToString(),
            [type_of(x).SerializeToString() for x in inputs],
        )
    else:
        data = schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
    if not data:
        raise FormatError("the standard does not define it for these inputs and attributes")
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    return function


def type_of(x: Any) -> onnx.TypeProto:
    if not isinstance(x, Value):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in x.shape]
    return onnx.helper.make_tensor_type_proto(tensors.CODES[x.dtype], shape)
