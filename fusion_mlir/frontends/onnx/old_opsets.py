"""Nodes of opsets 7 to 10, which the onnx package's converter rewrites in opset 11.

They are converted one at a time, so that dead nodes refuse nothing, weights are not copied, and
each node keeps its name in messages.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import onnx
from onnx import helper, version_converter

from fusion_mlir.frontends.onnx import table


def upgraded(
    node: onnx.NodeProto,
    attributes: Mapping[str, onnx.AttributeProto],
    types: Sequence[onnx.TypeProto],
    opset: int,
) -> onnx.FunctionProto:
    """A function that does what the node does."""
    inputs = [f"x{n}" if name else "" for n, name in enumerate(node.input)]
    outputs = [f"y{n}" for n in range(len(node.output))]
    alone = helper.make_node(node.op_type, inputs, outputs)
    for name, attribute in sorted(attributes.items()):
        alone.attribute.add().CopyFrom(attribute)
        alone.attribute[-1].name = name
    graph = helper.make_graph(
        [alone],
        "node",
        [helper.make_value_info(name, t) for name, t in zip(inputs, types, strict=True) if name],
        [onnx.ValueInfoProto(name=name) for name in outputs],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    return _converted(model.SerializeToString())


@functools.lru_cache(1024)
def _converted(data: bytes) -> onnx.FunctionProto:
    old = onnx.ModelProto.FromString(data)
    try:
        graph = version_converter.convert_version(old, table.BASE_OPSET).graph
    except (RuntimeError, version_converter.ConvertError) as error:
        cause = str(error).rpartition("failed: ")[2]
        raise table.UnsupportedError(
            f"this form of an old opset is not supported: {cause}"
        ) from None
    weights = [helper.make_node("Constant", [], [t.name], value=t) for t in graph.initializer]
    return helper.make_function(
        "",
        "upgraded",
        [f"x{n}" for n in range(len(old.graph.node[0].input))],
        [each.name for each in graph.output],
        [*weights, *graph.node],
        [helper.make_opsetid("", table.BASE_OPSET)],
    )
