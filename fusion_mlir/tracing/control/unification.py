"""Finds the kind that several objects share, or says why they have none."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.ir import bounds, dtypes, sizes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.tensor.masked import Masked
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import classes, containers, context, numbers, opaque
from fusion_mlir.tracing.apparent_types import apparent_type
from fusion_mlir.tracing.container_mirrors import BufferedItems
from fusion_mlir.tracing.context import ABSENT, is_a
from fusion_mlir.tracing.control.heap import Items
from fusion_mlir.tracing.control.jumps import RESULT
from fusion_mlir.tracing.control.kinds import (
    Array,
    Choice,
    Fixed,
    FullList,
    Kind,
    OneOf,
    Scalar,
    Stack,
    Tree,
    example_of,
    is_label,
    is_number,
    other_of,
    parts_of,
)
from fusion_mlir.tracing.control.narrow_integers import is_narrow
from fusion_mlir.tracing.control.regions import Unrollable
from fusion_mlir.tracing.python_arithmetic import ANY_BITS, COUNTER_BITS

_MAX_STACKED = 256  # The items that a list may hold before a region appends to it.


class MayChoose(str):
    """The name of a variable that may hold a `OneOf`, as the code that reads it expects one."""

    __slots__ = ()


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
        if type(name) is MayChoose and any(is_label(x) or type(x) is OneOf for x in present):
            return self._choice_kind(found)
        if all(map(is_number, present)):
            return _scalar_kind(present)
        if any(type(each) is Tensor for each in present):
            return self._array_kind(present)
        if all(isinstance(each, Items | BufferedItems) for each in present):
            lengths = {len(each) if isinstance(each, Items) else -1 for each in present}
            if len(lengths) > 1 or -1 in lengths:
                return self._stack_kind(present)
        if all(containers.is_buffered(each) and self.may_copy(each) for each in present):
            stack = self._stack_kind([containers.mirror_of(each).buffered for each in present])
            if not stack.is_counted and stack.bound == stack.capacity:
                self.copied += {id(each): each for each in present}.values()
                return FullList(stack)
        return self._tree_kind(found, present, is_general, name if name == RESULT else None)

    def _choice_kind(self, found: Sequence[Any]) -> Choice:
        if not _is_immutable(other := self.kind(list(map(other_of, found)))):
            raise _differing([each for each in found if each is not ABSENT])
        merged = (label for each in found if type(each) is OneOf for label in each.codes)
        return Choice(frozenset([*filter(is_label, found), *merged]), other)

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
            raise Unrollable("it changes the length of a deque, or of a list made elsewhere")
        buffered = [each for each in found if isinstance(each, BufferedItems)]
        items = [*(x for each in listed for x in each), *(example_of(x.item) for x in buffered)]
        counts = {*map(len, listed), *(id(x) if x.is_counted else x.count for x in buffered)}
        bounds = [*map(len, listed), *(x.bound for x in buffered)]
        capacity = functools.reduce(
            sizes.maximum, [*map(len, listed), *(x.capacity for x in buffered)]
        )
        bound = None if None in bounds else functools.reduce(sizes.maximum, bounds)
        is_counted = len(counts) > 1 or any(x.is_counted for x in buffered)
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
            is_result=name is not None,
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
        return f"an array {each._spec}" if is_array else apparent_type(each).__name__

    def has_open_length(each: Any) -> bool:
        return type(each) is Masked or (
            type(each) is Tensor and bool(bounds.from_data(*each._spec.shape))
        )

    if any(map(has_open_length, found)):
        return Unrollable("a value has a length that varies with the data (a mask would not)")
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


def _is_immutable(kind: Kind) -> bool:
    """Whether nothing in it can change, but for the elements of arrays."""
    if isinstance(kind, Tree):
        return kind.type is tuple and all(map(_is_immutable, kind.parts))
    if isinstance(kind, Fixed):
        return kind.value is ABSENT or type(kind.value) is Tensor or opaque.is_constant(kind.value)
    return isinstance(kind, Scalar | Array)
