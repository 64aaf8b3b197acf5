"""Stand-ins for sequences of integers whose length varies, so that they index without fixing it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.ir import build, dtypes, guards, sizes
from fusion_mlir.ir.values import Value
from fusion_mlir.tensor.tensor import Tensor, public_size
from fusion_mlir.tracing.attempts import Restart

_READING = "bool contains eq getitem hash iter len ne repr reversed"
_ON_LISTS = "add array delitem format ge gt iadd imul le lt mul radd reduce_ex rmul setitem"


class Indices:
    """What the two stand-ins share."""

    python_type: type

    def length(self) -> Any:
        raise NotImplementedError

    def real(self) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self.python_type, name):
            raise AttributeError(f"{self.python_type.__name__!r} object has no attribute {name!r}")
        return getattr(self.real(), name)


class OpenRange(Indices):
    """A `range` with a traced end. Any use but as an index or in a loop fixes the ends."""

    python_type = range

    def __init__(self, *ends: Any) -> None:
        self.ends = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]

    def length(self) -> Any:
        start, stop, step = map(arguments.size, self.ends)
        if not isinstance(step, int):
            return len(self.real())
        span = stop - start if step > 0 else start - stop
        return public_size(guards.larger(sizes.ceildiv(span, abs(step)), 0))

    def real(self) -> range:
        return range(*self.ends)

    def __fusion_indices__(self) -> Value:
        counted = build.iota(arguments.size(self.length())).astype(dtypes.INT64)
        return counted * arguments.size(self.ends[2]) + arguments.size(self.ends[0])


class OpenList(Indices):
    """A list of integers, such as tokens, that is passed as an array."""

    python_type = list

    def __init__(self, items: Tensor) -> None:
        self.items_as_array = items

    def length(self) -> Any:
        return self.items_as_array.shape[0]

    def real(self) -> NoReturn:
        raise Restart(open_integers=False)

    def __fusion_indices__(self) -> Value:
        return self.items_as_array._value


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.real(), name)(*args, **kwargs)


for _kind, _names in ((Indices, _READING), (OpenList, _ON_LISTS)):
    for _name in _names.split():
        setattr(_kind, f"__{_name}__", _forwarded(f"__{_name}__"))
