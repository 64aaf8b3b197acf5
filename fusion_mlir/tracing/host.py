"""The Python that a warm call runs: the reads, arithmetic and guards that one trace relied on.

A trace writes it line by line. Users' values never enter its text; they are bound to names.
"""

from __future__ import annotations

import contextvars
import itertools
import keyword
import sys
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.ir.values import Value, record


@attrs.frozen
class GuardFailure:
    """What a guard returns when it fails."""

    reason: str


_UNREADABLE = GuardFailure("something that the function read is gone, or fails")

# The program of the `jit` trace in progress. `record` has none, as nothing runs before its graph.
current: contextvars.ContextVar[HostProgram | None] = contextvars.ContextVar("host", default=None)


class HostProgram:
    """Straight-line code over variables, each with the value that it has in the traced call."""

    def __init__(self) -> None:
        self.examples: dict[str, Any] = {}
        self.symbols: dict[str, str] = {}  # The variable that holds each symbolic size.
        self.scalars: dict[tuple[str, DType], Value] = {}
        self.fixed: set[str] = set()  # The variables whose very value was needed.
        self.after_guards: set[str] = set()  # Lines that run once all guards have passed.
        self._namespace: dict[str, Any] = {"__name__": __name__, "floordiv": sizes.floordiv}
        self._constants: dict[int, str] = {}
        self._variables: dict[str, str] = {}
        self._lines: list[str] = []
        self._guards: set[str] = set()
        self._counter = itertools.count()
        self.can_rewind = False  # Whether the code has changed something that `rewind` undoes.

    @property
    def length(self) -> int:
        return len(self._lines)

    def constant(self, value: Any) -> str:
        """A name for this very object."""
        if id(value) not in self._constants:
            name = self._constants[id(value)] = f"c{next(self._counter)}"
            self._namespace[name] = value
        return self._constants[id(value)]

    def is_constant(self, name: str) -> bool:
        return name in self._namespace

    def literal(self, key: Any) -> str:
        """The text for a key or an index. Equal keys of the usual types have equal texts."""
        if type(key) is int:
            return str(key)
        return self.constant(sys.intern(key) if type(key) is str else key)

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def attribute(self, variable: str, name: str) -> str:
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return f"{variable}.{name}"
        return f"getattr({variable}, {self.literal(name)})"

    def let(self, expression: str, example: Any) -> str:
        """A variable that holds `expression` at each call. Equal expressions share one."""
        if expression in self._namespace or expression in self.examples:
            self.examples[expression] = example
            return expression
        if expression not in self._variables:
            self._variables[expression] = self.evaluate(expression, example)
        return self._variables[expression]

    def evaluate(self, expression: str, example: Any) -> str:
        """`let`, for an expression that may give something else each time."""
        name = f"v{next(self._counter)}"
        self.examples[name] = example
        self._lines.append(f"{name} = {expression}")
        return name

    def checkpoint(self, expression: str) -> None:
        """`expression` gives a function that undoes what follows, should a later guard fail."""
        self._lines.append(f"undo.append({expression})")
        self.can_rewind = True

    def rewound(self, expression: str) -> str:
        """`expression`, evaluated once the checkpoints are restored."""
        return f"{self.call(_rewind, 'undo')} or {expression}" if self.can_rewind else expression

    def guard(self, condition: str, reason: str) -> None:
        """The trace serves only those calls in which `condition` holds."""
        if condition not in self._guards:
            self._guards.add(condition)
            failure = self.rewound(self.constant(GuardFailure(reason)))
            self._lines.append(f"if not ({condition}): return {failure}")

    def guard_type(self, variable: str, value: Any, label: str) -> None:
        kind = self.constant(type(value))
        self.guard(f"type({variable}) is {kind}", f"the type of {label} changed")

    def guard_same(self, variable: str, value: Any, label: str) -> str:
        """Guards an object's identity, and gives its name as a constant."""
        if (name := self.let(self.constant(value), value)) != variable:
            self.guard(f"{variable} is {name}", f"{label} changed")
        return name

    def guard_equal(self, variable: str, value: Any, reason: str) -> None:
        """Guards the type too, and tells 0.0 from -0.0."""
        name = self.constant(value)
        if value is None or isinstance(value, bool):
            self.guard(f"{variable} is {name}", reason)
            return
        same = f"{variable} == {name}"
        is_number = isinstance(value, float | np.floating)
        if (
            isinstance(value, complex | np.complexfloating)
            or value != value
            or (is_number and not value)
        ):
            same = f"repr({variable}) == {self.constant(repr(value))}"
        self.guard(f"type({variable}) is {self.constant(type(value))} and {same}", reason)

    def scalar(self, variable: str, dtype: DType) -> Value:
        """The variable as a run-time scalar of the graph."""
        if (variable, dtype) not in self.scalars:
            name = f"s{len(self.scalars)}"
            self.scalars[variable, dtype] = record("scalar", name=name, dtype=dtype)
        return self.scalars[variable, dtype]

    def scalar_names(self) -> dict[tuple[str, DType], str]:
        return {key: f"s{position}" for position, key in enumerate(self.scalars)}

    def size(self, size: Size) -> str:
        """The expression for a symbolic size."""

        def atom(part: sizes.Atom) -> str:
            if isinstance(part, Symbol):
                return self.symbols[part.name]
            return f"{part.function}({self.size(part.left)}, {self.size(part.right)})"

        products = ([str(scale), *map(atom, atoms)] for atoms, scale in sizes.terms_of(size))
        return " + ".join(" * ".join(factors) for factors in products) or "0"

    def size_example(self, size: Size) -> int:
        return sizes.evaluate(size, {name: self.examples[v] for name, v in self.symbols.items()})

    def close(self) -> None:
        """Forgets the traced call. The functions already defined keep their constants."""
        self.examples, self._namespace, self.scalars = {}, {}, {}

    def define(self, body: Sequence[str]) -> Callable[..., Any]:
        """The function of `(args, kwargs)` that gives a GuardFailure, or else runs `body`."""
        lines = [
            "def replay(args, kwargs):",
            *["undo = []"] * self.can_rewind,
            "try:",
            *(f"    {line}" for line in self._lines),
            # Where a read fails, tracing again lets the user's own code meet the error.
            f"except Exception: return {self.rewound(self.constant(_UNREADABLE))}",
            *self.after_guards,
            *body,
        ]
        defined: dict[str, Callable[..., Any]] = {}
        code = compile("\n    ".join(lines), __file__ + " (generated)", "exec")
        exec(code, self._namespace, defined)
        return defined["replay"]


def spell(value: Any, leaf: Callable[[Any], tuple[str, Any]]) -> tuple[str, Any]:
    """The expression and the example for nested tuples and lists, given those of their leaves."""
    if type(value) not in (tuple, list):
        return leaf(value)
    parts = [spell(item, leaf) for item in value]
    text = "".join(f"{text}, " for text, _ in parts)
    example = type(value)(example for _, example in parts)
    return f"({text})" if type(value) is tuple else f"[{text}]", example


def _rewind(undo: list[Callable[[], None]]) -> None:
    for restore in reversed(undo):
        restore()
