"""Operations and the SSA values between them: the one node type, from recording to lowering.

A value refers to its defining operation, and an operation to its operands. References to results
are weak, so an unreferenced value is freed at once, with the operations that only it needs.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs
import numpy as np

from fusion_mlir.errors import ArgumentError, DTypeError, ShapeError
from fusion_mlir.ir import dtypes, guards, locations
from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.dtypes import DType, Literal, Number
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.primitives import PRIMITIVES, Family
from fusion_mlir.ir.sizes import Expr, LoopIndex, Shape, Size, Symbol, product
from fusion_mlir.ir.specs import TensorSpec

if TYPE_CHECKING:
    from fusion_mlir.ir.graph import Graph

Operand: TypeAlias = "Value | Number | complex | Expr"

next_serial = itertools.count().__next__

# The operations that are not primitives. The region of a call is the callee, such as a fused
# kernel; `control` describes the others.
CALL = "call"
CONTROL = FOR, WHILE, IF, BIND_SIZE = "for", "while", "if", "bind_size"
REGION_NAMES = {FOR: ["step"], WHILE: ["step"], IF: ["then", "else"], BIND_SIZE: ["sized"]}


@attrs.define(eq=False, repr=False, weakref_slot=False)
class Operation:
    """A primitive, a call, a loop or a branch. It is immutable, so graphs may share it."""

    name: str
    inputs: tuple[Value, ...]
    result_types: tuple[TensorSpec, ...]
    attributes: Attributes
    location: Location
    regions: tuple[Graph, ...] = ()
    serial: int = attrs.field(factory=next_serial, init=False)  # Gives the program order.
    _outputs: Sequence[weakref.ref[Value]] = attrs.field(default=(), init=False)

    @property
    def outputs(self) -> tuple[Value, ...]:
        """The results. One that has been garbage collected is recreated."""
        held = self._outputs
        if len(held) == 1 and (only := held[0]()) is not None:
            return (only,)
        values = []
        for index, spec in enumerate(self.result_types):
            value = held[index]() if held else None
            values.append(Value(spec, self, index) if value is None else value)
        self._outputs = tuple(map(weakref.ref, values))
        return tuple(values)

    @property
    def family(self) -> Family | None:
        """None for a call, a loop or a branch."""
        return None if self.regions else PRIMITIVES[self.name].family

    @property
    def is_control(self) -> bool:
        return self.name in CONTROL

    @property
    def index(self) -> LoopIndex | None:
        """The symbol that it defines for its region."""
        given = self.attributes
        return LoopIndex(given["index"], count=given["count"]) if "index" in given else None

    @property
    def symbols(self) -> frozenset[Symbol]:
        """The symbolic sizes that its attributes and regions take from outside."""
        if not self.regions:
            return self.attributes.symbols
        inner = frozenset[Symbol]().union(*(region.symbols for region in self.regions))
        return self.attributes.symbols | inner.difference([self.index])

    def with_inputs(self, inputs: tuple[Value, ...]) -> Operation:
        return Operation(
            self.name, inputs, self.result_types, self.attributes, self.location, self.regions
        )

    def adopt(self, value: Value) -> None:
        """Becomes the defining operation of `value`, in place of one that computes the same."""
        outputs = list(self.outputs)
        outputs[value.index], value.defining_op = value, self
        self._outputs = tuple(map(weakref.ref, outputs))

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.name, self.inputs, self.result_types, self.attributes, self.location
        return Operation, (*fields, self.regions)

    def __repr__(self) -> str:
        arguments = [str(value.spec) for value in self.inputs]
        arguments += [f"{name}={value}" for name, value in self.attributes.items()]
        return f"<{self.name}({', '.join(arguments)}) -> {', '.join(map(str, self.result_types))}>"


@attrs.define(eq=False, repr=False)
class Value:
    """An SSA value: result `index` of `defining_op`, a block argument, or a leaf with `data`.

    Its operators record the primitives of the same meaning: they broadcast and never promote, and
    `/` truncates integers. `==` is identity; compare elements with `equals`.
    """

    spec: TensorSpec
    defining_op: Operation | None = None
    index: int = 0
    data: Any = None

    __array_ufunc__ = None  # Makes NumPy's scalars defer to the reflected operators.

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    @property
    def size(self) -> Size:
        return self.spec.size

    @property
    def is_complex(self) -> bool:
        return self.spec.dtype.kind == "c"

    @property
    def real(self) -> Value:
        """As NumPy's. With `imag`, `conj` and `abs`, one formula serves real and complex values."""
        return self._part(0) if self.is_complex else self

    @property
    def imag(self) -> Value:
        if self.is_complex:
            return self._part(1)
        return constant(0, self.dtype).broadcast_to(self.shape)

    def _part(self, number: int) -> Value:
        starts, steps = (*[0] * self.ndim, number), (1,) * (self.ndim + 1)
        parts = record("as_real", self)
        part = record("slice", parts, starts=starts, shape=(*self.shape, 1), steps=steps)
        return part.reshape(self.shape)

    def conj(self) -> Value:
        return from_parts(self.real, -self.imag) if self.is_complex else self

    def astype(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else record("cast", self, dtype=dtype)

    def bitcast(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else record("bitcast", self, dtype=dtype)

    def reshape(self, shape: Sequence[Size]) -> Value:
        shape = tuple(shape)
        if shape == self.shape:
            return self
        if guards.scope_for(*shape, *self.shape) and (count := product(shape)) != self.size:
            guards.require(self.size, "==", count, f"cannot reshape {self.shape} into {shape}")
            return self.reshape([self.size]).broadcast_to([count]).reshape(shape)
        return record("reshape", self, shape=shape)

    def permute(self, axes: Sequence[int]) -> Value:
        axes = tuple(axes)
        return self if axes == tuple(range(self.ndim)) else record("permute", self, axes=axes)

    def broadcast_to(self, shape: Sequence[Size]) -> Value:
        """As NumPy's. A symbolic size that is not known to match is required to."""
        shape = tuple(shape)
        if shape == self.shape:
            return self
        if len(shape) < self.ndim:
            raise ShapeError(f"cannot broadcast {self.shape} to {shape}")
        aligned = self.reshape((1,) * (len(shape) - self.ndim) + self.shape)
        if scope := guards.scope_for(*shape, *self.shape):
            for axis, (old, new) in enumerate(zip(aligned.shape, shape, strict=True)):
                if old not in (1, new) and guards.scope_for(old, new):
                    aligned = scope.stretched(aligned, axis, new)
        return aligned if aligned.shape == shape else record("broadcast", aligned, shape=shape)

    def __neg__(self) -> Value:
        return record("neg", self)

    def __abs__(self) -> Value:
        return record("hypot", self.real, self.imag) if self.is_complex else record("abs", self)

    def __invert__(self) -> Value:
        return record("not", self)

    def __bool__(self) -> bool:
        raise DTypeError("a recorded value has no truth value yet")

    def __reduce__(self) -> tuple[Any, ...]:
        if self.defining_op is None:
            return Value, (self.spec, None, 0, self.data)
        return _output, (self.defining_op, self.index)

    def __repr__(self) -> str:
        return f"Value({self.spec})"

    def __add__(self, other: Operand) -> Value:
        return elementwise("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return elementwise("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return elementwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return elementwise("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return elementwise("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return elementwise("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return elementwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return elementwise("div", other, self)

    def __and__(self, other: Operand) -> Value:
        return elementwise("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return elementwise("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return elementwise("xor", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return elementwise("shl", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return elementwise("shr", self, other)

    def __lt__(self, other: Operand) -> Value:
        return elementwise("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return elementwise("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return elementwise("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return elementwise("le", other, self)

    def equals(self, other: Operand) -> Value:
        return elementwise("eq", self, other)

    def differs(self, other: Operand) -> Value:
        return elementwise("ne", self, other)


def _output(op: Operation, index: int) -> Value:
    return op.outputs[index]


def new_operation(
    name: str, inputs: tuple[Value, ...], attributes: dict[str, Any], location: Location
) -> Operation:
    """One verified use of a primitive, with the types of its results inferred."""
    operands = tuple([value.spec for value in inputs])
    try:
        cached = _infer_cached(name, operands, *attributes.items())
    except TypeError:  # An unhashable attribute, for which `infer` raises a clear error.
        cached = None
    held, results = cached or _infer(name, operands, attributes)
    return Operation(name, inputs, results, held, location)


def record_all(name: str, /, *inputs: Value, **attributes: Any) -> tuple[Value, ...]:
    """The results of a new operation, which is at the user's current line."""
    return new_operation(name, inputs, attributes, locations.current(name)).outputs


def record(name: str, /, *inputs: Value, **attributes: Any) -> Value:
    """`record_all`, for a primitive with one result."""
    [result] = record_all(name, *inputs, **attributes)
    return result


def _infer(
    name: str, operands: tuple[TensorSpec, ...], attributes: dict[str, Any]
) -> tuple[Attributes, tuple[TensorSpec, ...]]:
    if name not in PRIMITIVES:
        raise ArgumentError(f"{name!r} is not a primitive; ir/primitives.py lists them")
    return Attributes(attributes), tuple(PRIMITIVES[name].infer(operands, attributes))


@functools.lru_cache(4096)
def _infer_cached(
    name: str, operands: tuple[TensorSpec, ...], *attributes: tuple[str, Any]
) -> tuple[Attributes, tuple[TensorSpec, ...]] | None:
    """Memoised type inference. None where it could add guards, which a cache hit would lose."""
    groups = [*(spec.shape for spec in operands), *(value for _, value in attributes)]
    items = (item for group in groups for item in (group if type(group) is tuple else [group]))
    if attributes and any(type(item) is Expr for item in items):
        return None
    return _infer(name, operands, dict(attributes))


def from_parts(re: Value, im: Value) -> Value:
    """The complex value with these parts, which broadcast."""
    shape = broadcast_shapes(re.shape, im.shape)
    parts = (part.broadcast_to(shape).reshape((*shape, 1)) for part in (re, im))
    return record("as_complex", record("concat", *parts, axis=len(shape)))


def constant(number: Number | complex | Expr, dtype: DType) -> Value:
    """A number, or a symbolic size, as a value of rank 0."""
    if isinstance(number, Expr):
        return record("size", value=number).astype(dtype)
    if isinstance(number, complex | np.complexfloating):
        if dtype == dtypes.BOOL:
            return constant(bool(number), dtype)
        if dtype.kind != "c":
            raise DTypeError(f"{dtype} cannot hold the complex number {number}")
        part = dtypes.real_of(dtype)
        return from_parts(constant(number.real, part), constant(number.imag, part))
    if dtype.kind == "c":
        return constant(number, dtypes.real_of(dtype)).astype(dtype)
    # Most operations are constants, whose type needs no inference.
    held, spec = Attributes({"value": Literal.of(number, dtype)}), _scalar_spec(dtype)
    return Operation("constant", (), (spec,), held, locations.current("constant")).outputs[0]


@functools.cache
def _scalar_spec(dtype: DType) -> TensorSpec:
    return TensorSpec((), dtype)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule. A symbolic size is never taken to be 1."""
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size in (1, result[axis]):
                continue
            if result[axis] != 1 and (scope := guards.scope_for(size, result[axis])):
                result[axis] = scope.common_size(result[axis], size)
                continue
            if result[axis] != 1:
                listed = " and ".join(map(str, shapes))
                guards.require(size, "==", result[axis], f"shapes {listed} do not broadcast")
            if result[axis] == 1 or isinstance(size, int):
                result[axis] = size
    return tuple(result)


def elementwise(name: str, *operands: Operand) -> Value:
    """Records an element-wise primitive, with broadcasting. Numbers take the tensors' dtype."""
    skipped = int(name == "select")
    dtype = next((x.dtype for x in operands[skipped:] if isinstance(x, Value)), None)
    if dtype is None:
        raise DTypeError(f"{name} needs a tensor to take its dtype from")
    values = [
        x if isinstance(x, Value) else constant(x, dtypes.BOOL if position < skipped else dtype)
        for position, x in enumerate(operands)
    ]
    shapes = {value.spec.shape for value in values} - {()}
    shape = shapes.pop() if len(shapes) == 1 else broadcast_shapes(*[v.shape for v in values])
    return record(name, *[value.broadcast_to(shape) for value in values])
