"""The calling convention that `codegen.host.entry` emits and `runtime.executables` follows.

An entry point takes, in this order:

    memory     on a CPU only: one buffer that spans the address space, from `ALIGNMENT` up
    weights    a list of handles
    inputs     a handle for each parameter; those that are `written` are updated there
    symbols    an integer each
    scalars    the bits of each
    outputs    a handle for each result
    scratch    one handle for all temporaries; `<name>_transients_size`, if present, gives the size
    mailbox    with loops or branches only: two int64 that both the host and kernels can reach. The
               first ends every loop once it is not zero; kernels post predicates in the second
    fences     on a GPU only: one to wait for and one to signal

A handle is an IREE buffer on a GPU. On a CPU it is an address, since importing each array as a
buffer would take longer than a small kernel does. The memory is aligned to `ALIGNMENT` bytes,
except for the inputs of a function with `offsets`, and holds at least one element.
"""

from __future__ import annotations

from typing import TypeAlias

import attrs

from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.specs import TensorSpec

ALIGNMENT = 64
# Raise this with any change to the convention or to `Program`: older artifacts are then rebuilt.
CONVENTION = 3

NamedSpecs: TypeAlias = tuple[tuple[str, TensorSpec], ...]


@attrs.frozen
class Signature:
    """The parameters and results of one entry point."""

    name: str
    parameters: NamedSpecs
    weights: NamedSpecs
    results: NamedSpecs
    symbols: tuple[str, ...]
    scalars: tuple[tuple[str, DType], ...]
    written: tuple[int, ...] = ()  # The positions of the parameters that it updates in place.
    offsets: bool = False  # Whether inputs need only their elements' alignment.
    scratch: Size | None = None  # In bytes; None where IREE lays it out.
    mailbox: bool = False
