"""The calling convention that `codegen.host.entry` emits and `runtime.executables` follows.

An entry point takes, in this order:

    memory     on a CPU only: one buffer that spans the address space, from `ALIGNMENT` up
    weights    a list of places
    inputs     a place for each parameter; those that are `written` are updated there
    symbols    an integer each
    scalars    the bits of each
    outputs    a place for each result
    scratch    a place for all temporaries; if IREE lays them out, `<name>_transients_size` sizes it
    fences     on a GPU only: one to wait for and one to signal

A place is a buffer on a GPU, and an address on a CPU, where importing each array as a buffer of
its own would take longer than a small kernel does. Places are aligned to `ALIGNMENT` bytes, except
for the inputs of a function with `offsets`, and hold at least one element.
"""

from __future__ import annotations

from typing import TypeAlias

import attrs

from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.specs import TensorSpec

ALIGNMENT = 64
# Raise this with any change to the convention or to `Program`: older artifacts are then rebuilt.
CONVENTION = 2

NamedSpecs: TypeAlias = tuple[tuple[str, TensorSpec], ...]


@attrs.frozen
class Signature:
    """What one entry point takes and gives."""

    name: str
    parameters: NamedSpecs
    weights: NamedSpecs
    results: NamedSpecs
    symbols: tuple[str, ...]
    scalars: tuple[tuple[str, DType], ...]
    written: tuple[int, ...] = ()  # The positions of the parameters that it updates in place.
    offsets: bool = False
    scratch: Size | None = None  # In bytes; None where IREE lays it out.
