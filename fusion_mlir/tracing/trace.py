"""One run of a function on stand-ins."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusion_mlir.errors import TraceError
from fusion_mlir.ir import build, dtypes, pytree
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.values import Value, elementwise
from fusion_mlir.runtime import devices
from fusion_mlir.tensor.tensor import Tensor, to_list
from fusion_mlir.tracing import (
    bytecode,
    context,
    functions,
    host,
    messages,
    numbers,
    opaque,
    provenance,
    stand_ins,
)
from fusion_mlir.tracing.apparent_types import apparent_type, class_stand_in
from fusion_mlir.tracing.arrays import Arrays
from fusion_mlir.tracing.attempts import (
    MAX_TRACE_LENGTH,
    SHORT_LOOP,
    NotCompiled,
    Restart,
    TraceOptions,
    TraceTooLong,
)
from fusion_mlir.tracing.builtins import Builtins
from fusion_mlir.tracing.context import Change, Mirror, Origin, is_a
from fusion_mlir.tracing.control.conditions import truth
from fusion_mlir.tracing.control.copies import Copies
from fusion_mlir.tracing.control.regions import ControlFlow
from fusion_mlir.tracing.history import ShapeProfile
from fusion_mlir.tracing.host import HostProgram
from fusion_mlir.tracing.loans import Loans
from fusion_mlir.tracing.results import Builder, Outputs
from fusion_mlir.tracing.unchanging import Unchanging

_MOST_PAIRS = 16  # Beyond this many pairs, a set of ids is the quicker guard against aliasing.
_NEVER_FAILING = (float, format, repr, str, to_list, operator.add, operator.sub, operator.mul)


class Trace:
    """Gives a stand-in for each value that the function reaches, and guards what it relied on."""

    def __init__(
        self, function: Callable[..., Any], options: TraceOptions, history: ShapeProfile
    ) -> None:
        self.options, self.package = options, provenance.package(inspect.unwrap(function))
        self.program = HostProgram()
        self.arrays = Arrays(self.program, options, history)
        self.builtins: dict[str, Any] = Builtins()
        self.mirrors: dict[int, list[Mirror]] = {}
        self.origins: dict[int, Origin] = {}
        self.made_classes: list[type] = []
        self.values: list[Value] = []
        self.flow, self.copies = ControlFlow(self.values), Copies()
        self.has_tensor_arguments, self.cached_calls = False, 0
        self.features = bytecode.CodeFeatures()  # Of all the code that has run.
        self.outputs, self.loans, self.unchanging = Outputs(), Loans(), Unchanging()
        self.deferred_text = messages.DeferredText(options.inspected_text)
        self.snapshots: list[Builder] = []  # What builds each deferred value, and each message.
        self.messages: list[str] = []
        self.destinations: dict[tuple[str, str], None] = {}  # Their callees and files.
        self.may_fail_late = False  # Whether a deferred value can raise an error.
        self.failed_library_call: Any = None
        self._stand_ins: dict[int, tuple[Origin, Any]] = {}  # By the id of the real object.
        self._kept: list[Any] = []  # Keeps the ids in `origins` from being reused.
        self._floats: list[Origin] = []
        self._read: dict[str, Any] = {}
        self._outer = contextvars.copy_context()

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        """Makes this the trace in progress on this thread."""
        settings: dict[contextvars.ContextVar[Any], Any] = {
            context.active: self,
            host.current: None if self.options.frozen else self.program,
            devices.traced: self.arrays.device,
        }
        with contextlib.ExitStack() as stack:
            for variable, value in settings.items():
                stack.callback(variable.reset, variable.set(value))
            stack.callback(self.unchanging.restore)
            yield

    def outside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._outer.run(function, *args, **kwargs)

    def read(self, expression: str, value: Any, label: str, *, argument: bool = False) -> Any:
        if expression not in self._read:
            origin = Origin(value, self.program.let(expression, value), label)
            self._read[expression] = self._stand_in(origin, argument)
        return self._read[expression]

    def adopt(self, value: Any, label: str) -> Any:
        return self.read(self.program.constant(value), value, label)

    def remember(self, origin: Origin, stand_in: Any) -> Any:
        self._stand_ins[id(origin.real)] = origin, stand_in
        self.origins.setdefault(id(stand_in), origin)
        self._kept.append(stand_in)
        if stand_in is origin.real:
            self.unchanging.watch(stand_in)
        return stand_in

    def known(self, value: Any) -> bool:
        return id(value) in self._stand_ins

    def has_made(self, kind: type) -> bool:
        return any(kind is made for made in self.made_classes)

    def _stand_in(self, origin: Origin, argument: bool) -> Any:
        (value, variable, label), program = origin, self.program
        if is_a(value, numbers.Traced | context.StandIn):
            raise TraceError(f"{label} belongs to another trace; pass it as an argument")
        self.has_tensor_arguments |= argument and type(value) is Tensor
        if self.known(value):
            first, stand_in = self._stand_ins[id(value)]
            if variable != first.variable:
                reason = f"{label} is no longer the same object as {first.label}"
                program.guard(f"{variable} is {first.variable}", reason)
            return stand_in
        if _is_run_time_number(value) and not self.options.frozen:
            return self._number(origin)
        if opaque.is_constant(value):
            program.guard_equal(variable, value, f"{label} changed")
            return functions.Template(value) if type(value) is str and "%" in value else value
        return self.remember(origin, stand_ins.make(self, origin, argument))

    def _number(self, origin: Origin) -> Any:
        value, variable, label = origin
        self.program.guard_type(variable, value, label)
        size = self.arrays.open_integer(value, variable, label) if type(value) is int else None
        if size is not None:
            return size
        number = numbers.replayed(self.program, variable, label, frozenset([variable]))
        if type(value) in (float, complex):
            self._floats.append(origin)
            if self.options.shares_floats:
                self.remember(origin, number)
        return number

    def constant(self, result: Any) -> Any:
        def leaf(item: Any, _: str) -> Any:
            if type(item) is not np.ndarray or item.dtype not in dtypes.SUPPORTED:
                return item
            value, contiguous = build.weight(np.array(item)), item.flags.c_contiguous
            tensor = Tensor._of(value, self.arrays.device, scalar=False, contiguous=contiguous)
            tensor._writeable = item.flags.writeable
            if (lender := self.loans.lender(item)) is not None:
                tensor._storage.may_share_with(lender._storage)
            return tensor

        return pytree.map_leaves(leaf, result)

    def lend(self, tensor: Tensor, elements: NDArray[Any]) -> NDArray[Any]:
        return self.loans.lend(tensor, elements)

    def enter(self, code: types.CodeType) -> None:
        self.features = features = self.features | bytecode.features(code)
        self.read_whole(features.bypassed)
        if features.has_while:
            self.note_iteration(None)
        compares_types = features.compares_identity and "type" in features.attributes
        if compares_types and not self.options.real_scalar_types:
            raise Restart(real_scalar_types=True)

    def note_iteration(self, length: Any) -> None:
        if not (self.options.control or (isinstance(length, int) and length <= SHORT_LOOP)):
            raise Restart(control=True)

    def note_array(self, value: Value) -> None:
        self.flow.arrays_made += 1
        self._note(value)
        if (mixed := self.flow.maybe_python_ints) and not value.shape:
            for checked in mixed.checks_for(value):
                self.note_number(checked)

    def note_number(self, value: Value) -> None:
        self.flow.has_python_numbers = True
        self._note(value)

    def _note(self, value: Value) -> None:
        self.values.append(value)
        if len(self.values) > MAX_TRACE_LENGTH:
            raise TraceTooLong

    def note_write(self, storage: Any) -> None:
        self.flow.note_write(storage)

    def key_for_step(self, key: Value) -> Value:
        return self.flow.key_for_step(key)

    @property
    def is_in_region(self) -> bool:
        return bool(self.flow.regions)

    def read_whole(self, kinds: frozenset[str]) -> None:
        if not kinds <= self.options.eager:
            raise Restart(eager=self.options.eager | kinds)

    def compacts_at(self, site: Location) -> bool:
        return site in self.options.compacted

    def compact_early(self, site: Location) -> None:
        raise Restart(compacted=self.options.compacted | {site})

    def class_of(self, value: Any) -> type:
        """Our own code and NumPy's have to see a stand-in for what it is."""
        if not bytecode.asks_for_class():
            return type(value)
        kind: type = class_stand_in(apparent_type(value))
        return kind

    def _snapshot(self, *values: Any) -> tuple[Builder, list[str]]:
        builder = Builder(self, self.outputs, self.deferred_text, snapshot=True)
        self.snapshots.append(builder)
        return builder, [builder.build(value) for value in values]

    def defer(self, kind: type, function: Callable[..., Any], *operands: Any) -> Any:
        variable, first = self.outputs.name(), operands[0]
        is_element = kind in numbers.KINDS and type(first) is Tensor and first._spec.size == 1
        if is_element and self.is_in_region:
            return numbers.converted(kind, function, first)
        if not self.options.frozen:
            self.flow.refuse_effect("formats or converts an array")
        if function is format and type(first) is Tensor:
            format(np.zeros([1] * first.ndim, first.dtype)[()], operands[1])  # It checks the spec.
        self.may_fail_late |= function not in _NEVER_FAILING
        if not self.options.frozen:
            builder, parts = self._snapshot(*operands)
            builder.lines.append(f"{variable} = {self.program.call(function, *parts)}")
        if not is_element:
            return numbers.Deferred(kind, variable, None, None)
        first = Tensor._of(first._value.reshape(()), self.arrays.device)
        value = first._value
        if kind is not int:
            value = value.astype(np.dtype(kind))
        elif value.dtype in dtypes.FLOATS:
            value = elementwise("round" if function is round else "trunc", value)
        recipe = functools.partial(numbers.converted, kind, function, first)
        return numbers.Deferred(kind, variable, value, recipe)

    def truth(self, element: Tensor) -> Any:
        self.note_iteration(None)  # Only rewritten code can test the stand-in.
        return truth(element)

    def text(self, function: Callable[..., str], *operands: Any) -> str | None:
        frame = bytecode.text_caller()
        if frame is None:
            return None
        has_format = function is not str and function is not repr
        if bytecode.is_traced(frame) and (
            marker := self.deferred_text.marker(
                frame, lambda: self.defer(str, function, *operands).variable, has_format=has_format
            )
        ):
            return marker
        if any(type(x) is Tensor or numbers.is_graph_only(x) for x in pytree.leaves(operands)):
            raise NotCompiled(
                "it works on text that it has made from an array", "only print, log or return that"
            )
        return None

    def keep_text(self, value: Any) -> Any:
        if type(value) is not str or len(self.deferred_text.split(value)) == 1:
            return value
        self.deferred_text.note_harmless_call()
        return self.defer(str, str, value)

    def message(self, callee: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.deferred_text.note_harmless_call()
        if kwargs.get("file") is not None and type(kwargs["file"]) is not opaque.Opaque:
            raise NotCompiled("it prints to an object of its own", "call its write method")
        if not self.options.frozen:
            self.flow.refuse_effect("prints or logs")
            file = self.program.let(*opaque.on_host(kwargs.get("file")))
            self.destinations[callee, file] = None
            send, kwargs = messages.sender(kwargs)
            self.messages.append(self.program.call(send, callee, *self._snapshot(args, kwargs)[1]))

    def changes(self) -> dict[Mirror, list[Change]]:
        mirrors = [mirror for listed in self.mirrors.values() for mirror in listed]
        return {mirror: found for mirror in mirrors if (found := list(mirror.changes()))}

    def guard_distinct(self) -> None:
        """Objects that were different stay so, wherever a change or a comparison could tell."""
        origins = [origin for origin, _ in self._stand_ins.values()]
        if self.features.compares_equality:
            # The `==` of a subclass reads a lazy container without calling its hooks.
            kinds = [each.real for each in origins if is_a(each.real, type)]
            bases = (base for kind in kinds for base in kind.__mro__[1:] if base in (dict, list))
            self.read_whole(frozenset(base.__name__ for base in bases))
        if self.features.compares_identity and not self.options.shares_floats:
            if len({id(origin.real) for origin in self._floats}) < len(self._floats):
                raise Restart(shares_floats=True)
            origins += self._floats
        # Even one that ends up unchanged may have been changed and restored meanwhile.
        mutable = {id(mirror.real) for listed in self.mirrors.values() for mirror in listed}
        by_type = collections.defaultdict(list)
        for real, variable, _ in origins:
            # `==`, `in` and dict keys compare instances by identity, unless a class says otherwise.
            by_identity = opaque.has_only_identity(real) and not _is_code(real)
            matters = self.features.compares_identity or by_identity or id(real) in mutable
            if not is_a(real, type | types.ModuleType):
                by_type[type(real)].append((variable, matters))
        for group in by_type.values():
            self._guard_apart(group)

    def _guard_apart(self, group: list[tuple[str, bool]]) -> None:
        program, reason = self.program, "two objects that were different are now one"
        pairs = (
            f"{first} is not {second}"
            for (first, one), (second, other) in itertools.combinations(group, 2)
            if (one or other) and not (program.is_constant(first) and program.is_constant(second))
        )
        needed = any(matters for _, matters in group)
        conditions = list(itertools.islice(pairs, _MOST_PAIRS + 1)) if needed else []
        if len(conditions) > _MOST_PAIRS:
            conditions = [
                f"len({{{', '.join(f'id({name})' for name, _ in group)}}}) == {len(group)}"
            ]
        for condition in conditions:
            program.guard(condition, reason)

    def close(self) -> None:
        """Lets go of the caller's data, which cycles would otherwise keep until a collection."""
        for mirror in (mirror for listed in self.mirrors.values() for mirror in listed):
            vars(mirror).clear()
        self.arrays.close()
        self.program.close()
        vars(self).clear()


def _is_run_time_number(value: Any) -> bool:
    return type(value) in numbers.KINDS or numbers.is_numpy_number(value)


def _is_code(value: Any) -> bool:
    return provenance.is_routine(value) or type(value) in (property, types.CellType)
