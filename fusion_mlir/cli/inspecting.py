"""The commands that show the compiler's work: dump, explain and opt."""

from __future__ import annotations

import argparse
import inspect
import json
import sys
from typing import TYPE_CHECKING

import fusion_mlir as fm
from fusion_mlir.api import loading
from fusion_mlir.artifacts import progress
from fusion_mlir.cli import terminal
from fusion_mlir.cli.sources import graph_of, one_target, read_source
from fusion_mlir.errors import ArgumentError
from fusion_mlir.files import replacing
from fusion_mlir.frontends.documents import decode_text
from fusion_mlir.inspection.arguments import options_for
from fusion_mlir.inspection.picture import save_picture
from fusion_mlir.inspection.stages import stage_text
from fusion_mlir.ir.editing import check_known
from fusion_mlir.ir.module import Module

if TYPE_CHECKING:
    from fusion_mlir.passes.pipeline import Observer


def dump(arguments: argparse.Namespace) -> None:
    """Print a graph at one stage of compiling."""
    graph = graph_of(arguments, need_weights=False)
    with progress.task(f"compiling to the stage {arguments.stage}"):
        options = options_for(
            one_target(arguments), fuse=arguments.fuse, portable=arguments.portable
        )
        text = stage_text(graph, arguments.stage, options, _printer(arguments, locations=True))
    _emit(text, arguments.output, is_ir=arguments.stage != "asm")


def explain(arguments: argparse.Namespace) -> None:
    """Rank the kernels that a graph becomes, and say why each ends where it does."""
    report = fm.explain(
        graph_of(arguments, need_weights=False),
        target=one_target(arguments),
        fuse=arguments.fuse,
        portable=arguments.portable,
    )
    if arguments.picture:
        save_picture(report, arguments.picture)
    if arguments.json:
        terminal.show(json.dumps(report.as_json(), indent=2))
    else:
        terminal.show(report.text(full=arguments.all), terminal.REPORT)


def opt(arguments: argparse.Namespace) -> None:
    """Verify fusion MLIR text, run passes on it, and print it.

    The passes run in the order given. Without --pass, the text is only verified and printed.
    """
    from fusion_mlir import dialect
    from fusion_mlir.dialect import companions
    from fusion_mlir.passes.fusion.verifier import verified_kernels
    from fusion_mlir.passes.pipeline import PASSES, run_passes

    if arguments.list:
        rows = [(name, (inspect.getdoc(run) or "").split("\n")[0]) for name, run in PASSES.items()]
        terminal.show(terminal.table(rows))
        return
    if arguments.file is None:
        raise ArgumentError("name a .mlir file, or - for standard input")
    check_known("--pass", arguments.passes, PASSES)
    options = options_for(one_target(arguments), fuse=arguments.fuse, portable=arguments.portable)
    data, path = read_source(arguments.file)
    text = decode_text(data, path)
    with loading.naming_text(path):
        module = dialect.parse(text)
        functions = dialect.verify(module)
        for name, graph in functions.items():
            kernels = verified_kernels(graph, companions.target_of(module))
            functions[name] = kernels if "fuse" in arguments.passes else graph
    locations = " loc(" in text and not arguments.no_locations
    run_passes(functions, arguments.passes, options, _printer(arguments, locations=locations))
    if arguments.passes:
        source, module = module, dialect.write_module(functions)
        companions.copy(source, module)
        dialect.verify(module)
    _emit(dialect.text_of(module, locations=locations), arguments.output, is_ir=True)


def _printer(arguments: argparse.Namespace, *, locations: bool) -> Observer | None:
    """Prints the module after each pass to standard error, as `mlir-opt` does."""

    def print_module(name: str, seconds: float, module: Module) -> None:
        from fusion_mlir import dialect

        text = dialect.text_of(dialect.write_module(module), locations=locations)
        print(
            f"// -----// IR Dump After {name} ({seconds * 1e3:.2f} ms) //----- //", file=sys.stderr
        )
        print(text, file=sys.stderr)

    return print_module if arguments.print_ir_after_all else None


def _emit(text: str, path: str | None, *, is_ir: bool) -> None:
    if path in (None, "-"):
        terminal.show(text, terminal.IR if is_ir else None)
        return
    with replacing(str(path)) as file:
        file.write(text.encode(errors="backslashreplace"))
