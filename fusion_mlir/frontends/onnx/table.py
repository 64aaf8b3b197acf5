"""The table from ONNX's operators to their converters, the functions that record them.

A converter takes a node's inputs by position and its attributes by name, with the schema's
defaults filled in. An attribute that became an input in a later opset is one parameter for both.

The onnx package has no schemas for ONNX Runtime's own operators, so there a converter's signature
is the schema: its defaults are the attributes' defaults, and its annotations their types.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, get_args, get_type_hints

import attrs

from fusion_mlir.errors import FormatError

Converter = TypeVar("Converter", bound=Callable[..., Any])
T = TypeVar("T")

# The converters follow the definitions in these opsets. A later one could mean something else.
BASE_OPSET, LAST_OPSET = 11, 29
FIRST_OPSET = 7  # Nodes from here on are upgraded to the base.
MICROSOFT = "com.microsoft"


class UnsupportedError(FormatError):
    """An attribute, a value or an element type that we lack, in what may be a valid model."""

    subject = ""  # What `choose` was asked about: an attribute, or a property of the inputs.


@attrs.frozen
class Operator:
    convert: Callable[..., Any]
    # The annotation of each parameter, by name.
    parameters: Mapping[str, Any]

    def takes_flag(self, attribute: str) -> bool:
        return self.parameters[attribute] in ("bool", bool)

    @property
    def takes_nibbles(self) -> bool:
        return any("Nibbles" in str(annotation) for annotation in self.parameters.values())


# Each operator's converters, by the first opset that they serve. Names outside the default domain
# begin with theirs.
OPERATORS: dict[str, dict[int, Operator]] = {}


def _parameters(convert: Callable[..., Any]) -> dict[str, Any]:
    """A group of attributes that operators share is written `**group: Unpack[SomeTypedDict]`."""
    found: dict[str, Any] = {}
    for name, parameter in inspect.signature(convert).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            found |= get_type_hints(*get_args(get_type_hints(convert)[name]))
        else:
            found[name] = parameter.annotation
    return found


def operator(*names: str, since: int = 0) -> Callable[[Converter], Converter]:
    """Registers a converter. A parameter `outputs` is given the node's number of outputs."""

    def register(convert: Converter) -> Converter:
        for name in names:
            entry = Operator(convert, _parameters(convert))
            OPERATORS.setdefault(name, {})[since] = entry
        return convert

    return register


def full_name(name: str, domain: str) -> str:
    return f"{domain}.{name}" if domain else name


def microsoft(*names: str) -> Callable[[Converter], Converter]:
    """Registers a converter for operators of ONNX Runtime's domain."""
    return operator(*(full_name(name, MICROSOFT) for name in names))


def find(name: str, opset: int) -> Operator | None:
    versions = OPERATORS.get(name, {})
    return next((versions[v] for v in sorted(versions, reverse=True) if v <= opset), None)


def choose(attribute: str, value: Any, choices: Mapping[Any, T]) -> T:
    """Looks an attribute's value up in `choices`, and refuses any other value."""
    if value not in choices:
        listed = ", ".join(map(str, choices))
        error = UnsupportedError(f"{attribute}={value!r:.60} is not supported; it may be {listed}")
        error.subject = attribute
        raise error
    return choices[value]


def one_of(attribute: str, value: T, *allowed: T) -> T:
    return choose(attribute, value, {each: each for each in allowed})
