"""What a dump carries beside its functions, so that it loads back as the graph it came from.

No pass looks at these module attributes: the pytree of arguments and results, tiny weights, and the
target of the kernels.
"""

from __future__ import annotations

import ast
from typing import Any

import attrs
import numpy as np
from iree.compiler import ir

from fusion_mlir import targets
from fusion_mlir.dialect import encoding
from fusion_mlir.errors import FormatError
from fusion_mlir.ir import dtypes, pytree
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.targets import Target

LARGEST_WEIGHT = 64

_STRUCTURE, _DATA, _TARGET = "fusion.structure", "fusion.data", "fusion.target"


def attach(module: ir.Module, graph: Graph, target: Target | None = None) -> None:
    attributes = module.operation.attributes
    plain = pytree.plain(list(graph.inputs), list(graph.outputs))
    with module.context, ir.Location.unknown():
        if target is not None:
            attributes[_TARGET] = ir.StringAttr.get(target.name)
        if graph.structure not in (None, plain):
            attributes[_STRUCTURE] = ir.StringAttr.get(ascii(graph.structure))
        data = {
            name: _dense(np.asarray(graph.constants[name]))
            for name, tensor in graph.weights
            if name and name in graph.constants and tensor.spec.size in range(1, LARGEST_WEIGHT + 1)
        }
        if data:
            attributes[_DATA] = ir.DictAttr.get(data)


def target_of(module: ir.Module) -> Target:
    """What the module's kernels were made for; by default this machine's processor."""
    if _TARGET not in (attributes := module.operation.attributes):
        return targets.host_cpu()
    if (target := targets.BY_NAME.get(str(attributes[_TARGET]).strip('"'))) is None:
        raise FormatError(f"{_TARGET} must be one of {', '.join(targets.BY_NAME)}")
    return target


def copy(source: ir.Module, target: ir.Module) -> None:
    """Carries the module's attributes over to one in another context."""
    for name, value in source.operation.attributes.items():
        target.operation.attributes[name] = ir.Attribute.parse(str(value), context=target.context)


def restore(module: ir.Module, graph: Graph) -> Graph:
    """`graph`, read from `module`, with whatever of `attach` still fits it after editing."""
    attributes = module.operation.attributes
    with module.context, ir.Location.unknown():
        found = {name: _array(attributes, name, tensor.spec) for name, tensor in graph.weights}
    constants = {name: array for name, array in found.items() if array is not None}
    return attrs.evolve(graph, constants=constants, structure=_structure(attributes, graph))


def _stored_dtype(dtype: dtypes.DType) -> dtypes.DType:
    """The bindings cannot hand bool or bfloat16 to NumPy, so those are kept as their bits."""
    return dtypes.unsigned_like(dtype) if dtype in (dtypes.BOOL, dtypes.BFLOAT16) else dtype


def _stored_type(spec: TensorSpec) -> ir.Type:
    return encoding.tensor_type(TensorSpec(spec.shape, _stored_dtype(spec.dtype)))


def _dense(array: Any) -> ir.Attribute:
    bits = np.ascontiguousarray(array).view(dtypes.unsigned_like(array.dtype))
    return ir.DenseElementsAttr.get(bits, type=_stored_type(TensorSpec(array.shape, array.dtype)))


def _array(attributes: ir.OpAttributeMap, name: str, spec: TensorSpec) -> Any:
    try:
        dense = attributes[_DATA][name]
    except (KeyError, TypeError):
        return None
    if not isinstance(dense, ir.DenseElementsAttr) or dense.type != _stored_type(spec):
        return None
    array = np.array(dense)
    return array != 0 if spec.dtype == dtypes.BOOL else array.view(spec.dtype)


def _structure(attributes: ir.OpAttributeMap, graph: Graph) -> Any:
    try:
        found = ast.literal_eval(attributes[_STRUCTURE].value)
        pytree.check(found, list(graph.inputs), list(graph.outputs))
    except (KeyError, AttributeError, ValueError, TypeError, SyntaxError, RecursionError):
        return None
    returned = pytree.leaves(pytree.rebuild(found, {name: name for name in graph.outputs}))
    return found if set(graph.outputs) <= {n for n in returned if isinstance(n, str)} else None
