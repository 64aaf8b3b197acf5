"""The arrays that a traced function can reach, and the tensors that stand in for them."""

from __future__ import annotations

import operator
from typing import Any

import attrs
import numpy as np

from fusion_mlir.errors import ArgumentError, DeviceError
from fusion_mlir.ir import build, dtypes, sizes
from fusion_mlir.ir.sizes import Expr, Size
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Value
from fusion_mlir.runtime.buffers import Buffer
from fusion_mlir.runtime.devices import Device
from fusion_mlir.runtime.overlaps import FEW_PAIRS, arrays_overlap, first_overlap
from fusion_mlir.runtime.staging import overlaps_itself
from fusion_mlir.tensor import stream
from fusion_mlir.tensor.donation import buffer_of, is_writable, overlap
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tensor.views import LostArray, Storage
from fusion_mlir.tracing.attempts import NotCompiled, Pinning, Restart, TraceOptions
from fusion_mlir.tracing.history import ShapeProfile
from fusion_mlir.tracing.host import HostProgram
from fusion_mlir.tracing.numbers import HostNumber, TracedSize
from fusion_mlir.tracing.sequences import OpenList

_LARGEST_PINNED = 1 << 20  # In bytes; each call compares them all.
_LARGEST_OPEN = 1 << 31  # A larger integer is no size, and its products could overflow.


@attrs.frozen(eq=False)
class ArrayInput:
    """One array of the caller's. `initial` is a placeholder, or holds the data of a weight."""

    real: Any
    variable: str
    label: str
    tensor: Tensor
    initial: Value

    @property
    def is_written(self) -> bool:
        return self.tensor._cell.value is not self.initial


def _is_contiguous(array: Any) -> bool:
    if isinstance(array, Tensor):
        return array._storage.row_major and not array._chain
    return bool(array.flags.c_contiguous)


@attrs.define
class Arrays:
    """Under `jit` every array is an input of the graph, except for steady captured tensors."""

    program: HostProgram
    options: TraceOptions
    history: ShapeProfile
    owner: int = 0  # Tells apart the objects that one method is called on.
    slots: list[ArrayInput] = attrs.Factory(list)
    sizes: dict[str, int] = attrs.Factory(dict)  # The example of each symbolic size.
    integers: dict[str, str] = attrs.Factory(dict)  # The label of each, by its variable.
    free_symbols: list[str] = attrs.Factory(list)  # Those that are integers, not axes.
    has_open_integers: bool = False
    has_tensors: bool = False
    could_pin: Pinning = Pinning.NONE  # The most that a later attempt could pin.
    _by_storage: dict[int, ArrayInput] = attrs.Factory(dict)

    @property
    def device(self) -> Device:
        return self.options.device

    def stand_in(
        self, array: Any, variable: str, label: str, *, argument: bool, drawn: bool = False
    ) -> Tensor:
        self.program.guard_type(variable, array, label)
        if isinstance(array, Tensor):
            self._check_device(array, label)
            weight = None if argument else self._weight(array, variable, label)
            value = self._placeholder(array, variable, label) if weight is None else weight
        else:
            can_pin = not argument and array.nbytes <= _LARGEST_PINNED
            level = Pinning.DRAWS if drawn else Pinning.CAPTURED
            self.could_pin = max(self.could_pin, level if can_pin else Pinning.NONE)
            if not can_pin or self.options.pinning < level:
                value = self._placeholder(array, variable, label)
            else:
                value = build.weight(array) if drawn else self._pinned(array, variable, label)
        if array.ndim > 1 and not isinstance(value.data, Buffer):
            self.guard_layout(array, variable, label)
        return self.add(array, variable, label, value)

    def guard_layout(self, array: Any, variable: str, label: str) -> None:
        """It decides whether a reshape is a view, and so what a write reaches."""
        if _is_contiguous(array):
            condition = f"{variable}.flags.c_contiguous"
            if isinstance(array, Tensor):
                condition = f"{self.program.constant(_is_contiguous)}({variable})"
            self.program.guard(condition, f"the layout of {label} changed")

    def add(self, array: Any, variable: str, label: str, value: Value) -> Tensor:
        scalar = isinstance(array, Tensor) and array._scalar
        tensor = Tensor._of(value, self.device, scalar=scalar, contiguous=_is_contiguous(array))
        tensor._storage.born = -1  # It was there before any loop, whenever it is first read.
        self.slots.append(ArrayInput(array, variable, label, tensor, value))
        self._by_storage[id(tensor._storage)] = self.slots[-1]
        return tensor

    def base_of(self, tensor: Tensor) -> ArrayInput | None:
        """The caller's array that `tensor` is, or is a view of."""
        return self._by_storage.get(id(tensor._storage))

    def is_callers(self, storage: Storage) -> bool:
        return id(storage) in self._by_storage

    def may_be_view(self, tensor: Tensor) -> bool:
        """Whether only the layout decides if `tensor` is a view of one of the caller's arrays."""
        group = tensor._storage._may_alias
        is_unknown = group is not None and self.base_of(tensor) is None
        return is_unknown and any(slot.tensor._storage._may_alias is group for slot in self.slots)

    def close(self) -> None:
        self.slots.clear()
        self._by_storage.clear()

    def frozen(self, array: Any, variable: str, label: str) -> Tensor:
        """The array as a constant, which is what `record` makes of all that it captures."""
        kept = buffer_of(array).snapshot() if isinstance(array, Tensor) else np.array(array)
        return self.add(array, variable, label, build.weight(kept))

    def _check_device(self, tensor: Tensor, label: str) -> None:
        device = tensor._cell.device
        if device is not self.device:
            if self.options.device_is_fixed or self.has_tensors:
                raise DeviceError(f"{label} is on {device}, but this call runs on {self.device}")
            raise Restart(device=device, device_is_fixed=True)
        self.has_tensors = True

    def _weight(self, tensor: Tensor, variable: str, label: str) -> Value | None:
        buffer = buffer_of(tensor)
        version = tensor._cell.value
        if buffer.is_exported or not self.history.is_steady(label, self.owner, id(version)):
            return None
        same, held = self.program.constant(tensor), self.program.constant(version)
        unchanged = (
            f"{variable} is {same} and {self.program.constant(tensor._cell)}.value is {held}"
        )
        self.program.guard(unchanged, f"the captured tensor {label} changed")
        return stream.leaf(buffer)

    def _pinned(self, array: Any, variable: str, label: str) -> Value:
        contents = self.program.constant((array.dtype, array.shape, array.tobytes()))
        same = f"({variable}.dtype, {variable}.shape, {variable}.tobytes()) == {contents}"
        self.program.guard(same, f"the contents of {label} are needed, and changed")
        return build.weight(np.array(array))

    def _placeholder(self, array: Any, variable: str, label: str) -> Value:
        program, shape = self.program, array.shape
        dtype = dtypes.as_dtype(array.dtype)
        if isinstance(array, Tensor):
            device = program.constant(self.device)
            program.guard(f"{variable}._cell.device is {device}", f"{label} changed device")
            variable += "._spec"
        same_dtype = f"{variable}.dtype == {program.constant(array.dtype)}"
        program.guard(same_dtype, f"the dtype of {label} changed")
        varying = self.history.varying_axes(label, dtype, shape)
        reason = f"the shape of {label} changed"
        if not (self.options.symbolic and any(varying)):
            program.guard(f"{variable}.shape == {tuple(map(int, shape))}", reason)
            return build.placeholder(TensorSpec(shape, dtype))
        held = program.let(f"{variable}.shape", shape)
        program.guard(f"len({held}) == {len(shape)}", reason)
        traced: list[Size] = []
        for axis, size in enumerate(shape):
            program.guard(f"{held}[{axis}] " + ("> 1" if varying[axis] else f"== {size}"), reason)
            traced.append(self._symbol(f"{held}[{axis}]", size) if varying[axis] else size)
        return build.placeholder(TensorSpec(traced, dtype))

    def _symbol(self, expression: str, example: int) -> Expr:
        name = f"n{len(self.sizes)}"
        self.sizes[name] = example
        self.program.symbols[name] = self.program.let(expression, example)
        return sizes.symbol(name)

    def open_integer(self, value: int, variable: str, label: str) -> TracedSize | None:
        """A symbolic size for an integer that has varied as a size or a position."""
        self.integers[variable] = label
        is_open = self.options.open_integers and self.history.integer_varies(label, value)
        if not (is_open and 1 < value < _LARGEST_OPEN):
            return None
        self.has_open_integers = True
        self.program.guard(f"1 < {variable} < {_LARGEST_OPEN}", f"{label} is needed, and changed")
        return TracedSize(self._free_symbol(variable, value))

    def _free_symbol(self, variable: str, example: int) -> Expr:
        self.free_symbols.append(f"n{len(self.sizes)}")
        return self._symbol(variable, example)

    def count_symbol(self, number: HostNumber) -> Size:
        """An end of a range as a size, which is an argument of the graph unless it is fixed."""
        value, variable = number.example, number.variable
        is_free = (
            self.options.symbolic and not number.pinned and not number.roots <= self.program.fixed
        )
        if not (is_free and type(value) is int and 0 <= value < _LARGEST_OPEN):
            return operator.index(number)
        names = (name for name in self.free_symbols if self.program.symbols[name] == variable)
        if (name := next(names, None)) is not None:
            return sizes.symbol(name)
        self.program.guard(f"0 <= {variable} < {_LARGEST_OPEN}", f"{number.label} is negative")
        return self._free_symbol(variable, value)

    def open_list(self, items: list[Any], variable: str, label: str) -> OpenList | None:
        """An array in place of a list of integers whose length has varied."""
        if {*map(type, items)} != {int} or max(map(abs, items)) >= _LARGEST_OPEN:
            return None
        [varies] = self.history.varying_axes(label, dtypes.INT64, (len(items),))
        if not (varies and self.options.open_integers):
            return None
        self.has_open_integers = True
        condition = f"type({variable}) is list and {{*map(type, {variable})}} == {{int}}"
        self.program.guard(condition, f"{label} holds other items")
        array = np.array(items, np.int64)
        held = self.program.let(f"{self.program.constant(np.array)}({variable})", array)
        return OpenList(self.stand_in(array, held, label, argument=True))

    def note_fixed_integers(self) -> None:
        for variable in self.program.fixed & self.integers.keys():
            self.history.note_fixed(self.integers[variable], self.program.examples[variable])

    def written(self) -> list[ArrayInput]:
        """The arrays that were written, after guarding that nothing else sees their memory."""
        program, written = self.program, [slot for slot in self.slots if slot.is_written]

        for slot in self.slots:
            if slot.tensor._storage.is_lost:
                raise NotCompiled(
                    f"whether a write reaches {slot.label} depends on a loop or a condition",
                    "call .copy() where it gets another name",
                ) from LostArray(slot.label, slot.tensor._storage.joined)
            if slot.tensor._storage.is_stale:
                raise NotCompiled(
                    f"whether a write reaches {slot.label} depends on its layout in memory",
                    "call .copy() before reshaping it",
                )

        for slot in written:
            self.guard_layout(slot.real, slot.variable, slot.label)
            is_array, variable = isinstance(slot.real, np.ndarray), slot.variable
            if not (slot.real.flags.writeable if is_array else is_writable(slot.real)):
                raise ArgumentError(f"{slot.label} is read-only, and the function writes to it")
            test = (
                f"{variable}.flags.writeable" if is_array else program.call(is_writable, variable)
            )
            program.guard(test, f"{slot.label} is read-only")
            if is_array and not slot.real.flags.c_contiguous:
                problem = f"elements overlap in {slot.label}" if overlaps_itself(slot.real) else ""
                self._guard_apart(program.call(overlaps_itself, variable), problem)
        if written and len(self.slots) > 1:
            self._guard_overlaps(written)
        return written

    def _guard_overlaps(self, written: list[ArrayInput]) -> None:
        program, slots = self.program, self.slots
        positions = tuple(map(slots.index, written))
        found = first_overlap([slot.real for slot in slots], positions, overlap)
        if len(written) * len(slots) <= FEW_PAIRS:  # The same tests, without the loop around them.
            compare = overlap if any(isinstance(x.real, Tensor) for x in slots) else arrays_overlap
            others = ((x, y) for x in written for y in slots if x is not y)
            pairs = sorted({tuple(sorted((x.variable, y.variable))) for x, y in others})
            test = f"({' or '.join(program.call(compare, *pair) for pair in pairs)})"
        else:
            variables = f"({', '.join(slot.variable for slot in slots)})"
            constants = map(program.constant, (positions, overlap))
            test = program.call(first_overlap, variables, *constants)
        problem = found and f"{slots[found[1]].label} shares memory with {slots[found[0]].label}"
        self._guard_apart(test, problem or "")

    def _guard_apart(self, overlaps: str, problem: str) -> None:
        """`overlaps` is the test, and `problem` what it finds in this call, if anything."""
        if problem:
            self.program.guard(overlaps, f"no longer: {problem}")
            raise NotCompiled(f"{problem}, which is written", "pass a copy, or the base array")
        self.program.guard(f"not {overlaps}", "an array that is written shares memory")
