"""How a Python object that a region changes is held as values of the graph.

A *kind* is the type that several objects share: what a variable holds in either arm of a branch, or
before and after a step. It splits an object into leaves, which are numbers and arrays, and joins
leaves into such an object again.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.ir import build, control, dtypes, sizes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Value
from fusion_mlir.tensor.tensor import Tensor, as_tensor
from fusion_mlir.tracing import classes, containers, context, numbers
from fusion_mlir.tracing.container_mirrors import BufferedItems
from fusion_mlir.tracing.context import ABSENT, is_a
from fusion_mlir.tracing.control.heap import Items
from fusion_mlir.tracing.control.regions import Unrollable
from fusion_mlir.tracing.python_arithmetic import ANY_BITS, COUNTER_BITS, Number, held_by_float

Kind: TypeAlias = "Fixed | Scalar | Array | Tree | Stack | FullList | Choice"
Leaf: TypeAlias = "Scalar | Array"


@attrs.frozen
class Fixed:
    """The same object whichever way the program goes."""

    value: Any = attrs.field(eq=id)
    leaves: Sequence[Leaf] = ()

    def split(self, _: Any) -> list[Any]:
        return []

    def join(self, _: Iterator[Any]) -> Any:
        return self.value


class _Leaf:
    @property
    def leaves(self) -> Sequence[Any]:
        return [self]

    def split(self, found: Any) -> list[Any]:
        return [found]

    def join(self, leaves: Iterator[Any]) -> Any:
        return next(leaves)


def _tensor(value: Value, **options: Any) -> Tensor:
    return Tensor._of(value, context.current().arrays.device, **options)


@attrs.frozen
class Scalar(_Leaf):
    """A NumPy scalar, or if weak a Python number."""

    dtype: DType
    is_weak: bool
    bits: int = ANY_BITS
    literals: frozenset[Any] | None = None  # All that it can be, if that is known.
    may_be_int: bool = attrs.field(default=False, eq=False)  # Python's, where it is not weak.

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec((), self.dtype)

    def value_of(self, found: Any) -> Value:
        if found is ABSENT:
            return control.unset(self.spec)
        if arguments.weak_type(found):
            number = numbers.in_graph(found)
            is_computed = type(number) is numbers.GraphNumber and number.literals is None
            if is_computed and number.number.is_wide and self.dtype in dtypes.INEXACT:
                return held_by_float(number.value).astype(self.dtype)
            return arguments.cast(number, self.dtype)
        tensor = as_tensor(found)
        return (arguments.array(found) if tensor is None else tensor._value).astype(self.dtype)

    def wrap(self, value: Value) -> Any:
        if self.is_weak:
            return numbers.GraphNumber(Number(value, self.bits), self.literals)
        if self.may_be_int:
            context.current().flow.maybe_python_ints.add(value)
        return _tensor(value)


@attrs.frozen
class Array(_Leaf):
    spec: TensorSpec
    row_major: bool

    def value_of(self, found: Any) -> Value:
        if type(found) is not Tensor:  # Nothing yet, or the zero from which a sum starts.
            return control.unset(self.spec)
        return build.conform(found._value, self.spec.shape)

    def wrap(self, value: Value) -> Tensor:
        return _tensor(value, scalar=False, contiguous=self.row_major)


@attrs.frozen
class Tree:
    """A tuple; or a list, a dict or an instance to which nothing else refers."""

    type: Any
    keys: tuple[Any, ...]
    parts: tuple[Kind, ...]
    is_result: bool = False  # Whether a `return` has given it.

    @functools.cached_property
    def leaves(self) -> Sequence[Leaf]:
        return [leaf for part in self.parts for leaf in part.leaves]

    def split(self, found: Any) -> list[Any]:
        items = [ABSENT] * len(self.parts) if found is ABSENT else parts_of(found).values()
        return [x for part, item in zip(self.parts, items, strict=True) for x in part.split(item)]

    def join(self, leaves: Iterator[Any]) -> Any:
        made = self._made(items := [part.join(leaves) for part in self.parts])
        if self.is_result:
            context.current().flow.rebuilt[id(made)] = made, *items
        return made

    def _made(self, items: list[Any]) -> Any:
        if issubclass(self.type, tuple):
            return tuple.__new__(self.type, items)
        if self.type in (list, dict):
            return items if self.type is list else dict(zip(self.keys, items, strict=True))
        made = object.__new__(self.type)
        classes.stored_attribute(made, "__dict__").update(zip(self.keys, items, strict=True))
        return made


@attrs.frozen
class Stack:
    """The items of a list whose length changes, as buffers of `capacity` rows."""

    item: Kind
    capacity: Size
    is_counted: bool  # Whether the graph carries the length. Otherwise that is `bound`.
    bound: Size | None = attrs.field(eq=False)  # None where nothing bounds the length.

    @functools.cached_property
    def leaves(self) -> Sequence[Leaf]:
        specs = (TensorSpec((self.capacity, *x.spec.shape), x.spec.dtype) for x in self.item.leaves)
        count = [Scalar(dtypes.INT64, True, COUNTER_BITS)] * self.is_counted
        return [*count, *(Array(spec, row_major=True) for spec in specs)]

    def split(self, found: Items | BufferedItems) -> list[Any]:
        if isinstance(found, BufferedItems):
            length, buffers = found.length, converted(found, self.item).buffers
        else:
            length, rows = len(found), [self.item.split(item) for item in found]
            buffers = [
                _stacked(x, [row[n] for row in rows]) for n, x in enumerate(self.item.leaves)
            ]
        return [length] * self.is_counted + [padded(each, self.capacity) for each in buffers]

    def join(self, leaves: Iterator[Any]) -> BufferedItems:
        count = next(leaves) if self.is_counted else self.bound
        return BufferedItems(
            count, self.bound, self.item, [next(leaves) for _ in self.item.leaves], self.capacity
        )


@attrs.frozen
class FullList:
    """A list that a counted loop has filled, as an item of another or as a variable's new value."""

    stack: Stack

    @property
    def leaves(self) -> Sequence[Leaf]:
        return self.stack.leaves

    def split(self, found: Any) -> list[Any]:
        if found is ABSENT:
            return [ABSENT] * len(self.leaves)
        return self.stack.split(containers.mirror_of(found).buffered)

    def join(self, leaves: Iterator[Any]) -> Any:
        made = containers.local_list([])
        containers.mirror_of(made).buffered = self.stack.join(leaves)
        return made


@attrs.frozen(eq=False)
class OneOf(context.StandIn):
    """`None` or a string, if `code` is that of one; else, where it is 0, `other`."""

    code: Any
    codes: dict[str | None, int]
    other: Any


@attrs.frozen
class Choice:
    labels: frozenset[str | None]
    other: Kind

    @functools.cached_property
    def leaves(self) -> Sequence[Leaf]:
        return [Scalar(dtypes.INT64, True, COUNTER_BITS), *self.other.leaves]

    def split(self, found: Any) -> list[Any]:
        code = found.code if type(found) is OneOf else _code(found) if is_label(found) else 0
        return [code, *self.other.split(other_of(found))]

    def join(self, leaves: Iterator[Any]) -> OneOf:
        return OneOf(next(leaves), {x: _code(x) for x in self.labels}, self.other.join(leaves))


def is_label(found: Any) -> bool:
    return found is None or type(found) is str


def _code(label: str | None) -> int:
    codes = context.current().flow.labels
    return codes.setdefault(label, len(codes) + 1)


def other_of(found: Any) -> Any:
    return found.other if type(found) is OneOf else ABSENT if is_label(found) else found


def derived(value: Value, *sources: Any) -> Tensor:
    """An array that stands for the arrays among `sources`, and so is lost if one is written."""
    tensor = _tensor(value, scalar=False)
    arrays = (each._storage for each in sources if type(each) is Tensor and not each._scalar)
    tensor._storage.pair_with({twin for each in arrays for twin in (each, *each.twins)})
    return tensor


def _stacked(leaf: Leaf, found: Sequence[Any]) -> Tensor:
    rows = [leaf.value_of(each).reshape((1, *leaf.spec.shape)) for each in found]
    empty = TensorSpec((0, *leaf.spec.shape), leaf.spec.dtype)
    return derived(build.concat(rows, 0) if rows else control.unset(empty), *found)


def padded(buffer: Tensor, capacity: Size) -> Tensor:
    value = buffer._value
    if value.shape[0] == capacity:
        return buffer
    shape, none = (capacity, *value.shape[1:]), [0] * value.ndim
    rows = build.narrow(value, 0, 0, sizes.minimum(value.shape[0], capacity))
    blank = control.unset(TensorSpec(shape, value.dtype))
    return derived(blank if 0 in rows.shape else build.update_slice(blank, rows, none), buffer)


def converted(buffered: BufferedItems, item: Kind) -> BufferedItems:
    """The same items, in a kind that covers their own."""
    if buffered.item == item:
        return buffered
    if [x.spec.shape for x in buffered.item.leaves] != [x.spec.shape for x in item.leaves]:
        raise Unrollable("it appends items of different forms to a list")
    pairs = zip(buffered.buffers, item.leaves, strict=True)
    buffers = [derived(buffer._value.astype(leaf.spec.dtype), buffer) for buffer, leaf in pairs]
    return attrs.evolve(buffered, item=item, buffers=buffers)


def example_of(kind: Kind) -> Any:
    return kind.join(leaf.wrap(Value(leaf.spec)) for leaf in kind.leaves)


def parts_of(found: Any) -> dict[Any, Any]:
    context.load_all(found)
    if is_a(found, tuple | list):
        return dict(enumerate((tuple if is_a(found, tuple) else list).__iter__(found)))
    return dict(found if is_a(found, dict) else classes.stored_attribute(found, "__dict__"))


def is_number(found: Any) -> bool:
    if type(found) is Tensor:
        return found._scalar
    if type(found) is numbers.Deferred:
        return found.is_in_graph
    is_numpy = is_a(found, np.generic) and found.dtype in dtypes.SUPPORTED
    return is_numpy or is_a(found, numbers.Traced) or type(found) in (bool, *numbers.KINDS)
