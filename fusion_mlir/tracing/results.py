"""Writes the Python that rebuilds what a trace has made, once the kernels have run."""

from __future__ import annotations

import collections
import copy
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.ir import bounds, build, dtypes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, constant
from fusion_mlir.tensor import views
from fusion_mlir.tensor.tensor import Tensor, as_tensor
from fusion_mlir.tracing import classes, containers, context, numbers, opaque, provenance
from fusion_mlir.tracing.attempts import NotCompiled
from fusion_mlir.tracing.container_mirrors import BufferedItems
from fusion_mlir.tracing.context import ABSENT, Tracer, is_a
from fusion_mlir.tracing.control import lists
from fusion_mlir.tracing.control.kinds import OneOf
from fusion_mlir.tracing.draws import GeneratorStandIn
from fusion_mlir.tracing.messages import DeferredText
from fusion_mlir.tracing.sequences import Indices

_VALUE_BASES = (tuple, frozenset, int, float, str)
_SLICE_PARTS = operator.attrgetter("start", "stop", "step")
_EMPTY = {list: "[]", dict: "{}"}


class Outputs:
    """The values that the graph has to give, and the names of the lines that follow it."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.count = 0

    def add(self, value: Value) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def name(self) -> str:
        self.count += 1
        return f"r{self.count}"


class Builder:
    """Adds to `lines` what builds an object, and gives the expression for it.

    A snapshot shows what things hold now, for a message. Otherwise the caller's objects are
    themselves, and arrays that share memory in the trace do so in the call.
    """

    def __init__(
        self, trace: Tracer, outputs: Outputs, text: DeferredText, *, snapshot: bool = False
    ) -> None:
        self.trace, self.program, self.outputs, self.text = trace, trace.program, outputs, text
        self.snapshot, self.shows_objects = snapshot, False
        self.characters: set[str] = set()  # Those of the literal text.
        self.lines: list[str] = []
        self.tensors: list[tuple[str, Tensor]] = []
        self._built: dict[int, tuple[str, Any]] = {}

    def build(self, value: Any) -> str:
        if is_a(value, str) and context.real_class(type(value)) is str:
            return self._text(str.__str__(value))
        if opaque.is_constant(value):
            return self.program.constant(value)
        if type(value) is numbers.Deferred:
            return value.variable
        if numbers.is_graph_only(value):
            return f"out[{self.outputs.add(arguments.array(value))}].item()"
        if is_a(value, numbers.Traced):
            return numbers.on_host(value).variable
        if type(value) is OneOf:
            labels = {code: self.build(label) for label, code in value.codes.items()}
            table = "".join(f"{code}: {label}, " for code, label in sorted(labels.items()))
            other = "None" if value.other is ABSENT else self.build(value.other)
            return f"{{{table}}}.get({self.build(value.code)}, {other})"
        if type(value) is BufferedItems:
            buffers = map(self.build, lists.trimmed(value))
            return self.program.call(lists.unstacker(value), *buffers)
        if (
            type(value) is Tensor
            and not self.snapshot
            and (slot := self.trace.arrays.base_of(value))
        ):
            self.trace.arrays.guard_layout(slot.real, slot.variable, slot.label)
        origin = self.trace.origins.get(id(value))
        is_made = type(value) is GeneratorStandIn and value.is_constant
        if origin is not None and not (is_made or (self.snapshot and _has_contents(value))):
            self.shows_objects |= bool(context.mirrors_of(value)) and not is_a(value, type)
            return origin.variable
        if id(value) not in self._built:
            self._built[id(value)] = self.outputs.name(), value
            self._define(*self._built[id(value)])
        return self._built[id(value)][0]

    def _size(self, size: Size) -> str:
        if bounds.from_data(size):
            return f"int(out[{self.outputs.add(constant(size, dtypes.INT64))}])"
        return self.program.size(size)

    def _listed(self, items: Iterable[Any]) -> str:
        return "".join(f"{self.build(item)}, " for item in items)

    def _text(self, text: str) -> str:
        parts = self.text.split(text)
        self.characters.update(*parts[::2])
        parts[::2] = map(self.program.constant, parts[::2])
        return parts[0] if len(parts) == 1 else f"''.join(({', '.join(parts)}))"

    def _define(self, name: str, value: Any) -> None:
        kind, call = containers.real_type(value), self.program.call
        if kind is GeneratorStandIn:
            self.lines.append(f"{name} = {call(copy.deepcopy, context.origin(value).variable)}")
        elif hasattr(kind, "__fusion_tensor__") or kind is Tensor:
            tensor = as_tensor(value)
            assert tensor is not None
            self.tensors.append((name, tensor.__copy__() if self.snapshot else tensor))
        elif kind is tuple:
            self.lines.append(f"{name} = ({self._listed(value)})")
        elif issubclass(kind, tuple) and provenance.package(kind) == "numpy":
            self.lines.append(f"{name} = {call(kind, self._listed(value))}")
        elif kind is slice:
            self.lines.append(f"{name} = slice({self._listed(_SLICE_PARTS(value))})")
        elif kind is np.ndarray and not value.dtype.hasobject:
            others = (x for _, x in self._built.values() if type(x) is kind and x is not value)
            if any(np.may_share_memory(value, other) for other in others):
                raise NotCompiled(f"it keeps two views of one array of {value.dtype}", "copy one")
            made = f"{self.program.constant(value.copy())}.copy()"
            self.lines.append(
                f"{name} = {made if value.flags.writeable else call(_read_only, made)}"
            )
        elif is_a(value, Indices):
            self.lines.append(f"{name} = {self.program.constant(value.real())}")
        elif is_a(value, type) and not self.trace.has_made(value):
            self.lines.append(f"{name} = {self.program.constant(context.real_class(value))}")
        elif classes.is_plain_enum(kind) or kind is object or kind.__module__ == "fractions":
            made = "object()" if kind is object else self.program.constant(value)
            self.lines.append(f"{name} = {made}")
        elif is_a(value, Exception) and provenance.package(kind) == "builtins":
            self.lines.append(f"{name} = {call(kind, self._listed(value.args))}")
        elif kind in (*containers.LAZY, *classes.DICTS) or context.mirrors_of(type(value)):
            base = classes.builtin_base(kind)
            if base in _VALUE_BASES:
                contents = (
                    [*base.__iter__(value)] if base is frozenset else base.__getnewargs__(value)[0]
                )
                made = call(base.__new__, self.program.constant(kind), self.build(contents))
            elif is_a(value, BaseException):
                made = call(base.__new__, self.program.constant(kind), self._listed(value.args))
            else:
                made = _EMPTY.get(kind) or call(base.__new__, self.program.constant(kind))
            # It is made before it is filled, as it may hold itself.
            self.lines.append(f"{name} = {made}")
            self.change(name, _contents(value, base))
        else:
            raise NotCompiled(
                f"it returns or keeps a {kind.__name__} that it has made",
                "use arrays, numbers, containers, and classes defined outside the function",
            )

    def change(self, target: str, changes: Iterable[context.Change]) -> None:
        for function, *given in list(changes):
            parts = [self.build(argument) for argument in given]
            if function is operator.setitem:
                self.lines.append("{}[{}] = {}".format(target, *parts))
            else:
                self.lines.append(self.program.call(function, target, *parts))

    def arrays(self) -> list[str]:
        """The lines that define the arrays, which have to run before `lines`."""
        counts = collections.Counter(id(tensor._storage) for _, tensor in self.tensors)
        bases: dict[int, str] = {}
        lines = []
        for name, tensor in self.tensors:
            storage, slot = tensor._storage, self.trace.arrays.base_of(tensor)
            if self.trace.arrays.may_be_view(tensor):
                raise NotCompiled(
                    "whether its result is a view of an argument depends on the layout in memory",
                    "call .copy() on it",
                )
            if slot is None and counts[id(storage)] == 1:
                made = f"out[{self.outputs.add(tensor._value)}]"
                if tensor._scalar:
                    made += "" if self.trace.has_tensor_arguments else "[()]"
                elif not tensor._writeable:
                    made = self.program.call(_read_only, made)
            else:
                if id(storage) not in bases:
                    bases[id(storage)] = (
                        f"out[{self.outputs.add(storage.read())}]"
                        if slot is None
                        else slot.variable
                    )
                made = self._view(bases[id(storage)], tensor)
            lines.append(f"{name} = {made}")
        return lines

    def _view(self, base: str, tensor: Tensor) -> str:
        shape = tensor._cell.value.shape
        for link in tensor._chain:
            base, shape = self._link(base, link, len(shape)), link.spec.shape
        if not tensor._chain and tensor is not self._first_of(tensor):
            base += "[...]"
        return base if tensor._writeable else self.program.call(_read_only, base)

    def _first_of(self, tensor: Tensor) -> Tensor:
        """The one that is the array itself, of those that show the whole of its memory."""
        if (slot := self.trace.arrays.base_of(tensor)) is not None:
            return slot.tensor
        return next(t for _, t in self.tensors if t._storage is tensor._storage and not t._chain)

    def _link(self, base: str, link: views.Link, ndim: int) -> str:
        given, program = link.attributes, self.program
        shape = f"({''.join(f'{self._size(size)}, ' for size in link.spec.shape)})"
        match link.name:
            case "slice":
                axes = zip(given["starts"], given["shape"], given["steps"], strict=True)
                parts = (program.call(_range, *map(self._size, axis)) for axis in axes)
                return f"{base}[{', '.join([*parts, '...'])}]"
            case "permute":
                return f"{base}.transpose({given['axes']})"
            case "reshape":
                return f"{base}.reshape({shape})"
            case "broadcast":
                return program.call(np.broadcast_to, base, shape)
            case "bitcast":
                return f"{base}.view({program.constant(link.spec.dtype)})"
            case "as_real":
                return f"{base}[..., None].view({program.constant(link.spec.dtype)})"
            case "as_complex":
                return f"{base}.view({program.constant(link.spec.dtype)})[..., 0]"
            case "window":
                sizes = (self._size(given[key]) for key in ("axis", "size", "step", "dilation"))
                return program.call(_windows, base, *sizes)
        # A view's gather takes evenly spaced positions, the same along every other axis.
        [indices], axis = link.others, given["axis"]
        counts = [size if each == axis else 1 for each, size in enumerate(indices.shape)]
        line = build.slice_(indices, [0] * ndim, counts, [1] * ndim).reshape([counts[axis]])
        return program.call(_spaced, base, str(axis), f"out[{self.outputs.add(line)}]")


def _has_contents(value: Any) -> bool:
    return containers.real_type(value) in (Tensor, tuple, *containers.LAZY, *classes.DICTS)


def _contents(value: Any, base: Any) -> Iterator[context.Change]:
    """The changes that fill a blank object. They run none of the user's code."""
    if containers.is_buffered(value) and containers.mirror_of(value).complete:
        yield list.extend, containers.mirror_of(value).buffered
        return
    context.load_all(value)
    if base is collections.deque:
        yield base.__init__, (), value.maxlen
    if issubclass(base, dict):
        store: Callable[..., Any] = operator.setitem if type(value) is dict else base.__setitem__
        yield from ((store, key, item) for key, item in base.items(value))
    elif base in containers.BASES:
        yield from ((base.add if base is set else base.append, x) for x in base.__iter__(value))
    for name in classes.slots(type(value)).keys() - {"maxlen"}:
        if (held := classes.stored_attribute(value, name)) is not ABSENT:
            yield object.__setattr__, name, held
    attributes = classes.stored_attribute(value, "__dict__")
    if base is types.SimpleNamespace:
        yield from ((object.__setattr__, name, held) for name, held in attributes.items())
    elif attributes is not ABSENT:
        yield object.__setattr__, "__dict__", attributes


def _range(start: int, count: int, step: int) -> slice:
    stop = start + count * step
    return slice(start, stop if stop >= 0 else None, step) if count else slice(0, 0)


def _spaced(base: Any, axis: int, positions: Any) -> Any:
    first, second = np.resize(np.asarray(positions), 2).tolist()
    return base[(slice(None),) * axis + (_range(first, len(positions), second - first or 1),)]


def _windows(base: Any, axis: int, size: int, step: int, dilation: int) -> Any:
    windows = np.lib.stride_tricks.sliding_window_view(base, (size - 1) * dilation + 1, axis)
    return windows[
        (slice(None),) * axis + (slice(None, None, step), ..., slice(None, None, dilation))
    ]


def _read_only(view: Any) -> Any:
    return np.broadcast_to(view, view.shape)
