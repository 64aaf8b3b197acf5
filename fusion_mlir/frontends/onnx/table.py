"""The table from ONNX's operators to their recordings.

A recording takes a node's inputs by position and its attributes by name, with the schema's
defaults filled in. An attribute that became an input in a later opset is one parameter for both.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, get_args, get_type_hints

import attrs

from fusion_mlir.errors import ArgumentError

Recording = TypeVar("Recording", bound=Callable[..., Any])
T = TypeVar("T")

# The recordings follow the definitions in these opsets. A later one could mean something else.
FIRST_OPSET, LAST_OPSET = 11, 29


@attrs.frozen
class Operator:
    record: Callable[..., Any]
    # The annotation of each parameter, by name.
    parameters: Mapping[str, Any]

    def takes_flag(self, attribute: str) -> bool:
        return self.parameters[attribute] in ("bool", bool)


# Each operator's recordings, by the first opset that they serve.
OPERATORS: dict[str, dict[int, Operator]] = {}


def _parameters(record: Callable[..., Any]) -> dict[str, Any]:
    """A group of attributes that operators share is written `**group: Unpack[SomeTypedDict]`."""
    found: dict[str, Any] = {}
    for name, parameter in inspect.signature(record).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            found |= get_type_hints(*get_args(get_type_hints(record)[name]))
        else:
            found[name] = parameter.annotation
    return found


def operator(*names: str, since: int = 0) -> Callable[[Recording], Recording]:
    """Enters a recording. One with a parameter `outputs` is told how many the node has."""

    def enter(record: Recording) -> Recording:
        for name in names:
            entry = Operator(record, _parameters(record))
            OPERATORS.setdefault(name, {})[since] = entry
        return record

    return enter


def find(name: str, opset: int) -> Operator | None:
    versions = OPERATORS.get(name, {})
    return next((versions[v] for v in sorted(versions, reverse=True) if v <= opset), None)


def meaning(attribute: str, value: Any, meanings: Mapping[Any, T]) -> T:
    """What an attribute's value stands for. Any other value is refused."""
    if value not in meanings:
        listed = ", ".join(map(str, meanings))
        raise ArgumentError(f"{attribute}={value!r:.60} is not supported; it may be {listed}")
    return meanings[value]


def one_of(attribute: str, value: T, *allowed: T) -> T:
    return meaning(attribute, value, {each: each for each in allowed})
