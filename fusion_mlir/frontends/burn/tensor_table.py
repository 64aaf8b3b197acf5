"""The tensors of a recording by id, and which of them are inputs, weights and outputs."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusion_mlir.errors import ArgumentError, DTypeError, FormatError, ShapeError
from fusion_mlir.frontends import array_files
from fusion_mlir.frontends.burn import symbolic_sizes, wire
from fusion_mlir.frontends.burn.quantised import QuantisedData
from fusion_mlir.ir import build, sizes
from fusion_mlir.ir.editing import replay, with_shapes
from fusion_mlir.ir.graph import Graph, collect
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.sizes import Shape, Size, Symbol
from fusion_mlir.ir.specs import TensorSpec, as_shape
from fusion_mlir.ir.values import Value


class TensorTable:
    """The inputs and outputs are those that the recording declares, or else follow Burn's rule.

    By that rule the inputs are the tensors that nothing computes, in order of first mention, and
    the outputs are the computed ones that are neither consumed nor dropped.
    """

    def __init__(
        self,
        recording: wire.Recording,
        names: Mapping[str, str],
        constants: Mapping[str, Any],
        shapes: Mapping[str, Any],
    ) -> None:
        # The recorded value of each symbol: those of the samples, or those that `shapes` brings in.
        self.examples = dict(recording.samples[0].sizes) if recording.samples else {}
        # The weights of one element, which are scalars by another route.
        self.numbers: dict[Value, float] = {}
        self._recording = recording
        self._declared_inputs = dict.fromkeys(recording.inputs or ())
        self._ids = {name: tensor_id for tensor_id, name in recording.names.items()}
        self._renamed = {self._id(old, "names"): new for old, new in names.items()}
        # A recorded name such as `t7` takes precedence over the default name of tensor 7.
        taken = map(_default_id, recording.names.values())
        displaced = {n: f"_t{n}" for n in taken if n is not None}
        self._names = displaced | recording.names | self._renamed
        self._ids |= {new: tensor_id for tensor_id, new in self._renamed.items()}
        self._named_constants = constants
        self._constants = {self._find_id(name): data for name, data in constants.items()}
        self._shapes = {self._id(name, "shapes"): as_shape(shape) for name, shape in shapes.items()}
        # A size that `shapes` changes to another number is symbolic until the graph is complete.
        self._resized: dict[Symbol, Size] = {}
        self._values: dict[int, Value] = {}
        self._inputs: dict[int, Value] = {}
        self._weights: dict[int, Value] = {}
        self._produced: set[int] = set()
        self._unconsumed: dict[int, None] = {}
        self._new_data: list[NDArray[Any]] = []

    def take_new_data(self) -> list[NDArray[Any]]:
        """The recorded data that has become weights since the last call, if sizes are freed."""
        found, self._new_data = self._new_data, []
        return found if self.examples and not self._recording.samples else []

    def freed_shapes(self) -> list[Shape]:
        """Finds the inputs that `shapes` frees, before the operations that precede them are run."""
        found: dict[int, Shape] = {}
        for data in () if self._recording.samples else self._recording.operations:
            if len(found) == len(self._shapes):
                break
            with contextlib.suppress(FormatError):  # The loader reports it, with its position.
                for tensor in (wire.tensor(each) for _, each in wire.mentions(wire.record(data))):
                    if tensor.id in self._shapes:
                        found.setdefault(tensor.id, tensor.shape)
        return [self._symbolic_shape(tensor_id, shape) for tensor_id, shape in found.items()]

    def read(self, tensor: wire.BurnTensor) -> Value:
        value = self._values.get(tensor.id)
        if value is None:
            value = self._define_leaf(tensor.id, TensorSpec(tensor.shape, tensor.dtype))
        self._check(tensor, value, "was")
        if tensor.is_last_use:
            self._unconsumed.pop(tensor.id, None)
        return value

    def initialise(self, tensor: wire.BurnTensor) -> None:
        self._mark_produced(tensor.id)
        self.read(tensor)

    def initialise_free(self, tensor: wire.BurnTensor, shape: Shape) -> None:
        """An input of a recording with samples, which give it this shape."""
        self._mark_produced(tensor.id)
        if tensor.id in self._constants and shape != tensor.shape:
            raise ArgumentError(f"constants: {self._name(tensor.id)} has a free size")
        self._define_leaf(tensor.id, TensorSpec(shape, tensor.dtype))
        self.read(tensor)

    def produce(self, tensor: wire.BurnTensor, value: Value) -> None:
        self._mark_produced(tensor.id)
        if tensor.id in self._declared_inputs:
            raise FormatError(f"t{tensor.id} is computed here, but declared as an input")
        self._check(tensor, value, "works out as")
        self._values[tensor.id] = value
        self._unconsumed[tensor.id] = None

    def _mark_produced(self, tensor_id: int) -> None:
        if tensor_id in self._produced:
            raise FormatError(f"t{tensor_id} is produced twice")
        if tensor_id in self._values:
            raise FormatError(f"t{tensor_id} is produced here, but was read before")
        self._produced.add(tensor_id)

    def _check(self, tensor: wire.BurnTensor, value: Value, verb: str) -> None:
        shape = (
            symbolic_sizes.recorded_shape(value.shape, self.examples)
            if self.examples
            else value.shape
        )
        if shape != tensor.shape or value.dtype != tensor.dtype:
            aspect = "dtype" if shape == tensor.shape else "shape"
            raise FormatError(
                f"wrong {aspect}: t{tensor.id} is declared as {tensor.dtype}{list(tensor.shape)}, "
                f"but {verb} {value.dtype}{list(shape)}"
            )

    def _define_leaf(self, tensor_id: int, spec: TensorSpec) -> Value:
        """Makes a tensor that nothing computes a weight if its data is known, else an input."""
        data = self._recording.values.get(tensor_id)
        if data is not None and (found := TensorSpec(data.shape, data.dtype)) != spec:
            raise FormatError(f"t{tensor_id} is declared as {spec}, but its value is {found}")
        if tensor_id in self._constants:
            data = self._constant(tensor_id, spec)
        elif tensor_id in self._declared_inputs:
            data = None
        if isinstance(data, QuantisedData):
            value = data.dequantised()
        elif data is not None:
            value = self._weights[tensor_id] = build.weight(data)
            if tensor_id not in self._constants:
                self._new_data.append(data)
            if data.size == 1:
                self.numbers[value] = data.item()
        else:
            is_freed = tensor_id in self._shapes and not self._recording.samples
            shape = self._symbolic_shape(tensor_id, spec.shape) if is_freed else spec.shape
            value = self._inputs[tensor_id] = build.placeholder(TensorSpec(shape, spec.dtype))
        self._values[tensor_id] = value
        return value

    def _constant(self, tensor_id: int, spec: TensorSpec) -> NDArray[Any]:
        given, name = array_files.read(self._constants[tensor_id]), self._name(tensor_id)
        try:
            # A copy, as the graph must not change with the caller's array.
            array = np.asarray(given, None if hasattr(given, "dtype") else spec.dtype).copy()
        except (TypeError, ValueError, OverflowError):
            raise ArgumentError(f"constants: {name} is not an array of {spec.dtype}") from None
        if array.shape != spec.shape:
            raise ShapeError(f"constants: {name} must be {spec}, but has shape {array.shape}")
        if array.dtype.name != spec.dtype.name:
            raise DTypeError(f"constants: {name} must be {spec}, but is {array.dtype}")
        return array

    def _symbolic_shape(self, tensor_id: int, recorded: Shape) -> Shape:
        wanted = self._shapes[tensor_id]
        shape: list[Size] = []
        if len(wanted) != len(recorded):
            raise ShapeError(
                f"shapes: {self._name(tensor_id)} is {recorded}; {wanted} has another rank"
            )
        for size, example in zip(wanted, symbolic_sizes.recorded_shape(recorded, {}), strict=True):
            if size == example:
                shape.append(size)
                continue
            symbol = sizes.as_symbol(size) or Symbol(f"the new size {size} for {example}")
            if symbol.expr != size:
                self._resized[symbol] = size
            if self.examples.setdefault(symbol.name, example) != example:
                values = f"{self.examples[symbol.name]} and {example}"
                raise ShapeError(f"shapes: {symbol.name} stands for both {values}")
            shape.append(symbol.expr)
        return tuple(shape)

    def graph(self, outputs: Sequence[str] | None, assumed: Iterable[Guard]) -> Graph:
        self._define_unmentioned()
        wanted = self._recording.outputs
        if outputs is not None:
            wanted = [self._id(name, "outputs") for name in outputs]
        wanted = list(self._unconsumed) if wanted is None else wanted
        self._check_options(wanted)
        results = self._named(wanted)
        if not results:
            raise FormatError("the recording has no outputs; name some with outputs= (--outputs)")
        inputs = self._named(n for n in self._declared_inputs | self._inputs if n in self._inputs)
        weights = {value: self._name(tensor_id) for tensor_id, value in self._weights.items()}
        graph = collect(inputs, results, weight_names=weights, assumed=assumed)
        if self._recording.samples:
            return with_shapes(graph, {self._name(n): shape for n, shape in self._shapes.items()})
        return _resized(graph, self._resized) if self._resized else graph

    def _define_unmentioned(self) -> None:
        for tensor_id in (*self._declared_inputs, *(self._recording.outputs or ())):
            if tensor_id not in self._values:
                if (data := self._recording.values.get(tensor_id)) is None:
                    raise FormatError(
                        f"t{tensor_id} is in the boundary, but in no operation or value"
                    )
                self._define_leaf(tensor_id, TensorSpec(data.shape, data.dtype))

    def _check_options(self, outputs: Sequence[int]) -> None:
        constants = array_files.without_spares(
            self._named_constants, lambda name: self._find_id(name) in self._weights
        )
        for option, ids, known, role in (
            ("names", self._renamed, self._values, "a tensor"),
            ("outputs", outputs, self._values, "a tensor"),
            ("constants", [self._id(n, "constants") for n in constants], self._weights, "an input"),
            ("shapes", self._shapes, self._inputs, "an input"),
        ):
            for tensor_id in ids:
                if tensor_id not in known:
                    raise ArgumentError(f"{option}: t{tensor_id} is not {role} of the recording")
        owners: dict[str, int] = {}
        named = (*self._names, *self._inputs, *self._weights, *outputs)
        for tensor_id in named if self._names else ():
            if (other := owners.setdefault(self._name(tensor_id), tensor_id)) != tensor_id:
                raise ArgumentError(
                    f"names: t{other} and t{tensor_id} are both {self._name(tensor_id)}"
                )

    def _named(self, ids: Iterable[int]) -> dict[str, Value]:
        return {self._name(tensor_id): self._values[tensor_id] for tensor_id in ids}

    def _name(self, tensor_id: int) -> str:
        return self._names.get(tensor_id, f"t{tensor_id}")

    def _find_id(self, name: Any) -> int | None:
        if isinstance(name, str) and name in self._ids:
            return self._ids[name]
        return _default_id(name)

    def _id(self, name: Any, option: str) -> int:
        if (tensor_id := self._find_id(name)) is not None:
            return tensor_id
        boundary = (*(self._recording.inputs or ()), *(self._recording.outputs or ()))
        known = [self._recording.names[n] for n in boundary if n in self._recording.names]
        hint = f"there are {', '.join(known[:12])[:300]}" if known else "tensor 7 is 't7'"
        raise ArgumentError(f"{option}: no tensor is named {wire.shown(name)}; {hint}")


def _default_id(name: Any) -> int | None:
    is_default_name = isinstance(name, str) and re.fullmatch("t[0-9]{1,20}", name)
    return int(name[1:]) if is_default_name else None


def _resized(graph: Graph, numbers: Mapping[Symbol, Size]) -> Graph:
    def fixed(size: Size) -> Size:
        return sizes.substitute(size, numbers)

    assumed = [Guard(fixed(g.left), g.relation, fixed(g.right)) for g in graph.guards]
    for before, after in zip(graph.guards, assumed, strict=True):
        if after.verdict() is False:
            raise ArgumentError(f"shapes: the recording needs {before}")
    inputs = {
        name: build.placeholder(TensorSpec(tuple(map(fixed, spec.shape)), spec.dtype))
        for name, spec in graph.inputs.items()
    }
    values = replay(graph, list(inputs.values()), numbers)
    return collect(
        inputs,
        {name: values[value] for name, value in graph.results},
        weight_names={values[value]: name for name, value in graph.weights},
        assumed=[guard for guard in assumed if guard.verdict() is None],
    )
