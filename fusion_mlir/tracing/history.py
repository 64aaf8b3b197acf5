"""What earlier traces of one function saw, so that the next leaves open whatever has varied."""

from __future__ import annotations

import attrs

from fusion_mlir.ir.dtypes import DType

_MOST_ENTRIES = 1 << 14
# A captured tensor that changes this often is no weight, and is passed at each call instead.
_CHANGES_UNDER_ONE_OWNER = 2
_CHANGES_IN_ALL = 32


@attrs.define
class ShapeProfile:
    """Keyed by how an array was reached, such as `x` or `self.layers[0].bias`."""

    shapes: dict[tuple[str, DType, int], tuple[int | None, ...]] = attrs.Factory(dict)
    weights: dict[tuple[str, int], tuple[int, int]] = attrs.Factory(dict)
    # The value of each integer that a trace had to fix, or None once it has had two.
    integers: dict[str, int | None] = attrs.Factory(dict)

    def copy(self) -> ShapeProfile:
        """A copy for one trace to update, which is kept only if that trace succeeds."""
        if len(self.shapes) + len(self.weights) + len(self.integers) > _MOST_ENTRIES:
            return ShapeProfile()
        return ShapeProfile(dict(self.shapes), dict(self.weights), dict(self.integers))

    def varying_axes(self, label: str, dtype: DType, shape: tuple[int, ...]) -> list[bool]:
        """Notes a shape, and says which axes to leave symbolic. Sizes 0 and 1 never are."""
        key = label, dtype, len(shape)
        pairs = zip(self.shapes.get(key, shape), shape, strict=True)
        seen = self.shapes[key] = tuple(new if old == new else None for old, new in pairs)
        return [old is None and new > 1 for old, new in zip(seen, shape, strict=True)]

    def note_fixed(self, label: str, value: int) -> None:
        self.integers[label] = value if self.integers.get(label, value) == value else None

    def integer_varies(self, label: str, value: int) -> bool:
        """Whether an integer has served as a size or a position, with another value."""
        return self.integers.get(label, value) != value

    def is_steady(self, label: str, owner: int, version: int) -> bool:
        """Notes which value a captured tensor has, and says whether to treat it as a weight."""
        own, overall = self._changes((label, owner), version), self._changes((label, -1), version)
        return own < _CHANGES_UNDER_ONE_OWNER and overall < _CHANGES_IN_ALL

    def _changes(self, key: tuple[str, int], version: int) -> int:
        last, count = self.weights.get(key, (version, 0))
        self.weights[key] = version, count + (last != version)
        return self.weights[key][1]
