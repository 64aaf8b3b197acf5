"""Operations as plain, immutable data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.sizes import Expr, Shape, Size, Symbol
from fusion_mlir.ir.specs import TensorSpec


class Attributes(Mapping[str, Any]):
    """A read-only mapping that can be part of a key."""

    __slots__ = ("_items",)

    def __init__(self, items: Mapping[str, Any]) -> None:
        self._items = dict(items)

    def __getitem__(self, name: str) -> Any:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __eq__(self, other: object) -> bool:
        return self._items == (other._items if isinstance(other, Attributes) else other)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)

    @property
    def symbols(self) -> frozenset[Symbol]:
        values = (
            v for each in self.values() for v in (each if isinstance(each, tuple) else [each])
        )
        return sizes.symbols_of(*(value for value in values if isinstance(value, Expr)))

    def substitute(self, values: Mapping[Symbol, Size]) -> Attributes:
        def replaced(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(replaced, value))
            return sizes.substitute(value, values) if isinstance(value, Expr) else value

        return Attributes({name: replaced(value) for name, value in self._items.items()})


@attrs.frozen(cache_hash=True)
class TensorDescription:
    """A value of a graph. Its id is unique there."""

    id: int
    spec: TensorSpec

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    def __repr__(self) -> str:
        return f"%{self.id}: {self.spec}"


@attrs.frozen(cache_hash=True)
class Operation:
    """One use of a primitive. Its origin takes no part in comparisons."""

    name: str
    inputs: tuple[TensorDescription, ...]
    outputs: tuple[TensorDescription, ...]
    attributes: Attributes
    location: Location = attrs.field(eq=False)

    def __str__(self) -> str:
        arguments = [f"%{tensor.id}" for tensor in self.inputs]
        arguments += [f"{name}={value}" for name, value in self.attributes.items()]
        return f"{', '.join(map(repr, self.outputs))} = {self.name}({', '.join(arguments)})"
