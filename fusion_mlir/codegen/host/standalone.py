"""A `main` for IREE's own tools and C API: synchronous, with shaped tensors and its own weights.

It takes the graph's inputs and then an integer for each scalar, such as a random key. Sizes come
from the inputs' shapes. A broken guard or a failed check makes the call fail. An input that the
graph writes is updated in the caller's buffer, which is also returned, after the results.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, cf, func, tensor
from numpy.typing import NDArray

from fusion_mlir.codegen.host.builders import (
    bits_type,
    create,
    dynamic_dims,
    emit_size,
    flat_dims,
    flat_type,
)
from fusion_mlir.codegen.lanes import storage_type
from fusion_mlir.errors import ArgumentError
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.bounds import CAPACITY
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.runtime.buffers import STATUS_BITS
from fusion_mlir.runtime.signatures import Signature


def define_standalone(
    module: ir.Module,
    signatures: Mapping[str, Signature],
    graph: Graph,
    weights: Mapping[str, NDArray[Any]],
    error_messages: Sequence[str],
) -> None:
    """Adds `main` to a module that was lowered for a standalone target."""
    main, prepare = signatures["main"], signatures.get("prepare")
    with module.context, ir.Location.unknown(), ir.InsertionPoint(module.body):
        needed = dict((*(prepare.weights if prepare else ()), *main.weights))
        derived = dict(prepare.results) if prepare else {}
        store = _Globals()
        for name, spec in (needed | derived).items():
            store.define(name, spec, None if name in derived else weights[name])
        if prepare is not None:
            function_type = ir.TypeAttr.get(ir.FunctionType.get([], []))
            initializer = ir.Operation.create(
                "util.initializer", attributes={"function_type": function_type}, regions=1
            )
            with ir.InsertionPoint(initializer.regions[0].blocks.append()):
                operands = [store.load(name) for name, _ in prepare.weights]
                operands += [emit_size(0, {}) for _ in prepare.symbols]
                for name, value in zip(derived, _call(prepare, operands), strict=True):
                    store.store(name, value)
                create("util.return", [])
        _define_main(main, graph, store, error_messages)


class _Globals:
    def __init__(self) -> None:
        self._known: dict[str, tuple[str, ir.Type]] = {}

    def define(self, name: str, spec: TensorSpec, data: NDArray[Any] | None) -> None:
        symbol = f"weight{len(self._known)}"
        type_ = flat_type(spec.size, spec.dtype)
        self._known[name] = symbol, type_
        attributes = {
            "sym_name": ir.StringAttr.get(symbol),
            "sym_visibility": ir.StringAttr.get("private"),
            "type": ir.TypeAttr.get(type_),
        }
        if data is not None:
            flat = np.ascontiguousarray(data).reshape(-1) if data.size else np.zeros(1, data.dtype)
            bits = flat.view(dtypes.unsigned_like(spec.dtype))
            element = storage_type(spec.dtype)
            attributes["initial_value"] = ir.DenseElementsAttr.get(bits, type=element)
        create("util.global", [], **attributes)

    def load(self, name: str) -> ir.Value:
        symbol, type_ = self._known[name]
        attributes = {"global": ir.FlatSymbolRefAttr.get(symbol)}
        return create("util.global.load", [type_], **attributes)[0]

    def store(self, name: str, value: ir.Value) -> None:
        symbol = ir.FlatSymbolRefAttr.get(self._known[name][0])
        create("util.global.store", [], [value], **{"global": symbol})


def _returned(signature: Signature) -> list[tuple[str, TensorSpec]]:
    return [*signature.results, *(signature.parameters[n] for n in signature.written)]


def _call(signature: Signature, operands: Sequence[ir.Value]) -> list[ir.Value]:
    results = [flat_type(spec.size, spec.dtype) for _, spec in _returned(signature)]
    return list(func.CallOp(results, f"{signature.name}_flat", list(operands)).results)


def _shaped(spec: TensorSpec, element: ir.Type | None = None) -> ir.Type:
    dynamic = ir.ShapedType.get_dynamic_size()
    shape = [size if isinstance(size, int) else dynamic for size in spec.shape]
    return ir.RankedTensorType.get(shape, element or storage_type(spec.dtype))


def _as_callers_see(spec: TensorSpec) -> ir.Attribute:
    """Kernels hold bool, bfloat16 and unsigned integers as signless integers."""
    names = {dtypes.BOOL: "i1", dtypes.BFLOAT16: "bf16"}
    names |= {dtype: f"ui{8 * dtype.itemsize}" for dtype in dtypes.UNSIGNED}
    if spec.dtype not in names:
        return ir.DictAttr.get({})
    encoding = _shaped(spec, ir.Type.parse(names[spec.dtype]))
    return ir.DictAttr.get({"iree.abi.encoding": ir.TypeAttr.get(encoding)})


def _define_main(
    signature: Signature, graph: Graph, store: _Globals, error_messages: Sequence[str]
) -> None:
    inputs = list(graph.inputs.values())
    outputs = [spec for _, spec in signature.results[: len(graph.results)]]
    outputs += [inputs[position] for position in signature.written]
    scalars = [bits_type(dtype) for _, dtype in signature.scalars]
    function = func.FuncOp("main", ([*map(_shaped, inputs), *scalars], [*map(_shaped, outputs)]))
    function.arg_attrs = [*map(_as_callers_see, inputs), *(ir.DictAttr.get({}) for _ in scalars)]
    function.result_attrs = ir.ArrayAttr.get([*map(_as_callers_see, outputs)])
    with ir.InsertionPoint(function.add_entry_block()):
        tensors, bits = list(function.arguments)[: len(inputs)], function.arguments[len(inputs) :]
        symbols = _read_symbols(graph, tensors)
        filled = [Guard(1, "<=", spec.size) for spec in (*inputs, *outputs)]
        if any(guard.verdict() is False for guard in filled):
            raise ArgumentError("a .vmfb file cannot have an empty input or output")
        for guard in (*graph.guards, *filled):
            sides = emit_size(guard.left, symbols), emit_size(guard.right, symbols)
            _require(guard.relation, *sides, f"the sizes must satisfy {guard}")

        def reshaped(value: ir.Value, type_: ir.Type, dims: Sequence[ir.Value]) -> ir.Value:
            return create("flow.tensor.reshape", [type_], [value], dynamic_dims(value), dims)[0]

        def shaped(value: ir.Value, spec: TensorSpec) -> ir.Value:
            dims = [emit_size(size, symbols) for size in spec.shape if not isinstance(size, int)]
            return reshaped(value, _shaped(spec), dims)

        operands = [
            reshaped(value, flat_type(spec.size, spec.dtype), flat_dims(spec.size, symbols))
            for value, (_, spec) in zip(tensors, signature.parameters, strict=True)
        ]
        operands += [store.load(name) for name, _ in signature.weights]
        results = _call(signature, [*operands, *(symbols[n] for n in signature.symbols), *bits])
        statuses = results[len(graph.results) : len(signature.results)]
        del results[len(graph.results) : len(signature.results)]
        for start, status in zip(itertools.count(0, STATUS_BITS), statuses):
            word = tensor.extract(status, [emit_size(0, {})])
            for bit, message in enumerate(error_messages[start : start + STATUS_BITS]):
                failed = arith.andi(word, arith.constant(word.type, 1 << bit))
                _require("==", failed, arith.constant(word.type, 0), message)
        func.ReturnOp([shaped(*pair) for pair in zip(results, outputs, strict=True)])


def _read_symbols(graph: Graph, tensors: Sequence[ir.Value]) -> dict[str, ir.Value]:
    found = [
        (name, size, tensor.dim(value, emit_size(axis, {})))
        for (name, spec), value in zip(graph.inputs.items(), tensors, strict=True)
        for axis, size in enumerate(spec.shape)
        if not isinstance(size, int)
    ]
    symbols = {symbol.name: dim for _, size, dim in found if (symbol := sizes.as_symbol(size))}
    for symbol in graph.symbols:
        if symbol.name.startswith(CAPACITY):
            raise ArgumentError("a .vmfb file cannot hold a size from data that needs a capacity")
        if symbol.name not in symbols:
            raise ArgumentError(f"for a .vmfb file, {symbol} must be the size of an input's axis")
    for name, size, dim in found:
        message = f"input {name!r} must have the shape {graph.inputs[name].shape}"
        _require("==", dim, emit_size(size, symbols), message)
    return symbols


def _require(relation: str, left: ir.Value, right: ir.Value, message: str) -> None:
    predicate = arith.CmpIPredicate.eq if relation == "==" else arith.CmpIPredicate.sle
    cf.assert_(arith.cmpi(predicate, left, right), message)
