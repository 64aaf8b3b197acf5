"""Records both arms of a branch on a traced condition, and merges what they changed."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fusion_mlir import errors
from fusion_mlir.errors import TraceError
from fusion_mlir.ir import build, control, dtypes
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.values import IF, Value, constant
from fusion_mlir.tracing import context
from fusion_mlir.tracing.attempts import Place
from fusion_mlir.tracing.context import ABSENT
from fusion_mlir.tracing.control import heap
from fusion_mlir.tracing.control.aliasing import AliasGroups
from fusion_mlir.tracing.control.heap import Slot
from fusion_mlir.tracing.control.jumps import RESULT
from fusion_mlir.tracing.control.regions import Region, Unrollable, location_of
from fusion_mlir.tracing.control.unification import Unifier


class Raised(TraceError):
    """A `raise` of the program's under a traced condition. It ends the arm, as a check."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(f"the function raises {name} whichever way a condition on arrays goes")
        known = name in errors.CHECK_ERRORS
        self.name, self.message = (
            (name, message) if known else ("RuntimeError", f"{name}: {message}")
        )


class _Arm(NamedTuple):
    region: Region
    changes: dict[Slot, tuple[Any, Any]]
    raised: Raised | None


class Branch:
    """`variables` are the frame's own, which may be unbound; those in `dead` are only restored."""

    def __init__(
        self,
        place: Place,
        condition: Value,
        roots: Sequence[Any],
        variables: Mapping[Slot, str] = {},
        dead: Collection[Slot] = (),
    ) -> None:
        self._trace, self._place, self._condition = context.current(), place, condition
        self._roots = [*roots, *(slot.holder for slot in variables)]
        self._variables, self._dead = variables, dead
        self._arms: list[_Arm] = []

    def __enter__(self) -> bool:
        self._region = self._trace.flow.open(self._place)
        self._snapshot = self._explaining(lambda: heap.Snapshot(self._trace, self._roots))
        return True

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        flow = self._trace.flow
        if error is not None and not (
            isinstance(error, Raised) and flow.regions[-1] is self._region
        ):
            return False
        if error is not None:
            errors.forget(error)
            flow.raises, never = True, constant(False, dtypes.BOOL)
            self._trace.values.append(build.check(never, never, error.name, error.message))
        changes = self._explaining(self._snapshot.changes)
        flow.leave(self._region)
        heap.restore(changes)
        self._arms.append(_Arm(self._region, changes, error))
        if len(self._arms) == 2:
            flow.regions.append(self._region)  # So that an error is known to be this branch's.
            self._explaining(self._merge)
        return True

    def _explaining(self, action: Any) -> Any:
        try:
            return action()
        except Unrollable as cause:
            raise TraceError(
                f"this condition depends on an array's values, but {cause}; choose with np.where"
            ) from None

    def _merge(self) -> None:
        arms, flow = self._arms, self._trace.flow
        slots = dict.fromkeys(
            x for arm in arms if not arm.raised for x in arm.changes if x not in self._dead
        )
        # A result that an earlier region may have set is a copy, which no code has seen yet.
        returned = (slot.get() for slot, name in self._variables.items() if name == RESULT)
        unseen = {id(x) for each in returned for x in self._copies_in(each)}
        unifier = Unifier(lambda found: id(found) in unseen or not self._snapshot.is_old(found))
        found, merged = {}, {}
        for slot in slots:
            before = slot.get()
            held = [arm.changes[slot][1] if slot in arm.changes else before for arm in arms]
            if slot not in self._variables:
                held = [held[1 - n] if arm.raised else held[n] for n, arm in enumerate(arms)]
                if (held[0] is ABSENT) != (held[1] is ABSENT):
                    raise Unrollable(f"only one arm adds or deletes {slot.key!r}")
            found[slot] = [
                ABSENT if x.raised and slot in self._variables else y
                for x, y in zip(arms, held, strict=True)
            ]
            name = self._variables.get(slot)
            merged[slot] = named(name, lambda s=slot, n=name: unifier.kind(found[s], name=n))
        if len({*map(id, unifier.copied)}) < len(unifier.copied):
            raise Unrollable("two names refer to one container that an arm makes")
        leaves = {(slot, n): x for slot, kind in merged.items() for n, x in enumerate(kind.leaves)}
        storages = list(dict.fromkeys(storage for arm in arms for storage in arm.region.before))
        groups, finals = AliasGroups(), []
        for number, arm in enumerate(arms):
            with arm.region.applied():
                held = [x for slot, kind in merged.items() for x in kind.split(found[slot][number])]
                finals.append(
                    [leaf.value_of(x) for leaf, x in zip(leaves.values(), held, strict=True)]
                )
                finals[-1] += [storage.cell.value for storage in storages]
            for key, leaf in zip(leaves, held, strict=True):
                groups.add(key, leaf)
        results = self._record(finals, [storage.cell.value for storage in storages])
        flow.regions.pop()
        for storage, value in zip(storages, results[len(leaves) :], strict=False):
            storage.write(value)
        made = {
            key: leaf.wrap(value)
            for (key, leaf), value in zip(leaves.items(), results, strict=False)
        }
        groups.pair(made, arms[0].region.start)
        remaining = iter(made.values())
        for slot, kind in merged.items():
            slot.set(joined := kind.join(remaining))
            if kind.leaves:
                self._trace.copies.follow(found[slot], joined, kind, results[0])
        if arms[0].raised and arms[1].raised:
            raise arms[0].raised

    def _copies_in(self, found: Any) -> Iterator[Any]:
        if (parts := self._trace.flow.rebuilt.get(id(found))) is not None:
            yield found
            yield from (x for part in parts[1:] for x in self._copies_in(part))

    def _record(self, finals: list[list[Value]], written: Sequence[Value]) -> Sequence[Value]:
        """`written` holds the earlier values of the arrays with which `finals` end."""
        regions = [arm.region for arm in self._arms]
        if not finals[0]:
            if not any(region.effects or region.scope.checks for region in regions):
                self._trace.flow.forget_values(regions[0])
                return ()
            finals = [[constant(False, dtypes.BOOL)] for _ in regions]

        def is_earlier(value: Value) -> bool:
            return value.defining_op is None or value.defining_op.serial < regions[0].start

        # An array that one arm leaves alone starts as that, so the arm has nothing to copy.
        pairs = list(zip(*finals, strict=True))[: len(finals[0]) - len(written)]
        kept = [next((x for x in pair if x.shape and is_earlier(x)), None) for pair in pairs]
        with AtLocation(where := location_of(self._place, IF)):
            initial = [
                control.unset(p[0].spec) if x is None else x
                for x, p in zip(kept, pairs, strict=True)
            ]
            parameters = [
                Value(y.spec) if x is None else x for x, y in zip(kept, initial, strict=True)
            ]
            initial, parameters = [*initial, *written], [*parameters, *written]
            arms = [
                region.arm(
                    parameters,
                    [build.conform(x, y.shape) for x, y in zip(own, initial, strict=True)],
                )
                for region, own in zip(regions, finals, strict=True)
            ]
            results = control.close(IF, initial, arms, selector=self._condition, location=where)
        self._trace.flow.recorded(regions[0], results)
        return results


def named(name: str | None, action: Any) -> Any:
    """Puts a variable's name in the reason for which `action` fails."""
    try:
        return action()
    except Unrollable as cause:
        if name is None:
            raise
        label = "its result" if name.startswith("fm.") else f"`{name}`"
        raise Unrollable(str(cause).replace("a value", label).replace("a name", label)) from None
