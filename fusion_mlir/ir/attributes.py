"""The compile-time attributes of an operation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Expr, Size, Symbol


class Attributes(Mapping[str, Any]):
    """An immutable, hashable mapping."""

    __slots__ = ("_hash", "_items")

    def __init__(self, items: Mapping[str, Any]) -> None:
        self._items = dict(items)
        self._hash: int | None = None

    def __getitem__(self, name: str) -> Any:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __eq__(self, other: object) -> bool:
        return self._items == (other._items if isinstance(other, Attributes) else other)

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self._items.items()))
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Attributes, (self._items,)  # Hashes of strings differ between processes.

    def __repr__(self) -> str:
        return repr(self._items)

    @property
    def symbols(self) -> frozenset[Symbol]:
        values = (
            v
            for each in self._items.values()
            for v in (each if isinstance(each, tuple) else [each])
        )
        return sizes.symbols_of(*(value for value in values if isinstance(value, Expr)))

    def substitute(self, values: Mapping[Symbol, Size]) -> Attributes:
        def replaced(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(replaced, value))
            return sizes.substitute(value, values) if isinstance(value, Expr) else value

        return Attributes({name: replaced(value) for name, value in self._items.items()})


NO_ATTRIBUTES = Attributes({})
