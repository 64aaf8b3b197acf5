"""`Artifact`, `compile` and `load`."""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from fusion_mlir import settings
from fusion_mlir import targets as known_targets
from fusion_mlir.artifacts import pages, progress, serialization
from fusion_mlir.artifacts.inputs import as_array, check_written
from fusion_mlir.artifacts.serialization import ArtifactData
from fusion_mlir.errors import ArgumentError, DeviceError
from fusion_mlir.files import PathLike, replacing
from fusion_mlir.ir import dtypes, pytree
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.runtime import container, forks
from fusion_mlir.runtime.calls import BoundExecutable
from fusion_mlir.runtime.device import Array, Device
from fusion_mlir.runtime.devices import get_device
from fusion_mlir.runtime.executables import Executable
from fusion_mlir.runtime.in_place import bind
from fusion_mlir.targets import Target

if TYPE_CHECKING:
    from fusion_mlir.ir.graph import Graph


class Artifact:
    """A compiled graph with its weights. Make one with `fm.compile` or `fm.load`."""

    def __init__(self, data: ArtifactData, device: str | Device | None = None) -> None:
        self._data = data
        self._requested_device = device
        self._bound: BoundExecutable | None = None
        self._lock = forks.Lock()
        self._input_names = [name for name, _ in data.inputs]
        # Each output's position among a call's results, which are followed by its inputs.
        results = [name for name, _ in data.outputs if name not in data.aliases]
        sources = {name: n for n, name in enumerate(results)}
        for name, written in data.aliases.items():
            sources[name] = len(results) + self._input_names.index(written)
        self._sources = [(name, sources[name]) for name, _ in data.outputs]
        getters = {name: operator.itemgetter(n) for name, n in self._sources}
        self._nest = _builder(pytree.rebuild(data.structure, getters))
        plain = [[name, ["tensor", name]] for name, _ in data.inputs]
        self._is_flat = [list(each) for each in data.structure["arguments"]] == plain

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        """The type of each input, by name."""
        return MappingProxyType(dict(self._data.inputs))

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        """The type of each output, by name."""
        return MappingProxyType(dict(self._data.outputs))

    @property
    def writes(self) -> tuple[str, ...]:
        """The inputs that a call updates in place."""
        return self._data.writes

    @property
    def targets(self) -> tuple[str, ...]:
        """The variants that there is code for."""
        return tuple(target.name for target in self._data.programs)

    @property
    def graph(self) -> Graph:
        """The graph that was compiled, with its weights."""
        return self._data.graph()

    @property
    def device(self) -> str:
        """Where it runs."""
        return self._ensure_bound().executable.device.name

    @property
    def capacities(self) -> Mapping[str, int]:
        """The room that the next call starts with, for each size from data that has no bound."""
        return MappingProxyType(self._ensure_bound().capacities)

    def to(self, device: str | Device | None) -> Artifact:
        """The same artifact on another device."""
        moved = Artifact(self._data, device)
        moved._ensure_bound()
        return moved

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs it with the recorded function's arguments, and gives that function's results.

        Arrays in give arrays out. If any input is a Tensor, the results are Tensors.
        """
        data = self._data
        if kwargs or not self._is_flat or len(args) != len(data.inputs):
            given = pytree.bind(data.structure, args, kwargs)
            args = tuple(given[name] for name, _ in data.inputs)
        results = self._run(args, {}, keep_tensors=True)
        for position, x in enumerate(results):
            if type(x) is np.ndarray and not x.ndim:
                results[position] = x[()]
        results += args
        return self._nest(results)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Runs it on inputs by name, and gives ndarrays by name."""
        names = self._input_names
        is_usual = type(inputs) is dict and [*inputs] == names
        scalars = {} if is_usual else self._scalars_among(inputs)
        values = [*inputs.values()] if is_usual else [inputs[name] for name in names]
        results = self._run(values, scalars, keep_tensors=False)
        if not self._data.aliases:
            return {name: results[n] for name, n in self._sources}
        results += values
        return {name: np.asarray(results[n]) for name, n in self._sources}

    def save(self, path: PathLike) -> None:
        """Writes the one file that `fm.load` needs. The same graph gives the same bytes."""
        data = self._data
        with progress.task(f"building {path}"), pages.releasing(data.weights.values()):
            parts = serialization.encode(data)
            with replacing(path) as file:
                file.writelines(parts)

    def __reduce__(self) -> tuple[Any, ...]:
        requested = None if self._requested_device is None else str(self._requested_device)
        return _unpickle, (b"".join(serialization.encode(self._data)), requested)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {spec}" for name, spec in specs)
            for specs in (self._data.inputs, self._data.outputs)
        )
        return f"<Artifact ({inputs}) -> ({outputs}) for {', '.join(self.targets)}>"

    def _scalars_among(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Checks the names that `run` is given. Those that are not inputs must be scalars."""
        if not isinstance(inputs, Mapping):
            raise ArgumentError(f"run takes a dict of inputs by name, not {type(inputs).__name__}")
        names = dict(self._data.inputs)
        scalars = {name: value for name, value in inputs.items() if name not in names}
        wrong = [f"{name!r} is missing" for name in names if name not in inputs]
        if scalars:
            known = dict(self._ensure_bound().executable.scalars)
            wrong += [f"there is no {name!r}" for name in scalars if name not in known]
        if wrong:
            raise ArgumentError(f"the inputs are ({', '.join(names)}), but {' and '.join(wrong)}")
        return scalars

    def _run(
        self, values: Sequence[Any], scalars: Mapping[str, Any], *, keep_tensors: bool
    ) -> list[Any]:
        bound = self._bound or self._ensure_bound()
        inputs, has_tensors = list(values), False
        for position, value in enumerate(values):
            if type(value) is np.ndarray:
                continue
            # No Tensor can exist before its module is imported, and importing it takes time.
            module = sys.modules.get("fusion_mlir.tensor.tensor")
            if module is not None and isinstance(value, module.Tensor):
                has_tensors = True
            else:
                inputs[position] = as_array(value, *self._data.inputs[position])
        if bound.written:
            check_written(self._data.inputs, values, inputs, bound.written)
        if not has_tensors:
            return bound.arrays(inputs, scalars)
        from fusion_mlir.tensor import donation, stream, tensor

        results = donation.call_with_tensors(bound, inputs, scalars)
        if keep_tensors:
            return [tensor.Tensor._of(stream.leaf(b), b.device) for b in results]
        for result in results:
            result.check()
        return [result.read_unchecked() for result in results]

    def _ensure_bound(self) -> BoundExecutable:
        with self._lock:
            if self._bound is None:
                self._bound = self._bind()
            return self._bound

    def _bind(self) -> BoundExecutable:
        """Binds the weights to the first variant that can run here."""
        data = self._data
        requested = None if self._requested_device is None else get_device(self._requested_device)
        preferred = settings.chosen_device()
        variants = sorted(data.programs, key=lambda t: not preferred.startswith(t.kind))
        failures = []
        for target in variants:
            if requested is not None and target.kind != requested.target.kind:
                continue
            try:
                default = preferred if preferred.startswith(target.kind) else target.kind
                device = requested or get_device(default)
                _check_processor(target, device.target)
                executable = Executable(data.programs[target](), device)
                executable.contexts[False]  # A GPU says here whether it can run the code.
            except DeviceError as error:
                failures.append(f"\n  {target.name}: {error}")
                continue
            # Weights and their packed forms are then not both resident.
            with pages.releasing(data.weights.values()):
                return bind(executable, data.weights, data.error_messages)
        name = data.source.name if data.source else "the artifact"
        if not failures:
            listed = ", ".join(self.targets)
            raise DeviceError(f"{name} has no code for {requested}, only for {listed}")
        raise DeviceError(f"{name} has no code that runs here:{''.join(failures)}")


def _check_processor(target: Target, own: Target) -> None:
    if target.architecture == known_targets.HOPPER.architecture != own.architecture:
        raise DeviceError("needs a GPU of compute capability 9.0")
    if target.kind != "cpu" or known_targets.runs_here(target):
        return
    if target.architecture != (found := known_targets.host_architecture()):
        raise DeviceError(f"needs an {target.architecture} processor, and this is {found}")
    present = known_targets.host_features()
    lacking = ", ".join(feature for feature in target.features if feature not in present)
    raise DeviceError(f"needs {lacking}, and this processor has {', '.join(sorted(present))}")


def _builder(template: Any) -> Callable[[Sequence[Any]], Any]:
    """A function that copies a pytree, applying each `itemgetter` in it to its own argument."""
    if (items := pytree.children(template)) is None:
        return template if isinstance(template, operator.itemgetter) else lambda _: template
    parts = {key: _builder(item) for key, item in items}
    if isinstance(template, dict):
        return lambda values: {key: part(values) for key, part in parts.items()}
    make = getattr(template, "_make", type(template))
    return lambda values: make([part(values) for part in parts.values()])


def _unpickle(data: bytes, device: str | None) -> Artifact:
    return Artifact(serialization.decode(container.decode(data, "the pickled artifact")), device)


def compile(
    graph: Graph,
    targets: str | Sequence[str] | None = None,
    *,
    fuse: bool = True,
    portable: bool = False,
) -> Artifact:
    """Compiles a graph ahead of time. The result runs on the first of its targets that is present.

    Args:
        graph: From `fm.record` or `fm.load_graph`.
        targets: Among "cpu", "cpu-host", "cpu-aarch64", "cuda", "cuda-sm_80", "cuda-sm_90" and
            "vulkan"; none has to be present. By default, that of the default device.
        fuse: If false, each primitive is a kernel.
        portable: Uses only the `linalg` lowering.
    """
    from fusion_mlir.ir.graph import Graph

    if not isinstance(graph, Graph):
        raise ArgumentError(
            f"compile takes a Graph, from fm.record or fm.load_graph, not {type(graph).__name__}"
        )
    device = None
    if targets is None:
        device = settings.default_device()
        targets = device.partition(":")[0]
    names = [targets] if isinstance(targets, str) else targets
    if not isinstance(names, Sequence) or not names:
        raise ArgumentError(f'targets must be a list such as ["cpu", "cuda"], not {targets!r}')
    groups = [known_targets.resolve(name) for name in names]
    if not any(x.dtype in dtypes.BYTES for op in graph.walk() for x in op.inputs):
        spare = known_targets.FOR_BYTES
        groups = [tuple(t for t in group if t not in spare) or group for group in groups]
    variants = list(dict.fromkeys(target for group in groups for target in group))
    data = serialization.from_graph(graph, variants, fuse=fuse, portable=portable)
    # The variants of "cpu" that this processor would not pick wait until the artifact is saved.
    with progress.task(f"{len(graph.operations):,} operations"):
        for group in groups:
            data.programs[next(filter(known_targets.runs_here, group), group[0])]()
    return Artifact(data, device)


def load(path: PathLike, device: str | None = None) -> Artifact:
    """Opens a `.fusion` file, without importing the compiler.

    It runs on `device`, or else on the first of its targets that is present. An artifact is native
    code: load only those that you would trust as a shared library.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"load takes the path of an artifact, not {type(path).__name__}")
    return Artifact(serialization.decode(container.open_container(path))).to(device)


def stored_graph(path: PathLike) -> Graph:
    """The graph that an artifact was built from. None of the artifact's code runs."""
    return serialization.decode(container.open_container(path)).graph()
