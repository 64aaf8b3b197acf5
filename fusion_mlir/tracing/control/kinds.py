"""How a Python object that a region changes is held as values of the graph.

A *kind* is the type that several objects share: what a variable holds in either arm of a branch, or
before and after a step. It splits an object into leaves, which are numbers and arrays, and joins
leaves into such an object again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.ir import bounds, build, control, dtypes, sizes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Value
from fusion_mlir.tensor.tensor import Tensor, as_tensor, public_size
from fusion_mlir.tracing import classes, containers, context, library, numbers, opaque
from fusion_mlir.tracing.containers import Run
from fusion_mlir.tracing.context import ABSENT, is_a
from fusion_mlir.tracing.control.heap import Items
from fusion_mlir.tracing.control.jumps import RESULT
from fusion_mlir.tracing.control.narrow_integers import is_narrow
from fusion_mlir.tracing.control.regions import Unrollable
from fusion_mlir.tracing.python_arithmetic import ANY_BITS, COUNTER_BITS, Number

Kind: TypeAlias = "Fixed | Scalar | Array | Tree | Stack | FullList | Choice"
Leaf: TypeAlias = "Scalar | Array"

_MAX_STACKED = 256  # The items that a list may hold before a region appends to it.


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
            return arguments.cast(numbers.in_graph(found), self.dtype)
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

    @functools.cached_property
    def leaves(self) -> Sequence[Leaf]:
        return [leaf for part in self.parts for leaf in part.leaves]

    def split(self, found: Any) -> list[Any]:
        items = [ABSENT] * len(self.parts) if found is ABSENT else parts_of(found).values()
        return [x for part, item in zip(self.parts, items, strict=True) for x in part.split(item)]

    def join(self, leaves: Iterator[Any]) -> Any:
        items = [part.join(leaves) for part in self.parts]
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

    def split(self, found: Items | Run) -> list[Any]:
        if isinstance(found, Run):
            count, buffers = found.count, converted(found, self.item).buffers
        else:
            count, rows = len(found), [self.item.split(item) for item in found]
            buffers = [
                _stacked(x, [row[n] for row in rows]) for n, x in enumerate(self.item.leaves)
            ]
        length = count if isinstance(count, numbers.GraphNumber) else public_size(count)
        return [length] * self.is_counted + [padded(each, self.capacity) for each in buffers]

    def join(self, leaves: Iterator[Any]) -> Run:
        count = next(leaves) if self.is_counted else self.bound
        return Run(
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
        return self.stack.split(containers.mirror_of(found).run)

    def join(self, leaves: Iterator[Any]) -> Any:
        made = containers.local_list([])
        containers.mirror_of(made).run = self.stack.join(leaves)
        return made


@attrs.frozen(eq=False)
class OneOf(context.StandIn):
    """`None` or a string, if `code` is that of one; else, where it is 0, `other`."""

    code: Any
    codes: dict[str | None, int]
    other: Any


class MayChoose(str):
    """The name of a variable that may hold a `OneOf`, as the code that reads it expects one."""

    __slots__ = ()


@attrs.frozen
class Choice:
    labels: frozenset[str | None]
    other: Kind

    @functools.cached_property
    def leaves(self) -> Sequence[Leaf]:
        return [Scalar(dtypes.INT64, True, COUNTER_BITS), *self.other.leaves]

    def split(self, found: Any) -> list[Any]:
        code = found.code if type(found) is OneOf else _code(found) if _is_label(found) else 0
        return [code, *self.other.split(_other(found))]

    def join(self, leaves: Iterator[Any]) -> OneOf:
        return OneOf(next(leaves), {x: _code(x) for x in self.labels}, self.other.join(leaves))


def _is_label(found: Any) -> bool:
    return found is None or type(found) is str


def _code(label: str | None) -> int:
    codes = context.current().flow.labels
    return codes.setdefault(label, len(codes) + 1)


def _other(found: Any) -> Any:
    return found.other if type(found) is OneOf else ABSENT if _is_label(found) else found


def _is_immutable(kind: Kind) -> bool:
    """Whether nothing in it can change, but for the elements of arrays."""
    if isinstance(kind, Tree):
        return kind.type is tuple and all(map(_is_immutable, kind.parts))
    if isinstance(kind, Fixed):
        return kind.value is ABSENT or type(kind.value) is Tensor or opaque.is_constant(kind.value)
    return isinstance(kind, Scalar | Array)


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


def converted(run: Run, item: Kind) -> Run:
    """The run with items of a kind that covers its own."""
    if run.item == item:
        return run
    if [x.spec.shape for x in run.item.leaves] != [x.spec.shape for x in item.leaves]:
        raise Unrollable("it appends items of different forms to a list")
    pairs = zip(run.buffers, item.leaves, strict=True)
    buffers = [derived(buffer._value.astype(leaf.spec.dtype), buffer) for buffer, leaf in pairs]
    return attrs.evolve(run, item=item, buffers=buffers)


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


def _is_equal_constant(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if type(first) is numbers.TracedSize:
        return bool(first.expr == second.expr)
    return opaque.is_constant(first) and repr(first) == repr(second)


@attrs.define
class Unifier:
    """Finds the kind of several objects. `copied` gains the containers that it would rebuild."""

    may_copy: Callable[[Any], bool]
    may_broadcast: bool = False
    copied: list[Any] = attrs.Factory(list)

    def kind(
        self, found: Sequence[Any], *, is_general: bool = False, name: str | None = None
    ) -> Kind:
        """With `is_general`, equal numbers are not taken for a constant. `name` holds them."""
        present = [each for each in found if each is not ABSENT]
        first, is_everywhere = next(iter(present), ABSENT), len(present) == len(found)
        if all(each is first or _is_equal_constant(first, each) for each in present):
            is_lasting = opaque.is_constant(first) or id(first) in context.current().origins
            if is_general:
                is_lasting &= not (is_number(first) or is_a(first, Tensor | tuple))
            if is_lasting or not present or (is_everywhere and not is_general):
                return Fixed(first)
        if type(name) is MayChoose and any(_is_label(x) or type(x) is OneOf for x in present):
            return self._choice_kind(found)
        if all(map(is_number, present)):
            return _scalar_kind(present)
        if any(type(each) is Tensor for each in present):
            return self._array_kind(present)
        if all(isinstance(each, Items | Run) for each in present):
            lengths = {len(each) if isinstance(each, Items) else -1 for each in present}
            if len(lengths) > 1 or -1 in lengths:
                return self._stack_kind(present)
        if all(containers.has_run(each) and self.may_copy(each) for each in present):
            stack = self._stack_kind([containers.mirror_of(each).run for each in present])
            if not stack.is_counted and stack.bound == stack.capacity:
                self.copied += {id(each): each for each in present}.values()
                return FullList(stack)
        is_result = name == RESULT and all(type(each) is tuple for each in present)
        return self._tree_kind(found, present, is_general, name if is_result else None)

    def _choice_kind(self, found: Sequence[Any]) -> Choice:
        if not _is_immutable(other := self.kind(list(map(_other, found)))):
            raise _differing([each for each in found if each is not ABSENT])
        merged = (label for each in found if type(each) is OneOf for label in each.codes)
        return Choice(frozenset([*filter(_is_label, found), *merged]), other)

    def _array_kind(self, found: Sequence[Any]) -> Array:
        arrays = [each for each in found if type(each) is Tensor and not each._scalar]
        others = (each for each in found if type(each) is not Tensor or each._scalar)
        is_zero = (self.may_broadcast and _literals(x) == {0} for x in others)
        if not arrays or not all(is_zero):
            raise _differing(found)
        spec = arrays[0]._spec
        for each in arrays:
            pairs = zip(each._spec.shape, spec.shape, strict=False)
            if (each.dtype, each.ndim) != (spec.dtype, spec.ndim) or not all(
                map(_may_equal, pairs)
            ):
                raise _differing(found)
        return Array(spec, all(each._storage.row_major and not each._chain for each in arrays))

    def _stack_kind(self, found: Sequence[Any]) -> Stack:
        listed = [each for each in found if isinstance(each, Items)]
        if not all(each.can_grow and len(each) <= _MAX_STACKED for each in listed):
            raise Unrollable("it changes the length of a list that was made elsewhere")
        runs = [each for each in found if isinstance(each, Run)]
        items = [*(x for each in listed for x in each), *(example_of(run.item) for run in runs)]
        counts = {*map(len, listed), *(id(x) if x.is_counted else x.count for x in runs)}
        bounds = [*map(len, listed), *(run.bound for run in runs)]
        capacity = functools.reduce(sizes.maximum, [*map(len, listed), *(x.capacity for x in runs)])
        bound = None if None in bounds else functools.reduce(sizes.maximum, bounds)
        is_counted = len(counts) > 1 or any(run.is_counted for run in runs)
        return Stack(self.item_kind(items), capacity, is_counted, bound)

    def item_kind(self, items: Sequence[Any]) -> Kind:
        return _without_literals(self.kind(items, is_general=True))

    def _tree_kind(
        self, found: Sequence[Any], present: Sequence[Any], is_general: bool, name: str | None
    ) -> Tree:
        kinds = {
            x if (x := containers.real_type(each)) in (list, dict) else type(each)
            for each in present
        }
        kind = kinds.pop()
        is_plain = classes.builtin_base(kind) is object and not classes.slots(kind)
        is_instance = is_plain and bool(
            context.mirrors_of(kind) or context.current().has_made(kind)
        )
        if kinds or not (issubclass(kind, tuple) or kind in (list, dict) or is_instance):
            raise _differing(present)
        if not issubclass(kind, tuple):
            if not all(map(self.may_copy, present)):
                raise Unrollable(f"which {kind.__name__} a name refers to depends on the data")
            self.copied += {id(each): each for each in present}.values()
        parts = {id(each): parts_of(each) for each in present}
        if len(keys := {tuple(each) for each in parts.values()}) > 1:
            raise Unrollable(f"a {kind.__name__} has other keys or another length")
        names = keys.pop()
        columns = ([x if x is ABSENT else parts[id(x)][key] for x in found] for key in names)
        return Tree(
            kind,
            names,
            tuple(self.kind(each, is_general=is_general, name=name) for each in columns),
        )


def _literals(found: Any) -> Any:
    if type(found) is numbers.GraphNumber:
        return found.literals
    return {found} if type(found) in (bool, *numbers.KINDS) else None


def _may_equal(pair: tuple[Size, Size]) -> bool:
    """Symbolic sizes become a guard. Those from data cannot, and may well differ."""
    if bounds.from_data(*pair):
        return pair[0] == pair[1]
    return not (sizes.is_less(*pair) or sizes.is_less(*pair[::-1]))


def _without_literals(kind: Kind) -> Kind:
    if isinstance(kind, Tree):
        return attrs.evolve(kind, parts=tuple(map(_without_literals, kind.parts)))
    return attrs.evolve(kind, literals=None) if isinstance(kind, Scalar) else kind


def _differing(found: Sequence[Any]) -> Unrollable:
    def described(each: Any) -> str:
        is_array = type(each) is Tensor and not each._scalar
        return f"an array {each._spec}" if is_array else library.apparent_type(each).__name__

    kinds = list(dict.fromkeys(map(described, found)))
    if len(kinds) == 1:
        return Unrollable(f"it changes a {kinds[0]}, which is neither a number nor an array")
    return Unrollable(f"a value is either {' or '.join(kinds)}")


def may_be_int(found: Any) -> bool:
    return type(found) is Tensor and found._value in context.current().flow.maybe_python_ints


def _scalar_kind(found: Sequence[Any]) -> Scalar:
    """Python's numbers take the dtype of NumPy's, if that holds them; else the wider one."""
    weak = [numbers.in_graph(each) for each in found if arguments.weak_type(each)]
    strong = {each.dtype for each in found if not arguments.weak_type(each)}
    widened = context.current().flow.widened
    strong -= {narrow for narrow, wide in widened if wide in strong and wide != narrow}
    if len(strong) > 1:
        raise _differing(found)
    literals = list(map(_literals, weak))
    types = [np.dtype(arguments.weak_type(each)) for each in weak]
    if strong:
        [dtype] = strong
        pairs = zip(types, literals, strict=True)
        wider = (kind for kind, known in pairs if known is None or not _all_fit(known, dtype))
        widened.add((dtype, wide := np.result_type(dtype, *wider)))
        is_mixed = is_narrow(wide) and (bool(weak) or any(map(may_be_int, found)))
        return Scalar(wide, is_weak=False, may_be_int=is_mixed)
    bits = max(map(numbers.bits_of, weak))
    known = None if None in literals else frozenset[Any]().union(*filter(None, literals))
    return Scalar(
        np.result_type(*types), True, COUNTER_BITS if bits <= COUNTER_BITS else ANY_BITS, known
    )


def _all_fit(literals: Any, dtype: DType) -> bool:
    def fits(x: Any) -> bool:
        if type(x) is complex and dtype not in dtypes.COMPLEX:
            return False
        if dtype not in dtypes.INEXACT:
            return (
                type(x) is not float
                and dtypes.lowest(dtype) <= x <= dtypes.highest(dtype)
                and (dtype != dtypes.BOOL or type(x) is bool)
            )
        with np.errstate(all="ignore"):
            return bool(x != x or complex(dtype.type(x)) == x)

    return all(map(fits, literals))
