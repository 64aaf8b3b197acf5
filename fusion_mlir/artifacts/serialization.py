"""What an artifact holds, and how that maps to a manifest and sections.

What only compiling needs is imported where it is used, so that a process starts sooner.
"""

from __future__ import annotations

import concurrent.futures
import functools
import json
import shlex
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import attrs

import fusion_mlir
from fusion_mlir import settings, targets
from fusion_mlir.artifacts import progress
from fusion_mlir.errors import ArgumentError, FormatError
from fusion_mlir.ir import pytree
from fusion_mlir.runtime import container
from fusion_mlir.runtime.buffers import host_array
from fusion_mlir.runtime.container import Bytes, Container
from fusion_mlir.runtime.device import Array, iree_version
from fusion_mlir.runtime.programs import Program, specs_from_json, specs_to_json
from fusion_mlir.runtime.signatures import CONVENTION, NamedSpecs
from fusion_mlir.targets import Options, Target

if TYPE_CHECKING:
    from fusion_mlir.ir.graph import Graph


@attrs.frozen(eq=False)
class ArtifactData:
    """The graph and the programs are functions, since a process rarely needs all of them."""

    inputs: NamedSpecs
    outputs: NamedSpecs
    writes: tuple[str, ...]  # The inputs that a call updates in place.
    aliases: Mapping[str, str]  # Maps an output that is a written input to that input.
    structure: pytree.Structure
    error_messages: Sequence[str]
    fuse: bool
    portable: bool
    weights: Mapping[str, Array]
    graph: Callable[[], Graph]
    programs: Mapping[Target, Callable[[], Program]]
    source: Container | None = None


def from_graph(
    graph: Graph, variants: Sequence[Target], *, fuse: bool, portable: bool
) -> ArtifactData:
    from fusion_mlir.compiler import checks

    if missing := [name for name, _ in graph.weights if name not in graph.constants]:
        raise ArgumentError(f"the graph has no data for its weight {missing[0]!r}")
    weights = {name: host_array(graph.constants[name]) for name, _ in graph.weights}
    whole = attrs.evolve(graph, constants=weights)
    return ArtifactData(
        inputs=tuple(graph.inputs.items()),
        outputs=tuple(graph.outputs.items()),
        writes=tuple(dict(graph.writes)),
        aliases=graph.aliases,
        structure=graph.structure or pytree.plain(list(graph.inputs), list(graph.outputs)),
        error_messages=checks.error_messages(graph),
        fuse=fuse,
        portable=portable,
        weights=weights,
        graph=lambda: whole,
        programs={
            target: functools.cache(
                functools.partial(_compile, whole, Options(target, fuse, portable), "fm.compile")
            )
            for target in variants
        },
    )


def _compile(graph: Graph, options: Options, reason: str) -> Program:
    from fusion_mlir.compiler import cache

    with progress.task(f"compiling for {options.target.name}"):
        program = cache.program_for(graph.without_aliases(), options, reason)
    # Equal graphs share a program, but each names its own nodes.
    return attrs.evolve(program, guards=graph.guards)


def encode(data: ArtifactData) -> list[Bytes]:
    from fusion_mlir.compiler import checks
    from fusion_mlir.ir.graph_writer import to_document

    with concurrent.futures.ThreadPoolExecutor(settings.threads()) as threads:
        programs = list(threads.map(lambda get: get(), data.programs.values()))
    graph = data.graph()
    sections = {"graph": _compress_json(to_document(graph, weights=False))}
    for target, program in zip(data.programs, programs, strict=True):
        sections[f"{target.name}.calls"] = _compress_json(program.to_json())
        sections[f"{target.name}.code"] = zlib.compress(program.code)
    manifest = {
        "fusion_mlir": fusion_mlir.__version__,
        "iree": iree_version(),
        "convention": CONVENTION,
        "inputs": specs_to_json(data.inputs),
        "outputs": specs_to_json(data.outputs),
        "writes": list(data.writes),
        "aliases": dict(data.aliases),
        "targets": [
            {"name": t.name, "kind": t.kind, "architecture": t.architecture, "features": t.features}
            for t in data.programs
        ],
        "fuse": data.fuse,
        "portable": data.portable,
        "structure": data.structure,
        "index_errors": checks.error_messages(graph, folders=False),
    }
    return container.encode(manifest, sections, data.weights)


def _compress_json(document: object) -> bytes:
    return zlib.compress(json.dumps(document, separators=(",", ":")).encode())


def _decompress(source: Container, section: str) -> bytes:
    try:
        return zlib.decompress(source.section(section))
    except zlib.error:
        raise FormatError(f"{source.name} is malformed: section {section} is unreadable") from None


def decode(source: Container) -> ArtifactData:
    manifest = source.manifest

    @functools.cache
    def graph() -> Graph:
        from fusion_mlir.ir.graph_reader import from_document

        with container.parsing(source.name):
            document = json.loads(_decompress(source, "graph"))
        return attrs.evolve(from_document(document, source.name), constants=weights)

    with container.parsing(source.name):
        source.verify()
        weights = source.weights()
        inputs, outputs = specs_from_json(manifest["inputs"]), specs_from_json(manifest["outputs"])
        pytree.check(manifest["structure"], list(dict(inputs)), list(dict(outputs)))
        variants = [
            Target(entry["name"], entry["kind"], entry["architecture"], tuple(entry["features"]))
            for entry in manifest["targets"]
        ]
        current = (manifest["iree"], manifest["convention"]) == (iree_version(), CONVENTION)
        return ArtifactData(
            inputs=inputs,
            outputs=outputs,
            writes=tuple(manifest.get("writes", ())),
            aliases=dict(manifest.get("aliases", {})),
            structure=manifest["structure"],
            error_messages=list(manifest["index_errors"]),
            fuse=bool(manifest["fuse"]),
            portable=bool(manifest["portable"]),
            weights=weights,
            graph=graph,
            programs={
                target: functools.partial(_stored_program, source, target)
                if current
                else functools.cache(functools.partial(_rebuilt_program, source, target, graph))
                for target in variants
            },
            source=source,
        )


def _stored_program(source: Container, target: Target) -> Program:
    with container.parsing(source.name):
        calls = json.loads(_decompress(source, f"{target.name}.calls"))
        return Program.from_json(calls, _decompress(source, f"{target.name}.code"))


def _rebuilt_program(source: Container, target: Target, graph: Callable[[], Graph]) -> Program:
    """Code from another release cannot be run, so it is made again from the graph."""
    from fusion_mlir.compiler import cache

    manifest = source.manifest
    cause = (
        f"{source.name} was built by fusion-mlir {manifest['fusion_mlir']} with IREE "
        f"{manifest['iree']}, and this is {fusion_mlir.__version__} with IREE {iree_version()}"
    )
    if not cache.has_compiler():
        command = shlex.join(["fusion-mlir", "compile", source.name, "-o", source.name])
        raise FormatError(f"{cause}. Rebuild it where the compiler is installed:\n  {command}")
    [known] = targets.resolve(target.name)
    return _compile(graph(), Options(known, manifest["fuse"], manifest["portable"]), cause)
