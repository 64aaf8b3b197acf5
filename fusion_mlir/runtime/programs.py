"""A compiled graph as plain data: the code, and what it takes to call it safely."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from fusion_mlir.ir.dtypes import as_dtype
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.padding import Padding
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
    # For each output and then each write, as bits: the inputs and the checks that it depends on.
    dependencies: tuple[tuple[int, int], ...]
    launches: int
    work: Size  # Very roughly, picoseconds on one core.
    padding: Padding
    capacities: tuple[tuple[int, str], ...]  # By its number, the capacity that a check is about.

    def to_json(self) -> dict[str, Any]:
        """Everything but the code, as JSON data."""
        return {
            "main": _signature_to_json(self.main),
            "prepare": self.prepare and _signature_to_json(self.prepare),
            "indices": self.indices and _signature_to_json(self.indices),
            "footprints": [footprint.to_json() for footprint in self.footprints],
            "parameters": specs_to_json(self.parameters),
            "guards": [[str(g.left), g.relation, str(g.right), g.origin] for g in self.guards],
            "dependencies": [[hex(bits) for bits in pair] for pair in self.dependencies],
            "launches": self.launches,
            "work": str(self.work),
            "padding": self.padding.fields(),
            "capacities": self.capacities,
        }

    @staticmethod
    def from_json(data: Mapping[str, Any], code: bytes) -> Program:
        return Program(
            code,
            _signature_from_json(data["main"]),
            data["prepare"] and _signature_from_json(data["prepare"]),
            data["indices"] and _signature_from_json(data["indices"]),
            tuple(map(Footprint.from_json, data["footprints"])),
            specs_from_json(data["parameters"]),
            tuple(
                Guard(parse_size(a), how, parse_size(b), *origin)
                for a, how, b, *origin in data["guards"]
            ),
            tuple((int(inputs, 16), int(checks, 16)) for inputs, checks in data["dependencies"]),
            int(data["launches"]),
            parse_size(data["work"]),
            Padding.parse(**data["padding"]),
            tuple((int(check), str(name)) for check, name in data["capacities"]),
        )


def specs_to_json(specs: NamedSpecs) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "dtype": spec.dtype.name,
            "shape": [size if isinstance(size, int) else str(size) for size in spec.shape],
        }
        for name, spec in specs
    ]


def specs_from_json(data: Any) -> NamedSpecs:
    def spec(entry: Any) -> TensorSpec:
        shape = [size if isinstance(size, int) else parse_size(size) for size in entry["shape"]]
        return TensorSpec(shape, entry["dtype"])

    return tuple((str(entry["name"]), spec(entry)) for entry in data)


def _signature_to_json(signature: Signature) -> dict[str, Any]:
    return {
        "name": signature.name,
        "parameters": specs_to_json(signature.parameters),
        "weights": specs_to_json(signature.weights),
        "results": specs_to_json(signature.results),
        "symbols": list(signature.symbols),
        "scalars": [[name, dtype.name] for name, dtype in signature.scalars],
        "written": list(signature.written),
        "offsets": signature.offsets,
        "scratch": None if signature.scratch is None else str(signature.scratch),
        "mailbox": signature.mailbox,
    }


def _signature_from_json(data: Any) -> Signature:
    return Signature(
        data["name"],
        specs_from_json(data["parameters"]),
        specs_from_json(data["weights"]),
        specs_from_json(data["results"]),
        tuple(data["symbols"]),
        tuple((name, as_dtype(dtype)) for name, dtype in data["scalars"]),
        tuple(map(int, data["written"])),
        data["offsets"],
        data["scratch"] and parse_size(data["scratch"]),
        data["mailbox"],
    )
