"""A report as a picture, laid out by Graphviz."""

from __future__ import annotations

import collections
import html
import subprocess
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fusion_mlir.errors import ArgumentError
from fusion_mlir.files import FileError, PathLike, replacing
from fusion_mlir.inspection.control_reports import PLACEMENTS, ControlReport
from fusion_mlir.inspection.formatting import format_bytes, format_places
from fusion_mlir.inspection.report import Report
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.values import FOR, WHILE, Value

FORMATS = ("svg", "dot", "png", "pdf")

_COLOURS = ("#d6e6f7", "#fde3c8", "#d9efd4", "#ecdcf2", "#fbf0bf", "#f8d8dc", "#d3eeee")


def save_picture(report: Report, path: PathLike) -> None:
    """Draws the kernels and the tensors between them, in the format that the suffix names."""
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in FORMATS:
        raise ArgumentError(f"{path}: a picture's name ends in .{', .'.join(FORMATS)}")
    data = "\n".join(_dot(report)).encode()
    if kind != "dot":
        data = _laid_out(data, kind)
    with replacing(path) as file:
        file.write(data)


def _laid_out(source: bytes, kind: str) -> bytes:
    try:
        done = subprocess.run(["dot", f"-T{kind}"], input=source, capture_output=True)
    except OSError:
        raise FileError(f"a .{kind} picture needs Graphviz; install it, or ask for .dot") from None
    if done.returncode:
        raise FileError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()[:200]}")
    return done.stdout


def _label(*lines: str) -> str:
    """A quoted label, in which neither DOT's escapes nor entities mean anything."""
    wrapped = (part for line in lines for part in textwrap.wrap(line[:400], 44))
    shown = ("".join(c if c.isprintable() else "?" for c in part) for part in wrapped)
    return '"' + "\\n".join(html.escape(part).replace("\\", "\\\\") for part in shown) + '"'


def _dot(report: Report) -> Iterator[str]:
    main = report.main
    yield "digraph kernels {"
    yield '  node [fontname="Helvetica", fontsize=11, shape=box, color="#555555"];'
    yield '  edge [fontname="Helvetica", fontsize=9, color="#555555"];'
    producers = {value: f"input{n}" for n, (_, value) in enumerate(main.parameters)}
    for name, value in main.parameters:
        yield f"  {producers[value]} [shape=ellipse, label={_label(name)}];"
    for number, kernel in enumerate(report.kernels):
        producers.update((value, f"kernel{number}") for value in kernel.call.outputs)
    sources, weights = _sources(main), {value for _, value in main.weights}

    def edges(value: Value, reader: str) -> Iterator[str]:
        for each in filter(producers.__contains__, _origins(value, sources)):
            yield f"  {producers[each]} -> {reader} [label={_label(str(value.spec))}];"

    schedules = list(dict.fromkeys(kernel.schedule for kernel in report.kernels))
    for number, kernel in enumerate(report.kernels):
        read = {each for value in kernel.call.inputs for each in _origins(value, sources)}
        weight_bytes = sum(value.spec.nbytes for value in read & weights)
        label = _label(
            f"{number}: {kernel.schedule}",
            kernel.summary,
            f"{format_bytes(weight_bytes)} of weights" if weight_bytes else "",
            format_places(Path(place).name for place in kernel.source_lines),
        )
        colour = _COLOURS[schedules.index(kernel.schedule) % len(_COLOURS)]
        style = f'style="rounded,filled", fillcolor="{colour}"'
        yield f"  kernel{number} [{style}, label={label}, tooltip={_label(kernel.boundary)}];"
        for value in kernel.call.inputs:
            yield from edges(value, f"kernel{number}")
    yield from _clusters(report, ())
    for number, (name, value) in enumerate(main.results + main.writes):
        yield f"  output{number} [shape=ellipse, peripheries=2, label={_label(name)}];"
        yield from edges(value, f"output{number}")
    yield "}\n"


def _clusters(report: Report, enclosing: tuple[ControlReport, ...]) -> Iterator[str]:
    """A frame around the kernels of each loop or branch."""
    for number, control in enumerate(report.control):
        if control.enclosing == enclosing:
            path = (*enclosing, control)
            label = _label(control.title, *(PLACEMENTS[each] for each in control.placements))
            yield f"  subgraph cluster{number} {{"
            yield f'  label={label}; fontname="Helvetica"; fontsize=10; style=dashed;'
            yield from (
                f"  kernel{n};" for n, x in enumerate(report.kernels) if x.enclosing == path
            )
            yield from _clusters(report, path)
            yield "  }"


def _sources(graph: Graph) -> dict[Value, list[Value]]:
    """For each value that only passes others on, those others."""
    sources = collections.defaultdict[Value, list[Value]](list)
    for op in graph.walk():
        if op.name == "reshape":
            sources[op.outputs[0]] += op.inputs
        for region in op.regions if op.is_control else ():
            repeated = region.returned if op.name in (FOR, WHILE) else ()
            for value, source in (
                *zip(region.arguments, op.inputs, strict=True),
                *zip(region.arguments, repeated, strict=False),
                *zip(op.outputs, region.returned, strict=True),
            ):
                sources[value].append(source)
    return sources


def _origins(value: Value, sources: Mapping[Value, Sequence[Value]]) -> list[Value]:
    found = [value]
    for each in found:
        found += [source for source in sources.get(each, ()) if source not in found]
    return found
