"""NumPy's views over immutable values: a shared cell, and a chain of links from it to each view.

A read replays the chain on the cell's value. A write inverts it, and gives the cell a new value.
"""

from __future__ import annotations

import operator
import threading
import typing
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from fusion_mlir.errors import TraceError
from fusion_mlir.frontends.numpy.indexing import overwritten
from fusion_mlir.ir import build, guards, sizes
from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.primitives import VIEWS
from fusion_mlir.ir.sizes import Shape, Size
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Operation, Value, next_serial, record
from fusion_mlir.runtime.device import Array
from fusion_mlir.tensor import traced
from fusion_mlir.tensor.stream import Cell

Chain: TypeAlias = tuple["Link", ...]
Equality: TypeAlias = Callable[[Size, Size], bool]

_LINKS = (*VIEWS, "bitcast", "gather", "as_real", "as_complex")
# Their elements overlap, so a view through one cannot be written.
_OVERLAPPING = ("broadcast", "window")


@attrs.frozen
class Link:
    """A recorded view primitive, without its source operand."""

    name: str
    attributes: Attributes
    spec: TensorSpec
    others: tuple[Value, ...]
    location: Location = attrs.field(eq=False)

    def apply(self, x: Value) -> Value:
        op = Operation(self.name, (x, *self.others), (self.spec,), self.attributes, self.location)
        return op.outputs[0]

    def invert(self, x: Value, view: Value) -> Value:
        """`x`, once this view of it holds `view`."""
        given = self.attributes
        if self.name == "slice":
            return overwritten(x, view, given["starts"], given["steps"])
        if self.name == "permute":
            return view.permute([given["axes"].index(axis) for axis in range(x.ndim)])
        if self.name == "gather":
            [indices] = self.others
            return build.scatter(
                x, indices, view, given["axis"], "assign", checked=given["checked"]
            )
        if self.name in ("as_real", "as_complex"):
            return record("as_real" if view.is_complex else "as_complex", view)
        return view.reshape(x.shape).bitcast(x.dtype)


class MayAliasSet:
    """Arrays that NumPy may or may not keep in the same memory, depending on its layout."""

    __slots__ = ("writes",)

    def __init__(self) -> None:
        self.writes = 0


class LostArray(TraceError):
    """`value` comes from the loop or the branch that has made it unknown what the array holds."""

    def __init__(self, message: str, value: Value | None = None) -> None:
        super().__init__(message)
        self.value = value


class Storage:
    """What an array and its views share."""

    __slots__ = (
        "__weakref__",
        "_may_alias",
        "_writes_seen",
        "born",
        "cell",
        "is_lost",
        "joined",
        "lock",
        "row_major",
        "twins",
    )

    def __init__(self, cell: Cell, row_major: bool) -> None:
        self.cell = cell
        self.lock = threading.RLock()  # Held from reading the value to writing the next.
        # Whether NumPy is known to lay the array out contiguously, in rows.
        self.row_major = row_major
        self._may_alias: MayAliasSet | None = None
        self._writes_seen = 0
        self.born = next_serial()  # A loop carries the arrays that are older than it.
        # The arrays that it may be, as a traced condition decides. A write to one loses this.
        self.twins: Collection[Storage] = ()
        self.is_lost = False
        self.joined: Value | None = None  # The result of control flow that made it a twin.

    def pair_with(self, others: Collection[Storage]) -> None:
        self.joined = self.cell.value
        for other in others:
            other.twins = weakref.WeakSet([*other.twins, self])
        self.twins = weakref.WeakSet([*self.twins, *others])

    @property
    def is_stale(self) -> bool:
        """Whether an array that may share its memory has been written."""
        return self._may_alias is not None and self._may_alias.writes != self._writes_seen

    def read(self) -> Value:
        if self.is_lost:
            raise LostArray(
                "whether this array is another that has since been written depends on a loop or "
                "a condition on array values; call .copy() where the name is assigned",
                self.joined,
            )
        if self._may_alias is not None and self.is_stale:
            raise TraceError(
                "this array was made from or into another that has since been written, and "
                "whether NumPy would show that write here depends on the layout in memory; "
                "call .copy() before reshaping or slicing it"
            )
        return self.cell.value

    def write(self, value: Value) -> None:
        if (trace := traced.observer.get()) is not None:
            trace.note_write(self)
        self.cell.assign(value, is_write=True)
        for twin in self.twins:
            twin.is_lost = True
            twin.joined = self.joined if twin.joined is None else twin.joined
        if self._may_alias is not None:
            self._may_alias.writes = self._writes_seen = self._may_alias.writes + 1

    def may_share_with(self, source: Storage) -> None:
        """After a write to either, the other can no longer be read."""
        source._may_alias = self._may_alias = source._may_alias or MayAliasSet()
        self._writes_seen = source._writes_seen


def trace(view: Value, source: Value) -> Chain | None:
    """The links from `source` to `view`; None if it is not a view of it."""
    links = []
    while view is not source:
        op = view.defining_op
        if op is None or op.name not in _LINKS:
            return None
        links.append(Link(op.name, op.attributes, view.spec, op.inputs[1:], op.location))
        view = op.inputs[0]
    return tuple(reversed(links))


def extended(chain: Chain, more: Chain) -> Chain:
    """Joins chains, so that taking `x = x[1:]` again and again does not lengthen one."""
    if not chain or not more or not chain[-1].name == more[0].name == "slice":
        return chain + more
    outer, inner = chain[-1].attributes, more[0].attributes
    axes = list(zip(outer["starts"], outer["steps"], inner["starts"], inner["steps"], strict=True))
    merged = {
        "starts": tuple(start + step * offset for start, step, offset, _ in axes),
        "shape": inner["shape"],
        "steps": tuple(step * stride for _, step, _, stride in axes),
    }
    return (*chain[:-1], attrs.evolve(more[0], attributes=Attributes(merged)), *more[1:])


def replay(base: Value, chain: Chain) -> Value:
    for link in chain:
        base = link.apply(base)
    return base


def written(base: Value, chain: Chain, view: Value) -> Value:
    """`base`, once the view at the end of `chain` holds `view`."""
    parents = [base]
    for link in chain[:-1]:
        parents.append(link.apply(parents[-1]))
    for link in reversed(chain):
        view = link.invert(parents.pop(), view)
    return view


def strided(base: Array, chain: Chain) -> Array | None:
    """The chain as a NumPy view of `base`, if strides can express it."""
    for link in chain:
        given, shape = link.attributes, typing.cast("tuple[int, ...]", link.spec.shape)
        if link.name == "slice":
            axes = zip(given["starts"], shape, given["steps"], strict=True)
            bounds = ((start, start + count * step, step) for start, count, step in axes)
            key: Any = (*(slice(a, b if b >= 0 else None, step) for a, b, step in bounds), ...)
            base = base[key]
        elif link.name == "permute":
            base = base.transpose(given["axes"])
        elif link.name == "bitcast":
            base = base.view(link.spec.dtype)
        elif link.name == "as_real":
            base = base[..., None].view(link.spec.dtype)
        elif link.name == "as_complex" and base.strides[-1] == base.itemsize:
            base = base.view(link.spec.dtype)[..., 0]
        elif link.name != "reshape":
            return None
        else:
            try:
                base = np.reshape(base, shape, copy=False)
            except ValueError:
                return None
    return base if not chain or base.shape == chain[-1].spec.shape else None


def overlaps_itself(chain: Chain) -> bool:
    return any(link.name in _OVERLAPPING for link in chain)


def keeps_axis_order(chain: Chain) -> bool:
    return not any(link.name in ("permute", "window") for link in chain)


def is_view(storage: Storage, chain: Chain, *, contiguous: bool) -> bool | None:
    """Whether NumPy can express `chain` by strides, and so makes no copy. None if unknown."""
    if any(link.name == "gather" for link in chain):
        return None
    shape = storage.cell.value.shape
    unknown: list[Size] = [sizes.symbol(f"stride {axis}") for axis in range(len(shape))]
    strides = _row_major_strides(shape) if storage.row_major else unknown
    if _has_strides(shape, strides, chain, contiguous, operator.eq):
        return True
    if not storage.row_major:
        return None
    # Symbolic sizes that differ in form may still be equal, which takes guards to settle.
    verdicts = []

    def equal(left: Size, right: Size) -> bool:
        verdicts.append(guards.decide(left, "==", right))
        return bool(verdicts[-1])

    found = _has_strides(shape, strides, chain, contiguous, equal)
    return None if None in verdicts else found


def _has_strides(
    shape: Shape, strides: list[Size], chain: Chain, contiguous: bool, equal: Equality
) -> bool:
    for link in chain:
        if link.spec.size == 0:
            return True
        if link.name != "reshape":
            strides = _strides_after(link, shape, strides)
        elif (reshaped := _reshaped_strides(shape, strides, link.spec.shape, equal)) is not None:
            strides = reshaped
        else:
            return False
        shape = link.spec.shape
    packed = zip(shape, strides, _row_major_strides(shape), strict=True)
    return not contiguous or all(equal(found, wanted) or equal(n, 1) for n, found, wanted in packed)


def _row_major_strides(shape: Shape) -> list[Size]:
    return [sizes.product(shape[axis + 1 :]) for axis in range(len(shape))]


def _strides_after(link: Link, shape: Shape, strides: list[Size]) -> list[Size]:
    given = link.attributes
    match link.name:
        case "permute":
            return [strides[axis] for axis in given["axes"]]
        case "slice":
            return [stride * step for stride, step in zip(strides, given["steps"], strict=True)]
        case "broadcast":
            return [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
        case "window":
            return [*strides, strides[given["axis"]]]
        case "as_real":
            return [*(2 * stride for stride in strides), 1]
        case "as_complex":
            return [stride // 2 for stride in strides[:-1]]
    return strides


def _reshaped_strides(
    shape: Shape, strides: Sequence[Size], new: Shape, equal: Equality
) -> list[Size] | None:
    """Each new axis must lie within a run of old axes that are evenly spaced in memory."""
    runs: list[tuple[Size, Size]] = []  # Of each, from the last: its count and its stride.
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if equal(size, 1):
            continue
        if runs and equal(runs[-1][0] * runs[-1][1], stride):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        else:
            runs.append((size, stride))
    found: list[Size] = []
    covered: Size = 1
    for size in reversed(new):
        found.append(runs[0][1] * covered if runs else 1)
        covered = covered * size
        if runs and equal(covered, runs[0][0]):
            runs, covered = runs[1:], 1
    # A single run takes any shape, however its sizes are spelt.
    return found[::-1] if len(runs) <= 1 else None
