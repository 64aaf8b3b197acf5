"""Streams: the work that one thread has recorded for one device, and when it runs.

A stream refers weakly to the cells with uncomputed values. So a value that no Tensor holds is never
stored, and a computed value drops its operands. A cut is a run that the stream starts by itself.
"""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Iterable, Sequence

import numpy as np

from fusion_mlir.errors import FusionError
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.dtypes import Literal
from fusion_mlir.ir.graph import toposort
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.primitives import MATHS
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.runtime import forks, random
from fusion_mlir.runtime.buffers import Buffer, unreported
from fusion_mlir.runtime.device import Array, Device
from fusion_mlir.runtime.devices import opened_devices
from fusion_mlir.runtime.finalizers import WeakSet
from fusion_mlir.tensor import traced
from fusion_mlir.tensor.batches import RANDOM_DRAW, Batch, owns_buffer

# A stream runs by itself after at least this many primitives, and at most twice as many.
CUT_LENGTH = 512
_COMPILE_COSTS = dict.fromkeys(MATHS, 8)  # These take that much longer to compile.
# Or when it keeps many inputs alive, as `total += fm.asarray(chunk)` does in a loop.
_MANY_INPUTS, _MANY_BYTES = 8, 1 << 29

_KEY = TensorSpec((), dtypes.UINT64)

# Held while values are walked or computed, or a buffer is donated; never while compiling.
_values_lock = forks.Lock()


class Cell:
    """The mutable holder of a value, which a Tensor and its views share."""

    __slots__ = ("__weakref__", "device", "value")

    def __init__(self, value: Value, device: Device) -> None:
        self.device = device
        self.assign(value)

    def assign(self, value: Value, *, is_write: bool = False) -> None:
        self.value = value
        if (trace := traced.observer.get()) is not None:
            trace.note_array(value)
        elif value.defining_op is not None:
            _stream(self.device).add(self, is_write)
        elif type(data := value.data) is Buffer and (data.is_borrowed or data.is_exported):
            self.value = leaf(data.copy())  # Another library's writes must not reach a copy.
            self.device.wait()


class _Stream:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.cells = WeakSet[Cell]()
        self.is_due = False
        self._newest = -1
        self._length = 0
        self._inputs: set[int] = set()
        self._input_bytes = 0
        self._recent: collections.deque[tuple[Location, str]] = collections.deque(maxlen=8)
        self._cuts: set[int] = set()
        self._reads_export = False  # Whether pending work reads memory that may change.

    def add(self, cell: Cell, is_write: bool) -> None:
        self.cells.add(cell)
        if (op := cell.value.defining_op) is not None and op.serial > self._newest:
            measured = self._newest
            self._measure(op)
            self._recent.append((op.location, op.name))
            del op
            if self._reads_export:
                self._newest = measured  # The call's other results may read it too.
                self.cut()
                self.device.wait()
            elif self.is_due or self._should_cut():
                # A write defers the cut: its caller still holds the old value, which bars donation.
                self.is_due = is_write and not self.is_due
                if not self.is_due:
                    self.cut()

    def cut(self) -> None:
        self.run(self._take_values())

    def _measure(self, last: Operation) -> None:
        """Counts the operations and inputs that `last` adds to the pending work."""
        new, pending = {last}, [last]
        while pending:
            for value in pending.pop().inputs:
                if (op := value.defining_op) is None:
                    self._count_input(value)
                elif op.serial > self._newest and op not in new:
                    new.add(op)
                    pending.append(op)
        self._length += sum(_COMPILE_COSTS.get(op.name, 1) for op in new)
        self._newest = last.serial

    def _count_input(self, value: Value) -> None:
        if type(value.data) is Buffer and value.data.is_exported:
            self._reads_export = True
        if id(value) not in self._inputs and isinstance(nbytes := value.spec.nbytes, int):
            self._inputs.add(id(value))
            self._input_bytes += nbytes

    def _should_cut(self) -> bool:
        """Prefers the sites of earlier cuts, so that a loop's pieces share one plan."""
        if self._input_bytes > _MANY_BYTES and len(self._inputs) >= _MANY_INPUTS:
            return True
        if self._length < CUT_LENGTH:
            return False
        site = hash(tuple(self._recent))
        if self._length >= 2 * CUT_LENGTH:
            if len(self._cuts) > CUT_LENGTH:
                self._cuts.clear()
            self._cuts.add(site)
        return site in self._cuts

    def _take_values(self) -> list[Value]:
        """Empties the stream. If the run then fails, each value still runs when it is read."""
        values = [cell.value for cell in self.cells]
        self.cells.clear()
        self.is_due = self._reads_export = False
        self._inputs.clear()
        self._length = self._input_bytes = 0
        return values

    def drain(self, *wanted: Value) -> None:
        """Runs everything that is pending, and `wanted`."""
        self._cuts.clear()
        others = self._take_values()
        try:
            self.run([*wanted, *others])
        except FusionError:
            # The fault may lie with a value that was not asked for.
            if not wanted or set(others) <= set(wanted):
                raise
            self.run(wanted)

    def run_only(self, wanted: Sequence[Value]) -> None:
        """Runs what `wanted` needs, and also stores the intermediates that a Tensor holds."""
        with _values_lock:
            needed = set(toposort(wanted)[0])
            pending = [cell.value for cell in self.cells if cell.value.defining_op is not None]
            intermediates = [value for value in pending if value.defining_op in needed]
            del needed  # These would keep buffers from being donated.
        if len(intermediates) == len(pending):
            self.drain(*wanted)
        else:
            self.run([*wanted, *intermediates])

    def run(self, values: Iterable[Value]) -> None:
        with _values_lock:
            pending = [value for value in dict.fromkeys(values) if value.defining_op is not None]
            if not pending:
                return
            batch = Batch(pending, may_donate=True)
        bound, arguments = batch.plan(self.device)
        if not batch.donates:
            buffers = bound(batch.inputs, arguments)
            with _values_lock:
                batch.publish(buffers)
            return
        with _values_lock:
            if batch.is_current():
                batch.run_in_place(bound, arguments, self.device)
        del batch
        self.run(pending)  # Another thread may have computed a part of it first.


class _Streams(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[Device, _Stream] = {}


_streams = _Streams()


def _stream(device: Device) -> _Stream:
    streams = _streams.by_device
    return streams.get(device) or streams.setdefault(device, _Stream(device))


def leaf(buffer: Buffer) -> Value:
    return Value(buffer.spec, data=buffer)


def upload(array: Array, device: Device) -> Value:
    """A snapshot of the array."""
    return leaf(Buffer.copy_of(array, device))


def _buffer_of(value: Value, device: Device) -> Buffer:
    if value.defining_op is not None:
        _stream(device).drain(value)
    if isinstance(value.data, Buffer):
        return value.data
    [data] = Batch([value]).inputs
    return Buffer.sharing(data, device)


def realise(cell: Cell) -> Buffer:
    """Runs what is pending, if the cell's value is. An index error stays pending on the buffer."""
    return _buffer_of(cell.value, cell.device)


def run_if_due(device: Device) -> None:
    """Makes a cut that the last write deferred."""
    if not is_tracing() and (stream := _stream(device)).is_due:
        stream.cut()


def exclusive_buffer(cell: Cell) -> Buffer:
    """The cell's buffer, to be written in place. It is first copied if anything else can see it."""
    if not _try_claim(cell):
        _stream(cell.device).drain()  # What still reads it may only be waiting to run.
        if not _try_claim(cell):
            cell.value = leaf(realise(cell).copy())
    return realise(cell)


def export(cell: Cell) -> Array:
    """The cell's memory for a DLPack consumer, whose writes will reach no other cell."""
    buffer = realise(cell)
    if buffer.is_borrowed:
        _stream(cell.device).drain()
    elif not buffer.is_exported:
        del buffer
        buffer = exclusive_buffer(cell)
    return buffer.export()


def _try_claim(cell: Cell) -> bool:
    """Gives the cell a new value on the same memory, unless something else holds the old one."""
    original = weakref.ref(cell.value)
    cell.value = leaf(realise(cell))
    if (survivor := original()) is not None:
        cell.value = survivor
    return survivor is None and owns_buffer(cell.value)


def read(value: Value, device: Device) -> Array:
    """The value's contents, read-only where they are not a copy."""
    if is_tracing():
        # The trace keeps its operations, which the compiler can see through.
        with _values_lock:
            batch = Batch([value])
        if batch.operations:
            return batch.run(device)[0].numpy()
    buffer = _buffer_of(value, device)
    contents = buffer.numpy()
    return contents.copy() if isinstance(buffer.memory, np.ndarray) else contents


def sync(cells: Iterable[Cell] | None = None) -> None:
    """Runs what `cells` need, or all that this thread has pending, and waits for it."""
    if cells is None:
        for stream in list(_streams.by_device.values()):
            stream.drain()
        for device in opened_devices():  # Jitted functions and artifacts queue work too.
            device.wait()
        unreported.check()
        return
    values: dict[Device, list[Value]] = {}
    for cell in cells:
        values.setdefault(cell.device, []).append(cell.value)
    for device, wanted in values.items():
        if any(value.defining_op is not None for value in wanted):
            _stream(device).run_only(wanted)
        device.wait()
        for value in wanted:
            _buffer_of(value, device).check()


def is_tracing() -> bool:
    """Whether new cells belong to a trace, so that no stream runs them."""
    return traced.observer.get() is not None


def random_key() -> Value:
    """A uint64 for one draw. Outside a trace it is fixed now, in the order of the program."""
    if (trace := traced.observer.get()) is not None:
        return trace.key_for_step(build.random_key())
    attributes = Attributes({"value": Literal(_KEY.dtype, random.next_key())})
    return Operation("constant", (), (_KEY,), attributes, RANDOM_DRAW).outputs[0]
