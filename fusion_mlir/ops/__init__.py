"""Every operation, as a typed function that composes primitives. One file holds one family.

The functions in these files take graph values. `fm.ops.NAME` is the same operation for users: it
takes Tensors or ndarrays, and is looked up here on first use.
"""

import importlib
from typing import Any

from fusion_mlir.ops import (
    activations,
    arithmetic,
    convolutions,
    creation,
    deformable,
    fourier,
    indexing,
    layers,
    losses,
    movement,
    pools,
    random,
    reductions,
    resampling,
)
from fusion_mlir.ops.registry import REGISTRY

__all__ = [
    "REGISTRY",
    "activations",
    "arithmetic",
    "convolutions",
    "creation",
    "deformable",
    "fourier",
    "indexing",
    "layers",
    "losses",
    "movement",
    "pools",
    "random",
    "reductions",
    "resampling",
]


def __getattr__(name: str) -> Any:
    if name not in REGISTRY:
        raise AttributeError(f"fm.ops has no operation {name!r}")
    public = importlib.import_module("fusion_mlir.api.operations").public(name, REGISTRY[name])
    globals()[name] = public
    return public


def __dir__() -> list[str]:
    return sorted(REGISTRY)
