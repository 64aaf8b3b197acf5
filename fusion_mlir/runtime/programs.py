"""A compiled graph as plain data: the code, and what it takes to call it safely."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from fusion_mlir.ir.dtypes import as_dtype
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.size_text import parse_size
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.runtime.footprints import Footprint
from fusion_mlir.runtime.signatures import NamedSpecs, Signature


@attrs.frozen(eq=False)
class Program:
    """`main` gives the graph's results and then its status words; `prepare` derives weights."""

    code: bytes = attrs.field(repr=False)
    main: Signature
    prepare: Signature | None
    indices: Signature | None  # Gives the indices from data that `footprints` need.
    footprints: tuple[Footprint, ...]  # One for each input that `main` writes.
    # The graph's own inputs and guards. In `main`, symbols that must be equal have been merged.
    parameters: NamedSpecs
    guards: tuple[Guard, ...]
    # For each result and then each write, as bits: the inputs and the checks that it depends on.
    dependencies: tuple[tuple[int, int], ...]
    launches: int
    work: Size  # Very roughly, picoseconds on one core.

    def describe(self) -> dict[str, Any]:
        """Everything but the code, as JSON data."""
        return {
            "main": _describe_signature(self.main),
            "prepare": self.prepare and _describe_signature(self.prepare),
            "indices": self.indices and _describe_signature(self.indices),
            "footprints": [footprint.describe() for footprint in self.footprints],
            "parameters": describe_specs(self.parameters),
            "guards": [[str(g.left), g.relation, str(g.right)] for g in self.guards],
            "dependencies": [[hex(bits) for bits in pair] for pair in self.dependencies],
            "launches": self.launches,
            "work": str(self.work),
        }

    @staticmethod
    def described(data: Mapping[str, Any], code: bytes) -> Program:
        return Program(
            code,
            _read_signature(data["main"]),
            data["prepare"] and _read_signature(data["prepare"]),
            data["indices"] and _read_signature(data["indices"]),
            tuple(map(Footprint.described, data["footprints"])),
            read_specs(data["parameters"]),
            tuple(Guard(parse_size(a), how, parse_size(b)) for a, how, b in data["guards"]),
            tuple((int(inputs, 16), int(checks, 16)) for inputs, checks in data["dependencies"]),
            int(data["launches"]),
            parse_size(data["work"]),
        )


def describe_specs(specs: NamedSpecs) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "dtype": spec.dtype.name,
            "shape": [size if isinstance(size, int) else str(size) for size in spec.shape],
        }
        for name, spec in specs
    ]


def read_specs(data: Any) -> NamedSpecs:
    def spec(entry: Any) -> TensorSpec:
        shape = [size if isinstance(size, int) else parse_size(size) for size in entry["shape"]]
        return TensorSpec(shape, entry["dtype"])

    return tuple((str(entry["name"]), spec(entry)) for entry in data)


def _describe_signature(signature: Signature) -> dict[str, Any]:
    return {
        "name": signature.name,
        "parameters": describe_specs(signature.parameters),
        "weights": describe_specs(signature.weights),
        "results": describe_specs(signature.results),
        "symbols": list(signature.symbols),
        "scalars": [[name, dtype.name] for name, dtype in signature.scalars],
        "written": list(signature.written),
        "offsets": signature.offsets,
        "scratch": None if signature.scratch is None else str(signature.scratch),
    }


def _read_signature(data: Any) -> Signature:
    return Signature(
        data["name"],
        read_specs(data["parameters"]),
        read_specs(data["weights"]),
        read_specs(data["results"]),
        tuple(data["symbols"]),
        tuple((name, as_dtype(dtype)) for name, dtype in data["scalars"]),
        tuple(map(int, data["written"])),
        data["offsets"],
        data["scratch"] and parse_size(data["scratch"]),
    )
