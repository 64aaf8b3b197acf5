"""Reads and verifies the graph file. docs/ir.md describes it."""

from __future__ import annotations

import base64
import math
from collections.abc import Iterator
from typing import Any, TypeVar

import attrs
import numpy as np
from numpy.typing import NDArray

from fusion_mlir.errors import FormatError, FusionError
from fusion_mlir.ir import control, dtypes, pytree
from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.dtypes import DType, Literal
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.graph_writer import FORMAT, VERSION
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.padding import Padding
from fusion_mlir.ir.primitives import PRIMITIVES, Kind
from fusion_mlir.ir.size_text import parse_size
from fusion_mlir.ir.sizes import Expr, Size
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import CALL, CONTROL, Operation, Value
from fusion_mlir.ir.verifier import check_graph

_DTYPES = {dtype.name: dtype for dtype in dtypes.SUPPORTED}
_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", int: "a whole number"}

T = TypeVar("T")


def is_graph_document(document: object) -> bool:
    return isinstance(document, dict) and document.get("format") == FORMAT


def from_document(document: Any, path: str) -> Graph:
    """The checked graph that `to_document` gave. A weight without data is not in `constants`."""
    reader = _DocumentReader()
    try:
        return reader.graph(document)
    except FusionError as error:
        raise FormatError(f"{path}: {reader.context}{error}") from None


class _DocumentReader:
    def __init__(self) -> None:
        self.context = ""
        self._values: dict[int, Value] = {}

    def graph(self, document: Any) -> Graph:
        if not is_graph_document(document):
            raise FormatError("this is not a fusion-mlir graph")
        if not 1 <= (version := _field(document, "version", int)) <= VERSION:
            raise FormatError(
                f"the file has version {version}, and this fusion-mlir reads up to {VERSION}"
            )
        weights, constants = [], {}
        for entry in self._each(document, "weights"):
            weights.append((name := _name(entry), value := self._define(entry)))
            if not all(isinstance(size, int) for size in value.shape):
                raise FormatError("a weight cannot have a symbolic size")
            if "data" in entry:
                constants[name] = _read_array(_field(entry, "data", str), value.spec)
        locations = [_read_location(entry) for entry in self._each(document, "origins")]
        graph = attrs.evolve(
            self._block(document, locations),
            weights=tuple(weights),
            constants=constants,
            structure=document.get("structure"),
            padding=Padding.parse(document.get("lengths", ()), document.get("needs", ())),
        )
        check_graph(graph)
        if graph.structure is not None:
            pytree.check(graph.structure, list(graph.inputs), list(graph.outputs))
        return graph

    def _block(self, block: Any, locations: list[Location]) -> Graph:
        inputs = [(_name(e), self._define(e)) for e in self._each(block, "inputs")]
        operations = [self._operation(e, locations) for e in self._each(block, "operations")]
        outputs = [(_name(e), self._use(e.get("id"))) for e in self._each(block, "outputs")]
        written = self._each(block, "writes") if "writes" in block else ()
        attributes = _field(block, "attributes", dict) if "attributes" in block else {}
        return Graph(
            parameters=tuple(inputs),
            weights=(),
            operations=tuple(operations),
            results=tuple(outputs),
            writes=tuple((_name(e), self._use(e.get("id"))) for e in written),
            assumed=tuple(
                _read_guard(entry, n, block.get("assumed_origins", {}))
                for n, entry in enumerate(self._each(block, "assumed"))
            ),
            attributes=_read_function_attributes(attributes),
        )

    def _each(self, document: Any, key: str) -> Iterator[Any]:
        """The entries of a list, tracking the current one for error messages."""
        for position, entry in enumerate(_field(document, key, list)):
            self.context = f"{key}[{position}]: "
            yield entry
        self.context = ""

    def _define(self, entry: Any, value: Value | None = None) -> Value:
        if (number := _field(entry, "id", int)) in self._values:
            raise FormatError(f"tensor {number} is defined twice")
        return self._values.setdefault(number, Value(_read_spec(entry)) if value is None else value)

    def _use(self, number: object) -> Value:
        if type(number) is not int or number not in self._values:
            raise FormatError(f"tensor {number!r:.40} is used before it is defined")
        return self._values[number]

    def _operation(self, entry: Any, locations: list[Location]) -> Operation:
        name, given = _field(entry, "name", str), _field(entry, "attributes", dict)
        regions: tuple[Graph, ...] = ()
        if name == CALL:
            _field(given, "callee", str)
            attributes = _read_function_attributes(given)
            if len(blocks := _field(entry, "regions", list)) != 1:
                raise FormatError("a call has one region")
            regions = (_DocumentReader()._block(blocks[0], locations),)
        elif name in CONTROL:
            attributes = _read_function_attributes(given)
            blocks = _field(entry, "regions", list)
            regions = tuple(_DocumentReader()._block(block, locations) for block in blocks)
        elif name in PRIMITIVES:
            kinds = PRIMITIVES[name].attributes
            attributes = Attributes(
                {str(k): _read_attribute(v, kinds.get(k)) for k, v in given.items()}
            )
        else:
            raise FormatError(f"{name!r:.60} is not a primitive")
        if not 0 <= (location := _field(entry, "origin", int)) < len(locations):
            raise FormatError(f"there is no origin {location}")
        inputs = tuple(map(self._use, _field(entry, "inputs", list)))
        outputs = _field(entry, "outputs", list)
        types = tuple(map(_read_spec, outputs))
        op = Operation(name, inputs, types, attributes, locations[location], regions)
        op = control.with_index_bound(op) if op.is_control else op
        for output, value in zip(outputs, op.outputs, strict=True):
            self._define(output, value)
        return op


def _field(entry: Any, key: str, kind: type[T]) -> T:
    if not isinstance(entry, dict) or key not in entry:
        raise FormatError(f"the field {key!r} is missing")
    if type(value := entry[key]) is not kind:
        raise FormatError(f"{key!r} must be {_JSON_NAMES[kind]}, not {value!r:.40}")
    return value


def _read_spec(entry: Any) -> TensorSpec:
    shape = [_read_size(size) for size in _field(entry, "shape", list)]
    return TensorSpec(shape, _read_dtype(entry.get("dtype")))


def _name(entry: Any) -> str:
    return _read_text(_field(entry, "name", str))


def _read_text(text: str) -> str:
    if text.encode(errors="replace").decode() != text:
        raise FormatError(f"{text!a:.60} is not valid Unicode")
    return text


def _read_attribute(value: Any, kind: Kind | tuple[str, ...] | None) -> Any:
    """Decodes the kinds that JSON has no type for. The op table verifies the result."""
    match kind, value:
        case Kind.INTS, list():
            return tuple(value)
        case Kind.SIZES, list():
            return tuple(map(_read_size, value))
        case Kind.SIZE, _:
            return _read_size(value)
        case Kind.DTYPE, _:
            return _read_dtype(value)
        case Kind.LITERAL, _:
            return _read_literal(_field(value, "value", str), _read_dtype(value.get("dtype")))
        case Kind.NAME, str():
            return _read_text(value)
    return value


def _read_function_attributes(given: dict[str, Any]) -> Attributes:
    """Those of a call, a callee or a loop: strings, integers, lists of them, or sizes."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(plain, value))
        if isinstance(value, bool):
            return value
        return _read_text(value) if isinstance(value, str) else _read_size(value)

    kinds = {"domain": Kind.SIZES, "count": Kind.SIZE}
    return Attributes(
        {
            _read_text(key): _read_attribute(value, kinds[key]) if key in kinds else plain(value)
            for key, value in given.items()
        }
    )


def _read_size(value: object) -> Size:
    size = parse_size(value) if isinstance(value, str) else value
    if isinstance(size, Expr) or (type(size) is int and abs(size) < 1 << 63):
        return size
    raise FormatError(f"{value!r:.40} is not a size")


def _read_dtype(name: object) -> DType:
    if not isinstance(name, str) or name not in _DTYPES:
        raise FormatError(f"{name!r:.40} is not a dtype; use one of {', '.join(_DTYPES)}")
    return _DTYPES[name]


def _read_literal(text: str, dtype: DType) -> Literal:
    if dtype in dtypes.COMPLEX:
        raise FormatError("a complex constant is written as its two parts")
    try:
        if dtype == dtypes.BOOL:
            return Literal(dtype, ("False", "True").index(text))
        if text.startswith("0x") and int(text, 16) < 1 << 8 * dtype.itemsize:
            return Literal(dtype, int(text, 16))
        return Literal.of(float(text) if dtype in dtypes.FLOATS else int(text), dtype)
    except ValueError:
        raise FormatError(f"{text!r:.40} is not a {dtype}") from None


def _read_array(text: str, spec: TensorSpec) -> NDArray[Any]:
    shape = [size for size in spec.shape if isinstance(size, int)]
    try:
        data = base64.b64decode(text, validate=True)
        array: NDArray[Any] = np.frombuffer(data, spec.dtype).reshape(shape)
    except ValueError:
        needed = math.prod(shape) * spec.dtype.itemsize
        raise FormatError(f"the data must be base64 for the {needed} bytes of {spec}") from None
    return array.view(np.uint8) != 0 if spec.dtype == dtypes.BOOL else array


def _read_location(entry: object) -> Location:
    """The file format calls a location an origin."""
    match entry:
        case [str(operation), str(file), int(line)] if 0 <= line < 1 << 32:
            return Location(_read_text(operation), file, line)
    raise FormatError("an origin is [operation, file, line]")


def _read_guard(entry: object, position: int, origins: object) -> Guard:
    origin = origins.get(str(position), "") if isinstance(origins, dict) else None
    if not isinstance(origin, str):
        raise FormatError("assumed_origins gives a string for the number of an assumption")
    match entry:
        case [left, "==" | "<=" as relation, right]:
            return Guard(_read_size(left), relation, _read_size(right), origin)
    raise FormatError('an assumption is [size, "==" or "<=", size]')
