"""The trace in progress, as the stand-ins see it."""

from __future__ import annotations

import contextvars
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

from fusion_mlir import errors
from fusion_mlir.ir import pytree
from fusion_mlir.tensor import traced
from fusion_mlir.tracing.arrays import Arrays
from fusion_mlir.tracing.attempts import TraceOptions
from fusion_mlir.tracing.bytecode import CodeFeatures
from fusion_mlir.tracing.control.regions import ControlFlow
from fusion_mlir.tracing.host import HostProgram

ABSENT = object()
# A class that stands for another holds that one under this name.
REAL_CLASS = "__fusion_class__"

# `(function, *arguments)`: a call on a real object that makes one change, as `setitem` does.
Change: TypeAlias = tuple[Any, ...]


class Origin(NamedTuple):
    """An object of the caller's, the host variable that holds it, and its name in messages."""

    real: Any
    variable: str
    label: str


class Mirror:
    """Copies one mutable object for a trace, part by part as it is read, and finds its changes."""

    def __init__(self, trace: Tracer, origin: Origin, copy: Any) -> None:
        self.trace, self.program, self.copy = trace, trace.program, copy
        self.real, self.variable, self.label = origin
        trace.mirrors.setdefault(id(copy), []).append(self)

    def load(self, key: Any) -> None:
        """Makes the copy answer for one key or name as the real object would, under a guard."""

    def load_all(self) -> None:
        """The same for all of them."""

    def changes(self) -> Iterator[Change]:
        """What makes the real object equal to the copy."""
        raise NotImplementedError


class Tracer(traced.Observer, Protocol):
    program: HostProgram
    arrays: Arrays
    options: TraceOptions
    flow: ControlFlow
    copies: Any  # A `control.copies.Copies`, which needs this module.
    features: CodeFeatures
    package: str  # That of the traced function, which is the user's even if it is installed.
    mirrors: dict[int, list[Mirror]]  # By the id of the copy.
    origins: dict[int, Origin]  # By the id of the stand-in.
    builtins: dict[str, Any]
    made_classes: list[type]  # Those that the function has defined.
    messages: list[str]  # The code that sends each.
    cached_calls: int  # Of functions under `functools.lru_cache`, so far.
    has_tensor_arguments: bool
    failed_library_call: Any  # The function of the outermost one that was given no traced value.

    def read(self, expression: str, value: Any, label: str, *, argument: bool = False) -> Any:
        """The stand-in for `value`, which `expression` gives afresh at each call."""

    def adopt(self, value: Any, label: str) -> Any:
        """The stand-in for this very object."""

    def remember(self, origin: Origin, stand_in: Any) -> Any:
        """Pairs an object with its stand-in, which it gives back."""

    def known(self, value: Any) -> bool:
        """Whether an object has a stand-in already."""

    def has_made(self, kind: type) -> bool:
        """Whether the function has defined this class."""

    def constant(self, result: Any) -> Any:
        """What NumPy has computed while tracing, as tensors that the function may write to."""

    def enter(self, code: types.CodeType) -> None:
        """Notes that this code is about to run."""

    def message(self, callee: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Has each call make a call such as `print`, on what the arguments hold now."""

    def keep_text(self, value: Any) -> Any:
        """`value`, as a list may hold it if it is deferred text."""

    def changes(self) -> dict[Mirror, list[Change]]:
        """What the function has done to the caller's objects, other than to write arrays."""

    def outside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function on real objects, as if no trace were in progress."""


active = cast("contextvars.ContextVar[Tracer | None]", traced.observer)


def current() -> Tracer:
    trace = active.get()
    assert trace is not None
    return trace


def again(error: BaseException) -> BaseException:
    """An error of an earlier attempt, to raise in this one."""
    errors.note_raised(error)
    return error


def note_handled_error() -> None:
    """Python's own errors pass no hook, but their handler has to look up a name or make a call."""
    if type(error := sys.exception()) in (TypeError, AttributeError):
        errors.note_raised(cast(Exception, error))


def mirrors_of(copy: Any) -> list[Mirror]:
    trace = active.get()
    return [] if trace is None else trace.mirrors.get(id(copy), [])


def load_all(*copies: Any) -> None:
    for copy in copies:
        for mirror in mirrors_of(copy):
            mirror.load_all()


def class_dict(kind: type) -> Any:
    """`vars(kind)`, without running a hook."""
    return type.__getattribute__(kind, "__dict__")


def real_class(kind: Any) -> Any:
    return class_dict(kind).get(REAL_CLASS, kind) if issubclass(type(kind), type) else kind


class StandIn:
    """The base of the stand-ins that are not copies. Its methods find their object by `origin`."""

    __slots__ = ()

    def __deepcopy__(self, memo: Any = None) -> Any:
        return self

    __copy__ = __deepcopy__


def origin(stand_in: Any) -> Origin:
    return current().origins[id(stand_in)]


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance`, without asking `value` for its `__class__`."""
    return issubclass(type(value), kinds)


def has_leaf(kinds: Any, nested: Any) -> bool:
    return any(is_a(leaf, kinds) for leaf in pytree.leaves(nested))
