"""A tensor compiler: NumPy code and recorded graphs, fused and compiled through MLIR and IREE."""

import importlib
from typing import TYPE_CHECKING

from fusion_mlir.errors import (
    CompileError,
    DeviceError,
    FormatError,
    FusionError,
    NotCompiledWarning,
    TraceError,
)

__version__ = "0.1.0"

__all__ = [
    "Artifact",
    "CompileError",
    "DeviceError",
    "FormatError",
    "FusionError",
    "Graph",
    "NotCompiledWarning",
    "Tensor",
    "TensorSpec",
    "TraceError",
    "arange",
    "asarray",
    "compile",
    "devices",
    "dump",
    "empty",
    "explain",
    "from_dlpack",
    "full",
    "grad",
    "jit",
    "load",
    "load_graph",
    "ones",
    "ops",
    "random",
    "record",
    "stats",
    "sync",
    "value_and_grad",
    "zeros",
]

# Each name is imported at its first use, so that a program pays only for what it needs.
_MODULES = {"ops": "ops", "random": "api.random"}
_HOMES = {
    "Graph": "ir.graph",
    "TensorSpec": "ir.specs",
    "load_graph": "api.loading",
    "dump": "inspection.stages",
    "explain": "inspection.report",
    "Tensor": "tensor.tensor",
    "asarray": "tensor.creation",
    "zeros": "tensor.creation",
    "ones": "tensor.creation",
    "empty": "tensor.creation",
    "full": "tensor.creation",
    "arange": "tensor.creation",
    "from_dlpack": "tensor.creation",
    "sync": "tensor.creation",
    "jit": "api.jit",
    "record": "api.record",
    "grad": "api.grad",
    "value_and_grad": "api.grad",
    "compile": "artifacts",
    "Artifact": "artifacts",
    "load": "artifacts",
    "stats": "runtime.stats",
    "devices": "runtime.devices",
}

if TYPE_CHECKING:
    from fusion_mlir import ops
    from fusion_mlir.api import random
    from fusion_mlir.api.grad import grad, value_and_grad
    from fusion_mlir.api.jit import jit
    from fusion_mlir.api.loading import load_graph
    from fusion_mlir.api.record import record
    from fusion_mlir.artifacts import Artifact, compile, load
    from fusion_mlir.inspection.report import explain
    from fusion_mlir.inspection.stages import dump
    from fusion_mlir.ir.graph import Graph
    from fusion_mlir.ir.specs import TensorSpec
    from fusion_mlir.runtime.devices import devices
    from fusion_mlir.runtime.stats import stats
    from fusion_mlir.tensor.creation import (
        arange,
        asarray,
        empty,
        from_dlpack,
        full,
        ones,
        sync,
        zeros,
    )
    from fusion_mlir.tensor.tensor import Tensor

else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_MODULES.get(name) or _HOMES[name]}")
        globals()[name] = module if name in _MODULES else getattr(module, name)
        return globals()[name]

    def __dir__():
        return [*__all__, "__version__"]
