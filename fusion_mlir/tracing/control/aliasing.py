"""Keeps a name that is bound to one array or another, depending on the data, from hiding a write.

The graph holds such a name's array by value, in storage of its own. That is right until it, or an
array that it may be, is written. So those are made *twins*: a write to one loses the others, and
reading a lost array ends the attempt.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tensor.views import Storage


def storage_of(leaf: Any) -> Storage | None:
    return leaf._storage if type(leaf) is Tensor and not leaf._scalar else None


class AliasGroups:
    """Partitions carried leaves, by any key, and the storages that each may be."""

    def __init__(self) -> None:
        self._groups: dict[Hashable, set[Hashable]] = {}

    def add(self, key: Hashable, leaf: Any, holders: Mapping[Storage, Hashable] = {}) -> None:
        """`holders` gives the key of each storage that stands for a carried leaf."""
        if (storage := storage_of(leaf)) is not None:
            members = {key, *(holders.get(each, each) for each in (storage, *storage.twins))}
            members = members.union(*(self._groups.get(each, ()) for each in members))
            self._groups.update(dict.fromkeys(members, members))

    def keys_with(self, key: Hashable) -> frozenset[Hashable]:
        return frozenset(x for x in self._groups.get(key, ()) if not isinstance(x, Storage))

    def sources(self, key: Hashable, start: int) -> frozenset[Storage]:
        """The arrays from before the serial `start` that the leaf may be."""
        members = self._groups.get(key, ())
        return frozenset(x for x in members if isinstance(x, Storage) and x.born < start)

    def pair(self, leaves: Mapping[Any, Any], start: int, apart: Any = ()) -> None:
        """Makes each array a twin of its sources, and unless its key is `apart`, of its group."""
        storages = {key: s for key, leaf in leaves.items() if (s := storage_of(leaf)) is not None}
        for key, storage in storages.items():
            others = (storages[x] for x in self.keys_with(key) if x in storages and x != key)
            storage.pair_with({*self.sources(key, start), *(() if key in apart else others)})
