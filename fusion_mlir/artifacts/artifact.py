"""`Artifact`, `compile` and `load`."""

from __future__ import annotations

import collections
import os
import sys
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from fusion_mlir import settings
from fusion_mlir import targets as known_targets
from fusion_mlir.artifacts import pages, progress, serialization
from fusion_mlir.artifacts.serialization import ArtifactData
from fusion_mlir.errors import ArgumentError, DeviceError, DTypeError, RangeError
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
        self._output_names = [name for name, _ in data.outputs if name not in data.aliases]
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
        results = [x[()] if type(x) is np.ndarray and not x.ndim else x for x in results]
        return pytree.rebuild(data.structure, self._named(results, args))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Runs it on inputs by name, and gives ndarrays by name."""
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
        values = [inputs[name] for name in names]
        named = self._named(self._run(values, scalars, keep_tensors=False), values)
        return {name: np.asarray(x) for name, x in named.items()} if self._data.aliases else named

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

    def _named(self, results: Sequence[Any], values: Sequence[Any]) -> dict[str, Any]:
        data, named = self._data, dict(zip(self._output_names, results, strict=True))
        if not data.aliases:
            return named
        given = dict(zip(dict(data.inputs), values, strict=True))
        return {
            n: given[data.aliases[n]] if n in data.aliases else named[n] for n, _ in data.outputs
        }

    def _run(
        self, values: Sequence[Any], scalars: Mapping[str, Any], *, keep_tensors: bool
    ) -> list[Any]:
        bound = self._bound or self._ensure_bound()
        # No Tensor can exist before its module is imported, and importing it takes time.
        tensors = sys.modules.get("fusion_mlir.tensor.tensor")
        inputs: list[Any] = []
        any_tensor = False
        for value, (name, spec) in zip(values, self._data.inputs, strict=True):
            if type(value) is np.ndarray:
                inputs.append(value)
            elif tensors is not None and isinstance(value, tensors.Tensor):
                inputs.append(value)
                any_tensor = True
            else:
                inputs.append(_as_array(value, name, spec))
        # Tensors can overlap only within one cell. Comparing all pairs would be slow.
        rivals = collections.defaultdict[object, list[int]](list)
        for position, x in enumerate(inputs) if bound.written else ():
            rivals[None if type(x) is np.ndarray else x._cell].append(position)
        for position in bound.written:
            x = inputs[position]
            others = [
                n for n in rivals[None if type(x) is np.ndarray else x._cell] if n != position
            ]
            self._check_writable(position, values[position], inputs, others)
        if tensors is None or not any_tensor:
            return bound.arrays(inputs, scalars)
        from fusion_mlir.tensor import donation, stream

        results = donation.call_with_tensors(bound, inputs, scalars)
        if keep_tensors:
            return [tensors.Tensor._of(stream.leaf(b), b.device) for b in results]
        for result in results:
            result.check()
        return [result.read_unchecked() for result in results]

    def _check_writable(
        self, position: int, value: Any, inputs: Sequence[Any], others: Sequence[int]
    ) -> None:
        names, x = self._data.inputs, inputs[position]
        name = names[position][0]
        if isinstance(value, np.ndarray):
            is_writable = value.flags.writeable
            near = (n for n in others if np.may_share_memory(x, inputs[n]))
            shared = [n for n in near if np.shares_memory(x, inputs[n])]
        elif x is value:
            from fusion_mlir.tensor import donation

            is_writable = donation.is_writable(x)
            shared = [n for n in others if donation.overlap(x, inputs[n])]
        else:
            kind = type(value).__name__
            raise DTypeError(
                f"input {name!r} is written, so it must be an ndarray or a Tensor, not a {kind}"
            )
        if not is_writable:
            raise ArgumentError(f"input {name!r} is read-only, and the function writes to it")
        if shared:
            raise ArgumentError(
                f"input {name!r} is written, and shares memory with {names[shared[0]][0]!r}"
            )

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


def _as_array(value: Any, name: str, spec: TensorSpec) -> Array:
    """Arrays keep their dtype. Python numbers and lists take the input's, if of their kind."""
    try:
        array = np.asarray(value)
        if hasattr(value, "dtype"):
            return array
        others = "biuf" if spec.dtype in dtypes.FLOATS else "biu"
        kinds = {"b": "b", "c": "biufc"}.get(spec.dtype.kind, others)
        if array.dtype.kind in kinds or not array.size or (type(value) is int and "i" in kinds):
            with np.errstate(over="ignore"):
                return np.asarray(value, spec.dtype)
    except OverflowError as error:
        raise RangeError(f"input {name!r}: {error}") from None
    except (TypeError, ValueError):
        pass
    raise DTypeError(f"input {name!r} must be {spec}, not {value!r:.60}")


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
