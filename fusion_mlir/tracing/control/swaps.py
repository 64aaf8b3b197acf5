"""Buffers that change places at each step, as in `u, v = v, u`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from fusion_mlir.ir import build, dtypes, guards
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, constant, elementwise
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tensor.views import Storage
from fusion_mlir.tracing import context
from fusion_mlir.tracing.control.aliasing import AliasGroups, storage_of


@attrs.frozen
class Swap:
    """After a step, each of `keys` holds the array that the next one held. The last wraps round."""

    keys: tuple[Any, ...]
    storages: tuple[Storage, ...]  # What they hold before the loop.

    def settle(
        self, entries: Mapping[Any, Any], results: Mapping[Any, Any], steps: Size | Value
    ) -> dict[Any, Tensor]:
        """Gives the original arrays their final contents. Returns what each name holds, if that is
        no other array that the program can read."""
        period, is_written = len(self.keys), any(storage.is_lost for storage in self.storages)
        turn = None if isinstance(steps, Value) else guards.fixed(steps % period)
        if turn is None and not is_written:
            return {}
        if turn is None and not any(map(context.current().arrays.is_callers, self.storages)):
            # The originals stay lost, and the results take their place.
            for twin in (twin for storage in self.storages for twin in storage.twins):
                twin.is_lost = True
            return {key: results[key] for key in self.keys}
        values = [results[key]._value for key in self.keys]
        taken = steps if isinstance(steps, Value) else constant(steps, dtypes.INT64)
        for position, storage in enumerate(self.storages if is_written else ()):
            final = values[(position - (turn or 0)) % period]
            for other in range(1, period) if turn is None else ():
                is_other = elementwise("rem", taken, period).equals(other)
                final = build.select(is_other, values[(position - other) % period], final)
            storage.is_lost = False
            storage.write(final)
        if turn is None:
            return {}
        return {key: entries[self.keys[(n + turn) % period]] for n, key in enumerate(self.keys)}


def find_swaps(
    groups: AliasGroups,
    before: Mapping[Any, Any],
    during: Mapping[Any, Any],
    after: Mapping[Any, Any],
) -> list[Swap]:
    """The groups whose whole arrays go round in one cycle."""
    holders = {id(leaf): key for key, leaf in during.items() if storage_of(leaf)}
    swaps, seen = [], set()
    for first in before:
        cycle = [first]
        while (key := holders.get(id(after[cycle[-1]]))) not in (None, *cycle):
            cycle.append(key)
        if first in seen or key != first or len(cycle) < 2 or {*cycle} != groups.keys_with(first):
            continue
        seen.update(cycle)
        storages = [x for key in cycle if (x := storage_of(before[key])) and not before[key]._chain]
        are_apart = not any(other in each.twins for each in storages for other in storages)
        if len({*storages}) == len(cycle) and are_apart:
            swaps.append(Swap(tuple(cycle), tuple(storages)))
    return swaps
