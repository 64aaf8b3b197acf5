"""Records the steps of one loop as a region, by running its body until what it carries is known."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from fusion_mlir.errors import TraceError
from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.ir import bounds, build, control, data_sizes, dtypes, guards, sizes
from fusion_mlir.ir.control import ENDLESS
from fusion_mlir.ir.graph import toposort
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.sizes import LoopIndex, Size
from fusion_mlir.ir.values import FOR, WHILE, Value, constant, next_serial
from fusion_mlir.tensor.tensor import public_size
from fusion_mlir.tensor.views import LostArray, Storage
from fusion_mlir.tracing import context, draws, numbers
from fusion_mlir.tracing.attempts import Place
from fusion_mlir.tracing.container_mirrors import BufferedItems
from fusion_mlir.tracing.context import ABSENT
from fusion_mlir.tracing.control import heap, kinds
from fusion_mlir.tracing.control.aliasing import AliasGroups, storage_of
from fusion_mlir.tracing.control.branches import named
from fusion_mlir.tracing.control.heap import Items, Slot
from fusion_mlir.tracing.control.iterables import Steps
from fusion_mlir.tracing.control.kinds import Kind
from fusion_mlir.tracing.control.regions import Region, Unrollable, location_of
from fusion_mlir.tracing.control.swaps import Swap, find_swaps
from fusion_mlir.tracing.control.unification import Unifier, may_be_int

Key: TypeAlias = tuple[Slot, int]  # One leaf of what a slot holds.

_MAX_RUNS = 8
# Python runs a loop without arrays itself, up to this many steps if it reads a call's numbers,
# and up to this many if it follows from literals alone.
_FEW_STEPS, _FEW_LITERAL_STEPS = 64, 100_000


class PlainPython(Unrollable):
    """The loop needs no graph."""


@attrs.define
class _Run:
    """One run of the body."""

    region: Region
    index: LoopIndex
    entries: dict[Slot, Any]
    initial: dict[Key, Any]
    stand_ins: dict[Slot, Any]  # What each carried slot held during it.
    parameters: dict[Key, Any]
    values: list[Value]  # The parameters of the leaves, then those of the storages.
    initial_values: list[Value]
    lost: set[Storage]  # Those of the sources of carried arrays that were lost at its start.
    finals: dict[Slot, Any] = attrs.Factory(dict)
    goes_on: Any = True
    has_arrays: bool = False


class Roller:
    def __init__(
        self,
        place: Place,
        roots: Callable[[], Sequence[Any]],
        variables: Mapping[Slot, str],
        steps: Steps,
        first: int,
        can_peel: bool,
    ) -> None:
        self._trace, self._place, self._variables = context.current(), place, variables
        self._roots = [*roots(), *(slot.holder for slot in variables)]
        self._steps, self._first, self._can_peel = steps, first, can_peel
        self._count = steps.length if steps.length == ENDLESS else steps.length - first
        self._start = next_serial()
        self._kinds: dict[Slot, Kind] = {}
        self._growth: dict[Slot, Size | None] = {}  # The most that a step appends to each list.
        self._storages: dict[Storage, None] = {}
        self._groups, self._swaps = AliasGroups(), list[Swap]()

    @functools.cached_property
    def _capacity(self) -> Size:
        """For the lists whose length nothing bounds."""
        return data_sizes.new_capacity()

    def roll(self, running: Any, goes_on: Callable[[Size], Any]) -> Iterator[Any]:
        """Gives the symbolic item for each run of the body. Unrollable leaves nothing changed."""
        flow, unifier = self._trace.flow, Unifier(lambda _: False)
        for slot in self._variables:
            if kinds.is_number(entry := slot.get()):
                self._kinds[slot] = unifier.kind([entry], is_general=True)
        lost_before: dict[Storage, bool] = {}
        for _ in range(_MAX_RUNS):
            snapshot = heap.Snapshot(self._trace, self._roots)
            run = self._begin()
            arrays_made, watched = flow.arrays_made, len(self._trace.copies.watched)
            yield self._steps.item(self._first + run.index.expr)
            self._trace.copies.check(watched)
            run.has_arrays = flow.arrays_made > arrays_made
            run.goes_on = goes_on(self._first + run.index.expr + 1)
            try:
                changes = snapshot.changes()
            except Unrollable as cause:  # What it has changed cannot be undone.
                raise TraceError(str(cause)) from None
            flow.leave(run.region)
            heap.restore(changes)
            run.finals = {slot: now for slot, (_, now) in changes.items()}
            try:
                if self._is_settled(run, snapshot, running):
                    self._finish(run, running)
                    return
            except Unrollable:
                flow.forget_values(run.region)
                for storage in self._sources():
                    storage.is_lost = lost_before.get(storage, storage.is_lost)
                raise
            except LostArray:
                flow.regions.append(run.region)  # So that the error is known to be this loop's.
                raise
            flow.forget_values(run.region)
            for storage in self._sources():
                lost_before.setdefault(storage, storage.is_lost)
        raise Unrollable("the types of its variables keep changing")

    def _sources(self) -> set[Storage]:
        """The arrays from before the loop that a carried array may be."""
        return {x for key in self._leaves() for x in self._groups.sources(key, self._start)}

    def _leaves(self) -> dict[Key, kinds.Leaf]:
        return {
            (s, n): leaf for s, kind in self._kinds.items() for n, leaf in enumerate(kind.leaves)
        }

    def _split(self, held: Mapping[Slot, Any]) -> dict[Key, Any]:
        pairs = ((slot, kind.split(held[slot])) for slot, kind in self._kinds.items())
        return {(slot, n): leaf for slot, leaves in pairs for n, leaf in enumerate(leaves)}

    def _joined(
        self, leaves: Mapping[Key, Any], entries: Mapping[Slot, Any], steps: Size
    ) -> dict[Slot, Any]:
        """What the slots hold after that many steps, given their leaves."""
        joined, remaining = {}, iter(leaves.values())
        for slot, kind in self._kinds.items():
            if isinstance(kind, kinds.Stack):
                before, growth = _bound(entries[slot]), self._growth[slot]
                is_unbounded = before is None or self._count == ENDLESS
                bound = None if is_unbounded or growth is None else before + growth * steps
                kind = attrs.evolve(kind, bound=bound)
            joined[slot] = kind.join(remaining)
        return joined

    def _begin(self) -> _Run:
        """Opens the region, and puts a parameter in everything that is known to be carried."""
        entries, leaves = {slot: slot.get() for slot in self._kinds}, self._leaves()
        lost = {storage for storage in self._sources() if storage.is_lost}
        with AtLocation(location_of(self._place, "loop")), _readable(lost):
            initial = self._split(entries)
            initial_values = [leaf.value_of(initial[key]) for key, leaf in leaves.items()]
        initial_values += [storage.cell.value for storage in self._storages]
        index = control.new_index(self._count)
        region = self._trace.flow.open(self._place, index)
        values = [Value(x.spec) for x in initial_values]
        parameters = {
            key: leaf.wrap(x) for (key, leaf), x in zip(leaves.items(), values, strict=False)
        }
        self._groups.pair(
            parameters, self._start, {key for swap in self._swaps for key in swap.keys}
        )
        stand_ins = self._joined(parameters, entries, index.expr)
        for slot, stand_in in stand_ins.items():
            slot.set(stand_in)
        for storage, value in zip(self._storages, values[len(leaves) :], strict=True):
            region.before[storage], storage.cell.value = storage.cell.value, value
        return _Run(
            region, index, entries, initial, stand_ins, parameters, values, initial_values, lost
        )

    def _is_counted(self, run: _Run, running: Any) -> bool:
        """Whether only its count ends the loop."""
        return running is True and run.goes_on is True and self._count != ENDLESS

    def _is_settled(self, run: _Run, snapshot: heap.Snapshot, running: Any) -> bool:
        """Whether the run carried all that it changed. If not, the next one will."""
        is_counted = self._is_counted(run, running)
        used, used_growth = self._kinds, self._growth
        slots = list(dict.fromkeys((*used, *run.finals)))
        entries = {slot: slot.get() for slot in slots}
        finals = {slot: run.finals.get(slot, entries[slot]) for slot in slots}
        stand_ins = entries | run.stand_ins
        own = {id(x) for x in (*_containers(entries.values()), *_containers(stand_ins.values()))}
        fitting, following = dict[Slot, Kind](), dict[Slot, Kind]()
        growth: dict[Slot, Size | None] = {}
        for slot in slots:
            entry, final = entries[slot], finals[slot]
            if (entry is ABSENT) != (final is ABSENT) and slot not in self._variables:
                raise Unrollable(f"it adds or deletes {slot.key!r}")
            for found, held in (
                (fitting, (entry, final, stand_ins[slot])),
                (following, (entry, final)),
            ):
                unifier = Unifier(
                    lambda x: id(x) in own or not snapshot.is_old(x), not self._can_peel
                )
                name = self._variables.get(slot)
                kind = named(name, functools.partial(unifier.kind, held, name=name))
                if any(each.holder is copied for each in slots for copied in unifier.copied):
                    raise Unrollable("it both changes a container and replaces it")
                if isinstance(kind, kinds.Stack):
                    growth[slot] = _growth(stand_ins[slot], final, run.index)
                    kind = self._stack(
                        kind, entry, stand_ins[slot], final, growth[slot], is_counted
                    )
                found[slot] = kind
            following[slot] = self._promoted(entry, stand_ins[slot], final, following[slot])
        is_same = all(fitting[x] == used.get(x, kinds.Fixed(entries[x])) for x in slots)
        is_same &= growth == used_growth and self._storages.keys() >= run.region.before.keys()
        self._storages.update(dict.fromkeys(run.region.before))
        if not is_same:
            self._kinds = {
                x: kind for x, kind in following.items() if kind != kinds.Fixed(entries[x])
            }
            self._growth = growth
        with run.region.applied(), _readable(self._sources()):
            before, during, after = map(self._split, (entries, stand_ins, finals))
        return self._has_same_aliases(run, before, during, after) and is_same

    def _stack(
        self,
        kind: kinds.Stack,
        entry: Any,
        stand_in: Any,
        final: Any,
        growth: Size | None,
        is_counted: bool,
    ) -> kinds.Stack:
        """A list's kind, with room for what all steps append."""
        start, room = _bound(entry), getattr(entry, "capacity", 0)
        is_exact = is_counted and not any(getattr(x, "is_counted", False) for x in (entry, final))
        is_exact = is_exact and _bound(final) - _bound(stand_in) == growth
        if start is None:
            return attrs.evolve(kind, capacity=room, is_counted=True)
        if growth is None or self._count == ENDLESS:
            return attrs.evolve(kind, capacity=self._capacity, is_counted=True)
        capacity = sizes.maximum(room, start + growth * sizes.maximum(self._count, 0))
        return attrs.evolve(kind, capacity=capacity, is_counted=not is_exact)

    def _promoted(self, entry: Any, stand_in: Any, final: Any, kind: Kind) -> Kind:
        """The kind for a Python number that a step turns into a NumPy scalar, as `s += x[i]` does.

        It can start as that scalar if the step used it as nothing else. Otherwise the first step
        differs from the others, and is peeled.
        """
        is_promoted = isinstance(kind, kinds.Scalar) and not arguments.weak_type(final)
        if not is_promoted or not kinds.is_number(entry) or not arguments.weak_type(entry):
            return kind
        if type(stand_in) is not numbers.GraphNumber:
            return kind
        narrow = kinds.Scalar(final.dtype, is_weak=False, may_be_int=may_be_int(final))
        if stand_in.uses <= {final.dtype} and (stand_in.uses or kind == narrow):
            return narrow
        if self._can_peel:
            raise Unrollable("a Python number becomes a NumPy scalar")
        return kind

    def _has_same_aliases(
        self,
        run: _Run,
        before: Mapping[Key, Any],
        during: Mapping[Key, Any],
        after: Mapping[Key, Any],
    ) -> bool:
        def summary() -> Any:
            return [
                (self._groups.keys_with(x), self._groups.sources(x, self._start)) for x in before
            ]

        earlier, swaps = summary(), self._swaps
        holders = {s: key for key, leaf in run.parameters.items() if (s := storage_of(leaf))}
        for key in before:
            self._groups.add(key, before[key])
            self._groups.add(key, after[key], holders)
        self._swaps = find_swaps(self._groups, before, during, after)
        lost = {storage for storage in self._sources() if storage.is_lost}
        swapped = {storage for swap in self._swaps for storage in swap.storages}
        if self._can_peel and any(self._trace.arrays.is_callers(x) for x in lost - swapped):
            raise Unrollable("its first step writes to an argument that later ones replace")
        return summary() == earlier and swaps == self._swaps and lost <= run.lost

    def _finish(self, run: _Run, running: Any) -> None:
        trace, leaves, region = self._trace, self._leaves(), run.region
        name = FOR if self._is_counted(run, running) else WHILE
        finals = run.entries | run.finals
        with AtLocation(where := location_of(self._place, name)):
            with region.applied():
                after = self._split(finals)
                values = [leaf.value_of(after[key]) for key, leaf in leaves.items()]
            pairs = zip(self._storages, run.values[len(leaves) :], strict=True)
            values += [build.conform(region.after[storage], x.shape) for storage, x in pairs]
            if name == FOR and not (run.has_arrays or region.draws):
                self._refuse_if_plain(region, [*values, *run.initial_values])
            if name == FOR and self._lists_few_numbers(run, values):
                raise PlainPython
            initial, parameters = list(run.initial_values), list(run.values)
            carried = list(zip(initial, parameters, values, strict=True))
            if name == WHILE:
                first, last = (arguments.cast(x, dtypes.BOOL) for x in (running, run.goes_on))
                carried.insert(0, (first, Value(first.spec), last))
            if self._swaps or not carried:  # The number of steps taken.
                first, last = (constant(n, dtypes.INT64) for n in (0, run.index.expr + 1))
                carried.append((first, Value(first.spec), last))
            initial, parameters, values = map(list, zip(*carried, strict=True))
            draws.repeat(region, is_counted=name == FOR)
            results = control.close(
                name, initial, [region.arm(parameters, values)], index=run.index, location=where
            )
            trace.flow.recorded(region, results)
            self._publish(run, finals, results[name == WHILE :], is_counted=name == FOR)

    def _refuse_if_plain(self, region: Region, carried: Sequence[Value]) -> None:
        if not isinstance(self._count, int):
            return
        operations, _ = toposort([*carried, *region.effects])
        is_literal = not self._trace.flow.regions and all(op.name != "scalar" for op in operations)
        is_few = self._count <= (_FEW_LITERAL_STEPS if is_literal else _FEW_STEPS)
        if is_few and all(op.serial > region.start or not op.inputs for op in operations):
            raise PlainPython

    def _lists_few_numbers(self, run: _Run, values: Sequence[Value]) -> bool:
        """Whether it only lists numbers that no array decides, such as a stencil's offsets."""
        leaves = [leaf for kind in self._kinds.values() for leaf in _item_kind(kind).leaves]
        if not self._growth or self._storages or run.region.draws or run.region.effects:
            return False
        if not all(isinstance(leaf, kinds.Scalar) and leaf.is_weak for leaf in leaves):
            return False
        operations, inputs = toposort(values)
        if not set(inputs) <= set(run.values) or bounds.loop_indices(self._count):
            return False
        is_own = all(op.serial > run.region.start or not op.inputs for op in operations)
        return is_own and bool(guards.decide(self._count, "<=", _FEW_STEPS))

    def _publish(
        self, run: _Run, finals: Mapping[Slot, Any], results: Sequence[Value], *, is_counted: bool
    ) -> None:
        """Puts the loop's results in the variables and the arrays."""
        leaves = self._leaves()
        for storage, value in zip(self._storages, results[len(leaves) :], strict=False):
            storage.write(value)
        made = {key: leaf.wrap(x) for (key, leaf), x in zip(leaves.items(), results, strict=False)}
        steps, settled = sizes.maximum(self._count, 0), dict[Key, Any]()
        for swap in self._swaps:
            settled |= swap.settle(run.initial, made, steps if is_counted else results[-1])
        unsettled = {key: leaf for key, leaf in made.items() if key not in settled}
        self._groups.pair(unsettled, self._start, {key for x in self._swaps for key in x.keys})
        made |= settled
        surely_runs = is_counted and guards.Guard(1, "<=", self._count).verdict()
        for slot, held in self._joined(made, run.entries, steps).items():
            final = finals[slot]
            if final is run.stand_ins[slot] and run.entries[slot] is not ABSENT:
                held = run.entries[slot]
            elif is_counted and self._count != ENDLESS:
                held = self._known_result(final, held, run.index, bool(surely_runs))
            self._trace.copies.follow(
                (run.entries[slot], final), held, self._kinds[slot], results[0]
            )
            slot.set(held)

    def _known_result(self, final: Any, carried: Any, index: LoopIndex, has_run: bool) -> Any:
        """A constant or a size needs no carrying, if the last step is sure to have set it."""
        if type(final) in (bool, int, float) and (has_run or guards.decide(1, "<=", self._count)):
            return final
        if (
            type(final) is numbers.TracedSize
            and set(bounds.loop_indices(final.expr))
            <= {index, *(region.index for region in self._trace.flow.regions)}
            and (has_run or guards.decide(1, "<=", self._count))
        ):
            return public_size(sizes.substitute(final.expr, {index: self._count - 1}))
        return carried


def _bound(items: Any) -> Any:
    return items.bound if isinstance(items, BufferedItems) else len(items)


def _item_kind(kind: Kind) -> Kind:
    return kind.item if isinstance(kind, kinds.Stack) else kind


def _growth(before: Any, after: Any, index: LoopIndex) -> Size | None:
    if _bound(before) is None or _bound(after) is None:
        return None
    grown = _bound(after) - _bound(before)
    outer = [each for each in bounds.loop_indices(grown, index.count) if each != index]
    growth = bounds.upper_bound(grown, outer)
    if isinstance(before, Items) and not sizes.is_nonnegative(grown):
        raise Unrollable("it removes items from a list")
    return sizes.maximum(growth, 0)


def _containers(found: Any) -> Iterator[Any]:
    """The objects, and the containers in them that a tree would copy."""
    for each in found:
        yield each
        if context.is_a(each, tuple):
            yield from _containers(tuple.__iter__(each))


@contextlib.contextmanager
def _readable(storages: set[Storage]) -> Iterator[None]:
    """Inside, arrays that a run of the body has lost can be read as they were before it."""
    lost = [storage for storage in storages if storage.is_lost]
    for storage in lost:
        storage.is_lost = False
    try:
        yield
    finally:
        for storage in lost:
            storage.is_lost = True
