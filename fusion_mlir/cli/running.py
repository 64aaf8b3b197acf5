"""The commands compile and run, and the model and inputs that verify and bench use too."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import fusion_mlir as fm
from fusion_mlir.artifacts import Artifact, progress
from fusion_mlir.cli import inputs, outputs, terminal
from fusion_mlir.cli.sources import graph_of, has_graph_flags, listed, one_target
from fusion_mlir.errors import ArgumentError
from fusion_mlir.files import replacing
from fusion_mlir.inspection.formatting import format_bytes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.runtime import random
from fusion_mlir.runtime.container import is_artifact, parsing, read_manifest
from fusion_mlir.runtime.devices import get_device

# A compiled file under one of these would pass for what it is not, or overwrite its own source.
_KNOWN_SUFFIXES = (
    ".fusion", ".vmfb", ".onnx", ".json", ".mlir", ".py", ".npy", ".npz", ".safetensors", ".so",
)  # fmt: skip


def compile_(arguments: argparse.Namespace) -> None:
    """Compile a graph ahead of time.

    Name several targets to get one artifact for all. An artifact as GRAPH is built again, for
    its own targets and with its own options unless --target is given.
    """
    output = arguments.output
    emit, graph = _emitted_format(output, arguments.emit), graph_of(arguments)
    if emit == "vmfb":
        from fusion_mlir.compiler.standalone import build_vmfb

        target = one_target(arguments)
        with progress.task(f"compiling for {target}"):
            code = build_vmfb(graph, target, fuse=arguments.fuse, portable=arguments.portable)
        with replacing(output) as file:
            file.write(code)
    else:
        with progress.task(arguments.graph):
            fm.compile(graph, **_build_options(arguments)).save(output)
    terminal.note(f"wrote {output} ({format_bytes(os.path.getsize(output))})")


def _emitted_format(path: str, emit: str | None) -> str:
    """What `--emit` asks for, or else what the suffix says. They may not disagree."""
    suffix = Path(path).suffix.lower()
    emit = emit or ("vmfb" if suffix == ".vmfb" else "artifact")
    fitting = ".vmfb" if emit == "vmfb" else ".fusion"
    if path == "-" or (suffix != fitting and suffix in _KNOWN_SUFFIXES):
        raise ArgumentError(f"cannot save the {emit} as {path}; use the suffix {fitting}")
    return emit


def _build_options(arguments: argparse.Namespace) -> dict[str, Any]:
    targets, fuse, portable = listed(arguments.targets), arguments.fuse, arguments.portable
    if not targets and is_artifact(arguments.graph):
        built = read_manifest(arguments.graph)
        with parsing(arguments.graph):
            targets = [target["name"] for target in built["targets"]]
            fuse, portable = fuse and built["fuse"], portable or built["portable"]
    return {"targets": targets or None, "fuse": fuse, "portable": portable}


def run(arguments: argparse.Namespace) -> None:
    """Run a graph or an artifact, and print or save its outputs."""
    model = model_of(arguments)
    shown = {**model.outputs, **{name: model.inputs[name] for name in model.writes}}
    write = outputs.writer_for(arguments.output, shown) if arguments.output else None
    given = inputs_for(model, arguments, fill_random=arguments.random)
    if arguments.seed is not None:
        random.seed(arguments.seed)
    results = run_on_copies(model, given)
    if write is not None:
        with replacing(arguments.output) as file:
            write(file, results)
    for name, array in results.items():
        spec = TensorSpec(array.shape, array.dtype)
        terminal.show(f"{name}: {spec}" if arguments.output else f"{name}: {spec}\n{array}")


def run_on_copies(model: Artifact, given: Mapping[str, Any]) -> dict[str, Any]:
    """The outputs, and the new contents of each input that the model writes."""
    written = {name: np.array(given[name]) for name in model.writes}
    return model.run({**given, **written}) | written


def model_of(arguments: argparse.Namespace) -> Artifact:
    """An artifact as it was built, or a graph compiled as the flags say."""
    if not is_artifact(arguments.graph):
        graph = graph_of(arguments)
        return compiled(graph, arguments, fuse=arguments.fuse, portable=arguments.portable)
    if has_graph_flags(arguments) or arguments.targets or arguments.portable or not arguments.fuse:
        raise ArgumentError(
            f"{arguments.graph} is compiled already; give those flags to `fusion-mlir compile`"
        )
    return fm.load(arguments.graph, device=arguments.device)


def compiled(
    graph: Graph, arguments: argparse.Namespace, *, fuse: bool, portable: bool
) -> Artifact:
    targets, device = listed(arguments.targets), arguments.device
    if not targets:
        targets = [(device := get_device(device)).target.name]
    model = fm.compile(graph, targets=targets, fuse=fuse, portable=portable)
    return model if device is None else model.to(device)


def inputs_for(
    model: Artifact, arguments: argparse.Namespace, *, fill_random: bool
) -> dict[str, Any]:
    """The inputs on the command line and, with `fill_random`, random ones for the rest."""
    given = inputs.given_inputs(arguments.input, model.inputs)
    symbols = inputs.symbol_values(arguments, model.inputs, given)
    missing = {name: spec for name, spec in model.inputs.items() if name not in given}
    if not missing:
        return given
    if not fill_random:
        needed = ", ".join(f"{name} ({spec})" for name, spec in missing.items())
        raise ArgumentError(f"missing input {needed}; give --input NAME=FILE.npy, or --random")
    chosen = "".join(f", {name} = {size}" for name, size in symbols.items())
    advice = "; --size NAME=N changes a size" if symbols and not arguments.size else ""
    terminal.note(f"using random values for {', '.join(missing)}{chosen}{advice}")
    return given | inputs.random_inputs(
        missing, symbols, arguments.seed, lambda drawn: run_on_copies(model, given | drawn)
    )
