"""Stand-ins for objects that a trace does not model. They can be passed on, but not used."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion_mlir.errors import TraceError
from fusion_mlir.ir import pytree
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import containers, context, host, numbers, provenance
from fusion_mlir.tracing.attempts import NotCompiled
from fusion_mlir.tracing.context import StandIn

# These cannot change, and stand for themselves.
CONSTANTS = frozenset((
    types.NoneType, types.EllipsisType, types.NotImplementedType, bool, int, float, complex, str,
    bytes, range,
))  # fmt: skip

_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_OTHERS = "call getitem setitem delitem contains index neg pos abs invert lt le gt ge eq ne"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, f"__{name}__") for name in (*_BINARY.split(), *_OTHERS.split())},
    **{f.__name__: f for f in (getattr, setattr, delattr, next, bool, len, hash, repr, format)},
    **{f.__name__: f for f in (str, int, float, iter)},
    "enter": lambda manager: manager.__enter__(),
    "exit": lambda manager, *error: manager.__exit__(*error),
}
_NAMES = ("__name__", "__qualname__", "__module__")
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")


class Opaque(StandIn):
    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return context.current().class_of(self)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__module__", "__doc__"):  # Every class has these, this one too.
            return use(getattr, self, name)
        return object.__getattribute__(self, name)


def use(function: Callable[..., Any], stand_in: Any, *args: Any, **kwargs: Any) -> Any:
    """Ends the trace, before `function` reaches the real object. Only `record` goes on."""
    trace, (real, variable, label) = context.current(), context.origin(stand_in)
    if isinstance(real, np.ndarray | np.void):
        if function is operator.getitem and real.dtype.names and type(args[0]) is str:
            field = f"{variable}[{trace.program.literal(args[0])}]"
            return trace.read(field, real[args[0]], f"{label}[{args[0]!r}]")
        _refuse_array(real, label)
    if function is getattr and isinstance(real, type) and args[0] in _NAMES:
        return getattr(real, args[0])
    if function in (hash, operator.eq, operator.ne) and has_only_identity(real):
        trace.program.guard_same(variable, real, label)
        return hash(real) if function is hash else NotImplemented
    if not trace.options.frozen:
        is_named = function in (getattr, setattr) and not args[0].startswith("__")
        name = f"{label}.{args[0]}" if is_named else label
        what = f"calls {name}" if function is operator.call else f"uses {name}"
        raise NotCompiled(f"it {what}, which a trace cannot follow", _advice(real))
    if provenance.package(real) in ("random", "_random", "secrets"):
        raise TraceError(f"{label} would be drawn only once; use fm.random")
    trace.flow.refuse_effect(f"uses {label}")
    keywords = {name: on_host(value)[1] for name, value in kwargs.items()}
    # Whatever ends a `with` block, its lock or file has to be released.
    positional = args if function is _FUNCTIONS["exit"] else on_host(args)[1]
    result = trace.outside(function, real, *positional, **keywords)
    return trace.adopt(result, label)


def has_only_identity(real: Any) -> bool:
    """Whether `==` asks if two objects of this one's class are the same."""
    equals: Any = type(real).__eq__
    return equals is object.__eq__


def _refuse_array(array: Any, label: str) -> None:
    if isinstance(array, np.ma.MaskedArray):
        raise TraceError(f"{label} is a MaskedArray; pass its data and its mask as two arrays")
    if array.dtype.kind == "O":
        raise TraceError(f"{label} has dtype object; convert it to a dtype of numbers")


def _advice(real: Any) -> str:
    if is_array_like(real) and not callable(real) and type(real) is not np.ndarray:
        return "read it with np.asarray first"
    if provenance.package(real) in ("random", "_random"):
        return "draw from np.random instead"
    return "do that outside the function, and pass the result in"


def is_array_like(real: Any) -> bool:
    if any(hasattr(type(real), name) for name in _ARRAY_PROTOCOLS):
        return True
    try:
        memoryview(real).release()
    except (TypeError, ValueError):
        return False
    return True


def is_constant(value: Any) -> bool:
    is_scalar = context.is_a(value, np.generic) and not context.is_a(value, np.void)
    return type(value) in CONSTANTS or is_scalar or context.is_a(value, np.dtype)


def on_host(value: Any) -> tuple[str, Any]:
    """The expression and the example for an argument of a call that precedes the kernels."""
    trace = context.current()

    def leaf(item: Any) -> tuple[str, Any]:
        if context.is_a(item, numbers.Traced):
            number = item.on_host()
            return leaf(item.concrete()) if number is None else (number.variable, number.example)
        origin = trace.origins.get(id(item))
        if type(item) is Tensor:
            slot = trace.arrays.base_of(item)
            if origin is None or slot is None or slot.is_written:
                return leaf(_known_elements(item))
        if origin is not None:
            return origin.variable, origin.real
        item = str(item) if context.real_class(type(item)) is str else item
        if not (is_constant(item) or context.is_a(item, np.ndarray | type)):
            raise NotCompiled(f"it passes a {type(item).__name__} that it has made to a library")
        return trace.program.constant(context.real_class(item)), context.real_class(item)

    return host.spell(containers.opened(value), leaf)


def _known_elements(tensor: Tensor) -> Any:
    try:
        return tensor._read()[()]
    except TraceError:
        raise NotCompiled("it passes an array that it has computed to a library") from None


def read_call(
    function: Any, args: Any, kwargs: dict[str, Any], callee: str | None = None
) -> tuple[str, Any]:
    """Calls a real function; gives the expression that repeats this, and the result."""
    trace = context.current()
    callee = callee or trace.program.constant(function)
    positional, examples = on_host(tuple(args))
    keywords = {name: on_host(value) for name, value in kwargs.items()}
    named = ", ".join(f"{trace.program.literal(name)}: {keywords[name][0]}" for name in keywords)
    try:
        result = trace.outside(function, *examples, **{k: v for k, (_, v) in keywords.items()})
    except Exception:
        list(map(numbers.concrete, pytree.leaves((args, kwargs))))  # The path depends on them.
        raise
    return f"{callee}({positional[1:-1]}{f'**{{{named}}}' if named else ''})", result


def _method(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def swapped(real: Any, other: Any) -> Any:
        return function(other, real)

    def method(self: Opaque, /, *args: Any, **kwargs: Any) -> Any:
        return use(swapped if reflected else function, self, *args, **kwargs)

    return method


for _name, _function in _FUNCTIONS.items():
    setattr(Opaque, f"__{_name}__", _method(_function))
for _name in _BINARY.split():
    setattr(Opaque, f"__r{_name}__", _method(_FUNCTIONS[_name], reflected=True))
for _name in ("__copy__", "__deepcopy__"):
    setattr(Opaque, _name, _method(operator.methodcaller(_name)))
