"""Schemas for the operators that the onnx package does not know, from their converters."""

from __future__ import annotations

import functools
import inspect
import re
from typing import Any

import onnx
from onnx.defs import OpSchema

from fusion_mlir.frontends.onnx import table

_ATTRIBUTE_TYPES = {
    "bool": "INT",
    "int": "INT",
    "float": "FLOAT",
    "str": "STRING",
    "Sequence[int]": "INTS",
    "Sequence[float]": "FLOATS",
    "Sequence[str]": "STRINGS",
}


def _attribute_type(annotation: Any) -> Any:
    """An annotation is text, or a type if it comes from a group of attributes."""
    text = annotation.__name__ if annotation in (bool, int, float, str) else str(annotation)
    plain = re.sub(r"collections\.abc\.| \| None", "", text)
    return getattr(OpSchema.AttrType, _ATTRIBUTE_TYPES[plain])


def _formal(name: str, option: str) -> Any:
    chosen = getattr(OpSchema.FormalParameterOption, option)
    return OpSchema.FormalParameter(name, "tensor(float)", param_option=chosen)


@functools.lru_cache(1024)
def schema_for(name: str, domain: str) -> Any:
    """None if the operator is the standard's, or has no converter.

    An input may be left out if its parameter has a default or takes None. An attribute is required
    if its parameter has no default.
    """
    operator = table.find(table.full_name(name, domain), table.LAST_OPSET)
    if operator is None or onnx.defs.has(name, domain):
        return None
    signature = inspect.signature(operator.convert).parameters
    inputs, attributes = [], []
    for role, annotation in operator.parameters.items():
        parameter = signature.get(role)
        required = parameter is not None and parameter.default is parameter.empty
        if parameter is None or parameter.kind is parameter.KEYWORD_ONLY:
            if role != "outputs":
                kind = _attribute_type(annotation)
                attributes.append(OpSchema.Attribute(role, kind, required=required))
        elif parameter.kind is parameter.VAR_POSITIONAL:
            inputs.append(_formal(role, "Variadic"))
        else:
            optional = not required or "None" in str(annotation)
            inputs.append(_formal(role, "Optional" if optional else "Single"))
    outputs = [_formal("outputs", "Variadic")]
    return OpSchema(name, domain, 1, inputs=inputs, outputs=outputs, attributes=attributes)
