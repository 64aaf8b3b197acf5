"""How types, attributes and locations are spelt in MLIR. It needs a current context."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
from iree.compiler import ir

from fusion_mlir.errors import FormatError
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import DType, Literal
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.primitives import REAL_PRIMITIVES
from fusion_mlir.ir.size_text import parse_size
from fusion_mlir.ir.sizes import Expr
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import CALL, CONTROL

NAMESPACE = "fusion"
# IRDL gives all operands of a variadic group one type, so it cannot declare a loop. Under a prefix
# of their own, loops and branches pass through MLIR's tools as unregistered operations.
CONTROL_NAMESPACE = "fusion_cf"
MLIR_NAMES = {
    CALL: "func.call",
    **{name: f"{NAMESPACE}.{name}" for name in REAL_PRIMITIVES},
    **{name: f"{CONTROL_NAMESPACE}.{name}" for name in CONTROL},
}
# Attributes of a function's arguments and results, and of the function itself.
INPUT, WEIGHT, OUTPUT = "fusion.input", "fusion.weight", "fusion.output"
WRITES = "fusion.writes"  # On a result that is the final value of the input that it names.
ASSUMED = "fusion.assumed"
LENGTHS, NEEDS = "fusion.lengths", "fusion.needs"  # The fields of a function's `Padding`.
REGIONS = "regions"  # On a loop or a branch: the private functions that are its regions.
MAX_NESTING = 64  # Of brackets, and of calls.
PARSED_TEXT = "<text>"  # The file of an operation that was parsed without a location.

ELEMENT_TYPES: dict[DType, str] = {
    dtypes.BOOL: "i1",
    **{dtype: f"i{8 * dtype.itemsize}" for dtype in dtypes.SIGNED},
    **{dtype: f"ui{8 * dtype.itemsize}" for dtype in dtypes.UNSIGNED},
    dtypes.FLOAT16: "f16",
    dtypes.BFLOAT16: "bf16",
    dtypes.FLOAT32: "f32",
    dtypes.FLOAT64: "f64",
}
_DTYPES = {name: dtype for dtype, name in ELEMENT_TYPES.items()}
_SIZE_BODY = re.compile(r'expr<\s*("[^"]*")\s*>')


def new_context() -> ir.Context:
    context = ir.Context()
    context.allow_unregistered_dialects = True
    context.enable_multithreading(False)  # A thread pool would not survive a fork.
    return context


def element_type(dtype: DType) -> ir.Type:
    return ir.Type.parse(ELEMENT_TYPES[dtype])


def read_dtype(element: ir.Type) -> DType:
    if (dtype := _DTYPES.get(str(element))) is None:
        raise FormatError(f"{element} is not an element type; use one of {', '.join(_DTYPES)}")
    return dtype


def tensor_type(spec: TensorSpec) -> ir.Type:
    """A symbolic size is a `?`, and the encoding names each in turn: `tensor<?x8xf32, ["n"]>`."""
    unknown = ir.ShapedType.get_dynamic_size()
    shape = [size if isinstance(size, int) else unknown for size in spec.shape]
    names = [ir.StringAttr.get(str(size)) for size in spec.shape if isinstance(size, Expr)]
    encoding = ir.ArrayAttr.get(names) if names else None
    return ir.RankedTensorType.get(shape, element_type(spec.dtype), encoding)


def read_spec(tensor: ir.Type) -> TensorSpec:
    if not isinstance(tensor, ir.RankedTensorType):
        raise FormatError(f"{tensor} is not a ranked tensor type")
    names = () if tensor.encoding is None else read_attribute(tensor.encoding)
    if not (
        isinstance(names, tuple)
        and all(isinstance(name, str) for name in names)
        and len(names) == sum(size < 0 for size in tensor.shape)
    ):
        raise FormatError(f'{tensor} must name each `?` once, as in tensor<?x8xf32, ["n"]>')
    symbolic = map(parse_size, names)
    shape = [next(symbolic) if size < 0 else size for size in tensor.shape]
    return TensorSpec(shape, read_dtype(tensor.element_type))


def attribute(value: object) -> ir.Attribute:
    """Each kind of value has a kind of attribute to itself, so that it reads back equal."""
    match value:
        case bool():
            return ir.BoolAttr.get(value)
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
        case str():
            return ir.StringAttr.get(value)
        case tuple():
            return ir.ArrayAttr.get([attribute(item) for item in value])
        case Expr():
            body = f"expr<{ir.StringAttr.get(str(value))}>"
            return ir.OpaqueAttr.get(NAMESPACE, body.encode(), ir.NoneType.get())
        case np.dtype():
            return ir.TypeAttr.get(element_type(value))
        case Literal():
            return _dense(value)
    raise TypeError(f"{value!r} cannot be an attribute")


def read_attribute(found: ir.Attribute) -> Any:
    match found:
        case ir.BoolAttr() | ir.IntegerAttr() | ir.StringAttr():
            return found.value
        case ir.ArrayAttr():
            return tuple(map(read_attribute, found))
        case ir.OpaqueAttr() if found.dialect_namespace == NAMESPACE:
            if body := _SIZE_BODY.fullmatch(found.data.decode()):
                return parse_size(ir.Attribute.parse(body[1]).value)
        case ir.TypeAttr():
            return read_dtype(found.value)
        case ir.DenseElementsAttr() if found.type.rank == 0:
            return _read_literal(found)
    raise FormatError(f"{str(found)[:80]} is not an attribute of this dialect")


def _dense(literal: Literal) -> ir.Attribute:
    tensor = tensor_type(TensorSpec((), literal.dtype))
    if literal.dtype == dtypes.BOOL:
        return ir.DenseElementsAttr.get_splat(tensor, ir.BoolAttr.get(bool(literal.bits)))
    bits = np.array([literal.bits], dtypes.unsigned_like(literal.dtype))
    return ir.DenseElementsAttr.get(bits, type=tensor)


def _read_literal(dense: ir.DenseElementsAttr) -> Literal:
    dtype = read_dtype(dense.type.element_type)
    element = dense.get_splat_value()
    if dtype not in dtypes.FLOATS:
        return Literal(dtype, int(element.value) % (1 << 8 * dtype.itemsize))
    if math.isnan(element.value):  # MLIR prints a NaN as its bits, which a Python float may alter.
        return Literal(dtype, int(str(element).split()[0], 16))
    return Literal.of(element.value, dtype)


def location(location: Location) -> ir.Location:
    """`"np.exp"("model.py":12:0)`: the user's operation, at the user's line."""
    file = location.file.encode(errors="backslashreplace").decode()
    place = ir.Location.file(file, location.line, 0) if file else None
    return ir.Location.name(location.operation, place)


def read_location(found: ir.Location) -> Location:
    """The operation is empty where the location names none, as in hand-written text."""
    operation = ""
    if isinstance(found, ir.NameLoc):
        operation, found = found.name_str, found.child_loc
    if isinstance(found, ir.FileLineColLoc):
        file = PARSED_TEXT if found.filename == "-" else found.filename
        return Location(operation, file, found.start_line)
    return Location(operation)
