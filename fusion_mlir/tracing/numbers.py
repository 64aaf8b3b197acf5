"""What a traced function holds in place of numbers that may differ from call to call.

Arithmetic among them is replayed on the host, with Python's own meaning. Whatever needs the value
itself gets that of the traced call, and leaves a guard.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from fusion_mlir.errors import RangeError, TraceError
from fusion_mlir.frontends.numpy import arguments, casts
from fusion_mlir.ir import bounds, build, dtypes, exponents, guards, locations, pytree, sizes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Expr, Size
from fusion_mlir.ir.values import Value, constant, elementwise, from_parts
from fusion_mlir.runtime.devices import get_device
from fusion_mlir.tensor import hooks, traced
from fusion_mlir.tensor.batches import UnknownValue
from fusion_mlir.tensor.creation import asarray
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tensor.traced import TracedScalar
from fusion_mlir.tracing import host, python_arithmetic
from fusion_mlir.tracing.attempts import NotCompiled
from fusion_mlir.tracing.python_arithmetic import COMPARISONS, Number

KINDS = (int, float, complex)  # Python's numbers that may differ from call to call.
_LARGEST_SAFE_FACTOR = 1 << 15  # No size that fits in memory wraps when multiplied by it.
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_FLOAT_OPERATIONS: dict[Any, str] = {
    operator.add: "add", operator.sub: "sub", operator.mul: "mul", operator.truediv: "div",
    operator.neg: "neg", operator.abs: "abs",
}  # fmt: skip
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_SIZE_BITS = 40  # No array in memory has more elements, and no loop takes more steps.
_SMALL_INTEGERS = range(1 - (1 << _SIZE_BITS), 1 << _SIZE_BITS)
_RANGES = {d: range(np.iinfo(d).min, np.iinfo(d).max + 1) for d in dtypes.INTEGERS}


class Traced(TracedScalar):
    """The operators and conversions that all traced numbers share."""

    __slots__ = ()

    def concrete(self) -> Any:
        """The value in the traced call. The trace then serves only that value."""
        raise NotImplementedError

    def on_host(self) -> Replayed | None:
        """The number as a variable of the host program, if there is one."""
        raise NotImplementedError

    def as_exponent(self) -> Any:
        return exponent(self)

    def __bool__(self) -> bool:
        return bool(apply(operator.ne, self, 0))

    def __index__(self) -> int:
        return operator.index(self.concrete())

    def __int__(self) -> int:
        return int(self.concrete())

    def __float__(self) -> float:
        return float(self.concrete())

    def __complex__(self) -> complex:
        return complex(self.concrete())

    def __hash__(self) -> int:
        return hash(self.concrete())

    def __format__(self, form: str) -> str:
        return self._text(format, form)

    def __repr__(self) -> str:
        return self._text(repr)

    def __str__(self) -> str:
        return self._text(str)

    def _text(self, function: Callable[..., str], *args: Any) -> str:
        trace = traced.observer.get()
        return (trace and trace.text(function, self, *args)) or function(self.concrete(), *args)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        trace = traced.observer.get()
        return type(self) if trace is None else trace.class_of(self)

    def __round__(self, digits: Any = None) -> Any:
        return apply(round, self, digits)

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> Any:
        return other // self, other % self

    def __deepcopy__(self, memo: Any = None) -> Traced:
        return self

    __copy__ = __deepcopy__

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.concrete(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if all(map(is_number, inputs)) and "out" not in options:
            return apply(
                getattr(ufunc, method) if method != "__call__" else ufunc, *inputs, **options
            )
        if not any(isinstance(x, np.ndarray | list | tuple) for x in inputs):
            return NotImplemented
        inputs = tuple(x if is_number(x) else asarray(x) for x in inputs)
        return getattr(ufunc, method)(*inputs, **options)


class TracedNumber(Traced):
    """A Python number: weak, so it takes the dtype of the array that it meets."""

    __slots__ = ()

    @property
    def python_type(self) -> type:
        raise NotImplementedError

    def __fusion_number__(self, dtype: DType) -> Value:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.python_type, name):
            raise AttributeError(f"{self.python_type.__name__!r} object has no attribute {name!r}")
        return _attribute(self, name)


class Replayed(Traced):
    """A number that the host program holds in `variable`, and works out from `roots`."""

    def __init__(
        self, program: host.HostProgram, variable: str, label: str, roots: frozenset[str]
    ) -> None:
        self.program, self.variable, self.label, self.roots = program, variable, label, roots
        self.example = program.examples[variable]
        self.pinned = False

    def on_host(self) -> Replayed:
        if self.program is not host.current.get():
            raise TraceError(f"{self.label} belongs to another trace; pass it as an argument")
        return self

    def concrete(self) -> Any:
        if self.program is host.current.get() and not self.pinned:
            self.pinned = True
            self.program.fixed |= self.roots
            reason = f"the value of {self.label} is needed at {locations.caller('').place}"
            self.program.guard_equal(self.variable, self.example, reason)
        return self.example

    def as_value(self, dtype: DType) -> Value:
        if self.on_host().pinned:
            return constant(self.example, dtype)
        if dtype in dtypes.COMPLEX:
            parts = (_attribute(self, name) for name in ("real", "imag"))
            return from_parts(*(part.as_value(dtypes.real_of(dtype)) for part in parts))
        return self.program.scalar(self.variable, dtype)


class HostNumber(Replayed, TracedNumber):
    """A Python number that reaches the graph as a run-time scalar."""

    @property
    def python_type(self) -> type:
        return type(self.example)

    def __fusion_number__(self, dtype: DType) -> Value:
        if dtype == dtypes.BOOL:
            return constant(bool(self), dtype)
        if dtype in dtypes.INTEGERS:
            whole = self if self.python_type is int else apply(int, self)
            if not apply(range.__contains__, _RANGES[dtype], whole):
                raise RangeError(f"Python integer {self.example} is out of bounds for {dtype}")
            return whole.as_value(dtype) if isinstance(whole, Replayed) else constant(whole, dtype)
        return self.as_value(dtype)


class HostScalar(Replayed):
    """A NumPy scalar: it keeps its dtype, and meets arrays as a tensor of rank 0."""

    shape, ndim, size = (), 0, 1

    @property
    def dtype(self) -> DType:
        return dtypes.as_dtype(self.example.dtype)

    def __fusion_tensor__(self) -> Any:
        return Tensor._of(self.as_value(self.dtype), get_device(None))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.example, name):
            raise AttributeError(f"{type(self.example).__name__!r} has no attribute {name!r}")
        if name in ("item", "astype"):
            return lambda *args: apply(getattr(np.generic, name), self, *args)
        return _attribute(self, name)


def _attribute(number: Traced, name: str) -> Any:
    if name == "conjugate":
        return functools.partial(apply, python_arithmetic.conjugate, number)
    if name in ("real", "imag"):
        return apply(getattr(python_arithmetic, name), number)
    return getattr(number.concrete(), name)


class TracedSize(TracedNumber):
    """A symbolic size. Whole-number arithmetic on it gives sizes again."""

    __slots__ = ("expr",)

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    @property
    def python_type(self) -> type:
        return int

    def __fusion_size__(self) -> Size:
        return self.expr

    def __fusion_number__(self, dtype: DType) -> Value:
        """Kernels compute a size in int64, so whatever could wrap there is left to Python."""
        is_narrow = dtype in dtypes.BITS and dtype != dtypes.INT64
        if is_narrow or sizes.as_symbol(self.expr) is None:
            if isinstance(number := self.on_host(), HostNumber):
                return number.__fusion_number__(dtype)
            if is_narrow and is_step_dependent(self):
                return GraphNumber(_number(self)).__fusion_number__(dtype)
            _require_int64(self.expr)
        return constant(self.expr, dtype)

    def on_host(self) -> Replayed | None:
        program = host.current.get()
        if program is None or is_step_dependent(self):
            return None
        variable = program.let(program.size(self.expr), program.size_example(self.expr))
        return HostNumber(program, variable, f"the size {self.expr}", frozenset())

    def concrete(self) -> int:
        size = guards.fixed(self.expr)
        if size is None and bounds.loop_indices(self.expr) and not bounds.from_data(self.expr):
            raise TraceError("Python needs the value of a loop's index, as a list or a dict does")
        if size is None and bounds.from_data(self.expr):
            raise TraceError("Python needs the value of a size that depends on the data")
        if size is None:
            raise TraceError(
                f"the value of the symbolic size {self.expr} is needed; make it a number"
            )
        return size

    def _text(self, function: Callable[..., str], *args: Any) -> str:
        return str(self.expr) if host.current.get() is None else super()._text(function, *args)


def _require_int64(size: Size) -> None:
    """Makes a recorded graph refuse the sizes for which `size`, or a part of it, would wrap."""
    terms = sizes.terms_of(size)
    for call in (x for atoms, _ in terms for x in atoms if isinstance(x, sizes.Call)):
        _require_int64(call.left)
        _require_int64(call.right)
    bound = sizes.from_terms((atoms, abs(scale)) for atoms, scale in terms)
    if any(len(atoms) > 1 or abs(scale) > _LARGEST_SAFE_FACTOR for atoms, scale in terms):
        guards.require(bound, "<=", _RANGES[dtypes.INT64][-1], f"{size} does not fit in int64")


class NeededValue(TraceError):
    """Python needs a value that only the graph knows. A loop that made it could be unrolled."""

    def __init__(self, message: str, value: Value | None) -> None:
        super().__init__(message)
        self.value = value


class GraphNumber(TracedNumber):
    """A Python number or bool that only the graph can work out."""

    __slots__ = ("literals", "number", "uses")

    def __init__(self, number: Number, literals: frozenset[Any] | None = None) -> None:
        self.number, self.literals = number, literals  # All that it can be, if that is known.
        self.uses: set[DType] = set()  # The dtypes in which it has been computed with.

    @property
    def value(self) -> Value:
        return self.number.value

    @property
    def python_type(self) -> type:
        return {"b": bool, "i": int, "c": complex}.get(self.value.dtype.kind, float)

    def __fusion_number__(self, dtype: DType) -> Value:
        self.uses.add(dtype)
        if (
            dtype in dtypes.SIGNED
            and self.python_type is int
            and self.number.bits < 8 * dtype.itemsize
        ):
            return self.value.astype(dtype)
        return casts.scalar_as(self.value, dtype)

    def as_index(self) -> Any:
        return Tensor._of(self.value, get_device(None)) if self.python_type is int else self

    def on_host(self) -> None:
        return None

    def __bool__(self) -> bool:
        return bool(self.concrete())

    def concrete(self) -> Any:
        try:
            return Tensor._of(self.value, get_device(None))._read().item()
        except UnknownValue:
            raise NeededValue(
                f"Python needs the value of this {self.python_type.__name__}, which only the "
                "compiled code knows; keep to arithmetic, conditions and indexing with it",
                self.value,
            ) from None


class Deferred(TracedNumber):
    """A Python object made from an array, as by `float(x[0])`: known once the kernels have run."""

    __slots__ = ("kind", "recipe", "value", "variable")

    def __init__(self, kind: type, variable: str, value: Value | None, recipe: Any) -> None:
        self.kind, self.variable = kind, variable
        self.recipe: Callable[[], Any] | None = recipe  # Makes it a GraphNumber, with its checks.
        self.value = value  # The same number in the graph, if it is there.

    @property
    def python_type(self) -> type:
        return self.kind

    def __fusion_number__(self, dtype: DType) -> Value:
        if self.value is not None:
            return casts.scalar_as(self.value, dtype)
        value: Value = in_graph(self).__fusion_number__(dtype)
        return value

    @property
    def is_in_graph(self) -> bool:
        return self.recipe is not None

    def as_index(self) -> Any:
        if self.kind is not int:
            return self
        return Tensor._of(self.__fusion_number__(dtypes.INT64), get_device(None))

    def on_host(self) -> None:
        return None

    def concrete(self, *_: Any) -> NoReturn:
        if self.kind is str:
            raise NotCompiled("it reads text that it has formatted", "only print or return that")
        raise TraceError(
            f"this {self.kind.__name__} depends on an argument's elements, so it can only be "
            "printed, stored or returned; compute with the array, and choose with np.where"
        )

    __len__ = __iter__ = __getitem__ = concrete


def is_number(value: Any) -> bool:
    return isinstance(value, Traced | int | float | complex | np.number | np.bool_)


def is_numpy_number(value: Any) -> bool:
    return issubclass(type(value), np.generic) and value.dtype in (*dtypes.NUMBERS, *dtypes.COMPLEX)


def on_host(number: Traced) -> Replayed:
    """`number.on_host()`; or, if the host cannot know it, the error that says why."""
    held = number.on_host()
    result: Replayed = number.concrete() if held is None else held
    return result


def replayed(program: host.HostProgram, variable: str, label: str, roots: frozenset[str]) -> Any:
    """The stand-in for a variable whose type is guarded. Truth values are never left open."""
    example = program.examples[variable]
    if type(example) in KINDS:
        return HostNumber(program, variable, label, roots)
    number = HostScalar(program, variable, label, roots)
    return number if is_numpy_number(example) else number.concrete()


def concrete(value: Any) -> Any:
    """`value`, with the traced numbers in it replaced by their values."""

    def leaf(x: Any, _: str) -> Any:
        if type(x) is slice:
            return slice(*concrete((x.start, x.stop, x.step)))
        return x.concrete() if isinstance(x, Traced) else x

    return pytree.map_leaves(leaf, value)


def exponent(number: Any) -> Any:
    """`number`, or its value if a power by it has special results."""
    if isinstance(number, TracedSize) and (held := number.on_host()) is not None:
        special = exponent(held)
        return number if special is held else special
    if not isinstance(number, Replayed) or np.iscomplexobj(number.example):
        return number
    negative = isinstance(number.example, int | np.integer) and apply(operator.lt, number, 0)
    special = negative or apply(exponents.is_special, number)
    return number.concrete() if special else number


def apply(function: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    """Calls a pure function of numbers, some of them traced."""
    if any(type(x) is Deferred for x in operands):
        if (result := _apply_later(function, operands, options)) is not None:
            return result
    elif (result := _apply_to_sizes(function, operands)) is not None:
        return result
    program = host.current.get()
    if program is None or any(map(is_graph_only, operands)):
        return _apply_in_graph(function, operands, options)
    return _replay(program, function, operands, options)


def _apply_later(function: Any, operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """None if the graph has to do it. The result has the type that ones of the operands' give."""

    def one(x: Any) -> Any:
        return x.python_type(1) if isinstance(x, TracedNumber) else getattr(x, "example", x)

    trace, deferred = traced.observer.get(), [x for x in operands if type(x) is Deferred]
    if trace is None or options or any(x.kind not in KINDS for x in deferred):
        deferred[0].concrete()
    if trace.is_in_region or any(map(is_step_dependent, operands)):
        return None
    if getattr(function, "__name__", "") == "pow" and isinstance(operands[1], Traced):
        return None  # The exponent's value decides the type.
    with np.errstate(all="ignore"):
        kind = type(function(*map(one, operands)))
    if kind not in KINDS:
        return None
    result = trace.defer(kind, function, *operands)
    if all(x.is_in_graph for x in deferred):
        result.recipe = functools.partial(_apply_in_graph, function, operands, {})
    # The host raises Python's errors, such as for a division by zero, before any result is seen.
    name = _FLOAT_OPERATIONS.get(function)
    is_weak = all(map(arguments.weak_type, operands))
    has_float = any(type(one(x)) is float for x in operands)  # Ints are divided exactly.
    if (
        name
        and kind is float
        and is_weak
        and has_float
        and all(x.value is not None for x in deferred)
    ):
        result.value = elementwise(name, *(arguments.cast(x, dtypes.FLOAT64) for x in operands))
    return result


def _replay(
    program: host.HostProgram, function: Any, operands: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    found: list[Replayed] = []

    def leaf(value: Any) -> tuple[str, Any]:
        if not isinstance(value, Traced):
            return program.constant(value), value
        number = on_host(value)
        found.extend([] if number.pinned else [number])
        return number.variable, number.example

    if any(callable(x) and not isinstance(x, type) for x in pytree.leaves((operands, options))):
        return function(*concrete(operands), **concrete(options))  # A callback runs only now.
    text, examples = host.spell(operands, leaf)
    options = concrete(options)
    try:
        with np.errstate(all="ignore"):
            example = function(*examples, **options)
    except Exception:
        concrete(operands)  # The user may catch it, and then the path taken depends on the values.
        raise
    if not found or not is_number(example):
        concrete(operands if found else ())
        return example
    keeps_type = getattr(function, "__name__", "") in ("add", "sub", "mul", "truediv", "neg")
    if isinstance(example, np.generic):
        function = _quietly(function)
    keywords = f"**{program.constant(options)}" if options else ""
    variable = program.let(f"{program.constant(function)}({text[1:-1]}{keywords})", example)
    label = found[0].label
    if not keeps_type and not isinstance(example, bool | np.bool_):
        kind = program.constant(type(example))
        program.guard(f"type({variable}) is {kind}", f"a number made from {label} changed type")
    return replayed(program, variable, label, frozenset().union(*(n.roots for n in found)))


@functools.lru_cache(256)
def _quietly(function: Callable[..., Any]) -> Callable[..., Any]:
    return np.errstate(all="ignore")(function)


def _apply_to_sizes(function: Any, operands: tuple[Any, ...]) -> Any:
    """The result as a size or a truth value, where the algebra of sizes gives it."""
    if not any(isinstance(x, TracedSize) for x in operands):
        return None
    if not all(isinstance(x, TracedSize | HostNumber) or type(x) is int for x in operands):
        return None
    if any(isinstance(x, HostNumber) and x.python_type is not int for x in operands):
        return None
    name = function.__name__
    exact = ("add", "sub", "mul", "floordiv", "mod", "neg", "pos", "int", *COMPARISONS)
    if name not in exact or isinstance(function, np.ufunc):
        return None
    # An int that meets a size is nearly always part of a shape, so it is fixed at once.
    first, *rest = (x.expr if isinstance(x, TracedSize) else int(x) for x in operands)
    if name in COMPARISONS:
        return _compare(name, first, rest[0])
    if name in ("floordiv", "mod"):
        is_positive = guards.decide(1, "<=", rest[0])
        if is_positive is False or (is_positive is None and bounds.loop_indices(rest[0])):
            return None
    size = first if name in ("pos", "int") else function(first, *rest)
    return TracedSize(size) if isinstance(size, Expr) else size


def _compare(name: str, left: Size, right: Size) -> bool | None:
    if name in ("gt", "ge"):
        left, right = right, left
    if name in ("eq", "ne"):
        verdict = guards.decide(left, "==", right)
    else:
        verdict = guards.decide(left + int(name in ("lt", "gt")), "<=", right)
    return None if verdict is None else verdict != (name == "ne")


def is_step_dependent(value: Any) -> bool:
    """Whether it is a number that the graph works out, from a loop's step or from data."""
    if type(value) is TracedSize:
        return bool(bounds.loop_indices(value.expr))
    return type(value) is GraphNumber


def is_graph_only(value: Any) -> bool:
    """Whether it is a number that the host does not know before the kernels have run."""
    return is_step_dependent(value) or (type(value) is Deferred and value.kind in KINDS)


def in_graph(number: Any) -> Any:
    """A Python number, as a literal or as a GraphNumber."""
    if type(number) is Deferred:
        if number.recipe is None:
            number.concrete()
        return number.recipe()
    if isinstance(number, Replayed) and number.pinned:
        return number.example
    return GraphNumber(_number(number)) if isinstance(number, HostNumber | TracedSize) else number


def bits_of(number: Any) -> int:
    """How many bits the magnitude of a Python int may have."""
    number = in_graph(number)
    if type(number) is GraphNumber:
        return int(number.number.bits) if number.python_type is int else 1
    return number.bit_length() if type(number) is int else 1


def _number(x: Any) -> Number:
    if type(x) is TracedSize:
        value, ends = x.__fusion_number__(dtypes.INT64), (x.expr, -x.expr)
        bits = max(_magnitude(bounds.upper_bound(end)) for end in ends)
        return Number(value, bits, is_nonzero=any(sizes.is_less(0, end) for end in ends))
    if type(x) is HostNumber and not x.pinned:
        if x.python_type is not int:
            return Number(x.as_value(np.dtype(x.python_type)))
        is_small = apply(range.__contains__, _SMALL_INTEGERS, x)
        return Number(x.__fusion_number__(dtypes.INT64), _SIZE_BITS if is_small else 64)
    if type(x := in_graph(x)) is not GraphNumber:
        return python_arithmetic.of_literal(x)
    x.uses.add(x.value.dtype)
    number: Number = x.number
    return number


def _magnitude(size: Size) -> int:
    if isinstance(size, int):
        return min(size.bit_length(), 64)
    is_linear = all(len(atoms) <= 1 and abs(scale) <= 16 for atoms, scale in size.terms)
    return _SIZE_BITS + 8 if is_linear else 63


def _noted(number: Number) -> GraphNumber:
    """Its checks count even if nothing uses it."""
    if (trace := traced.observer.get()) is not None:
        trace.note_number(number.value)
    return GraphNumber(number)


def of_element(element: Tensor) -> GraphNumber:
    return _noted(python_arithmetic.of_element(element._value.reshape(())))


def converted(kind: type, function: Any, element: Tensor) -> Any:
    """`int`, `float`, `round` or `item` of an array of one element."""
    return apply(round if function is round else kind, of_element(element))


def as_python_int(number: Any) -> Any:
    """`operator.index`, for a number that may be traced."""
    if type(number) is Tensor:
        return of_element(number)
    return apply(int, number) if isinstance(number, Traced) else operator.index(number)


def require(holds: Any, error: type[Exception], message: str) -> None:
    """Raises the error unless `holds`, now or when the graph runs."""
    if type(holds) is Tensor or is_graph_only(holds):
        condition = holds._value if type(holds) is Tensor else holds.value
        _noted(Number(build.check(condition, condition, error.__name__, message)))
    elif not holds:
        raise error(message)


def _as_element(number: Any) -> Any:
    if isinstance(number, HostScalar):
        return number.__fusion_tensor__()
    return Tensor._of(arguments.array(number), get_device(None))


def _apply_in_graph(function: Any, operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if not any(isinstance(x, TracedSize) or is_graph_only(x) for x in operands):
        return function(*concrete(operands), **concrete(options))
    if isinstance(function, type) and issubclass(function, np.generic):
        return Tensor._of(arguments.array(operands[0], function), get_device(None))
    is_strong = [isinstance(x, np.generic | HostScalar) for x in operands]
    is_maths = function is complex or getattr(function, "__module__", "") in ("math", "cmath")
    if isinstance(getattr(function, "__self__", function), np.ufunc) or (
        any(is_strong) and not is_maths
    ):
        pairs = zip(operands, is_strong, strict=True)
        given = (_as_element(x) if strong or not any(is_strong) else x for x, strong in pairs)
        return function(*given, **options)
    weak = [x.item() if strong else x for x, strong in zip(operands, is_strong, strict=True)]
    if function is round and weak[1:] == [None]:
        weak = weak[:1]
    if not options and all(map(arguments.weak_type, weak)):
        numbers = list(map(_number, weak))
        if len(weak) == 2 and type(weak[1]) is HostNumber and function in _DIVISIONS:
            numbers[1] = numbers[1]._replace(is_nonzero=bool(weak[1]))
        if (result := python_arithmetic.apply(function, *numbers)) is not None:
            return _noted(result)
    return function(*concrete(operands), **concrete(options))


def _operator(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Traced, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        if all(map(is_number, others)):
            return apply(function, *operands)
        if isinstance(others[0], np.ndarray):
            return function(*(x if x is self else asarray(x) for x in operands))
        if hasattr(type(others[0]), "__array_ufunc__") or others[0] is None:
            return NotImplemented
        return function(*(self.concrete() if x is self else x for x in operands))

    return method


for _name in (*_ARITHMETIC, *_BITWISE):
    setattr(Traced, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
for _name in (*_ARITHMETIC, *_BITWISE, *COMPARISONS, "neg", "pos", "abs", "invert"):
    setattr(Traced, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name in ("floor", "ceil", "trunc"):
    setattr(Traced, f"__{_name}__", _operator(getattr(math, _name)))

hooks.traced_size = TracedSize
